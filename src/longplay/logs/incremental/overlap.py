"""Handles the boundary between a log and new events: duplicate events, and visits and pages that continue."""

import numpy as np
import polars as pl

from longplay.arrays import Events, concatenate_ranges, get_positions_in_group
from longplay.logs.events.ordering import RowKeys, compute_label_keys, get_previous_row_keys, mark_boundaries
from longplay.logs.ids import CategoricalColumn
from longplay.logs.log import Log


def find_duplicate_events(
    log: Log, user: np.ndarray, item: np.ndarray, time: np.ndarray | None, position: np.ndarray | None = None
) -> np.ndarray:
    """Marks the new rows that `log` already contains, by their `user` index, `item` index and `time`.

    If `time` is None, the k-th occurrence of a user and item is a duplicate if the log has at least k occurrences.
    A user can have one item several times on one date, so with coarse times a row at a new `position` is new. Omit a
    server's positions, which count the slots of its own lists.
    """
    is_duplicate = _mark_duplicates(log.events, log.items.size, user, item, time)
    if time is None:
        return is_duplicate
    merged_rows = (log.source_rows or {}).get("merged")
    if merged_rows is not None and merged_rows.row_count:
        # A new row can repeat a click that was merged into an impression from before the new rows.
        is_duplicate |= _mark_duplicates(merged_rows, log.items.size, user, item, time)
    if position is not None and is_duplicate.any() and log.events.has_coarse_times():
        rows = np.flatnonzero(is_duplicate)
        is_duplicate[rows] = ~_mark_new_positions(log, user[rows], time[rows], position[rows])
    return is_duplicate


def get_event_positions(log: Log) -> np.ndarray | None:
    """Returns each event's value in the position column of `log`, or None if it has no such column."""
    source_rows = log.source_rows or {}
    if "position" not in source_rows:
        return None
    return source_rows["position"][source_rows.get("is_event", slice(None))]


def _mark_new_positions(log: Log, user: np.ndarray, time: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Marks the rows whose `position` has no event of their `user` at their `time` in `log`."""
    logged_positions = get_event_positions(log)
    if logged_positions is None:
        return np.zeros(len(user), bool)
    logged_rows = concatenate_ranges(*log.events.get_user_ranges(np.unique(user)))
    logged_keys = pl.DataFrame(
        {
            "user": log.events.user[logged_rows],
            "time": log.events.time[logged_rows],
            "position": logged_positions[logged_rows],
        }
    )
    new_keys = pl.DataFrame({"user": user, "time": time, "position": position}).cast(logged_keys.schema)
    is_logged = new_keys.to_struct().is_in(logged_keys.to_struct().implode()).to_numpy()
    return ~is_logged & ~np.isnan(position) & ~np.isnan(logged_positions[logged_rows]).any()


def _mark_duplicates(
    logged_events: Events, item_count: int, user: np.ndarray, item: np.ndarray, time: np.ndarray | None
) -> np.ndarray:
    last_rows, is_candidate = _find_last_rows(logged_events, user)
    if time is not None:
        is_candidate &= time <= logged_events.time[last_rows]
    if not is_candidate.any():
        return is_candidate
    candidate_users = np.unique(user[is_candidate])
    logged_rows = concatenate_ranges(*logged_events.get_user_ranges(candidate_users))
    logged_pairs = logged_events.user[logged_rows].astype(np.int64) * item_count + logged_events.item[logged_rows]
    new_pairs = user[is_candidate].astype(np.int64) * item_count + item[is_candidate]
    if time is None:
        logged_occurrences = _count_previous_occurrences(logged_pairs)
        new_occurrences = _count_previous_occurrences(new_pairs)
    else:
        logged_occurrences = logged_events.time[logged_rows]
        new_occurrences = time[is_candidate]
    # Dense ranks let the pair and its occurrence fit in one integer.
    _, pair_ranks = np.unique(np.r_[new_pairs, logged_pairs], return_inverse=True)
    _, occurrence_ranks = np.unique(np.r_[new_occurrences, logged_occurrences], return_inverse=True)
    keys = pair_ranks * len(occurrence_ranks) + occurrence_ranks
    new_keys, logged_keys = np.split(keys, [len(new_pairs)])
    is_duplicate = np.zeros(len(user), bool)
    is_duplicate[is_candidate] = np.isin(new_keys, logged_keys)
    return is_duplicate


def build_continuation_events(
    log: Log, row_keys: RowKeys, item: np.ndarray, reward: np.ndarray, context: np.ndarray
) -> Events:
    """Combines sorted `row_keys`, `item`, `reward` and `context` into events that continue the visits of `log`."""
    is_visit_start, is_same_page = mark_boundaries(get_previous_row_keys(row_keys), row_keys, log.settings)
    events = Events(row_keys.user, item, reward, row_keys.time, is_visit_start, is_same_page, context)
    continue_visits(log, events, row_keys, events.get_first_event_mask())
    return events


def continue_visits(log: Log, events: Events, row_keys: RowKeys, is_first_event: np.ndarray) -> None:
    """Sets `is_visit_start` and `is_same_page` of `events`, in place, where they follow a user's last event in `log`.

    Args:
        log: The existing log.
        events: The new events.
        row_keys: The keys of `events`.
        is_first_event: Marks the events to update, at most one per user.
    """
    first_rows = np.flatnonzero(is_first_event)
    last_rows, has_history = _find_last_rows(log.events, events.user[first_rows])
    first_rows = first_rows[has_history]
    last_rows = last_rows[has_history]
    user = events.user[first_rows]
    label_keys = get_user_label_keys(log.parser_state.last_event_labels, user)
    if not log.has_timestamps and "visit" in log.parser_state.roles and "visit" not in label_keys:
        # Without timestamps or stored labels, the last visit would otherwise never end.
        events.is_visit_start[first_rows] = True
        events.is_same_page[first_rows] = False
        return
    previous_keys = RowKeys(user, log.events.time[last_rows], label_keys.get("visit"), label_keys.get("request"), None)
    is_visit_start, is_same_page = mark_boundaries(previous_keys, row_keys.take(first_rows), log.settings)
    events.is_visit_start[first_rows] = is_visit_start
    events.is_same_page[first_rows] = is_same_page


def assign_page_positions(log: Log, events: Events) -> None:
    """On a page surface, sets the position codes of `events` in place, continuing any page that starts in `log`."""
    position_encoder = log.parser_state.position_encoder
    if not position_encoder:
        return
    is_page_start = events.get_first_event_mask() | ~events.is_same_page
    last_rows, _ = _find_last_rows(log.events, events.user)
    logged_lengths = np.where(events.is_same_page, log.events.context[last_rows, -1], 0)
    page_offsets = logged_lengths[is_page_start][np.cumsum(is_page_start) - 1]
    positions = get_positions_in_group(is_page_start) + page_offsets
    events.context[:, -1] = np.minimum(positions + 1, position_encoder.field.cardinality - 1)


def get_user_label_keys(labels_by_role: dict[str, CategoricalColumn], user: np.ndarray) -> dict[str, np.ndarray]:
    """Returns `compute_label_keys` of each column in `labels_by_role`, at the `user` indices."""
    return {role: compute_label_keys(labels.decode_rows(user)) for role, labels in labels_by_role.items()}


def _find_last_rows(events: Events, user: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index in `events` of each `user`'s last row, and a mask of the users who have one."""
    starts, counts = events.get_user_ranges(user)
    return starts + counts - 1, counts > 0


def _count_previous_occurrences(values: np.ndarray) -> np.ndarray:
    """Returns, for each of `values`, the number of equal values before it."""
    order = np.argsort(values, kind="stable")
    is_group_start = np.diff(values[order], prepend=-1) != 0
    counts = np.empty(len(values), np.int64)
    counts[order] = get_positions_in_group(is_group_start)
    return counts
