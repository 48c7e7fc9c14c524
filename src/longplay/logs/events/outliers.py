"""Detects the few timestamps and rewards that are extreme enough to dominate a model."""

import math
import time
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import SECONDS_PER_DAY, Events

REASON_OUTLYING_TIME = "time far beyond the rest"  # a drop reason
SECONDS_PER_YEAR = 365 * SECONDS_PER_DAY
MIN_CALENDAR_SECONDS = 1e8  # March 1973; smaller timestamps are offsets or counters, not dates
MIN_ROWS_FOR_OUTLIERS = 10  # fewer rows do not define a typical value
# The maximum number of outliers among past timestamps: rows or, with `MIN_USERS_FOR_OUTLIERS` users, whole users.
MAX_TIME_OUTLIERS = 3
MIN_USERS_FOR_OUTLIERS = 100
MAX_FUTURE_SECONDS = SECONDS_PER_DAY  # allows for a local time that is parsed as UTC
RATIO_PER_OUTLIER = 3
MAX_OUTLIER_RATIO = 1000
_MAX_TIME_SAMPLE_SIZE = 100_000


def sample_times(times: Float[np.ndarray, " n"]) -> Float[np.ndarray, " sample"]:
    """Returns an evenly spaced sample of `times`, which bounds the cost of a statistic on a large log."""
    step = len(times) // _MAX_TIME_SAMPLE_SIZE + 1
    return times[::step]


def _get_largest_values(values: np.ndarray, count: int) -> np.ndarray:
    """Returns the `count` largest of `values`, in descending order."""
    largest_values = np.partition(values, -count)[-count:]
    return np.sort(largest_values)[::-1]


def _find_future_limit(times: np.ndarray) -> float:
    """Returns the limit for outliers that are in the future, are under half of `times`, and follow a gap over a day."""
    is_future = times > time.time() + MAX_FUTURE_SECONDS
    if not 0 < np.count_nonzero(is_future) < len(times) / 2:
        return math.inf
    sorted_times = np.r_[times[~is_future].max(), np.sort(times[is_future])]
    precedes_gap = np.diff(sorted_times) > SECONDS_PER_DAY
    if not precedes_gap.any():
        return math.inf
    return float(sorted_times[precedes_gap.argmax()])


def _find_past_limit(times: np.ndarray, users: np.ndarray) -> float:
    """Returns the limit for a few rows, or a few users' rows, after a gap longer than the range of all other times."""
    if len(times) < MIN_ROWS_FOR_OUTLIERS:
        return math.inf
    start_time, late_time = np.quantile(sample_times(times), [0.01, 0.85], method="lower")
    if times.max() - late_time <= late_time - start_time:  # no gap can be long enough, so skip the sort
        return math.inf
    latest_rows = np.argsort(-times)[: len(times) // 10 + 1]
    latest_times = times[latest_rows]
    # Candidate i treats the latest `row_counts[i]` rows as outliers.
    row_counts = np.arange(1, len(latest_times))
    is_rare = row_counts <= MAX_TIME_OUTLIERS
    if np.count_nonzero(np.bincount(users)) >= MIN_USERS_FOR_OUTLIERS:
        _, first_rows = np.unique(users[latest_rows], return_index=True)
        user_counts = np.searchsorted(np.sort(first_rows), row_counts)
        is_rare |= user_counts <= MAX_TIME_OUTLIERS
    min_gaps = np.where(row_counts <= len(times) / 1000, 7 * SECONDS_PER_DAY, SECONDS_PER_YEAR)
    min_gaps = np.maximum(min_gaps, latest_times[1:] - start_time)
    gaps = latest_times[:-1] - latest_times[1:]
    is_outlying = is_rare & (gaps > min_gaps)
    if not is_outlying.any():
        return math.inf
    return float(latest_times[1:][is_outlying][-1])


def find_time_limit(times: Float[np.ndarray, " n"], users: Int[np.ndarray, " n"]) -> float:
    """Returns the latest of `times` that is not an outlier, or infinity if there are no outliers.

    Args:
        times: The time of each row, in seconds since 1970.
        users: The user index of each row.
    """
    future_limit = _find_future_limit(times)
    if future_limit == math.inf:
        return _find_past_limit(times, users)
    is_within_limit = times <= future_limit
    return min(future_limit, _find_past_limit(times[is_within_limit], users[is_within_limit]))


def mark_far_future(times: Float[np.ndarray, " n"], known_time: float) -> Bool[np.ndarray, " n"]:
    """Marks the `times` that are over a year after both the current time and `known_time`."""
    return times > max(known_time, time.time()) + SECONDS_PER_YEAR


def find_reward_limit(rewards: Float[np.ndarray, " n"], min_limit: float = 0.0) -> float:
    """Returns the largest non-outlier magnitude in `rewards`, at least `min_limit`, or infinity without outliers.

    The r largest magnitudes, at most 1% of the nonzero ones or else one, are outliers if they exceed the next by a
    factor of min(3r, 1000). A large reward therefore counts in full once it is frequent enough to be estimated.
    """
    if not len(rewards) or max(rewards.max(), -rewards.min()) <= min_limit:
        return math.inf
    magnitudes = np.abs(rewards[rewards != 0])
    if len(magnitudes) < MIN_ROWS_FOR_OUTLIERS:
        return math.inf
    max_outlier_count = max(len(magnitudes) // 100, 1)
    largest_magnitudes = _get_largest_values(magnitudes, max_outlier_count + 1).astype(np.float64)
    largest_magnitudes = np.maximum(largest_magnitudes, min_limit)
    min_ratios = np.minimum(RATIO_PER_OUTLIER * np.arange(1, len(largest_magnitudes)), MAX_OUTLIER_RATIO)
    is_outlying = largest_magnitudes[:-1] > min_ratios * largest_magnitudes[1:]
    if not is_outlying.any():
        return math.inf
    return float(largest_magnitudes[1:][is_outlying][-1])


def describe_outliers(dropped_counts: Mapping[str, int], events: Events, reward_limit: float) -> list[str]:
    """Returns notes on the outlying times in `dropped_counts`, and the rewards of `events` above `reward_limit`."""
    notes = []
    dropped_count = dropped_counts.get(REASON_OUTLYING_TIME)
    if dropped_count:
        last_day = np.datetime64(int(events.time.max() // SECONDS_PER_DAY), "D")
        notes.append(
            f"Rows dated far beyond the rest, which end on {last_day}: {dropped_count:,}. They are dropped, so that "
            "they do not move the model's clock. Correct their times, or keep them with --set outliers=keep."
        )
    if reward_limit < math.inf:
        magnitudes = np.abs(events.reward)
        clipped_count = np.sum(magnitudes > reward_limit)
        notes.append(
            f"Rewards far larger than the rest, up to {magnitudes.max():,.7g}: {clipped_count:,}. "
            f"They are clipped to {reward_limit:,.7g}, so that no single event decides a ranking. "
            "Keep them with --set outliers=keep."
        )
    return notes
