"""Computes the outcome of each event: whether the user left after it, and when they returned."""

import numpy as np
from jaxtyping import Int

from longplay.arrays import EventOutcomes, Events, get_positions_in_group

MIN_CAPPED_VISITS = 30
MIN_CAP_STEPS = 3
MIN_CAP_LEAVE_RATE = 0.95  # below 1, because a quick return can join two capped visits
MAX_LEAVE_RATE_BEFORE_CAP = 0.5


def compute_visit_outcomes(events: Events, *, end_time: float | None, gap_seconds: float) -> EventOutcomes:
    """Returns the outcome of the step of each of `events`.

    A user's last visit may still be in progress if its last event is within `gap_seconds` of `end_time`. Every step
    that close to `end_time` is censored, because otherwise all the known outcomes there would be stays.

    Args:
        events: The events, sorted by user and time.
        end_time: The end of observation, in seconds since 1970. If None, as without timestamps, every visit has ended.
        gap_seconds: The idle time that ends a visit, in seconds.
    """
    is_last_event = events.get_last_event_mask()
    has_returned = np.roll(events.is_visit_start, -1) & ~is_last_event
    if end_time is None:
        seconds_to_end = np.zeros(events.row_count)
        is_known = np.ones(events.row_count, bool)
    else:
        seconds_to_end = end_time - events.time
        is_known = seconds_to_end > gap_seconds
    has_left = has_returned | (is_last_event & is_known)
    seconds_to_next_event = np.roll(events.time, -1) - events.time
    absence_seconds = np.where(has_returned, seconds_to_next_event, seconds_to_end)
    absence_seconds = np.where(has_left, absence_seconds, 0.0)
    # Every row of a page gets the outcome of the page's last row.
    is_page_end = is_last_event | ~np.roll(events.is_same_page, -1)
    page_indices = np.cumsum(is_page_end) - is_page_end
    end_rows = np.flatnonzero(is_page_end)[page_indices]
    return EventOutcomes(has_left[end_rows], is_known[end_rows], absence_seconds[end_rows], has_returned[end_rows])


def _count_visit_steps(events: Events) -> Int[np.ndarray, " n"]:
    """Returns the step of each of `events` in its visit, counted from 1."""
    is_step_start = ~events.is_same_page
    is_visit_start = events.is_visit_start | events.get_first_event_mask()
    return get_positions_in_group(is_visit_start[is_step_start])[np.cumsum(is_step_start) - 1] + 1


def censor_capped_visits(events: Events, outcomes: EventOutcomes) -> tuple[EventOutcomes, int | None]:
    """Finds a step after which nearly all visits of `events` end at once, as when an export or a list cuts them.

    Returns:
        `outcomes` with that step censored, and the number of steps up to it. Without such a cap, the number is None.
    """
    steps = _count_visit_steps(events)
    is_counted = outcomes.is_known & ~events.is_same_page
    visit_counts = np.bincount(steps, is_counted)
    leave_rates = np.bincount(steps, is_counted & outcomes.has_left) / visit_counts.clip(1)
    is_cap = (visit_counts >= MIN_CAPPED_VISITS) & (leave_rates >= MIN_CAP_LEAVE_RATE)
    is_cap &= np.roll(leave_rates, 1) <= MAX_LEAVE_RATE_BEFORE_CAP
    is_cap[:MIN_CAP_STEPS] = False
    if not is_cap.any():
        return outcomes, None
    step_cap = int(is_cap.argmax())
    return outcomes._replace(is_known=outcomes.is_known & (steps % step_cap > 0)), step_cap
