"""Detects bots, from a column that flags them or from their activity."""

import numpy as np

from longplay.arrays import SECONDS_PER_DAY, mark_group_starts
from longplay.logs.events.outliers import MIN_CALENDAR_SECONDS
from longplay.logs.ids import cast_to_text
from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.numbers import parse_numbers

BOT_DETECTION_MIN_USERS = 20  # fewer users do not define typical activity
MAX_BOT_USER_FRACTION = 0.1  # a larger group is a type of user or a property of the tracker
FAST_BOT_MIN_STEPS = 200
FAST_BOT_MAX_GAP_SECONDS = 2.0
FAST_BOT_MIN_SPEED_RATIO = 5  # relative to the median gap of other users
BOT_MIN_EVENT_COUNT = 1000
BOT_MIN_ACTIVITY_RATIO = 30  # relative to the 95th percentile of events per user
BOT_MIN_EVENTS_PER_DAY = 60
_BOT_USER_AGENT_PATTERN = r"(?i)([^u]|[^c]u|^)bot\b|crawler|spider|headless|scrapy|python-requests|^curl/|^wget/"


def mark_flagged_bots(table: SourceTable, column: str) -> np.ndarray:
    """Marks the rows of `table` whose `column`, a boolean flag or a user agent, identifies a bot."""
    sample_numbers, is_non_numeric = parse_numbers(table.frame[column].head(1000))
    if is_non_numeric.any() or np.isnan(sample_numbers).all():
        is_flagged = cast_to_text(table.frame[column]).str.contains(f"{_BOT_USER_AGENT_PATTERN}|^(true|yes|1)$")
        return is_flagged.fill_null(False).to_numpy()
    numbers, _ = parse_numbers(table.frame[column])
    return numbers == 1


def detect_bot_users(user: np.ndarray, time: np.ndarray, *, check_speed: bool) -> np.ndarray:
    """Returns a mask, by user index, of the users who have far more events than the others.

    Args:
        user: The user index of each row, in event order.
        time: The time of each row, in seconds since 1970.
        check_speed: Whether to also mark users whose events follow each other far faster than the others'.
    """
    event_counts = np.bincount(user)
    user_count = np.count_nonzero(event_counts)
    no_bots = np.zeros(len(event_counts), bool)
    if event_counts.max(initial=0) < FAST_BOT_MIN_STEPS or user_count < BOT_DETECTION_MIN_USERS:
        return no_bots
    if time.max() < MIN_CALENDAR_SECONDS or not np.ptp(time):  # event rates require calendar timestamps
        return no_bots
    is_bot = _mark_high_volume_users(user, time, event_counts)
    if check_speed:
        is_bot |= _mark_fast_users(user, time, len(event_counts))
    if is_bot.sum() > MAX_BOT_USER_FRACTION * user_count:
        return no_bots
    return is_bot


def _mark_high_volume_users(user: np.ndarray, time: np.ndarray, event_counts: np.ndarray) -> np.ndarray:
    high_event_count = np.quantile(event_counts[event_counts > 0], 0.95, method="lower")
    is_high_volume = event_counts >= max(BOT_MIN_EVENT_COUNT, BOT_MIN_ACTIVITY_RATIO * high_event_count)
    if is_high_volume.any():  # exempt users whose events are spread over many days
        is_day_start = mark_group_starts(user) | mark_group_starts(time // SECONDS_PER_DAY)
        active_day_counts = np.bincount(user[is_day_start], minlength=len(event_counts))
        is_high_volume &= event_counts >= BOT_MIN_EVENTS_PER_DAY * active_day_counts
    return is_high_volume


def _mark_fast_users(user: np.ndarray, time: np.ndarray, user_index_count: int) -> np.ndarray:
    gaps = np.diff(time)
    is_step = (gaps > 0) & (user[1:] == user[:-1])
    step_users = user[1:][is_step]
    gaps = gaps[is_step]
    step_counts = np.bincount(step_users, minlength=user_index_count)

    def has_majority_within(max_gap_seconds: float) -> np.ndarray:
        short_gap_counts = np.bincount(step_users[gaps <= max_gap_seconds], minlength=user_index_count)
        return 2 * short_gap_counts > step_counts

    is_fast = (step_counts >= FAST_BOT_MIN_STEPS) & has_majority_within(FAST_BOT_MAX_GAP_SECONDS)
    if not is_fast.any() or is_fast[step_users].all():
        return np.zeros(user_index_count, bool)
    typical_gap_seconds = float(np.median(gaps[~is_fast[step_users]]))
    return is_fast & has_majority_within(typical_gap_seconds / FAST_BOT_MIN_SPEED_RATIO)
