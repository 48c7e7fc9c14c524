"""Conclusions from held-out results: the first system against each baseline, and against the myopic agent."""

from typing import NamedTuple

from longplay.evaluation.intervals import classify_interval
from longplay.evaluation.long_term.verdict import MIN_LIFT, VERDICT_LIMITATIONS
from longplay.evaluation.off_policy.estimators import MIN_EVALUATED_USERS
from longplay.report.types import (
    BaselineComparison,
    ComparisonLabel,
    EstimationLevel,
    HeldOutReport,
    Interval,
    VerdictReport,
)

MYOPIC_POLICY = "myopic"
OFF_POLICY_EVIDENCE = "off-policy estimate, with logged propensities"
RANKING_EVIDENCE = "held-out ranking"
LEVELS_BY_PREFERENCE: tuple[EstimationLevel, ...] = ("visit", "list", "step")  # closest to the objective first


class _Evidence(NamedTuple):
    source: str
    metric_name: str
    difference: Interval


def _get_off_policy_difference(result: HeldOutReport, level_name: EstimationLevel, baseline: str) -> Interval | None:
    """Returns the reward difference from `baseline`, if it is from complete episodes with logged propensities."""
    off_policy = result.get("off_policy", {})
    if off_policy.get("propensities") != "logged" or level_name not in off_policy:
        return None
    level = off_policy[level_name]
    if not level.get("whole"):
        return None
    return level["differences"].get(baseline)


def _select_evidence(result: HeldOutReport, baseline: str) -> _Evidence | None:
    """The order of preference is fixed, so the selection does not depend on the size or sign of a difference."""
    for level_name in LEVELS_BY_PREFERENCE:
        difference = _get_off_policy_difference(result, level_name, baseline)
        if difference:
            return _Evidence(OFF_POLICY_EVIDENCE, f"reward per {level_name}", difference)
    difference = result["differences"][baseline].get("ndcg")
    if difference:
        return _Evidence(RANKING_EVIDENCE, f"NDCG@{result['k']}", difference)
    return None


def _describe_comparison(system: str, baseline: str, evidence: _Evidence) -> str:
    difference = evidence.difference
    bounds = "no interval"
    if difference["low"] is not None:
        bounds = f"95% interval {difference['low']:+.3g} to {difference['high']:+.3g}"
    description = (
        f"By {evidence.source}, {system} differs from {baseline} by {difference['mean']:+.3g} "
        f"in {evidence.metric_name} ({bounds})."
    )
    if evidence.source == RANKING_EVIDENCE:
        description += " That measures foreseeing what users took, not what showing it causes."
    return description


def compare_with_baselines(result: HeldOutReport) -> dict[str, BaselineComparison]:
    """Compares the first system of `result` with each other system, except the myopic agent, which has the verdict."""
    system, *baselines = result["ranking"]
    comparisons: dict[str, BaselineComparison] = {}
    for baseline in baselines:
        if baseline == MYOPIC_POLICY:
            continue
        evidence = _select_evidence(result, baseline)
        if evidence is None:
            continue
        label: ComparisonLabel = "inconclusive"
        if result["users_with_likes"] >= MIN_EVALUATED_USERS:
            label = classify_interval(evidence.difference["low"], evidence.difference["high"])
        comparisons[baseline] = {
            "result": label,
            "evidence": evidence.source,
            "measure": evidence.metric_name,
            "difference": evidence.difference,
            "reason": _describe_comparison(system, baseline, evidence),
        }
    return comparisons


def build_off_policy_verdict(result: HeldOutReport) -> VerdictReport:
    """Returns the long-term verdict from `result`. Only complete visits with logged propensities are conclusive."""
    system, *baselines = result["ranking"]
    has_myopic_baseline = MYOPIC_POLICY in baselines
    verdict: VerdictReport = {
        "long_term": "inconclusive",
        "agent": system if has_myopic_baseline else "planner",
        "evidence": None,
        "cannot_rule_out": list(VERDICT_LIMITATIONS),
        "reason": f"{system} does not plan, so there is no lift over myopic to evaluate.",
    }
    if not has_myopic_baseline:
        verdict["next_steps"] = []
        return verdict

    difference = _get_off_policy_difference(result, "visit", MYOPIC_POLICY)
    if difference is None or difference["low"] is None or difference["high"] is None:
        verdict["reason"] = "These events cannot show what whole visits would have earned under either agent."
        verdict["next_steps"] = ["Serve the model, and read the lift off the server's holdout."]
        return verdict

    myopic_estimates = result["off_policy"]["visit"]["policies"][MYOPIC_POLICY]["estimates"]
    myopic_reward = abs(myopic_estimates["per_decision_doubly_robust"]["mean"]) or 1.0
    mean = difference["mean"] / myopic_reward
    low = difference["low"] / myopic_reward
    high = difference["high"] / myopic_reward
    verdict["long_term"] = classify_interval(low, high, MIN_LIFT)
    verdict["reason"] = (
        f"By a doubly robust estimate, {system} changes reward per visit by {mean:+.1%} "
        f"(95% interval {low:+.1%} to {high:+.1%}). That leaves out how often users come."
    )
    verdict["evidence"] = OFF_POLICY_EVIDENCE
    verdict["lift"] = {"mean": mean, "low": low, "high": high}
    verdict["next_steps"] = ["Confirm it over several visits, against the server's holdout."]
    return verdict
