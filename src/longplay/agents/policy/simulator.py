"""The learned user model as a reinforcement-learning environment, in which the model-based agents train."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from longplay.agents.planner.value import average_over_outcomes
from longplay.agents.policy.dorl import EntropyBonus, compute_penalised_reward
from longplay.agents.policy.networks import ActionSpace, Observation, PolicyNetwork, get_observation
from longplay.arrays import Array
from longplay.learning.returns import compute_survival_probabilities
from longplay.state.replay import take_rows
from longplay.state.transition import apply_feedback, apply_request, select_state
from longplay.state.types import Catalogue, ItemResponse, RequestTiming, State
from longplay.user_model.features import compute_history_features, compute_item_history_features
from longplay.user_model.oracle import OracleLeaveRule
from longplay.user_model.stay import StayHead

POLICY_EVALUATION_VISITS = 128
UNIFORM_SAMPLES_PER_TRANSITION = 3  # for the response, for leaving, and for the next visit's user
UNIFORM_SAMPLES_PER_ACTION = 5  # available to an `ActionSelector`

# (action scores, uniform samples) -> the actions, and a tree of auxiliary outputs to record with the transitions.
ActionSelector = Callable[
    [Float[Array, "environments actions"], Float[Array, "environments samples"]], tuple[Array, Any]
]


class EnvironmentState(NamedTuple):
    """One simulated visit in progress."""

    start_index: Int[Array, ""]  # the user's row of `LearnedEnvironment.start_states`
    state: State


class PolicyTransition(NamedTuple):
    """One step of a visit, or several on leading axes."""

    observation: Observation
    action: Int[Array, "..."]
    reward: Float[Array, "..."]
    stay_probability: Float[Array, "..."]
    next_observation: Observation  # as if the user had stayed
    is_done: Bool[Array, "..."]  # by termination (the user left) or by truncation (the step limit)


class LearnedEnvironment(eqx.Module):
    """Simulates visits from a matrix of predicted rewards and a model of leaving."""

    catalogue: Catalogue
    start_states: State  # of a sample of users, each at the start of a visit
    rewards: Float[Array, "starts actions"]
    uncertainties: Float[Array, "starts actions"]
    entropy_bonus: EntropyBonus | None
    reward_coefficients: Float[Array, " 3"]  # lambda_U, lambda_E, and the shift that makes rewards non-negative
    mean_reward_by_outcome: Float[Array, " 2"]  # of a skip and of a like
    stay_model: StayHead | OracleLeaveRule
    context: Int[Array, " fields"]
    step_seconds: Float[Array, ""]
    max_steps: int  # a visit is truncated after this many steps

    def start_visit(self, uniform_sample: Array) -> EnvironmentState:
        """Returns the start of a visit of the user that `uniform_sample`, between 0 and 1, selects."""
        start_index = (uniform_sample * len(self.rewards)).astype(jnp.int32)
        return EnvironmentState(start_index, take_rows(self.start_states, start_index))

    def sample_start_states(self, key: PRNGKeyArray, environment_count: int) -> EnvironmentState:
        """Returns the starts of `environment_count` visits, whose users are sampled with `key`."""
        return jax.vmap(self.start_visit)(jax.random.uniform(key, (environment_count,)))

    def _compute_stay_probability(self, state: State, item: Array, is_liked: Array) -> Array:
        items = item[None]
        if isinstance(self.stay_model, OracleLeaveRule):
            return 1 - self.stay_model.compute_leave_probability(state, items, is_liked)[0]
        history_features = compute_history_features(self.catalogue, state)
        item_history_features = compute_item_history_features(self.catalogue, state, items)
        leave_logits = self.stay_model.compute_leave_logits(
            self.catalogue, state, self.context, history_features, items, item_history_features
        )
        return jax.nn.sigmoid(-average_over_outcomes(leave_logits, is_liked)).mean()

    def apply_action(
        self,
        action_space: ActionSpace,
        environment_state: EnvironmentState,
        action: Array,
        uniform_samples: Float[Array, " 3"],
        allows_leaving: bool,
    ) -> tuple[EnvironmentState, PolicyTransition]:
        """Simulates one step of one visit.

        Args:
            action_space: Maps `action` to an item.
            environment_state: The visit before the step.
            action: The index of the chosen action.
            uniform_samples: Determine the response, whether the user leaves, and the next visit's user.
            allows_leaving: If false, a visit ends only at `max_steps`.

        Returns:
            The visit after the step, or the start of a new one if it ended, and the transition.
        """
        start_index, state = environment_state
        like_sample, leave_sample, restart_sample = uniform_samples
        item = action_space.items[action]
        observation = get_observation(state)

        # The like probability is such that the mean reward of the outcomes equals `expected_reward`.
        expected_reward = self.rewards[start_index, action]
        skip_reward, like_reward = self.mean_reward_by_outcome
        like_threshold = skip_reward + like_sample * (like_reward - skip_reward)
        is_liked = 1.0 * (like_threshold <= jnp.maximum(expected_reward, skip_reward))
        response = ItemResponse(item, average_over_outcomes(self.mean_reward_by_outcome, is_liked), is_liked)
        next_state = apply_feedback(self.catalogue, state, response)
        next_state = apply_request(next_state, RequestTiming(self.step_seconds, jnp.array(False), jnp.array(False)))
        stay_probability = self._compute_stay_probability(state, item, is_liked)

        entropy = 0.0 if self.entropy_bonus is None else self.entropy_bonus(item, observation.items[0])
        uncertainty_weight, entropy_weight, reward_shift = self.reward_coefficients
        uncertainty = self.uncertainties[start_index, action]
        reward = compute_penalised_reward(expected_reward, uncertainty, entropy, uncertainty_weight, entropy_weight)
        reward += reward_shift

        has_left = allows_leaving & (leave_sample >= stay_probability)
        is_done = has_left | (next_state.step >= self.max_steps)
        new_visit = self.start_visit(restart_sample)
        next_environment_state = EnvironmentState(
            start_index=jnp.where(is_done, new_visit.start_index, start_index),
            state=select_state(is_done, new_visit.state, next_state),
        )
        next_observation = get_observation(next_state)
        transition = PolicyTransition(observation, action, reward, stay_probability, next_observation, is_done)
        return next_environment_state, transition


def collect_rollouts(
    environment: LearnedEnvironment,
    action_space: ActionSpace,
    network: PolicyNetwork,
    environment_states: EnvironmentState,
    select_actions: ActionSelector,
    step_count: int,
    key: PRNGKeyArray,
    allows_leaving: bool = True,
) -> tuple[EnvironmentState, tuple[PolicyTransition, Any]]:
    """Runs a policy in parallel environments.

    Args:
        environment: The simulator.
        action_space: The actions.
        network: Scores the actions.
        environment_states: The current state of each parallel environment.
        select_actions: Maps the scores to actions.
        step_count: The number of steps in each environment.
        key: The source of all randomness.
        allows_leaving: If false, a visit ends only at `environment.max_steps`.

    Returns:
        The final environment states, and a pair of the transitions and the auxiliary outputs of `select_actions`, both
        with the leading axes [steps, environments].
    """
    action_weights = network.score_layer.build_weights(action_space)
    apply_actions = jax.vmap(partial(environment.apply_action, action_space, allows_leaving=allows_leaving))

    def run_step(
        environment_states: EnvironmentState, uniform_samples: Float[Array, "environments samples"]
    ) -> tuple[EnvironmentState, tuple]:
        observation = get_observation(environment_states.state)
        hidden, _ = network(action_space, observation)
        scores = action_space.mask_used_actions(action_weights(hidden), observation)
        actions, auxiliary_outputs = select_actions(scores, uniform_samples[:, UNIFORM_SAMPLES_PER_TRANSITION:])
        transition_samples = uniform_samples[:, :UNIFORM_SAMPLES_PER_TRANSITION]
        environment_states, transitions = apply_actions(environment_states, actions, transition_samples)
        return environment_states, (transitions, auxiliary_outputs)

    environment_count = len(environment_states.start_index)
    samples_per_step = UNIFORM_SAMPLES_PER_TRANSITION + UNIFORM_SAMPLES_PER_ACTION
    uniform_samples = jax.random.uniform(key, (step_count, environment_count, samples_per_step))
    return jax.lax.scan(run_step, environment_states, uniform_samples)


def flatten_rollouts[Tree](rollouts: Tree) -> Tree:
    """Merges the leading axes [steps, environments] of every array in `rollouts` into one."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), rollouts)


def _select_greedy_actions(scores: Array, uniform_samples: Array) -> tuple[Array, None]:
    return scores.argmax(1), None


@eqx.filter_jit
def _simulate_greedy_visits(
    environment: LearnedEnvironment, action_space: ActionSpace, network: PolicyNetwork
) -> tuple[Float[Array, "visits steps"], Float[Array, "visits steps"]]:
    """Returns the rewards and stay probabilities of full-length visits of evenly spaced users."""
    user_quantiles = (jnp.arange(POLICY_EVALUATION_VISITS) + 0.5) / POLICY_EVALUATION_VISITS
    environment_states = jax.vmap(environment.start_visit)(user_quantiles)
    _, (transitions, _) = collect_rollouts(
        environment,
        action_space,
        network,
        environment_states,
        _select_greedy_actions,
        environment.max_steps,
        jax.random.key(0),
        allows_leaving=False,
    )
    return transitions.reward.T, transitions.stay_probability.T


def evaluate_greedy_policy(environment: LearnedEnvironment, action_space: ActionSpace, network: PolicyNetwork) -> float:
    """Returns the expected undiscounted reward of a visit in `environment` under the top action of `network`.

    Training selects its checkpoint by this value.
    """
    rewards, stay_probabilities = jax.device_get(_simulate_greedy_visits(environment, action_space, network))
    visit_rewards = np.sum(rewards * compute_survival_probabilities(stay_probabilities), 1)
    return float(visit_rewards.mean())
