"""Learns the lookahead's V by fitted value iteration on simulated users."""

import dataclasses
import math
from collections import deque
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from longplay.agents.planner.lookahead import Lookahead, StateValueNetwork
from longplay.agents.planner.response_rollouts import (
    SEGMENT_USER_COUNT,
    Behaviour,
    ResponseWorld,
    SimulatedPolicy,
    StepTrace,
    simulate_segments,
)
from longplay.arrays import Array
from longplay.learning.optimizer import STEPS_PER_ROUND, initialize_optimizer_state, is_finite, run_optimizer_steps
from longplay.nets.layers import to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.runtime.progress import track_progress
from longplay.scorers.base import TrainingData
from longplay.scorers.history_features import HistoryFeatures, HistorySummary
from longplay.state.replay import put_rows, take_rows
from longplay.state.types import State

STEP_DISCOUNT = 0.96
TRACE_DECAY = 0.7
VALUE_ITERATION_ROUNDS = 64
REPLAYED_ROUND_COUNT = 4
VALUE_BATCH_SIZE = 256
VALUE_LEARNING_RATES = (4e-3, 4e-4)  # in the first and in the last round
VALUE_WEIGHT_DECAY = 0.05
RESTART_PROBABILITY = 0.25  # that a simulated user is replaced after a round
# Each simulated user draws one of each, so that V keeps seeing the states that bolder and more cautious slates reach.
BEHAVIOUR_VALUE_WEIGHTS = np.array([0, 1, 1, 1, 2, 4], np.float32)
RANDOM_SLOT_PROBABILITIES = np.array([0.03, 0.1, 0.3], np.float32)


class _ValueExamples(NamedTuple):
    summaries: HistorySummary
    targets: Float[np.ndarray, " n"]  # in units of the value scale


def compute_value_targets(
    greedy_values: Float[np.ndarray, "users steps"], values: Float[np.ndarray, "users steps"], discount: float
) -> Float[np.ndarray, "users steps-1"]:
    """Returns the target of V after each step but the last, by Q*(lambda) (Harutyunyan et al., 2016).

    The target is the next step's element of `greedy_values`, plus that step's own error in `values`, discounted by
    `discount` and `TRACE_DECAY`. Subtracting the value that was reached removes most of the noise of sampled responses.
    """
    targets = greedy_values[:, 1:].copy()
    for step in reversed(range(targets.shape[1] - 1)):
        targets[:, step] += discount * TRACE_DECAY * (targets[:, step + 1] - values[:, step + 1])
    return targets


def create_lookahead(
    data: TrainingData, member_name: str, features: HistoryFeatures, rng: np.random.Generator
) -> Lookahead:
    """Returns a constant V for the `features` of `member_name`. Its discount allows for the churn in `data`."""
    events = data.events
    step_rewards = np.bincount(np.cumsum(~events.is_same_page), data.scaled_rewards)[1:]
    continuation_probability = 1 - events.get_first_event_mask().sum() / len(step_rewards)
    group_count = jax.eval_shape(lambda: features.get_groups(data.catalogue, None)).shape[1]
    return Lookahead(
        network=StateValueNetwork.initialize(rng, group_count),
        value_scale=to_device_float32(2 * step_rewards.std() + 1e-6),
        discount=to_device_float32(STEP_DISCOUNT * continuation_probability),
        member_name=member_name,
    )


def _compute_loss(network: StateValueNetwork, _: None, batch: _ValueExamples, key: PRNGKeyArray) -> Array:
    return jnp.mean((jax.vmap(network)(batch.summaries) - batch.targets) ** 2)


def _build_examples(trace: StepTrace, lookahead: Lookahead, baseline_reward: float) -> _ValueExamples:
    """Rewards count from `baseline_reward`, which keeps V near 0."""
    targets = compute_value_targets(trace.greedy_value - baseline_reward, trace.value, float(lookahead.discount))
    summaries = jax.tree.map(lambda leaf: leaf[:, :-1].reshape(-1, *leaf.shape[2:]), trace.summary)
    return _ValueExamples(summaries, targets.ravel() / np.asarray(lookahead.value_scale))


def run_value_iteration(
    world: ResponseWorld,
    policy: SimulatedPolicy,
    start_states: State,
    effort: float,
    rng: np.random.Generator,
    budget: TimeBudget,
) -> Lookahead:
    """Alternates between simulating users in the policy's own scorer and regressing V on its Bellman targets.

    Args:
        world: The items and the timing of steps.
        policy: The scorer and the initial V.
        start_states: Logged states at a request, from which simulated users start.
        effort: Scales the number of rounds.
        rng: Samples the users, the responses and the batches.
        budget: Iteration stops after the round in which it expires.

    Returns:
        The latest V whose weights are finite.
    """
    lookahead = policy.lookahead
    optimizer_state = initialize_optimizer_state(lookahead.network)
    states = take_rows(start_states, rng.integers(len(start_states.user), size=SEGMENT_USER_COUNT))
    replay_buffer: deque[_ValueExamples] = deque(maxlen=REPLAYED_ROUND_COUNT)
    baseline_reward = None
    learning_rates = np.linspace(*VALUE_LEARNING_RATES, math.ceil(effort * VALUE_ITERATION_ROUNDS))
    for round_index in track_progress(range(len(learning_rates)), "Simulating responses"):
        behaviours = Behaviour(
            value_weight=rng.choice(BEHAVIOUR_VALUE_WEIGHTS, SEGMENT_USER_COUNT),
            random_slot_probability=rng.choice(RANDOM_SLOT_PROBABILITIES, SEGMENT_USER_COUNT),
        )
        seeds = rng.integers(2**31, size=SEGMENT_USER_COUNT, dtype=np.int32)
        outputs = simulate_segments(world, policy, behaviours, states, seeds)
        states, trace = jax.tree.map(np.array, outputs)
        restarted_users = np.flatnonzero(rng.random(SEGMENT_USER_COUNT) < RESTART_PROBABILITY)
        start_rows = rng.integers(len(start_states.user), size=len(restarted_users))
        put_rows(states, restarted_users, take_rows(start_states, start_rows))

        if baseline_reward is None:
            baseline_reward = trace.reward.mean()
        replay_buffer.append(_build_examples(trace, lookahead, baseline_reward))
        examples = jax.tree.map(lambda *leaves: np.concatenate(leaves), *replay_buffer)
        batches = take_rows(examples, rng.integers(len(examples.targets), size=(STEPS_PER_ROUND, VALUE_BATCH_SIZE)))
        round_rates = np.full(STEPS_PER_ROUND, learning_rates[round_index])
        network, optimizer_state = run_optimizer_steps(
            _compute_loss, lookahead.network, optimizer_state, None, batches, round_rates, VALUE_WEIGHT_DECAY, rng
        )
        if not is_finite(network):
            break
        lookahead = dataclasses.replace(lookahead, network=network)
        policy = policy._replace(lookahead=lookahead)
        if budget.remaining_seconds <= 0:
            break
    return lookahead
