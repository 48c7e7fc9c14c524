"""The planner's lift over the myopic agent, simulated in several user models, which are its judges."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from longplay.agents.planner.planner import Planner
from longplay.agents.planner.rollouts import ROLLOUT_BATCH_SIZE, RolloutStartStates, RolloutTrace
from longplay.evaluation.long_term.corrections import PolicyResiduals, RewardCorrection, ReweightedEvents
from longplay.evaluation.long_term.horizon import simulate_visits
from longplay.learning.confidence_intervals import ConfidenceInterval, compute_ratio_and_error, compute_t_interval
from longplay.learning.returns import compute_survival_probabilities
from longplay.user_model.confounders import measure_span_days
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT
from longplay.user_model.engagement import EngagementModel

MAX_LOG_RETURN_RATE_RATIO = 3
MAX_LOG_RATIO = 10  # prevents an overflow
MAX_SIMULATED_VISITS = 32  # of each user; any later visit earns as much as the last
RETURN_VISIT_FACTOR = 2.5  # more visits are simulated if an agent can change their frequency
SIMULATED_VISIT_TOTAL = 1536  # for each agent
MAX_LIFT_USER_COUNT = 256
DOUBLY_ROBUST_JUDGE = "doubly_robust"
MemberUserMatrix = Float[np.ndarray, "members users"]
MemberVisitArray = Float[np.ndarray, "members users visits"]


class SimulatedLift(NamedTuple):
    """The planner against the myopic agent. Changes are relative: 0.2 means 20% more than under the myopic agent."""

    interval: ConfidenceInterval  # of the change in reward per user over the horizon
    horizon_days: float | None  # None for a log without timestamps, whose horizon is one visit
    # In the next visit's reward, reward per item and item count, and in the frequency of visits.
    changes: dict[str, ConfidenceInterval]
    reward_per_visit: dict[str, float]  # by agent
    items_per_visit: dict[str, float]  # by agent
    lifts_by_judge: dict[str, ConfidenceInterval]  # from which `interval` is formed


class LiftJudges(NamedTuple):
    """The models that a planner is evaluated in."""

    cross_fitted_model: EngagementModel  # of other users than the planner's
    full_model: EngagementModel  # of all users
    reward_correction: RewardCorrection
    reweighted_events: ReweightedEvents | None

    def build_engagement_models(self) -> dict[str, EngagementModel]:
        """Returns each judge's model, by name. The linear one is the cross-fitted one without its networks."""
        stay_head = self.cross_fitted_model.stay_head
        networks = jax.device_put(jax.tree.map(np.zeros_like, stay_head.residual_networks))  # type: ignore[union-attr]
        linear_head = dataclasses.replace(stay_head, residual_networks=networks)
        return {
            "other_users": self.cross_fitted_model,
            "other_users_linear": dataclasses.replace(self.cross_fitted_model, stay_head=linear_head),
            "all_users": self.full_model,
        }


class _VisitExpectations(NamedTuple):
    """One agent's expected outcomes under one judge."""

    rewards: MemberVisitArray
    lengths: MemberVisitArray
    rate_ratios: MemberVisitArray  # of returning after the visit, to the user's logged rate

    def get_first_visit(self) -> _VisitExpectations:
        return _VisitExpectations(*(values[..., 0] for values in self))


def _compute_visit_expectations(
    trace: RolloutTrace,
    judge_index: int,
    model: EngagementModel,
    correction: RewardCorrection,
    residuals: PolicyResiduals | None = None,
) -> _VisitExpectations:
    members = slice(judge_index * ENGAGEMENT_MEMBER_COUNT, (judge_index + 1) * ENGAGEMENT_MEMBER_COUNT)
    stay_probabilities = np.moveaxis(trace.evaluated_stay_probabilities[..., members], -1, 0)
    return_effects = np.moveaxis(trace.evaluated_return_effects[..., members], -1, 0)
    slot_rewards = correction.correct_rewards(trace.reward, trace.item)
    if residuals is not None:
        reward_offsets, leave_ratios = (values[:, None, None, None] for values in residuals)
        slot_rewards = slot_rewards + reward_offsets * (trace.item > 0)
        stay_probabilities = (1 - leave_ratios * (1 - stay_probabilities)).clip(0)
    survival_probabilities = compute_survival_probabilities(stay_probabilities)
    lengths = survival_probabilities.sum(axis=-1)

    return_head = model.return_head
    pooling_weights = np.asarray(return_head.compute_pooling_weight(lengths[..., None], 1 - stay_probabilities))
    # A sum over a longer visit would also measure its length, which is a separate input of the return head.
    if return_head.pooling_weights[1]:
        pooling_weights = pooling_weights * lengths.mean() / lengths[..., None]
    log_rate_ratios = (survival_probabilities * pooling_weights * return_effects).sum(axis=-1)
    rate_ratios = np.exp(log_rate_ratios.clip(-MAX_LOG_RETURN_RATE_RATIO, MAX_LOG_RETURN_RATE_RATIO))
    return _VisitExpectations((survival_probabilities * slot_rewards).sum(axis=-1), lengths, rate_ratios)


def sum_horizon_rewards(visit_rewards: MemberVisitArray, visit_rates: MemberVisitArray) -> MemberUserMatrix:
    """Returns the total of the `visit_rewards` within the horizon. The last repeats for as long as time remains.

    The absence after a visit is the inverse of its element of `visit_rates`, which are in visits for each horizon.
    """
    absences = 1 / visit_rates
    remaining_times = (1 - absences.cumsum(-1) + absences).clip(0)
    weights = remaining_times * visit_rates
    weights[..., :-1] = weights[..., :-1].clip(max=1)
    return np.vecdot(weights, visit_rewards)


def _estimate_relative_change(values: MemberUserMatrix, baseline_values: MemberUserMatrix) -> ConfidenceInterval:
    """The interval covers the sampling of users and, by a jackknife over ensemble members, the model's variance."""
    gains = values - baseline_values
    baseline_magnitudes = np.abs(baseline_values)
    member_count, user_count = gains.shape
    change, sampling_error = compute_ratio_and_error(gains.mean(axis=0), baseline_magnitudes.mean(axis=0))
    member_changes = gains.sum(axis=1) / (baseline_magnitudes.sum(axis=1) + 1e-12)
    model_variance = (member_count - 1) * np.var(member_changes)
    total_variance = sampling_error**2 + model_variance + 1e-18
    # The Welch-Satterthwaite degrees of freedom of a sum of two variances.
    sampling_term = sampling_error**4 / max(user_count - 1, 1)
    model_term = model_variance**2 / (member_count - 1)
    degrees_of_freedom = total_variance**2 / (sampling_term + model_term + 1e-36)
    standard_error = np.sqrt(total_variance)
    if change <= -1 or min(values.min(), baseline_values.min()) < 0:
        return compute_t_interval(change, standard_error, degrees_of_freedom)
    # A ratio of positive totals is skewed, and its logarithm is not.
    log_interval = compute_t_interval(np.log1p(change), standard_error / (1 + change), degrees_of_freedom)
    return ConfidenceInterval(*np.expm1(np.minimum(log_interval, MAX_LOG_RATIO)).tolist())


def span_judges(lifts: Iterable[ConfidenceInterval]) -> ConfidenceInterval:
    """Returns the first of `lifts` with bounds that contain them all, since any one judge may be the correct one."""
    means, lows, highs = zip(*lifts, strict=True)
    return ConfidenceInterval(means[0], min(lows), max(highs))


def reconcile_with_doubly_robust(lift: ConfidenceInterval, doubly_robust: ConfidenceInterval) -> ConfidenceInterval:
    """Returns `lift`, spanning `doubly_robust` too if that excludes its estimate. Otherwise it would add only noise."""
    if doubly_robust.low <= lift.mean <= doubly_robust.high:
        return lift
    return span_judges([doubly_robust, lift])


def _describe_first_visit(
    planned: _VisitExpectations, myopic: _VisitExpectations, min_reward_change: float
) -> dict[str, ConfidenceInterval]:
    item_reward_change = _estimate_relative_change(planned.rewards / planned.lengths, myopic.rewards / myopic.lengths)
    return {
        "reward_per_item": item_reward_change.clip(min_reward_change),
        "items_per_visit": _estimate_relative_change(planned.lengths, myopic.lengths).clip(-1),
        "reward_per_visit": _estimate_relative_change(planned.rewards, myopic.rewards).clip(min_reward_change),
        "visits": _estimate_relative_change(planned.rate_ratios, myopic.rate_ratios).clip(-1),
    }


def simulate_lift(
    planner: Planner, judges: LiftJudges, start_states: RolloutStartStates, users: Int[np.ndarray, " users"], seed: int
) -> SimulatedLift:
    """Simulates the visits of the horizon with and without planning.

    Args:
        planner: The agent to evaluate.
        judges: The models to simulate in.
        start_states: The users' states, and the training data.
        users: The indices of the users that may be simulated, in random order.
        seed: The seed of both agents' rollouts.
    """
    data = start_states.data
    events = data.events
    horizon_days = start_states.config.horizon_days
    logged_rates = np.ones(len(users))
    if data.has_timestamps:
        visit_counts = np.bincount(events.user, events.is_visit_start)[users].clip(1)
        logged_rates = visit_counts * horizon_days / max(measure_span_days(events.time), 1)
    visit_factor = RETURN_VISIT_FACTOR if planner.engagement_model.return_head.item_effect_gate else 1
    visit_count = min(math.ceil(visit_factor * logged_rates.mean()), MAX_SIMULATED_VISITS)
    batch_count = math.ceil(SIMULATED_VISIT_TOTAL / visit_count / ROLLOUT_BATCH_SIZE)
    users = users[: min(batch_count * ROLLOUT_BATCH_SIZE, MAX_LIFT_USER_COUNT)]
    logged_rates = logged_rates[: len(users), None]

    models = judges.build_engagement_models()
    traces = [
        simulate_visits(
            planner, tuple(models.values()), start_states, users, visit_count, seed, uses_long_term_value=plans
        )
        for plans in (True, False)
    ]
    correction = judges.reward_correction
    outcomes_by_judge = {
        name: [_compute_visit_expectations(trace, index, model, correction) for trace in traces]
        for index, (name, model) in enumerate(models.items())
    }
    # A non-negative quantity cannot fall by more than 100%.
    min_reward_change = -1 if events.reward.min() >= 0 else -np.inf

    def estimate_lift(outcomes: list[_VisitExpectations]) -> ConfidenceInterval:
        totals = [sum_horizon_rewards(visits.rewards, logged_rates * visits.rate_ratios) for visits in outcomes]
        return _estimate_relative_change(*totals).clip(min_reward_change)

    lifts_by_judge = {name: estimate_lift(outcomes) for name, outcomes in outcomes_by_judge.items()}
    interval = span_judges(lifts_by_judge.values())
    agent_residuals = _estimate_agent_residuals(planner, judges, start_states)
    if agent_residuals:
        robust_outcomes = [
            _compute_visit_expectations(trace, 0, judges.cross_fitted_model, correction, residuals)
            for trace, residuals in zip(traces, agent_residuals, strict=True)
        ]
        lifts_by_judge[DOUBLY_ROBUST_JUDGE] = estimate_lift(robust_outcomes)
        interval = reconcile_with_doubly_robust(interval, lifts_by_judge[DOUBLY_ROBUST_JUDGE])

    planned, myopic = (visits.get_first_visit() for visits in next(iter(outcomes_by_judge.values())))
    reward_scale = float(data.catalogue.reward_scale)
    return SimulatedLift(
        interval=interval,
        horizon_days=horizon_days if data.has_timestamps else None,
        changes=_describe_first_visit(planned, myopic, min_reward_change),
        reward_per_visit={
            "planner": float(planned.rewards.mean() * reward_scale),
            "myopic": float(myopic.rewards.mean() * reward_scale),
        },
        items_per_visit={"planner": float(planned.lengths.mean()), "myopic": float(myopic.lengths.mean())},
        lifts_by_judge=lifts_by_judge,
    )


def _estimate_agent_residuals(
    planner: Planner, judges: LiftJudges, start_states: RolloutStartStates
) -> list[PolicyResiduals]:
    """Returns the residuals of `planner` and of its myopic agent, or none unless the log supports both."""
    if judges.reweighted_events is None:
        return []
    agent_residuals = []
    for agent in (planner, planner.build_myopic_agent()):
        residuals = judges.reweighted_events.estimate_residuals(
            agent, start_states.ann_index, judges.cross_fitted_model, judges.reward_correction
        )
        if residuals is None:
            return []
        agent_residuals.append(residuals)
    return agent_residuals
