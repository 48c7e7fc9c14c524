"""Matches new rows to the log's rows that they duplicate, and anonymous rows to later logins."""

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from longplay.arrays import get_positions_in_group, mark_group_starts
from longplay.logs.incremental.row_table import RowTable

# The fraction of a log's rows that a file without timestamps must repeat to count as containing the log.
MIN_REPEATED_FRACTION = 0.9


def resolve_logins(rows: RowTable) -> Int[np.ndarray, " rows"]:
    """Returns the user of each of `rows`. An anonymous row gets the only user who logged in on its visit or device."""
    if rows.is_anonymous is None:
        return rows.user
    label_columns = rows.get_present_columns("visit", "device")
    frame = pl.DataFrame(label_columns | {"user": np.where(rows.is_anonymous, 0, rows.user)})
    identified_users = pl.col("user").filter(pl.col("user") > 0)
    unique_user = pl.when(identified_users.min() == identified_users.max()).then(identified_users.min()).otherwise(0)
    for role in label_columns:
        # Some trackers' visit ids are unique only within a device.
        group_columns = list(label_columns) if role == "visit" else [role]
        is_unresolved = (pl.col("user") == 0) & (pl.col(role) > 0)
        frame = frame.with_columns(user=pl.when(is_unresolved).then(unique_user.over(group_columns)).otherwise("user"))
    resolved_users = frame["user"].to_numpy()
    return np.where(resolved_users > 0, resolved_users, rows.user).astype(np.int32)


def _build_key_frame(rows: RowTable, index_name: str) -> pl.DataFrame:
    """Returns the columns that identify each of `rows`, with the row index in a column `index_name`."""
    columns = rows.get_present_columns("user", "item", "time", "event_type", "request", "position")
    if rows.request is not None:  # a request label that was derived from the time counts as missing
        columns["request"] = np.where(rows.request == rows.time.view(np.uint64), np.uint64(0), rows.request)
    columns[index_name] = np.arange(rows.row_count)
    return pl.DataFrame(columns)


def _match_by_time(old_keys: pl.DataFrame, new_keys: pl.DataFrame) -> pl.DataFrame:
    overlapping_keys = old_keys.filter(pl.col("time") >= new_keys["time"].min())
    pairs = overlapping_keys.join(new_keys, ["user", "item", "time"])
    for name in {"event_type", "request"} & set(old_keys.columns):
        old_value = pl.col(name)
        new_value = pl.col(f"{name}_right")
        pairs = pairs.filter((old_value == new_value) | (old_value == 0) | (new_value == 0))
    if "position" in old_keys.columns:
        pairs = pairs.filter((pl.col("position") - pl.col("position_right")).fill_nan(0) == 0)
    return pairs.select("old", "new")


def _match_by_request(old_keys: pl.DataFrame, new_keys: pl.DataFrame) -> pl.DataFrame:
    """Ignores the time, because in a server's export a late click replaces its impression and has a later time."""
    labelled_keys = new_keys.filter(pl.col("request") > 0)
    return old_keys.join(labelled_keys, ["user", "item", "request"]).select("old", "new")


def _match_by_occurrence(old_keys: pl.DataFrame, new_keys: pl.DataFrame) -> pl.DataFrame:
    """Pairs the k-th old row of each user and item with the k-th new row."""
    occurrence = pl.int_range(pl.len()).over("user", "item").alias("occurrence")
    pairs = old_keys.with_columns(occurrence).join(new_keys.with_columns(occurrence), ["user", "item", "occurrence"])
    return pairs.select("old", "new")


def _match_by_prefix(old_rows: RowTable, new_rows: RowTable) -> pl.DataFrame:
    """Pairs rows without timestamps if each user's `new_rows` start with their `old_rows`. Otherwise pairs none."""
    old_order = np.argsort(old_rows.user, kind="stable")
    new_order = np.argsort(new_rows.user, kind="stable")
    new_users = new_rows.user[new_order]
    old_starts, old_counts = old_rows.take(old_order).to_events().get_user_ranges(new_users)
    is_user_start = mark_group_starts(new_users)
    offsets = get_positions_in_group(is_user_start)
    is_in_prefix = offsets < old_counts
    old_indices = old_order[(old_starts + offsets)[is_in_prefix]]
    new_indices = new_order[is_in_prefix]
    pair_count = len(new_indices)
    same_item_count = np.sum(old_rows.item[old_indices] == new_rows.item[new_indices])
    covers_old_rows = pair_count >= MIN_REPEATED_FRACTION * old_counts[is_user_start].sum()
    has_same_items = same_item_count >= MIN_REPEATED_FRACTION * pair_count
    pairs = pl.DataFrame({"old": old_indices, "new": new_indices})
    return pairs if covers_old_rows and has_same_items else pairs.clear()


def match_duplicate_rows(
    old_rows: RowTable,
    new_rows: RowTable,
    is_appended: Bool[np.ndarray, " old_rows"],
    *,
    has_timestamps: bool,
    is_server_export: bool,
) -> pl.DataFrame:
    """Returns the pairs of row indices, in columns "old" and "new", that represent the same event.

    Args:
        old_rows: The log's rows.
        new_rows: The new file's rows.
        is_appended: Marks the `old_rows` that were appended after the log's first read.
        has_timestamps: Whether the log has a time column.
        is_server_export: Whether a server wrote `new_rows`.
    """
    old_keys = _build_key_frame(old_rows, "old")
    new_keys = _build_key_frame(new_rows, "new")
    # Only within a coarse time, such as a date, does the position tell two events of one item apart.
    if is_server_export or not old_rows.to_events().has_coarse_times():
        old_keys = old_keys.drop("position", strict=False)
    if not has_timestamps:
        if is_server_export:
            return _match_by_occurrence(old_keys.filter(is_appended), new_keys)
        pairs = _match_by_prefix(old_rows, new_rows)
        if not pairs.is_empty():
            return pairs
        # The file may contain the log in another order.
        pairs = _match_by_occurrence(old_keys, new_keys)
        return pairs if pairs.height >= MIN_REPEATED_FRACTION * old_rows.row_count else pairs.clear()
    if not is_server_export or old_rows.request is None:
        return _match_by_time(old_keys, new_keys)
    # The caller's log may use different labels than the server for the same requests.
    time_pairs = _match_by_time(old_keys.drop("request"), new_keys.drop("request"))
    return pl.concat([time_pairs, _match_by_request(old_keys, new_keys)])


def replace_duplicate_rows(rows: RowTable, old_count: int, pairs: pl.DataFrame) -> RowTable:
    """Returns `rows` with each old row in `pairs` replaced by its new row, which inherits its order and event index.

    Args:
        rows: The old rows, followed by the new rows.
        old_count: The number of old rows.
        pairs: The result of `match_duplicate_rows`.
    """
    if pairs.is_empty():
        return rows
    old_indices = pairs["old"].to_numpy()
    new_indices = pairs["new"].to_numpy() + old_count
    ranks = np.arange(rows.row_count)
    np.minimum.at(ranks, new_indices, old_indices)
    event_index = rows.event_index.copy()
    np.maximum.at(event_index, new_indices, event_index[old_indices])
    kept_rows = np.delete(np.arange(rows.row_count), old_indices)
    kept_rows = kept_rows[np.argsort(ranks[kept_rows], kind="stable")]
    return rows._replace(event_index=event_index).take(kept_rows)
