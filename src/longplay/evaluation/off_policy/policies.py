"""Off-policy estimates of several policies on one log, at three levels: per step, per list and per visit."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import get_positions_in_group
from longplay.evaluation.intervals import estimate_intervals, serialize_interval
from longplay.evaluation.off_policy.estimators import (
    Episodes,
    PolicyOverlap,
    compute_estimator_terms,
    compute_policy_estimates,
    compute_policy_overlap,
)
from longplay.evaluation.off_policy.fitted_q import LOGGED_ACTION, TARGET_ACTION, ActionPairs, run_fitted_q_evaluation
from longplay.evaluation.off_policy.logged_feedback import LoggedFeedback, get_visit_indices
from longplay.learning.confidence_intervals import compute_skewed_mean_interval
from longplay.report.types import EstimationLevel, LevelEstimates, OffPolicyReport, PolicyEstimates

LOGGING_POLICY = "logged"
MIN_PROPENSITY_COVERAGE = 0.8  # of the visits' events. The others count as organic, that is, not recommended
ESTIMATOR_NAMES_BY_LEVEL = {"visit": {"direct": "fitted_q", "doubly_robust": "per_decision_doubly_robust"}}


class _LevelSample(NamedTuple):
    """The events that one level is estimated from. A unit is what reward is reported per, and may span episodes."""

    rows: Int[np.ndarray, " m"]
    is_episode_start: Bool[np.ndarray, " m"]
    is_unit_start: Bool[np.ndarray, " m"]

    @classmethod
    def from_mask(cls, mask: np.ndarray, is_episode_start: np.ndarray, is_unit_start: np.ndarray) -> _LevelSample:
        return cls(np.flatnonzero(mask), is_episode_start[mask], is_unit_start[mask])


def _mark_groups_with_any(group_indices: Int[np.ndarray, " n"], mask: Bool[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """Marks every row of each group that has a row in `mask`."""
    return (np.bincount(group_indices, mask) > 0)[group_indices]


def _select_level_samples(feedback: LoggedFeedback) -> dict[EstimationLevel, _LevelSample | str]:
    """Returns each level's sample, or the reason that it has none."""
    events = feedback.events
    positions = feedback.impressions.position
    is_marginal = feedback.impressions.is_marginal
    is_request_start = feedback.impressions.is_request_start
    has_propensity = np.isfinite(feedback.impressions.propensity)
    request_indices = np.cumsum(is_request_start) - 1
    has_lists = not is_request_start.all()
    all_rows = np.ones(events.row_count, bool)
    # A conditional propensity is valid only if every earlier position of its request is in the log.
    follows_missing_position = has_propensity & (positions != get_positions_in_group(is_request_start))
    has_missing_position = _mark_groups_with_any(request_indices, follows_missing_position)

    samples: dict[EstimationLevel, _LevelSample | str] = {}
    step_mask = has_propensity if is_marginal else has_propensity & (positions == 0)
    samples["step"] = _LevelSample.from_mask(step_mask, all_rows, all_rows)

    if has_lists:
        list_mask = ~_mark_groups_with_any(request_indices, ~has_propensity)
        if is_marginal:  # each slot is weighted independently
            samples["list"] = _LevelSample.from_mask(list_mask, all_rows, is_request_start)
        else:
            list_mask &= ~has_missing_position
            samples["list"] = _LevelSample.from_mask(list_mask, is_request_start, is_request_start)

    visit_indices = get_visit_indices(events)
    visit_mask = feedback.is_visit_complete & _mark_groups_with_any(visit_indices, has_propensity)
    visit_mask &= ~_mark_groups_with_any(visit_indices, has_missing_position)
    coverage = has_propensity[visit_mask].mean() if visit_mask.any() else 1.0
    if feedback.no_visits_reason:
        samples["visit"] = feedback.no_visits_reason
    elif coverage < MIN_PROPENSITY_COVERAGE:
        samples["visit"] = f"Only {coverage:.0%} of these visits' events have a propensity. Log one for each."
    elif is_marginal and (has_lists or positions.any()):
        samples["visit"] = "It takes each item's chance given the slots before it, and these propensities are marginal."
    else:
        samples["visit"] = _LevelSample.from_mask(visit_mask, events.is_visit_start, events.is_visit_start)
    return samples


def _compute_importance_ratios(feedback: LoggedFeedback, actions: ActionPairs) -> Float[np.ndarray, " n"]:
    """An event with no propensity is organic: it would occur under any policy, so its ratio is 1."""
    is_match = actions.items[:, LOGGED_ACTION] == actions.items[:, TARGET_ACTION]
    return np.nan_to_num(is_match / feedback.impressions.propensity, nan=1)


def _select_actions(feedback: LoggedFeedback, actions: ActionPairs, rows: Int[np.ndarray, " m"]) -> ActionPairs:
    """Returns `actions` at `rows`, with the logged action as the target action of each organic event."""
    selected = actions.take(rows)
    is_organic = np.isnan(feedback.impressions.propensity[rows])
    selected.items[is_organic, TARGET_ACTION] = selected.items[is_organic, LOGGED_ACTION]
    selected.features[is_organic, TARGET_ACTION] = selected.features[is_organic, LOGGED_ACTION]
    return selected


def _find_reward_bounds(level_name: EstimationLevel, rewards: np.ndarray) -> tuple[float, float]:
    """Returns the possible range of a mean reward. With `rewards` from 0 to 1, that of a step is a proportion."""
    if rewards.min() < 0:
        return -np.inf, np.inf
    if level_name == "step" and rewards.max() <= 1:
        return 0.0, 1.0
    return 0.0, np.inf


def _decline_if_single_step(level_name: EstimationLevel, overlap: PolicyOverlap) -> PolicyOverlap:
    if overlap.declined or overlap.is_complete or overlap.supported_steps > 1:
        return overlap
    return overlap._replace(declined=f"The log seldom agrees with this policy beyond a {level_name}'s first item.")


def _summarise_overlap(overlap: PolicyOverlap) -> PolicyEstimates:
    return {
        "matched": overlap.matched,
        "effective_sample": overlap.effective_sample,
        "mean_weight": overlap.mean_weight,
        "declined": overlap.declined,
    }


def _evaluate_level(
    level_name: EstimationLevel, feedback: LoggedFeedback, sample: _LevelSample, policies: Mapping[str, ActionPairs]
) -> LevelEstimates:
    rewards = feedback.events.reward[sample.rows].astype(float)
    episodes = Episodes(feedback.events.user[sample.rows], sample.is_episode_start, rewards)
    ratios = {}
    results = {}
    supported_overlaps = {}
    for name, actions in policies.items():
        ratios[name] = _compute_importance_ratios(feedback, actions)[sample.rows]
        overlap = _decline_if_single_step(level_name, compute_policy_overlap(episodes, ratios[name]))
        results[name] = _summarise_overlap(overlap)
        if not overlap.declined:
            supported_overlaps[name] = overlap
    unit_users = episodes.user[sample.is_unit_start]
    if not supported_overlaps:
        return {"cases": len(unit_users), "policies": results}

    # All policies are evaluated on the same number of steps, so that their estimates are comparable.
    is_complete = all(overlap.is_complete for overlap in supported_overlaps.values())
    step_counts = [overlap.supported_steps for overlap in supported_overlaps.values()]
    step_count = max(step_counts) if is_complete else min(step_counts)
    is_evaluated = get_positions_in_group(sample.is_episode_start) < step_count
    evaluated_episodes = episodes.take(is_evaluated)
    unit_indices = np.cumsum(sample.is_unit_start) - 1
    episode_units = unit_indices[sample.is_episode_start]
    bounds = _find_reward_bounds(level_name, feedback.events.reward)
    estimator_names = ESTIMATOR_NAMES_BY_LEVEL.get(level_name, {})

    logged_rewards = rewards if is_complete else rewards * is_evaluated
    unit_rewards = {LOGGING_POLICY: np.bincount(unit_indices, logged_rewards)}
    for name in supported_overlaps:
        actions = _select_actions(feedback, policies[name], sample.rows[is_evaluated])
        logged_q, target_q = run_fitted_q_evaluation(evaluated_episodes, actions)
        episode_terms = compute_estimator_terms(evaluated_episodes, ratios[name][is_evaluated], logged_q, target_q)
        unit_terms = {estimator: np.bincount(episode_units, terms) for estimator, terms in episode_terms.items()}
        estimates = compute_policy_estimates(unit_terms, unit_users, bounds)
        results[name]["estimates"] = {estimator_names.get(key, key): value for key, value in estimates.items()}
        unit_rewards[name] = unit_terms["doubly_robust"]

    first_policy = next(iter(policies))
    differences = {}
    for name, values in unit_rewards.items():
        if first_policy in unit_rewards and name != first_policy:
            differences[name] = unit_rewards[first_policy] - values
    logged_interval = compute_skewed_mean_interval(unit_rewards[LOGGING_POLICY], unit_users).clip(*bounds)
    return {
        "cases": len(unit_users),
        "steps": step_count,
        "whole": is_complete,
        "logged": serialize_interval(logged_interval),
        "policies": results,
        "differences": estimate_intervals(compute_skewed_mean_interval, differences, unit_users),
    }


def evaluate_policies(feedback: LoggedFeedback, policies: Mapping[str, ActionPairs]) -> OffPolicyReport:
    """Returns the estimates of `policies` on `feedback`, by level.

    The first policy is compared with each other policy, and with the logging policy.
    """
    report: OffPolicyReport = {}
    for level_name, sample in _select_level_samples(feedback).items():
        if isinstance(sample, str):
            report[level_name] = {"declined": sample}
        elif not len(sample.rows):
            report[level_name] = {"declined": f"No {level_name} is there whole, with its propensities."}
        else:
            report[level_name] = _evaluate_level(level_name, feedback, sample, policies)
    return report
