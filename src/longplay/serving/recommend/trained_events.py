"""Finds the stored feedback that a deployed model was already trained on, so that each event counts once.

Such a model has the feedback from an export or from the caller's own log, whose times can differ from the store's.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import polars as pl
from jaxtyping import Bool
from sqlalchemy import Connection

from longplay.arrays import SECONDS_PER_DAY
from longplay.logs.events.outliers import MAX_FUTURE_SECONDS
from longplay.logs.events.source_rows import hash_labels
from longplay.logs.incremental.row_table import RowTable
from longplay.logs.log import Log
from longplay.serving.recommend.model_cache import ModelVersion
from longplay.serving.schemas import ANONYMOUS_USER_PREFIX
from longplay.serving.store.events import get_deletions
from longplay.serving.store.feedback_log import (
    INFERRED_EVENT_TYPE,
    MAX_CLIENT_SKEW_SECONDS,
    FeedbackRow,
    cancel_refunds,
    clamp_times,
    is_impression,
    read_feedback_rows,
)
from longplay.serving.store.registry import get_deployments

MAX_SEQ = 2**62  # above every sequence number
SERVER_TIME_TOLERANCE_SECONDS = 0.01  # a time this soon after the row's arrival was assigned by the server


def _has_server_time(row: FeedbackRow) -> bool:
    """Returns whether the time of `row` is the server's and not the caller's, or will be once it is clamped."""
    if row["event"] == INFERRED_EVENT_TYPE:
        return True
    offset_seconds = row["time"] - row["received"]
    return 0 <= offset_seconds < SERVER_TIME_TOLERANCE_SECONDS or offset_seconds > MAX_CLIENT_SKEW_SECONDS


def _mark_appended_rows(log: Log, logged_rows: RowTable, items: Sequence[int]) -> Bool[np.ndarray, " rows"]:
    """Marks those of one user's `logged_rows` that may be stored feedback on `items`, at any distance in time."""
    if log.is_appended is not None:
        return log.is_appended[np.maximum.accumulate(logged_rows.event_index)]
    if log.has_timestamps:
        return np.zeros(logged_rows.row_count, bool)
    # Without timestamps, these are the trailing rows whose items all have stored feedback.
    has_feedback_reversed = np.isin(logged_rows.item[::-1], items)
    return np.logical_and.accumulate(has_feedback_reversed)[::-1]


def _is_newer_than_deployment(
    log: Log, logged_time: float, row: FeedbackRow, deployments: Sequence[dict[str, float]]
) -> bool:
    """Returns whether the last model deployed before `row` arrived may have lacked a row of `log` at `logged_time`."""
    earlier_deployments = [deployment for deployment in deployments if deployment["time"] <= row["received"]]
    if not earlier_deployments:
        return True
    last_deployment = earlier_deployments[-1]
    return log.events.row_count != last_deployment["event_count"] and logged_time >= last_deployment["end"]


def _list_candidate_pairs(
    log: Log, logged_rows: RowTable, rows: Sequence[FeedbackRow], deployments: Sequence[dict[str, float]]
) -> list[tuple[float, int, int]]:
    """Returns the distance in seconds, the index in `rows` and the index in `logged_rows` of each possible match."""
    items = [log.items.encode_one(row["item"]) for row in rows]
    is_appended = _mark_appended_rows(log, logged_rows, items)
    logged_indices_by_outcome = defaultdict(list)
    for logged_index in np.flatnonzero(np.isin(logged_rows.item, items)).tolist():
        outcome = (logged_rows.item[logged_index], logged_rows.reward[logged_index] > 0)
        logged_indices_by_outcome[outcome].append(logged_index)

    visit_gap_seconds = 60 * log.settings.visit_gap_minutes  # a click's event may have the time of its impression
    pairs = []
    for row_index, (row, item) in enumerate(zip(rows, items, strict=True)):
        has_server_time = _has_server_time(row)
        is_time_comparable = log.has_timestamps and not has_server_time
        tolerance_seconds = SECONDS_PER_DAY if has_server_time else visit_gap_seconds
        row_time = min(row["time"], row["received"] + MAX_CLIENT_SKEW_SECONDS)
        for logged_index in logged_indices_by_outcome[item, row["reward"] > 0]:
            logged_time = logged_rows.time[logged_index]
            distance = abs(logged_time - row_time) if log.has_timestamps else math.inf
            is_near = distance <= tolerance_seconds or (is_appended[logged_index] and not is_time_comparable)
            if is_near and (distance < 1 or _is_newer_than_deployment(log, logged_time, row, deployments)):
                pairs.append((distance, row_index, logged_index))
    return pairs


def match_trained_events(
    version: ModelVersion, user: int, rows: Sequence[FeedbackRow], deployments: Sequence[dict[str, float]]
) -> dict[int, int]:
    """Matches one user's stored feedback with the events that a model was trained on.

    A pair has the same item, is both positive or both not, and is near in time. The nearest pairs are taken first.

    Args:
        version: The model.
        user: The user's index in the model's log.
        rows: The user's stored feedback.
        deployments: From `get_deployments`.

    Returns:
        For each matched index of `rows`, the index of its event in the model's log, or -1 if the log merged it.
    """
    log = version.trained_model.log
    start, stop = np.searchsorted(version.unmerged_rows.user, np.array([user, user + 1], np.int32))
    logged_rows = version.unmerged_rows.take(slice(start, stop))

    matches: dict[int, int] = {}
    matched_logged_indices = set()
    for _, row_index, logged_index in sorted(_list_candidate_pairs(log, logged_rows, rows, deployments)):
        if row_index not in matches and logged_index not in matched_logged_indices:
            matches[row_index] = logged_rows.event_index[logged_index]
            matched_logged_indices.add(logged_index)

    # The caller's log may have an impression and its response as one row.
    visit_gap_seconds = 60 * log.settings.visit_gap_minutes
    response_index_by_item = {rows[index]["item"]: index for index in matches if rows[index]["reward"] > 0}
    for row_index, row in enumerate(rows):
        response_index = response_index_by_item.get(row["item"])
        if response_index is None or not is_impression(row):
            continue
        if abs(rows[response_index]["time"] - row["time"]) <= visit_gap_seconds:
            matches.setdefault(row_index, matches[response_index])
    return matches


def _find_user_indices(version: ModelVersion, user_ids: Collection[str]) -> dict[str, int]:
    """Returns the model's index for each of `user_ids`, or 0. An anonymous visit has that of the user who logged in."""
    index_by_id = {user_id: version.trained_model.log.users.encode_one(user_id) for user_id in user_ids}
    anonymous_ids = [
        user_id for user_id, index in index_by_id.items() if not index and user_id.startswith(ANONYMOUS_USER_PREFIX)
    ]
    if not anonymous_ids:
        return index_by_id
    logged_rows = version.unmerged_rows
    if logged_rows.visit is None:
        return index_by_id
    visit_hashes = hash_labels(pl.Series(anonymous_ids).str.strip_prefix(ANONYMOUS_USER_PREFIX))
    visit_mask = np.isin(logged_rows.visit, visit_hashes[visit_hashes > 0])
    logged_visits = logged_rows.visit[visit_mask].tolist()
    logged_users = logged_rows.user[visit_mask].tolist()
    index_by_visit_hash = dict(zip(logged_visits, logged_users, strict=True))
    for user_id, visit_hash in zip(anonymous_ids, visit_hashes.tolist(), strict=True):
        index_by_id[user_id] = index_by_visit_hash.get(visit_hash, 0)
    return index_by_id


def _find_trained_rows(
    connection: Connection, version: ModelVersion, rows: list[FeedbackRow], after_seq: int
) -> set[tuple[int, str]]:
    """Returns the `seq` and `item` of the rows that `version` holds. `rows` are those of events above `after_seq`."""
    user_id_by_key = {row["key"]: row["user"] for row in rows if row["received"] <= version.created_at}
    index_by_id = _find_user_indices(version, user_id_by_key.values())
    keys = {key for key, user_id in user_id_by_key.items() if index_by_id[user_id]}
    if not keys:
        return set()
    keys -= get_deletions(connection, keys).keys()  # after a deletion, the model's events are not that user's
    if after_seq:
        rows = read_feedback_rows(connection, 0, MAX_SEQ, keys)  # matching needs each user's whole history
    rows_by_user = defaultdict(list)
    for row in rows:
        if row["key"] in keys and row["received"] <= version.created_at:
            rows_by_user[index_by_id[row["user"]]].append(row)
    deployments = get_deployments(connection)
    trained_rows = set()
    for user, user_rows in rows_by_user.items():
        for row_index in match_trained_events(version, user, user_rows, deployments):
            trained_rows.add((user_rows[row_index]["seq"], user_rows[row_index]["item"]))
    return trained_rows


def read_untrained_rows(
    connection: Connection, version: ModelVersion, after_seq: int, until_seq: int, keys: Collection[str] | None = None
) -> list[FeedbackRow]:
    """Returns the stored feedback that `version` was not trained on, with refunds applied and future times clamped.

    Args:
        connection: A connection to the store.
        version: The model.
        after_seq: The exclusive lower bound of the events' sequence numbers.
        until_seq: Their inclusive upper bound.
        keys: The keys of the users to read, or None for all users.
    """
    rows = read_feedback_rows(connection, after_seq, until_seq, keys)
    if not version.is_refit:  # a refit records the last event that it was trained on
        trained_rows = _find_trained_rows(connection, version, rows, after_seq)
        rows = [row for row in rows if (row["seq"], row["item"]) not in trained_rows]
    return clamp_times(cancel_refunds(rows), MAX_FUTURE_SECONDS)
