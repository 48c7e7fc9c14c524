"""The integer arrays that represent a log between `logs` and `model`.

Index 0 of users, items, tags and feature codes means "none or unknown".
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

SECONDS_PER_DAY = 86_400.0
LARGE_CATALOGUE_SIZE = 2**16  # a larger catalogue is searched through an index, and ranked in chunks
# The same records hold JAX arrays inside compiled code and NumPy arrays outside it.
type Array = Any
# A `scipy.sparse.csr_array`. Naming that class would load SciPy's submodule, which inference does not need.
type SparseMatrix = Any
# What a log records: a like or a skip, a graded reward, or implicit feedback (only the items that users chose).
FeedbackType = Literal["binary", "real", "choice"]


class Events(NamedTuple):
    """A log's events as columns, sorted by user and then in the order that the user saw them."""

    user: Int[np.ndarray, " n"]
    item: Int[np.ndarray, " n"]
    reward: Float[np.ndarray, " n"]
    time: Float[np.ndarray, " n"]  # float64 seconds since 1970; all 0 in a log without timestamps
    is_visit_start: Bool[np.ndarray, " n"]
    is_same_page: Bool[np.ndarray, " n"]  # on the same page as the previous event; never true on a feed
    context: Int[np.ndarray, "n fields"]

    @property
    def row_count(self) -> int:
        """The number of events."""
        return len(self.user)

    @staticmethod
    def concatenate_rows(chunks: Iterable[Events]) -> Events:
        """Returns the rows of all `chunks`, in order."""
        return Events(*map(np.concatenate, zip(*chunks, strict=True)))

    def take(self, rows: np.ndarray | slice) -> Events:
        """Returns the events that `rows` selects: indices, a mask or a slice."""
        return Events(*(column[rows] for column in self))

    def get_user_ranges(self, users: Int[np.ndarray, " n"]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first row and the event count of each of `users`."""
        users = users.astype(self.user.dtype)  # otherwise NumPy converts the whole log before searching it
        starts = np.searchsorted(self.user, users)
        stops = np.searchsorted(self.user, users, side="right")
        return starts, stops - starts

    def select_users(self, users: Int[np.ndarray, " n"]) -> Events:
        """Returns the events of `users`, with each user renumbered by their index in `users`."""
        starts, counts = self.get_user_ranges(users)
        user_events = self.take(concatenate_ranges(starts, counts))
        renumbered_users = np.repeat(np.arange(len(users), dtype=np.int32), counts)
        return user_events._replace(user=renumbered_users)

    def get_first_event_mask(self) -> Bool[np.ndarray, " n"]:
        """Returns a mask of each user's first event."""
        return mark_group_starts(self.user)

    def get_last_event_mask(self) -> Bool[np.ndarray, " n"]:
        """Returns a mask of each user's last event."""
        return mark_group_starts(self.user[::-1])[::-1]

    def has_coarse_times(self) -> bool:
        """Returns whether every time is a whole minute, as dates are. Events with equal times are then a sequence."""
        return not np.any(self.time % 60)

    def get_page_lengths(self) -> np.ndarray:
        """Returns the number of events in each page. On a feed, each event is a page of its own."""
        return np.diff(np.flatnonzero(~self.is_same_page), append=self.row_count)

    def get_median_step_seconds(self) -> float:
        """Returns the median time between consecutive steps of a visit, or 0 if no visit has two steps."""
        is_next_step = ~self.is_visit_start & ~self.is_same_page
        step_seconds = np.diff(self.time, prepend=0)[is_next_step]
        if not len(step_seconds):
            return 0.0
        return float(np.median(step_seconds))


def merge_histories(earlier: Events, later: Events) -> Events:
    """Returns the events of both, sorted by user, with each user's `earlier` events before their `later` ones."""
    events = Events.concatenate_rows([earlier, later])
    return events.take(np.argsort(events.user, kind="stable"))


class Impressions(NamedTuple):
    """For each event, the request that showed its item, the item's position in the list, and its propensity."""

    request_index: Int[np.ndarray, " n"]  # requests are numbered in the order of their first events
    position: Int[np.ndarray, " n"]  # zero-based
    propensity: Float[np.ndarray, " n"]  # as logged, or NaN
    is_marginal: bool  # whether `propensity` is marginal, rather than conditional on the earlier positions

    @property
    def is_request_start(self) -> Bool[np.ndarray, " n"]:
        """A mask of each request's first event."""
        return mark_group_starts(self.request_index)

    def take(self, rows: np.ndarray) -> Impressions:
        """Returns the impressions that `rows` selects: indices or a mask."""
        return Impressions(self.request_index[rows], self.position[rows], self.propensity[rows], self.is_marginal)


class ItemText(NamedTuple):
    """The encoded text of each item, by item index."""

    word_codes: Int[np.ndarray, "n words"]  # hashed words, as codes from 1
    embeddings: Float[np.ndarray, "n width"]  # each row has norm 1 or 0


class FeatureField(NamedTuple):
    """A feature column with codes 0..cardinality-1. The codes of an ordered field are bins of a number."""

    cardinality: int
    is_ordered: bool


class EventOutcomes(NamedTuple):
    """What followed each event. All rows of a page have the page's outcome."""

    has_left: Bool[np.ndarray, " n"]  # the visit ended after this step
    is_known: Bool[np.ndarray, " n"]  # false where the end of the log, or a cap on visits, censors the outcome
    absence_seconds: Float[np.ndarray, " n"]  # where `has_left`: until the next visit, or until the end of the log
    has_returned: Bool[np.ndarray, " n"]  # where `has_left`: whether the next visit is in the log


def to_epoch_minutes(times: np.ndarray) -> Int[np.ndarray, "..."]:
    """Converts `times`, in seconds since 1970, to whole minutes, clipped so that their differences fit 32 bits."""
    minutes = np.asarray(times) / 60
    return np.clip(minutes, -(2**30) + 1, 2**30 - 1).astype(np.int32)


def mark_group_starts(values: np.ndarray) -> Bool[np.ndarray, " n"]:
    """Returns a mask of the first element of `values`, and of each element that differs from the previous one."""
    is_group_start = np.ones(len(values), bool)
    is_group_start[1:] = values[1:] != values[:-1]
    return is_group_start


def get_positions_in_group(is_group_start: Bool[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Returns each row's zero-based position in its group. `is_group_start` marks each group's first row."""
    rows = np.arange(len(is_group_start))
    group_start_rows = np.maximum.accumulate(np.where(is_group_start, rows, 0))
    return rows - group_start_rows


def concatenate_ranges(starts: Int[np.ndarray, " n"], counts: Int[np.ndarray, " n"]) -> Int[np.ndarray, " total"]:
    """Returns the concatenation of `range(start, start + count)` for each pair from `starts` and `counts`."""
    offsets = starts - np.cumsum(counts) + counts
    return np.repeat(offsets, counts) + np.arange(counts.sum())


def split_sparse_rows(index_pointer: Int[np.ndarray, " rows+1"], chunk_size: int = 2**18) -> list[slice]:
    """Splits the rows of a CSR matrix into consecutive slices.

    Args:
        index_pointer: The matrix's `indptr`.
        chunk_size: The approximate number of stored entries plus rows in a slice.
    """
    row_count = len(index_pointer) - 1
    chunk_indices = (index_pointer[:-1] + np.arange(row_count)) // chunk_size
    starts = np.flatnonzero(mark_group_starts(chunk_indices))
    stops = [*starts[1:], row_count]
    return list(map(slice, starts, stops, strict=False))
