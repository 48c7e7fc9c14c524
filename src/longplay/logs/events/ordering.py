"""Sorts rows into event order, removes duplicates, and marks visit and page boundaries."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from longplay.logs.features.encoders import read_numeric_column
from longplay.logs.ids import MISSING_ID_TOKENS
from longplay.logs.io.table import SourceTable
from longplay.settings import Settings


class RowKeys(NamedTuple):
    """The columns that determine event order and boundaries. A field is None if the log has no such column."""

    user: np.ndarray
    time: np.ndarray
    visit: np.ndarray | None  # from `compute_label_keys`
    request: np.ndarray | None  # from `compute_label_keys`
    position: np.ndarray | None

    def take(self, rows: np.ndarray | slice) -> RowKeys:
        """Returns the keys of `rows`."""
        return RowKeys._make(None if column is None else column[rows] for column in self)


def compute_label_keys(labels: pl.Series) -> np.ndarray:
    """Returns a hash of each of `labels`, or 0 for a missing label. The hashes are valid only within one process."""
    is_missing = labels.is_in([*MISSING_ID_TOKENS, "-1"]).fill_null(True).to_numpy()
    return np.where(is_missing, np.uint64(0), labels.hash().to_numpy())


def read_row_keys(table: SourceTable, roles: Mapping[str, str], user: np.ndarray, time: np.ndarray) -> RowKeys:
    """Combines `user` and `time` with the visit, request and position columns that `roles` names in `table`."""
    visit = None
    request = None
    position = None
    if "visit" in roles:
        visit = compute_label_keys(table.read_labels(roles["visit"]))
    if "request" in roles:
        request = compute_label_keys(table.read_labels(roles["request"]))
    if "position" in roles:
        position = read_numeric_column(table, roles["position"])
    return RowKeys(user, time, visit, request, position)


def _argsort_by_user_and_time(user: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Returns the stable sort order by `user` and then `time`."""
    if len(user) < 10_000:
        return np.lexsort((time, user))
    if (time[1:] >= time[:-1]).all():
        # Most exports are sorted by time, so it suffices to sort (user, row index) pairs packed into 64 bits.
        packed_keys = user.astype(np.int64) << 32
        packed_keys |= np.arange(len(user), dtype=np.uint32)
        packed_keys.sort()
        packed_keys &= 2**32 - 1
        return packed_keys
    frame = pl.DataFrame({"user": user, "time": time})
    order = frame.select(pl.arg_sort_by("user", "time", maintain_order=True))
    return order.to_series().to_numpy().astype(np.intp)


def argsort_unique_rows(
    row_keys: RowKeys, compared_columns: Sequence[np.ndarray | pl.Series], *, has_timestamps: bool
) -> np.ndarray:
    """Returns the row indices sorted by user, time, position within a request, and then file order.

    With `has_timestamps`, a row is omitted if an earlier row equals it in `row_keys` and in all `compared_columns`.
    """
    order = _argsort_by_user_and_time(row_keys.user, row_keys.time)
    if not has_timestamps and row_keys.request is None:
        return order
    sorted_times = row_keys.time[order]
    is_tied = sorted_times[1:] == sorted_times[:-1]
    is_tied[is_tied] = row_keys.user[order[1:][is_tied]] == row_keys.user[order[:-1][is_tied]]
    if not is_tied.any():
        return order
    # Only rows that share a user and a time can be duplicates or need reordering.
    tied_ranks = np.flatnonzero(np.r_[is_tied, False] | np.r_[False, is_tied])
    tied_rows = order[tied_ranks]
    tied_keys = row_keys.take(tied_rows)._asdict()
    frame = pl.DataFrame({name: column for name, column in tied_keys.items() if column is not None})
    key_names = frame.columns
    frame = frame.with_columns(
        pl.Series(f"value {index}", column[tied_rows]) for index, column in enumerate(compared_columns)
    )
    is_kept = pl.struct(pl.all()).is_first_distinct() if has_timestamps else pl.lit(True)
    frame = frame.select(*key_names, is_kept=is_kept).with_row_index("row")
    if row_keys.request is not None or row_keys.position is not None:
        frame = _sort_within_requests(frame, has_timestamps=has_timestamps)
    order[tied_ranks] = np.where(frame["is_kept"].to_numpy(), tied_rows[frame["row"].to_numpy()], -1)
    return order[order >= 0]


def _sort_within_requests(frame: pl.DataFrame, *, has_timestamps: bool) -> pl.DataFrame:
    """Groups the rows of `frame` by request, in order of first occurrence, and sorts each group by position."""
    request_columns = [name for name in ("user", "time", "visit", "request") if name in frame.columns]
    request_start = pl.col("row").min().over(request_columns)
    if not has_timestamps:
        request_start = pl.when(pl.col("request") == 0).then("row").otherwise(request_start)
    if "position" in frame.columns:
        return frame.sort(request_start, "position", "row")
    return frame.sort(request_start, "row")


def mark_boundaries(previous_keys: RowKeys, row_keys: RowKeys, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Returns the masks `is_visit_start` and `is_same_page`.

    Args:
        previous_keys: The keys of the row that precedes each row.
        row_keys: The keys of the rows.
        settings: The source of the visit gap and the surface.
    """
    is_visit_start = row_keys.time - previous_keys.time > settings.visit_gap_minutes * 60
    if row_keys.visit is not None and previous_keys.visit is not None:
        # Idle time applies only where a label is missing.
        has_both_labels = (row_keys.visit > 0) & (previous_keys.visit > 0)
        is_visit_start = np.where(has_both_labels, row_keys.visit != previous_keys.visit, is_visit_start)
    is_visit_start |= row_keys.user != previous_keys.user
    if settings.surface != "page":
        return is_visit_start, np.zeros_like(is_visit_start)
    return is_visit_start, mark_same_request(previous_keys, row_keys) & ~is_visit_start


def mark_same_request(previous_keys: RowKeys, row_keys: RowKeys) -> np.ndarray:
    """Marks the `row_keys` that have the request label of `previous_keys` or, without labels, the same time."""
    if row_keys.request is not None and previous_keys.request is not None:
        return (row_keys.request == previous_keys.request) & (row_keys.request > 0)
    return row_keys.time == previous_keys.time


def get_previous_row_keys(row_keys: RowKeys) -> RowKeys:
    """Returns `row_keys` shifted down by one row. The first row gets user -1, which matches no user."""
    previous_keys = RowKeys._make(
        None if column is None else np.concatenate([column[:1], column[:-1]]) for column in row_keys
    )
    previous_keys.user[:1] = -1
    return previous_keys
