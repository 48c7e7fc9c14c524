"""The transition of the item state: an index of events, which gives any item's counters at any time.

Training, `predict`, `recommend`, evaluation, simulation and the server all get their `ItemStates` from `ItemTimeline`.
It counts only the events that are strictly before the requested time, in whatever order they were added.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import LARGE_CATALOGUE_SIZE, Events, FeedbackType, mark_group_starts
from longplay.state.item_states import WINDOW_SECONDS, ItemStates
from longplay.state.types import Catalogue

SEGMENT_SIZE_RATIO = 8  # a segment is merged into its predecessor unless that is this many times as large
MIN_TIME_BUCKET_SIZE = 256  # requests
MAX_TIME_BUCKET_COUNT = 16


class _Increments(NamedTuple):
    """What each event adds to its item's counters. A retraction has the negated values of the original event."""

    times: Float[np.ndarray, " n"]
    items: Int[np.ndarray, " n"]
    event_counts: Int[np.ndarray, " n"]
    like_counts: Int[np.ndarray, " n"]
    rewards: Float[np.ndarray, " n"]


class _Counters(NamedTuple):
    """The counters of some items, which are summed over the segments."""

    totals: Float[np.ndarray, "3 n windows"]  # events, likes and reward
    first_times: Float[np.ndarray, " n"]  # infinity for an item without events
    latest_times: Float[np.ndarray, " n"]  # negative infinity for such an item


class _Segment:
    """An immutable index of non-empty `increments`, sorted by item and time, with prefix sums."""

    def __init__(self, increments: _Increments) -> None:
        self.distinct_times, time_ranks = np.unique(increments.times, return_inverse=True)
        keys = (increments.items.astype(np.int64) << 32) | time_ranks
        order = np.argsort(keys)
        self.keys = keys[order]
        self.prefix_sums = []
        for column in increments[2:]:
            self.prefix_sums.append(np.cumulative_sum(column[order], dtype=column.dtype, include_initial=True))
        sorted_items = increments.items[order]
        self.distinct_items = sorted_items[mark_group_starts(sorted_items)]

    def __len__(self) -> int:
        return len(self.keys)

    def _get_times(self, rows: Int[np.ndarray, " n"] | slice) -> Float[np.ndarray, " n"]:
        return self.distinct_times[self.keys[rows] & 0xFFFF_FFFF]

    def get_increments(self) -> _Increments:
        """Returns the increments that the segment was built from, in another order."""
        items = (self.keys >> 32).astype(np.int32)
        return _Increments(self._get_times(slice(None)), items, *map(np.diff, self.prefix_sums))

    def get_latest_times(self, times: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        """Returns the time of the latest event strictly before each of `times`, or negative infinity."""
        ranks = np.searchsorted(self.distinct_times, times)
        return np.where(ranks > 0, self.distinct_times[ranks - 1], -np.inf)

    def count_events(self, items: Int[np.ndarray, " n"], end_times: Float[np.ndarray, " #n"]) -> _Counters:
        """Returns the counters of `items` in the windows that end at `end_times`, inclusive."""
        item_keys = items.astype(np.int64) << 32
        window_starts = np.nan_to_num(end_times, neginf=np.finfo(float).min) - WINDOW_SECONDS[:, None]
        start_rows = np.searchsorted(
            self.keys, item_keys | np.searchsorted(self.distinct_times, window_starts, "right")
        )
        stop_rows = np.searchsorted(self.keys, item_keys | np.searchsorted(self.distinct_times, end_times, "right"))
        totals = np.stack([(sums[stop_rows] - sums[start_rows]).T for sums in self.prefix_sums], dtype=np.float32)
        first_rows = start_rows[-1]  # the last window is unbounded
        has_events = stop_rows > first_rows
        first_times = np.where(has_events, self._get_times(first_rows.clip(max=len(self) - 1)), np.inf)
        latest_times = np.where(has_events, self._get_times(stop_rows - 1), -np.inf)
        return _Counters(totals, first_times, latest_times)


class ItemTimeline(NamedTuple):
    """An immutable index of events by item and time. Adding events costs time in proportion to their number.

    Attributes:
        segments: The indexed events, in descending order of size.
        like_threshold: A logged reward above this is a like.
        reward_scale: The divisor of logged rewards.
        is_likes_only: Whether other events are ignored, as a model of implicit feedback was trained without them.
        mean_reward: `ItemStates.mean_reward`.
    """

    segments: tuple[_Segment, ...]
    like_threshold: float
    reward_scale: float
    is_likes_only: bool
    mean_reward: float

    @classmethod
    def from_events(cls, catalogue: Catalogue, events: Events, feedback_type: FeedbackType) -> ItemTimeline:
        """Indexes the training `events` of a model with `catalogue` and `feedback_type`."""
        empty = cls((), float(catalogue.like_threshold), float(catalogue.reward_scale), feedback_type == "choice", 0)
        rewards = events.reward[empty._mark_counted_rewards(events.reward)]
        mean_reward = rewards.sum(dtype=float) / max(len(rewards), 1) / empty.reward_scale
        return empty._replace(mean_reward=mean_reward).add_events(events.time, events.item, events.reward)

    def _mark_counted_rewards(self, rewards: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        return (rewards > self.like_threshold) | (not self.is_likes_only)

    def add_events(
        self,
        times: Float[np.ndarray, " n"],
        items: Int[np.ndarray, " n"],
        rewards: Float[np.ndarray, " n"],
        *,
        is_retraction: bool = False,
    ) -> ItemTimeline:
        """Returns the timeline with more events. Events on item 0, the unknown item, are ignored.

        Args:
            times: In seconds since 1970, in any order.
            items: The item indices.
            rewards: The logged rewards.
            is_retraction: Whether to subtract these events, which were added earlier, from the counts and sums.
        """
        is_counted = (items > 0) & self._mark_counted_rewards(rewards)
        if not is_counted.any():
            return self
        rewards = rewards[is_counted]
        signs = np.full(len(rewards), -1 if is_retraction else 1, np.int32)
        increments = _Increments(
            times=times[is_counted],
            items=items[is_counted],
            event_counts=signs,
            like_counts=signs * (rewards > self.like_threshold),
            rewards=signs * rewards.astype(float) / self.reward_scale,
        )
        segments = list(self.segments)
        # The first segment is the training log, which can be too large to merge while a request waits.
        while len(segments) > 1 and len(segments[-1]) < SEGMENT_SIZE_RATIO * len(increments.times):
            increments = _Increments(*map(np.append, segments.pop().get_increments(), increments, strict=True))
        return self._replace(segments=(*segments, _Segment(increments)))

    def get_latest_times(self, times: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        """Returns the time of the latest event strictly before each of `times`, or negative infinity.

        Two times with the same result have the same item states.
        """
        latest_times = np.full(np.shape(times), -np.inf)
        for segment in self.segments:
            latest_times = np.maximum(latest_times, segment.get_latest_times(times))
        return latest_times

    def compute_row_states(self, items: Int[np.ndarray, " n"], times: Float[np.ndarray, " n"]) -> ItemStates:
        """Returns a NumPy row for each of `items`, from the events strictly before its element of `times`."""
        order = np.lexsort((times, items))  # sorted queries make the binary searches several times as fast
        end_times = np.empty(len(items))
        end_times[order] = self.get_latest_times(times[order])
        counters = _create_empty_counters(len(items))
        for segment in self.segments:
            _add_counters(counters, order, segment.count_events(items[order], end_times[order]))
        return self._build_states(counters, end_times)

    def compute_catalogue_states(self, item_count: int, time: float = np.inf) -> ItemStates:
        """Returns the JAX states of items 0 to `item_count - 1`, from the events strictly before `time`."""
        end_times = self.get_latest_times(np.array([time]))
        counters = _create_empty_counters(item_count)
        for segment in self.segments:
            items = segment.distinct_items[segment.distinct_items < item_count]
            _add_counters(counters, items, segment.count_events(items, end_times))
        return jax.device_put(self._build_states(counters, end_times))

    def _build_states(self, counters: _Counters, end_times: Float[np.ndarray, " #n"]) -> ItemStates:
        event_times = np.stack([counters.first_times, counters.latest_times], axis=1)
        elapsed_seconds = np.zeros(event_times.shape, np.float32)
        np.subtract(end_times[:, None], event_times, out=elapsed_seconds, where=np.isfinite(event_times))
        event_counts, like_counts, reward_sums = counters.totals
        return ItemStates(event_counts, like_counts, reward_sums, elapsed_seconds, np.float32(self.mean_reward))


def split_into_time_buckets(times: Float[np.ndarray, " n"], item_count: int) -> list[Int[np.ndarray, " rows"]]:
    """Partitions the indices of `times` into consecutive periods, each in time order.

    A request that ranks all `item_count` items cannot afford states of its own. The requests of a bucket share those
    at its first time, which contain no event that any of them must not see.
    """
    max_bucket_count = MAX_TIME_BUCKET_COUNT if item_count <= LARGE_CATALOGUE_SIZE else 1
    bucket_count = np.clip(len(times) // MIN_TIME_BUCKET_SIZE, 1, max_bucket_count)
    bucket_size = -(-len(times) // (bucket_count * MIN_TIME_BUCKET_SIZE)) * MIN_TIME_BUCKET_SIZE  # whole batches
    return np.split(np.argsort(times, kind="stable"), np.arange(bucket_size, len(times), bucket_size))


def _create_empty_counters(row_count: int) -> _Counters:
    totals = np.zeros((3, row_count, len(WINDOW_SECONDS)), np.float32)
    return _Counters(totals, np.full(row_count, np.inf), np.full(row_count, -np.inf))


def _add_counters(counters: _Counters, rows: Int[np.ndarray, " n"], increments: _Counters) -> None:
    """Adds `increments` to the distinct `rows` of `counters`, in place."""
    counters.totals[:, rows] += increments.totals
    counters.first_times[rows] = np.minimum(counters.first_times[rows], increments.first_times)
    counters.latest_times[rows] = np.maximum(counters.latest_times[rows], increments.latest_times)
