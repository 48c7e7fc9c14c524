"""Validation splits, cross-validation folds and subsamples of a log's events."""

import math

import numpy as np

from longplay.arrays import Events, get_positions_in_group

# A global cutoff time is too coarse if either side gets less than this fraction of its requested size.
_MIN_SPLIT_SIZE_RATIO = 0.25


def split_by_time(events: Events, validation_fraction: float, *, has_timestamps: bool) -> np.ndarray:
    """Returns a mask of approximately the latest `validation_fraction` of `events`. A page is never split.

    All users share one cutoff time. If `has_timestamps` is false, or the timestamps are too coarse for that, each
    user's last events are marked instead: at least the last step, and never the first.
    """
    if not events.row_count:
        return np.zeros(0, bool)
    is_first_event = events.get_first_event_mask()
    page_start_rows = np.arange(events.row_count) - get_positions_in_group(is_first_event | ~events.is_same_page)
    if has_timestamps:
        page_start_times = events.time[page_start_rows]
        cutoff_time = _find_cutoff_time(page_start_times, validation_fraction)
        if cutoff_time is not None:
            return page_start_times >= cutoff_time
    user = np.cumsum(is_first_event) - 1
    user_event_counts = np.bincount(user)[user]
    page_start_offsets = get_positions_in_group(is_first_event)[page_start_rows]
    is_last_page = page_start_rows == page_start_rows[events.get_last_event_mask()][user]
    is_recent = page_start_offsets >= user_event_counts - np.round(validation_fraction * user_event_counts)
    return (is_last_page | is_recent) & (page_start_offsets > 0)


def _find_cutoff_time(times: np.ndarray, validation_fraction: float) -> float | None:
    """Returns the time at which the latest `validation_fraction` of `times` start, or None if they are too coarse."""
    distinct_times, counts = np.unique(times, return_counts=True)
    later_fractions = np.cumsum(counts[::-1])[::-1] / len(times)
    cutoff_index = np.abs(later_fractions - validation_fraction).argmin()
    actual_fraction = later_fractions[cutoff_index]
    has_validation_rows = actual_fraction >= _MIN_SPLIT_SIZE_RATIO * validation_fraction
    has_training_rows = 1 - actual_fraction >= _MIN_SPLIT_SIZE_RATIO * (1 - validation_fraction)
    if has_validation_rows and has_training_rows:
        return distinct_times[cutoff_index]
    return None


def assign_user_folds(events: Events, fold_count: int, seed: int) -> np.ndarray:
    """Returns a fold index below `fold_count` for each of `events`, drawn at random from `seed`.

    All events of a user are in one fold. The folds are balanced in both users and events.
    """
    user = np.cumsum(events.get_first_event_mask()) - 1
    event_counts = np.bincount(user)
    user_count = len(event_counts)
    rng = np.random.default_rng(seed)
    # Stratify by activity: each group of `fold_count` similarly active users has one user in each fold.
    users_by_activity = np.lexsort((rng.random(user_count), -event_counts))
    group_count = math.ceil(user_count / fold_count)
    group_folds = rng.permuted(np.tile(np.arange(fold_count), (group_count, 1)), axis=1)
    user_folds = np.empty(user_count, np.int32)
    user_folds[users_by_activity] = group_folds.ravel()[:user_count]
    return user_folds[user]


def sample_rows_by_user(events: Events, target_row_count: int, seed: int) -> np.ndarray:
    """Returns the indices of about `target_row_count` of `events`: all rows of users drawn at random from `seed`."""
    user_draws = np.random.default_rng(seed).random(events.user.max() + 1)
    event_draws = user_draws[events.user]
    threshold = max(target_row_count / events.row_count, event_draws.min())  # selects at least one user
    return np.flatnonzero(event_draws <= threshold)
