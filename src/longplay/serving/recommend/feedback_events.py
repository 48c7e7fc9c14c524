"""Converts stored feedback to a model's events. The result equals that of reading an export, at a lower latency."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from jaxtyping import Int

from longplay.logs.events.ordering import RowKeys, argsort_unique_rows, compute_label_keys
from longplay.logs.incremental.overlap import build_continuation_events, find_duplicate_events
from longplay.logs.incremental.reader import NewEvents, get_server_position_encoder
from longplay.logs.log import Log
from longplay.serving.recommend.model_cache import ModelVersion
from longplay.serving.store.feedback_log import FeedbackRow

# Before a user's key, this makes an id that no model knows, since a real id cannot contain NUL.
UNKNOWN_USER_PREFIX = "\0"


def _get_column(rows: list[FeedbackRow], name: str) -> list:
    return [row[name] for row in rows]


def _compute_column_keys(rows: list[FeedbackRow], name: str) -> np.ndarray:
    return compute_label_keys(pl.Series(_get_column(rows, name), dtype=pl.String))


def _encode_users(log: Log, user_ids: list[str]) -> tuple[Int[np.ndarray, " rows"], list[str]]:
    """Returns the index of each of `user_ids`, and the sorted ids that `log` lacks, whose indices follow its own."""
    index_by_id = {user_id: log.users.encode_one(user_id) for user_id in set(user_ids)}
    unknown_user_ids = sorted(user_id for user_id, index in index_by_id.items() if not index)
    index_by_id |= {user_id: index for index, user_id in enumerate(unknown_user_ids, log.users.size)}
    return np.array([index_by_id[user_id] for user_id in user_ids], np.int32), unknown_user_ids


def convert_feedback_to_events(
    version: ModelVersion, log: Log, rows: list[FeedbackRow], clipped_before: Sequence[float] = ()
) -> NewEvents:
    """Returns `rows` as events that follow those of `log`, without any that `log` already has.

    Args:
        version: The model that encodes the contexts and clips the rewards. An invalid context counts as empty.
        log: The log whose user and item indices the events use.
        rows: Feedback in the order of `read_feedback_rows`.
        clipped_before: The original values of the rewards that the model's log holds clipped.
    """
    users, unknown_user_ids = _encode_users(log, _get_column(rows, "user"))
    item_ids = _get_column(rows, "item")
    items = np.array([log.items.encode_one(item_id) for item_id in item_ids], np.int32)
    if log.has_timestamps:
        times = np.round(np.multiply(_get_column(rows, "time"), 1e6)) / 1e6  # an export has whole microseconds
    else:
        times = np.full(len(rows), log.end_time)
    rewards = np.array(_get_column(rows, "reward"), np.float32)
    rewards = version.trained_model.log.clip_rewards(rewards, clipped_before)
    contexts = np.array([version.encode_context_or_default(row["context"]) for row in rows], np.int32)

    roles = log.parser_state.roles
    position_encoder = get_server_position_encoder(log)  # None unless the surface is a page
    visit_keys = None
    if "visit" in roles:
        visit_keys = _compute_column_keys(rows, "visit")
    request_keys = None
    if "request" in roles or position_encoder:
        request_keys = _compute_column_keys(rows, "request")
    positions = None
    if position_encoder:
        positions = np.array(_get_column(rows, "position"), float)
        contexts[:, -1] = position_encoder.encode_numbers(positions)
    row_keys = RowKeys(users, times, visit_keys, request_keys, positions)

    order = argsort_unique_rows(row_keys, [np.array(item_ids), rewards, *contexts.T], has_timestamps=log.has_timestamps)
    if log.has_timestamps:
        is_duplicate = find_duplicate_events(log, users[order], items[order], times[order])
        order = order[~is_duplicate]
    events = build_continuation_events(log, row_keys.take(order), items[order], rewards[order], contexts[order])
    return NewEvents(events, pl.Series(unknown_user_ids, dtype=pl.String))
