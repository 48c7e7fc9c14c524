"""The verdict on the planner against the myopic agent, with its evidence and the next steps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from longplay.arrays import SECONDS_PER_DAY, Events
from longplay.evaluation.intervals import classify_interval, serialize_interval
from longplay.evaluation.long_term.lift import SimulatedLift
from longplay.evaluation.long_term.response_lift import ResponseLift
from longplay.learning.confidence_intervals import ConfidenceInterval
from longplay.report.types import ComparisonLabel, LiveTestSize, ResponseChannelReport, VerdictReport
from longplay.user_model.confounders import measure_span_days

MIN_LIFT = 0.01  # residual confounding can produce a lower bound up to this
MIN_SHIFT = 0.02  # in a topic's share of the slots, for the report to list it
DETECTABLE_LIFT_RANGE = (0.05, 0.15)  # an A/B test is sized for the lift's lower bound, clipped to this range
SIGNIFICANCE_Z = 1.96  # two-sided, at 5%
POWER_Z_SUM = SIGNIFICANCE_Z + 0.84  # the effect, in standard errors, that a test detects with 80% power
MIN_VARIANCE_SAMPLE_USERS = 10
MIN_USERS_PER_ARM = 30
SIMULATION_EVIDENCE = "simulation in a user model fitted on other users"
LIKELIHOOD_EVIDENCE = "held-out prediction of leaving and returning"
VERDICT_LIMITATIONS = (
    "A cause of leaving or liking that steered the old recommender, and is not logged, looks like an item's effect.",
    "If the export kept only some items or some of each visit, a gap in it looks like a departure.",
    "Users may respond differently once the feed has changed, or once the change is no longer new.",
    "Effects that take longer than the log's span, or than a user's latest 128 events, are not in it.",
)

HIDDEN_TARGETING_WARNING = (
    "The old recommender seems to have known something about users that their events lack: they like a tag more, the "
    "more often they were shown it and skipped it before. That confounds every model of this log. Log what it knew, "
    "as a users file or as context, or log some random items."
)


class Verdict(NamedTuple):
    """The result of comparing the planner with the myopic agent in training."""

    long_term: ComparisonLabel
    reason: str
    evidence: str | None = None
    lift: SimulatedLift | None = None  # through leaving and returning
    # The held-out fit of the user model that `lift` was simulated in, by head.
    evaluation_model_metrics: Mapping[str, Any] | None = None
    responses: ResponseChannelReport | None = None  # the simulation of later responses, if there was one
    total_lift: ConfidenceInterval | None = None  # through the channels that the verdict rests on


def build_no_effect_verdict(head_metrics: Mapping[str, Mapping[str, Any]]) -> Verdict:
    """Returns the verdict if no head shows an item effect. `head_metrics` holds each head's tests, by name."""
    if any(head["permutation"] for head in head_metrics.values()):
        finding = (
            "the item shown helped to predict leaving or returning, but not clearly more than items permuted within "
            "the same time and context did"
        )
    else:
        finding = (
            "knowing the item predicted neither leaving nor returning better than the user's history, the step, the "
            "time and the context alone"
        )
    reason = f"On held-out users, {finding}, so there is nothing for a planner to gain there that this log can show."
    return Verdict("inconclusive", reason, LIKELIHOOD_EVIDENCE)


def build_lift_verdict(
    lift: SimulatedLift, affected_outcomes: list[str], evaluation_model_metrics: Mapping[str, Any] | None = None
) -> Verdict:
    """Returns the verdict from a simulated `lift`.

    Args:
        lift: The result of `simulate_lift`.
        affected_outcomes: Those of "leaving" and "returning" on which items have an effect.
        evaluation_model_metrics: The held-out fit of the user model that `lift` was simulated in.
    """
    mean, low, high = lift.interval
    horizon = f"over {lift.horizon_days:g} days" if lift.horizon_days else "in the next visit"
    reason = (
        f"On held-out users, the item shown helps to predict {' and '.join(affected_outcomes)}, and clearly more than "
        "items permuted within the same time and context do. Simulated in a user model fitted on other users, the "
        f"planner changes reward per user {horizon} by {mean:+.1%} (95% interval {low:+.1%} to {high:+.1%}). "
        "Only a live test can confirm it."
    )
    label = classify_interval(low, high, MIN_LIFT)
    return Verdict(label, reason, SIMULATION_EVIDENCE, lift, evaluation_model_metrics, total_lift=lift.interval)


def is_clear_gain(lift: ConfidenceInterval) -> bool:
    """Returns whether `lift` is positive by more than `MIN_LIFT`, so that the planner uses its channel."""
    return classify_interval(lift.low, lift.high, MIN_LIFT) == "better"


def compound_lifts(first: ConfidenceInterval, second: ConfidenceInterval) -> ConfidenceInterval:
    """Returns the relative change from both `first` and `second`. Compounding their bounds is conservative."""
    return ConfidenceInterval(*((1 + np.array(first)) * (1 + np.array(second)) - 1).tolist())


def add_response_lift(verdict: Verdict, lift: ResponseLift, topic_names: Sequence[str]) -> Verdict:
    """Returns the `verdict` on leaving and returning, extended by the `lift` through later responses.

    The planner uses each channel whose own lift is clearly positive. `topic_names` label `lift.topic_shifts`.
    """
    mean, low, high = lift.interval
    shifted_topics = [
        index for index in np.argsort(-abs(lift.topic_shifts)) if abs(lift.topic_shifts[index]) > MIN_SHIFT
    ]
    report = ResponseChannelReport(
        lift=serialize_interval(lift.interval),
        judges={name: serialize_interval(interval) for name, interval in lift.lifts_by_judge.items()},
        steps=lift.step_count,
        repeat_rates=lift.repeat_rates,
        tag_shifts={topic_names[index]: float(lift.topic_shifts[index]) for index in shifted_topics},
    )
    finding = (
        "On held-out users, the order of the items shown helps to predict later responses. Simulated in a response "
        f"model fitted on other users, planning for that changes the reward of {lift.step_count} steps by {mean:+.1%} "
        f"(95% interval {low:+.1%} to {high:+.1%})"
    )
    if not is_clear_gain(lift.interval):
        return verdict._replace(reason=f"{verdict.reason} {finding}, which is no clear gain.", responses=report)
    if verdict.long_term != "better":
        reason = f"{finding}. No gain is shown through leaving or returning. Only a live test can confirm the lift."
        return Verdict("better", reason, SIMULATION_EVIDENCE, responses=report, total_lift=lift.interval)
    assert verdict.total_lift is not None
    total_lift = compound_lifts(verdict.total_lift, lift.interval)
    reason = f"{verdict.reason} {finding}. If the two gains do not interact, they make {total_lift.mean:+.1%}."
    return verdict._replace(reason=reason, responses=report, total_lift=total_lift)


def add_hidden_targeting(report: VerdictReport, slope: ConfidenceInterval | None) -> VerdictReport:
    """Returns `report` with the `slope` of `measure_hidden_targeting`, and with a warning if that is positive."""
    if slope is None:
        return report
    next_steps = report["next_steps"]
    if slope.low > 0:
        next_steps = [*next_steps, HIDDEN_TARGETING_WARNING]
    return {**report, "hidden_targeting": serialize_interval(slope), "next_steps": next_steps}


def compute_ab_test_size(events: Events, lift: float, horizon_days: float) -> LiveTestSize | None:
    """Returns the size of an A/B test that detects the relative `lift` with 80% power at the 5% level.

    The variance of reward per user is that of the last `horizon_days` of `events`. The result is None if those have
    too few users, no reward or no timestamps.
    """
    days = float(np.clip(measure_span_days(events.time), 1, horizon_days))
    is_recent = events.time >= events.time.max() - days * SECONDS_PER_DAY
    users = np.unique(events.user[is_recent], return_inverse=True)[1]
    user_rewards = np.bincount(users, events.reward[is_recent])
    if len(user_rewards) < MIN_VARIANCE_SAMPLE_USERS or user_rewards.mean() == 0 or not events.time.any():
        return None
    users_per_arm = math.ceil(2 * (POWER_Z_SUM * user_rewards.std() / user_rewards.mean() / lift) ** 2)
    return {
        "lift": lift,
        "users_per_arm": max(users_per_arm, MIN_USERS_PER_ARM),
        "days": math.ceil(days),
        "users_in_log": len(user_rewards),
    }


def _describe_main_step(verdict: Verdict, event_count: int, log_summary: Mapping[str, Any], agent_name: str) -> str:
    myopic_advice = "Keep the myopic agent"
    if agent_name == "planner":
        myopic_advice = "Train with --agent auto, which will ship myopic"
    if verdict.long_term == "better":
        return "Serve the planner, and confirm the lift against the server's holdout."
    if verdict.long_term == "worse":
        return f"{myopic_advice}."
    if verdict.total_lift:
        mean, low, high = verdict.total_lift
        if mean > 2 * MIN_LIFT and np.isfinite(high):
            half_width = (high - low) / 2
            # The standard error falls with the square root of the event count.
            required_count = event_count * (half_width / (mean - MIN_LIFT) * POWER_Z_SUM / SIGNIFICANCE_Z) ** 2
            rounded_count = float(f"{required_count:.2g}")
            return f"If the lift is as simulated, a log of about {rounded_count:,.0f} events would settle it."
        return f"{myopic_advice}: the simulation shows no gain to look for."
    if verdict.evidence:
        return f"{myopic_advice}. An effect half as large as this log can show takes {4 * event_count:,} events."
    if log_summary["supports"]["within_visits"]["supported"]:
        return "This log can show whether planning pays. Train with --agent auto, and with no tight budget."
    return "Serve this model. The server logs skips, visits and propensities; train again on its export."


def _describe_live_test(test: LiveTestSize) -> str:
    qualifier = "only " if 2 * test["users_per_arm"] > test["users_in_log"] else ""
    return (
        f"To find a lift of {test['lift']:.0%} four times in five, a live test needs {test['users_per_arm']:,} users "
        f"in each arm for {test['days']} days. The log had {qualifier}{test['users_in_log']:,} in such a span."
    )


def build_verdict_report(
    verdict: Verdict, events: Events, horizon_days: float, log_summary: Mapping[str, Any], agent_name: str
) -> VerdictReport:
    """Returns `verdict` as the report's section, with the next steps and the size of an A/B test.

    Args:
        verdict: The verdict of training.
        events: The training events.
        horizon_days: The longest duration of the A/B test.
        log_summary: The result of `Log.summary`.
        agent_name: The selected agent, "planner" or "myopic".
    """
    report: VerdictReport = {"long_term": verdict.long_term, "reason": verdict.reason, "evidence": verdict.evidence}
    if verdict.total_lift:
        report["lift"] = serialize_interval(verdict.total_lift)
    if verdict.responses:
        report["responses"] = verdict.responses
    lift = verdict.lift
    if lift:
        model_metrics = verdict.evaluation_model_metrics
        report["horizon_days"] = lift.horizon_days
        report["changes"] = {name: serialize_interval(change) for name, change in lift.changes.items()}
        report["judges"] = {name: serialize_interval(interval) for name, interval in lift.lifts_by_judge.items()}
        report["reward_per_visit"] = lift.reward_per_visit
        report["items_per_visit"] = lift.items_per_visit
        report["visits_ratio"] = 1 + lift.changes["visits"].mean
        report["judge"] = None if model_metrics is None else dict(model_metrics)

    lower_bound = verdict.total_lift.low if verdict.total_lift else 0
    detectable_lift = float(np.clip(lower_bound, *DETECTABLE_LIFT_RANGE))
    live_test = compute_ab_test_size(events, detectable_lift, horizon_days)
    next_steps = [_describe_main_step(verdict, events.row_count, log_summary, agent_name)]
    if not log_summary["tags"] and verdict.long_term == "inconclusive":
        next_steps.append("Add an items file with tags. Without one, tiring of a topic cannot be seen.")
    if live_test:
        next_steps.append(_describe_live_test(live_test))
    report["next_steps"] = next_steps
    report["live_test"] = live_test
    report["cannot_rule_out"] = list(VERDICT_LIMITATIONS)
    return report
