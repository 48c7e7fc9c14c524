"""Infers a log's feedback type, and which kinds of training and evaluation the log supports."""

from collections.abc import Container, Mapping
from typing import Protocol

import numpy as np

from longplay.arrays import SECONDS_PER_DAY, Events, FeedbackType, Impressions
from longplay.logs.events.outcomes import compute_visit_outcomes
from longplay.logs.events.outliers import MIN_CALENDAR_SECONDS, sample_times
from longplay.logs.parsing.rewards import RewardRule
from longplay.report.types import Capability
from longplay.settings import MIN_RETURN_VISIT_COUNT, Settings

MIN_TRAINING_EVENTS = 5
MIN_FINISHED_VISITS = 200
MIN_USERS_FOR_VISITS = 32
MAX_IDLE_GAP_FRACTION = 0.75
MAX_SINGLE_STEP_VISIT_FRACTION = 0.95
MAX_IMPLICIT_SKIP_FRACTION = 0.01  # a smaller fraction of skips is noise in a log of implicit feedback
MAX_CONTINUOUS_SKIP_FRACTION = 0.05  # below this, a continuous reward is thresholded at its median
MAX_DISCRETE_REWARD_VALUES = 20
POSITIVES_ONLY_MESSAGE = (
    "The log holds positives alone: it says what users chose, not what showing an item causes. "
    "Log the items that were shown and skipped too."
)
_UTC_OFFSET_STEP_SECONDS = 900  # every time zone's offset is a multiple of 15 minutes


class HasRewardRule(Protocol):
    """The attribute of `ParserState` that this module reads."""

    @property
    def reward_rule(self) -> RewardRule: ...


class LogView(Protocol):
    """The attributes of `Log` that this module reads. `Log.summary` calls this module, so it cannot import `Log`."""

    @property
    def settings(self) -> Settings: ...

    @property
    def columns(self) -> Mapping[str, str | tuple[str, ...]]: ...

    @property
    def events(self) -> Events: ...

    @property
    def end_time(self) -> float: ...

    @property
    def has_timestamps(self) -> bool: ...

    @property
    def impressions(self) -> Impressions | None: ...

    @property
    def parser_state(self) -> HasRewardRule: ...


def _compute_root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=float))))


def infer_feedback_type(rewards: np.ndarray, rows: str = "auto") -> tuple[FeedbackType, float, float]:
    """Infers the type of feedback from the distribution of `rewards`.

    Args:
        rewards: The reward of each event.
        rows: The `rows` setting: "chosen", "shown" or "auto".

    Returns:
        The feedback type, the reward above which an event is a positive, and the scale of the rewards.
    """
    distinct_rewards = np.unique(rewards)
    skip_fraction = np.mean(rewards <= 0)
    scale = _compute_root_mean_square(rewards)
    is_discrete = len(distinct_rewards) <= MAX_DISCRETE_REWARD_VALUES
    if rows == "chosen" or (rows == "auto" and skip_fraction < MAX_IMPLICIT_SKIP_FRACTION and is_discrete):
        if skip_fraction < 1:
            scale = _compute_root_mean_square(rewards[rewards > 0])
        return "choice", 0.0, scale
    if len(distinct_rewards) == 2 and distinct_rewards[0] == 0:
        return "binary", 0.0, float(distinct_rewards[1])
    is_graded = not is_discrete or (rows == "shown" and len(distinct_rewards) > 1)
    if is_graded and skip_fraction < MAX_CONTINUOUS_SKIP_FRACTION:
        # A measure such as watch time is never exactly zero, so its lower half represents the skips.
        return "real", float(min(np.median(rewards), distinct_rewards[-2])), scale
    if skip_fraction:
        return "real", 0.0, scale
    return "choice", 0.0, scale


def infer_log_feedback_type(log: LogView) -> tuple[FeedbackType, float, float]:
    """Returns the result of `infer_feedback_type` for the rewards, settings and reward rule of `log`."""
    rows = log.settings.rows
    if rows == "auto" and log.parser_state.reward_rule.is_implicit:
        rows = "chosen"
    return infer_feedback_type(log.events.reward, rows)


def has_date_only_times(log: LogView) -> bool:
    """Returns whether the timestamps of `log` are dates without a time of day, in any single time zone."""
    if not log.has_timestamps:
        return False
    times = sample_times(log.events.time)
    times_of_day = np.unique(times % SECONDS_PER_DAY)
    if len(times_of_day) > 2 or (times % _UTC_OFFSET_STEP_SECONDS).any():
        return False
    return times.max() > MIN_CALENDAR_SECONDS


def get_invalid_visits_reason(events: Events, roles: Container[str]) -> str | None:
    """Returns why the visits in `events` are not real visits, or None. `roles` are the log's column roles."""
    follows_idle_gap = events.is_visit_start[~events.is_same_page & ~events.get_first_event_mask()]
    if "visit" not in roles and len(follows_idle_gap) and follows_idle_gap.mean() > MAX_IDLE_GAP_FRACTION:
        return (
            f"{follows_idle_gap.mean():.0%} of the gaps between a user's events are longer than a visit's, as in a log "
            "sampled by item, so it has no real visits. Log whole visits, or name them with --column visit=NAME."
        )
    if events.is_visit_start[~events.is_same_page].mean() > MAX_SINGLE_STEP_VISIT_FRACTION:
        return "Nearly every visit is one step, as in a log sampled by item or with no users. Log whole visits."
    return None


def get_no_visit_support_reason(log: LogView, signal: FeedbackType) -> str | None:
    """Returns why `log`, whose feedback type is `signal`, cannot show an item's effect on a visit, or None."""
    events = log.events
    has_visit_column = "visit" in log.columns
    if signal == "choice":
        return POSITIVES_ONLY_MESSAGE
    if not log.has_timestamps and not has_visit_column:
        return "The log has neither times nor visits, so it does not show when users leave. Log one of them."
    if has_date_only_times(log) and not has_visit_column:
        return "The times are dates alone, so the log does not show when a visit ends. Log the time of day."
    invalid_visits_reason = get_invalid_visits_reason(events, log.columns)
    if invalid_visits_reason:
        return invalid_visits_reason
    end_time = log.end_time if log.has_timestamps else None
    outcomes = compute_visit_outcomes(events, end_time=end_time, gap_seconds=60 * log.settings.visit_gap_minutes)
    finished_visit_count = (outcomes.has_left & outcomes.is_known & ~events.is_same_page).sum()
    user_count = events.get_first_event_mask().sum()
    if finished_visit_count < MIN_FINISHED_VISITS or user_count < MIN_USERS_FOR_VISITS:
        return (
            f"The log has {finished_visit_count:,} finished visits by {user_count:,} users, and it takes at least "
            f"{MIN_FINISHED_VISITS} by {MIN_USERS_FOR_VISITS} to learn why users leave. Log more."
        )
    return None


def _get_no_next_item_support_reason(log: LogView, feedback_type: FeedbackType) -> str | None:
    positive_count = np.count_nonzero(log.events.reward > 0)
    min_positive_count = MIN_TRAINING_EVENTS if feedback_type == "choice" else 1
    if log.events.row_count < MIN_TRAINING_EVENTS or positive_count < min_positive_count:
        return f"It takes {MIN_TRAINING_EVENTS} events, and positives among them. Log more."
    return None


def _get_no_return_support_reason(log: LogView, feedback_type: FeedbackType) -> str | None:
    if not log.has_timestamps or "user" not in log.columns:
        return "It takes users and times to see who comes back. Log a lasting user id, and each event's time."
    no_visit_support_reason = get_no_visit_support_reason(log, feedback_type)
    if no_visit_support_reason:
        return no_visit_support_reason
    return_count = np.count_nonzero(log.events.is_visit_start & ~log.events.get_first_event_mask())
    if return_count < MIN_RETURN_VISIT_COUNT:
        return f"Users came back {return_count} times, and it takes {MIN_RETURN_VISIT_COUNT}. Log more days."
    return None


def _get_no_off_policy_support_reason(log: LogView, feedback_type: FeedbackType) -> str | None:
    if feedback_type == "choice":
        return POSITIVES_ONLY_MESSAGE
    if log.impressions is None or np.isnan(log.impressions.propensity).mean() > 0.5:
        return (
            "The log has no propensities, so they can only be estimated. Log the chance that each item had of being "
            "shown, under some exploration, as the server does."
        )
    return None


def get_log_capabilities(log: LogView) -> dict[str, Capability]:
    """Returns, by capability name, whether `log` supports it ("supported") and if not, why ("reason")."""
    feedback_type, _, _ = infer_log_feedback_type(log)
    reasons = {
        "next_item": _get_no_next_item_support_reason(log, feedback_type),
        "within_visits": get_no_visit_support_reason(log, feedback_type),
        "returns": _get_no_return_support_reason(log, feedback_type),
        "off_policy": _get_no_off_policy_support_reason(log, feedback_type),
    }
    return {name: {"supported": reason is None, "reason": reason} for name, reason in reasons.items()}
