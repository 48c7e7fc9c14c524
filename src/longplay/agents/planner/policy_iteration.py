"""Learns the planner's value function from simulated visits, by approximate policy iteration."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from longplay.agents.planner.planner import Planner, VisitStatistics
from longplay.agents.planner.rollouts import JUDGE_COUNT, RolloutStartStates
from longplay.agents.planner.value import ValueFunction, average_over_outcomes
from longplay.arrays import SECONDS_PER_DAY, Array
from longplay.learning.optimizer import TrainingSchedule, fit_by_gradient_descent
from longplay.learning.returns import compute_continuation_values, compute_survival_probabilities
from longplay.nets.layers import MLP, to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.runtime.progress import track_progress
from longplay.scorers.base import TrainingData
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.replay import take_rows
from longplay.user_model.engagement import EngagementModel

VALUE_HIDDEN_SIZE = 64
VALUE_SCHEDULE = TrainingSchedule(step_count=256, batch_size=256, learning_rate=5e-3, validation_count=1)
POLICY_ITERATION_ROUNDS = 3
MAX_INITIAL_VISIT_LENGTH = 32  # in items


class _ValueTargets(NamedTuple):
    features: Float[np.ndarray, "rows features"]
    is_liked: Float[np.ndarray, " rows"]
    value: Float[np.ndarray, " rows"]  # in units of the value scale


def _compute_value_loss(network: MLP, value_function: ValueFunction, batch: _ValueTargets, key: PRNGKeyArray) -> Array:
    """Returns the mean squared error of `network`, relative to `value_function.mean_visit_length`."""
    visit_length = value_function.mean_visit_length
    values_by_outcome = ValueFunction(network, visit_length)(batch.features)
    predicted_values = average_over_outcomes(values_by_outcome, batch.is_liked)
    return jnp.mean(((predicted_values - batch.value) / visit_length) ** 2)


def estimate_item_lifetime_days(data: TrainingData) -> float:
    """Returns how long an item keeps earning likes: twice its median age at a like in the last quarter of `data`.

    It is infinite if most likes go to items without a publication time.
    """
    like_times = data.events.time[data.is_liked]
    release_times = data.eligibility_rules.availability_periods[data.events.item[data.is_liked], 0]
    ages = (like_times - release_times)[like_times >= np.quantile(like_times, 0.75)]
    return 2 * max(float(np.quantile(ages, 0.5, method="higher")), 0) / SECONDS_PER_DAY


def create_planner(
    start_states: RolloutStartStates, head: ScorerEnsemble, engagement_model: EngagementModel, rng: np.random.Generator
) -> Planner:
    """Returns a planner with an untrained value function, which predicts the log's mean visit length in every state.

    Args:
        start_states: Has the planner's hyperparameters, and the log from which the visit statistics are computed.
        head: The response model.
        engagement_model: The model of leaving and returning.
        rng: Initialises the value network.
    """
    data = start_states.data
    config = start_states.config
    step_cap = start_states.step_cap and jax.device_put(np.int32(start_states.step_cap))
    events = data.events
    logged_visit_length = events.row_count / events.is_visit_start.sum()
    visit_length = to_device_float32(min(logged_visit_length, MAX_INITIAL_VISIT_LENGTH))
    step_seconds = to_device_float32(events.get_median_step_seconds())
    depletion_fraction = to_device_float32(min(estimate_item_lifetime_days(data) / config.horizon_days, 1))
    feature_count = len(engagement_model.stay_head.history_scaler.mean) + 1
    network = MLP.initialize(rng, (feature_count, VALUE_HIDDEN_SIZE, 2))
    return Planner(
        head=head,
        engagement_model=engagement_model,
        value_function=ValueFunction(network, visit_length),
        visit_statistics=VisitStatistics(step_seconds, visit_length, depletion_fraction, step_cap),
        pessimism=to_device_float32(config.pessimism),
        horizon_days=to_device_float32(config.horizon_days),
        candidate_count=config.candidates,
        is_page=data.settings.surface == "page",
        allows_repeats=data.eligibility_rules.allows_repeats,
    )


def run_policy_iteration(
    planner: Planner, start_states: RolloutStartStates, users: np.ndarray, rng: np.random.Generator, budget: TimeBudget
) -> Planner:
    """Alternates between simulating visits under the current planner and regressing V on their returns.

    Args:
        planner: The initial planner.
        start_states: The starting points of the simulated visits.
        users: The user indices to sample visits from.
        rng: Samples the users, the responses and the batches.
        budget: Iteration stops after the round in which it expires.

    Returns:
        `planner` with an updated value function and mean visit length.
    """
    visit_count = start_states.data.compute_step_count(1 / 600, 63, 255)
    for _ in track_progress(range(POLICY_ITERATION_ROUNDS), "Simulating visits"):
        rollout_users = start_states.load_users(rng.choice(users, visit_count))
        judges = (planner.engagement_model,) * JUDGE_COUNT
        trace = start_states.simulate_rollouts(planner, judges, rollout_users, int(rng.integers(2**31)))
        continuation_values = compute_continuation_values(
            trace.reward, trace.stay_probability, start_states.is_step_end, trace.next_value[:, -1]
        )
        # A slot whose candidates are exhausted has no value scale to normalise by.
        has_value_scale = trace.value_scale > 1e-5
        if not has_value_scale.any():
            break
        normalised_values = np.clip(continuation_values / trace.value_scale, -1e3, 1e3)
        targets = take_rows(_ValueTargets(trace.value_features, trace.is_liked, normalised_values), has_value_scale)

        value_function = planner.value_function
        network, _ = fit_by_gradient_descent(
            _compute_value_loss,
            value_function.network,
            targets,
            VALUE_SCHEDULE,
            rng,
            constants=value_function,
            budget=budget,
            label="Fitting V",
        )
        visit_lengths = compute_survival_probabilities(trace.stay_probability).sum(1)
        planner = dataclasses.replace(
            planner,
            value_function=ValueFunction(network, value_function.mean_visit_length),
            visit_statistics=planner.visit_statistics._replace(mean_item_count=to_device_float32(visit_lengths.mean())),
        )
        if budget.remaining_seconds <= 0:
            break
    return planner
