"""Encodes the users, rows and recent events that `Model.recommend` and `Model.predict` receive."""

from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Int

from longplay.arrays import Events
from longplay.inference.predictions import PredictionRows, count_earlier_events
from longplay.logs.ids import build_index_map, encode_with_unknown_ids
from longplay.logs.incremental.reader import NewEvents, PredictionQueries, read_new_events, read_prediction_queries
from longplay.logs.log import Log

POSITION_OFFSET_SECONDS = 1e-3  # orders the positions of a feed within one coarse time


def encode_users(log: Log, user_ids: pl.Series, unknown_user_ids: pl.Series) -> Int[np.ndarray, " n"]:
    """Returns the indices of `user_ids`. Those in `unknown_user_ids` follow the users of `log`, and others get 0."""
    user_indices = log.users.encode(user_ids)
    if not len(unknown_user_ids):
        return user_indices
    appended_indices = np.arange(len(unknown_user_ids)) + log.users.size
    return user_indices + np.asarray(user_ids.replace_strict(unknown_user_ids, appended_indices, default=0), np.int32)


def read_recent_events(log: Log, recent: Any, default_time: float | None = None) -> NewEvents:
    """Returns the events in `recent`, which may be None, after those of `log`. `default_time` fills an empty time."""
    if recent is None:
        return NewEvents(log.events.take(slice(0)), log.users.names.clear())
    return read_new_events(log, recent, default_time=default_time)


def read_prediction_inputs(log: Log, rows: Any, recent: Any) -> tuple[PredictionRows, Events]:
    """Reads `rows` and `recent`. A user or item that `log` lacks gets the same index in both, after those of `log`."""
    queries = read_prediction_queries(log, rows)
    new_events = read_recent_events(log, recent)
    events = new_events.events
    if new_events.item_column is None:
        (items,) = encode_with_unknown_ids(log.items, queries.item_column)
    else:
        items, recent_items = encode_with_unknown_ids(log.items, queries.item_column, new_events.item_column)
        events = events._replace(item=recent_items)
    user_indices = encode_users(log, queries.user_column.vocabulary.names, new_events.unknown_user_ids)

    times = queries.time
    latest_time = events.time.max(initial=log.end_time)
    times[np.isinf(times)] = np.nextafter(latest_time, np.inf) if log.has_timestamps else log.end_time
    users = build_index_map(user_indices)[queries.user_column.indices]
    # Users without any event share index 0, but not their pages.
    request_keys = queries.request_keys + queries.user_column.indices.astype(np.uint64)
    recent_event_counts = _count_events_by_position(log, queries, users, new_events)
    return PredictionRows(users, items, times, queries.context, request_keys, recent_event_counts), events


def _count_events_by_position(
    log: Log, queries: PredictionQueries, users: Int[np.ndarray, " n"], new_events: NewEvents
) -> Int[np.ndarray, " n"] | None:
    """Returns how many of `new_events` precede each query, if the positions of a feed must order equal times."""
    if queries.positions is None or new_events.positions is None or log.parser_state.position_encoder:
        return None
    events = new_events.events
    if not log.events.has_coarse_times():
        return None
    event_times = events.time + POSITION_OFFSET_SECONDS * np.nan_to_num(new_events.positions, nan=np.inf)
    query_times = queries.time + POSITION_OFFSET_SECONDS * np.nan_to_num(queries.positions)
    return count_earlier_events(events._replace(time=event_times), users, query_times)
