"""Appends events to a log, and removes or renumbers its users."""

from dataclasses import replace

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from longplay.arrays import Events, Impressions
from longplay.logs.ids import Vocabulary, build_index_map
from longplay.logs.incremental.reader import NewEvents
from longplay.logs.log import Log


def reindex_users(
    log: Log, user_ids: pl.Series, is_kept: Bool[np.ndarray, " users"]
) -> tuple[Log, Int[np.ndarray, " n"]]:
    """Renumbers the users of `log` in the order of their ids. The caller must replace the events.

    Args:
        log: The existing log.
        user_ids: The ids of the log's users, followed by any new ids.
        is_kept: Marks the `user_ids` to keep.

    Returns:
        The log, and the new index of each old index, or 0 for a removed user.
    """
    users = Vocabulary.from_columns(user_ids.filter(is_kept))
    index_map = build_index_map(np.where(is_kept, users.encode_exact(user_ids), 0))

    def move_rows(table: np.ndarray) -> np.ndarray:
        moved_table = np.zeros((users.size, table.shape[1]), np.int32)
        moved_table[index_map[: log.users.size]] = table
        moved_table[0] = 0
        return moved_table

    user_histories = None if log.user_histories is None else move_rows(log.user_histories)
    return replace(log, users=users, user_codes=move_rows(log.user_codes), user_histories=user_histories), index_map


def replace_events(log: Log, events: Events, impressions: Impressions | None) -> Log:
    """Returns `log` with the sorted `events` and their `impressions`, and without metadata about its old events."""
    ingestion_stats = replace(
        log.ingestion_stats,
        row_count=events.row_count,
        user_count=int(events.get_first_event_mask().sum()),
        item_count=int(np.count_nonzero(np.bincount(events.item))),
    )
    # These fields are indexed by the old users and events. Without them, idle time determines if a visit continues.
    parser_state = replace(log.parser_state, first_event_labels={}, last_event_labels={}, context_values={})
    end_time = float(events.time.max()) if events.row_count else log.end_time
    return replace(
        log,
        events=events,
        end_time=end_time,
        ingestion_stats=ingestion_stats,
        parser_state=parser_state,
        impressions=impressions,
        source_rows=None,
        is_appended=None,
    )


def _replace_users_and_events(
    log: Log,
    user_ids: pl.Series,
    is_kept: Bool[np.ndarray, " users"],
    events: Events,
    is_appended: Bool[np.ndarray, " n"],
) -> Log:
    """Returns `log` with the `user_ids` that `is_kept` marks, and with their `events` sorted by user and time."""
    log, index_map = reindex_users(log, user_ids, is_kept)
    events = events._replace(user=index_map[events.user])
    removed_event_count = np.count_nonzero(events.user == 0)
    order = np.argsort(events.user, kind="stable")[removed_event_count:]
    is_out_of_order = (np.diff(events.time[order]) < 0) & (np.diff(events.user[order]) == 0)
    if is_out_of_order.any():
        order = order[np.lexsort((events.time[order], events.user[order]))]
    events = events.take(order)
    events.is_visit_start[:] |= events.get_first_event_mask()
    events.is_same_page[:] &= ~events.is_visit_start
    log = replace_events(log, events, None)
    return replace(log, is_appended=is_appended[order])


def remove_log_users(log: Log, is_deleted: Bool[np.ndarray, " users"]) -> Log:
    """Returns `log` without the events, features and ids of the `log.users.names` that `is_deleted` marks."""
    if not is_deleted.any():
        return log
    return _replace_users_and_events(log, log.users.names, ~is_deleted, log.events, log.get_appended_mask())


def append_log_events(log: Log, new_events: NewEvents) -> Log:
    """Returns `log` with `new_events` and their users added. Events on unknown items are omitted."""
    added_events = new_events.events.take(np.flatnonzero(new_events.events.item))
    events = Events.concatenate_rows([log.events, added_events])
    is_appended = np.r_[log.get_appended_mask(), np.ones(added_events.row_count, bool)]
    user_ids = pl.concat([log.users.names, new_events.unknown_user_ids.alias("")])
    return _replace_users_and_events(log, user_ids, np.ones(len(user_ids), bool), events, is_appended)
