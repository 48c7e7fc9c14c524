"""Prepares logged events and their propensities for off-policy estimation."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import SECONDS_PER_DAY, Events, Impressions, mark_group_starts
from longplay.evaluation.off_policy.estimators import MIN_EFFECTIVE_SAMPLE_SIZE
from longplay.evaluation.pair_keys import pack_pairs

MIN_LOGGED_PROPENSITY_FRACTION = 0.1  # of events. With fewer, all propensities are estimated
MIN_DAILY_EVENTS_PER_ITEM = 20  # on average, for estimating propensities by day


class LoggedFeedback(NamedTuple):
    """The events that policies are evaluated on."""

    events: Events  # with one item numbering for all policies
    impressions: Impressions
    is_visit_complete: Bool[np.ndarray, " n"]  # the event's visit starts and ends within `events`
    has_estimated_propensities: bool
    no_visits_reason: str | None = None  # why visits cannot be evaluated


def get_visit_indices(events: Events) -> Int[np.ndarray, " n"]:
    """Numbers the visits of `events` from 0, including any that started before a user's first event."""
    return np.cumsum(events.is_visit_start | events.get_first_event_mask()) - 1


def group_by_position(events: Events, impressions: Impressions) -> tuple[Int[np.ndarray, " m"], Events, Impressions]:
    """Sorts `events` and `impressions` by request and position, and sums repeated feedback on one slot.

    Returns:
        The original row of each remaining event, those events, and their impressions.
    """
    order = np.lexsort((impressions.position, impressions.request_index))
    impressions = impressions.take(order)
    is_request_start = impressions.is_request_start
    is_kept = is_request_start | mark_group_starts(impressions.position) | mark_group_starts(events.item[order])
    rewards = np.bincount(np.cumsum(is_kept) - 1, events.reward[order]).astype(np.float32)

    # A request starts a visit if its earliest event did, whatever that event's position.
    request_starts = np.flatnonzero(is_request_start)
    earliest_rows = np.minimum.reduceat(order, request_starts)
    is_visit_start = np.zeros(events.row_count, bool)
    is_visit_start[request_starts] = events.is_visit_start[earliest_rows]
    is_same_page = events.is_same_page.any() & ~is_request_start

    rows = order[is_kept]
    grouped_events = events.take(rows)._replace(
        reward=rewards, is_visit_start=is_visit_start[is_kept], is_same_page=is_same_page[is_kept]
    )
    return rows, grouped_events, impressions.take(is_kept)


def _estimate_propensities(events: Events, positions: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Returns the relative frequency of each event's item among the events of the same day and position."""
    days = (events.time // SECONDS_PER_DAY).astype(np.int64)
    item_day_count = len(np.unique(pack_pairs(days, events.item)))
    if events.row_count <= MIN_DAILY_EVENTS_PER_ITEM * item_day_count:
        days = np.zeros_like(days)  # most items would occur once or never in a day, so all days are pooled
    _, strata, stratum_sizes = np.unique(days << 16 | positions, return_inverse=True, return_counts=True)
    _, cells, cell_sizes = np.unique(pack_pairs(strata, events.item), return_inverse=True, return_counts=True)
    return cell_sizes[cells] / stratum_sizes[strata]


def build_logged_feedback(
    events: Events, impressions: Impressions | None, is_visit_complete: Bool[np.ndarray, " n"]
) -> LoggedFeedback:
    """Combines `events`, `impressions` and `is_visit_complete`, and estimates the propensities if few were logged.

    The estimates are item frequencies, so they are biased if the logging policy was personalised.
    """
    if impressions is None:
        row_count = events.row_count
        impressions = Impressions(np.arange(row_count), np.zeros(row_count, np.int16), np.full(row_count, np.nan), True)
    elif np.isfinite(impressions.propensity).mean() >= MIN_LOGGED_PROPENSITY_FRACTION:
        return LoggedFeedback(events, impressions, is_visit_complete, has_estimated_propensities=False)
    propensities = _estimate_propensities(events, impressions.position)
    impressions = impressions._replace(propensity=propensities, is_marginal=True)
    return LoggedFeedback(events, impressions, is_visit_complete, has_estimated_propensities=True)


def get_low_overlap_reason(feedback: LoggedFeedback) -> str | None:
    """Returns why `feedback` supports no estimate for any policy, if that is evident without replaying one."""
    is_request_end = np.roll(feedback.impressions.is_request_start, -1)
    is_rewarded = feedback.events.reward > 0
    if is_rewarded[is_request_end].mean() > 0.98 and is_rewarded.mean() < 0.9:
        return "Every list in the log ends in a response, so those that got none are missing. Log each impression."
    propensities = feedback.impressions.propensity
    propensities = propensities[np.isfinite(propensities)]
    max_sample_size = len(propensities) * propensities.max()
    if max_sample_size >= MIN_EFFECTIVE_SAMPLE_SIZE:
        return None
    return (
        f"No item had over a {propensities.max():.2%} chance of being shown, so the {len(propensities):,} evaluated "
        f"events have an effective sample size of at most {max_sample_size:.0f} for any one policy, and an estimate "
        f"needs {MIN_EFFECTIVE_SAMPLE_SIZE}. Log under a policy that is closer to the evaluated one."
    )
