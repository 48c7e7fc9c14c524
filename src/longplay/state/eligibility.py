"""Which items a user may be shown. It is computed outside compiled code, from the full history and not the state."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Events, concatenate_ranges, mark_group_starts

# The eligibility levels, in ascending order. Multiplying a level by a false mask gives `EXCLUDED`.
EXCLUDED = 0
COOLDOWN = 1  # recently skipped, and shown only to fill a list that would otherwise be short
ELIGIBLE = 2

MIN_REPEAT_LIKE_FRACTION = 0.15  # of all likes
MIN_REPEAT_LIKE_RATE_RATIO = 0.8  # to the overall like rate
# The bounds for skipped items are lower, because a head can learn to rank such items lower without a cooldown.
MIN_REIMPRESSION_LIKE_FRACTION = 0.05
MIN_REIMPRESSION_LIKE_RATE_RATIO = 1 / 3


class EligibilityRules(NamedTuple):
    """The rules that assign each item an eligibility level in a request."""

    allows_repeats: bool  # whether a consumed item may be shown again
    cooldown_seconds: float  # the time until a skipped item is eligible again
    like_threshold: float  # an event with a higher reward consumes its item, and any other is a skip
    availability_periods: Float[np.ndarray, "items 2"]  # start (inclusive) and end (exclusive), in seconds since 1970

    def get_history_eligibility(
        self,
        events: Events,
        history_starts: Int[np.ndarray, " requests"],
        history_lengths: Int[np.ndarray, " requests"],
        request_times: np.ndarray,
        candidates: Int[np.ndarray, "#requests candidates"] | None = None,
    ) -> Int[np.ndarray, "requests candidates"]:
        """Returns each item's eligibility level in each request, from the users' histories alone.

        Args:
            events: The events that contain the histories.
            history_starts: For each request, the row of its user's first event.
            history_lengths: For each request, the number of its user's events.
            request_times: The time of each request, in seconds since 1970.
            candidates: The items to evaluate, in one ascending row for all requests or in one for each. The history
                applies only to the first occurrence of a repeated item. By default all items are evaluated.
        """
        request_count = len(history_starts)
        column_count = len(self.availability_periods) if candidates is None else candidates.shape[1]
        eligibility = np.full((request_count, column_count), ELIGIBLE, np.int8)

        # These three arrays have one element for each event of each request's history.
        requests = np.repeat(np.arange(request_count), history_lengths)
        event_rows = concatenate_ranges(history_starts, history_lengths)
        columns = events.item[event_rows]
        if candidates is not None:
            columns, is_candidate = _find_candidate_columns(candidates, requests, columns)
            requests = requests[is_candidate]
            event_rows = event_rows[is_candidate]
            columns = columns[is_candidate]

        is_consumed = events.reward[event_rows] > self.like_threshold
        is_recent = request_times[requests] - events.time[event_rows] < self.cooldown_seconds
        is_in_cooldown = ~is_consumed & is_recent
        eligibility[requests[is_in_cooldown], columns[is_in_cooldown]] = COOLDOWN
        eligibility[requests[is_consumed], columns[is_consumed]] = ELIGIBLE if self.allows_repeats else EXCLUDED
        # Item 0 is the unknown item.
        if candidates is None:
            eligibility[:, 0] = EXCLUDED
        else:
            eligibility *= candidates > 0
        return eligibility

    def get_eligibility(
        self,
        events: Events,
        history_starts: Int[np.ndarray, " requests"],
        history_lengths: Int[np.ndarray, " requests"],
        request_times: np.ndarray,
        candidates: Int[np.ndarray, "#requests candidates"] | None = None,
        availability_time: float | None = None,
    ) -> Int[np.ndarray, "requests candidates"]:
        """Returns `get_history_eligibility` of the same arguments, with the unavailable items excluded.

        Availability is checked at `availability_time`, in seconds since 1970, or by default at `request_times`.
        """
        eligibility = self.get_history_eligibility(events, history_starts, history_lengths, request_times, candidates)
        times = request_times if availability_time is None else np.array([availability_time])
        if not len(times):
            return eligibility
        periods = (
            self.availability_periods[None] if candidates is None else self.availability_periods.take(candidates, 0)
        )
        start_times = periods[..., 0]
        end_times = periods[..., 1]
        # Usually few items are unavailable at any of the times, so only their columns are compared with each time.
        is_restricted = (start_times > times.min()) | (end_times <= times.max())
        columns = np.flatnonzero(is_restricted.any(0))
        if len(columns):
            is_available = (start_times[:, columns] <= times[:, None]) & (times[:, None] < end_times[:, columns])
            eligibility[:, columns] *= is_available
        return eligibility


def _find_candidate_columns(
    candidates: Int[np.ndarray, "#requests candidates"], requests: Int[np.ndarray, " n"], items: Int[np.ndarray, " n"]
) -> tuple[Int[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """Returns the column of each of `items` in its request's row of `candidates`, and whether it occurs there."""
    row_count, column_count = candidates.shape
    # A 64-bit key packs the row and the item, so that one binary search covers all rows.
    candidate_keys = ((np.arange(row_count)[:, None] << 32) | candidates).ravel()
    query_keys = ((requests % row_count) << 32) | items
    key_indices = np.searchsorted(candidate_keys, query_keys).clip(max=len(candidate_keys) - 1)
    return key_indices % column_count, candidate_keys[key_indices] == query_keys


def build_eligibility_mask(
    eligibility: Int[np.ndarray, "requests candidates"], min_item_count: int
) -> Bool[np.ndarray, "requests candidates"]:
    """Masks the items whose `eligibility` is `ELIGIBLE`, and `COOLDOWN` too in a row with under `min_item_count`."""
    eligible_counts = (eligibility == ELIGIBLE).sum(1, keepdims=True)
    min_levels = np.where(eligible_counts >= min_item_count, ELIGIBLE, COOLDOWN)
    return eligibility >= min_levels


def _count_earlier_pair_events(events: Events, is_counted: Bool[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Returns, for each of `events`, the number of earlier ones with `is_counted` and the same user and item."""
    pair_keys = (events.user.astype(np.int64) << 32) | events.item
    order = np.argsort(pair_keys, kind="stable")
    earlier_counts = np.cumsum(is_counted[order]) - is_counted[order]
    counts_at_pair_start = np.maximum.accumulate(earlier_counts * mark_group_starts(pair_keys[order]))
    pair_counts = np.empty(len(order), int)
    pair_counts[order] = earlier_counts - counts_at_pair_start
    return pair_counts


def _is_rewarding_subset(
    mask: Bool[np.ndarray, " n"], is_liked: Bool[np.ndarray, " n"], min_like_fraction: float, min_rate_ratio: float
) -> bool:
    if is_liked[mask].sum() < max(min_like_fraction * is_liked.sum(), 1):
        return False
    return bool(is_liked[mask].mean() >= min_rate_ratio * is_liked.mean())


def has_rewarding_repeats(events: Events, is_liked: Bool[np.ndarray, " n"]) -> bool:
    """Returns whether repeats earn a substantial fraction of the likes, at nearly the overall like rate or above.

    A repeat is one of `events` whose user has liked its item before. `is_liked` marks the likes.
    """
    is_repeat = _count_earlier_pair_events(events, is_liked) > 0
    return _is_rewarding_subset(is_repeat, is_liked, MIN_REPEAT_LIKE_FRACTION, MIN_REPEAT_LIKE_RATE_RATIO)


def has_rewarding_reimpressions(events: Events, is_liked: Bool[np.ndarray, " n"]) -> bool:
    """Returns whether items that their user had only skipped earn a substantial fraction of the likes of `events`.

    That is so on a front page, where most skipped items were not noticed. `is_liked` marks the likes.
    """
    if is_liked.all():
        return False
    was_skipped = _count_earlier_pair_events(events, ~is_liked) > 0
    was_liked = _count_earlier_pair_events(events, is_liked) > 0
    is_reimpression = was_skipped & ~was_liked
    return _is_rewarding_subset(
        is_reimpression, is_liked, MIN_REIMPRESSION_LIKE_FRACTION, MIN_REIMPRESSION_LIKE_RATE_RATIO
    )
