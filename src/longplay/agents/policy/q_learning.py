"""Double DQN (van Hasselt et al., 2016), and its four offline variants: BCQ, CQL, CRR and SQN."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Float, PRNGKeyArray

from longplay.agents.policy.networks import ActionSpace, PolicyNetwork, RankingMode, compute_ranking_scores, is_unmasked
from longplay.agents.policy.simulator import LearnedEnvironment, PolicyTransition, collect_rollouts, flatten_rollouts
from longplay.arrays import Array
from longplay.learning.optimizer import TrainingSchedule, fit_by_gradient_descent
from longplay.learning.rl_losses import compute_cql_penalty, compute_crr_weight, compute_td_target
from longplay.runtime.budget import TimeBudget
from longplay.state.replay import take_rows

DQN_BATCH_SIZE = 128
TARGET_UPDATE_INTERVAL = 128  # the gradient steps of one round, after which the target network is replaced
DQN_ENVIRONMENT_COUNT = 64
DQN_ROLLOUT_STEPS = 64  # that each environment adds to the replay buffer in a round
DQN_REPLAY_CAPACITY = 100_000
EPSILON_DECAY = 0.9  # multiplies the exploration probability after each round
CRR_TEMPERATURE = 1.0


class QLearningVariant(NamedTuple):
    """The options that select an offline algorithm. The defaults give plain Double DQN."""

    ranking_mode: RankingMode = "scores"
    # Which logged actions are imitated: all (BCQ), the liked ones (SQN), or each weighted by its advantage (CRR).
    imitation_mode: Literal["all", "liked", "advantaged"] | None = None
    conservatism: float = 0.0  # the weight of CQL's penalty
    support_threshold: float = 0.0  # BCQ's minimum relative probability


class _QLossConstants(NamedTuple):
    action_space: ActionSpace
    target_network: PolicyNetwork
    variant: QLearningVariant
    discount: Array
    like_threshold: Array  # a reward above it is a like


def _compute_bootstrap_values(
    online_network: PolicyNetwork, constants: _QLossConstants, transitions: PolicyTransition
) -> Float[Array, " batch"]:
    """Returns the target network's Q of the next action that `online_network` selects, or its expectation for CRR."""
    action_space = constants.action_space
    target_network = constants.target_network
    variant = constants.variant
    next_observation = transitions.next_observation

    target_hidden, target_values = target_network(action_space, next_observation)
    # SQN's Q is an auxiliary task, so it bootstraps from its own greedy action.
    ranking_mode = "scores" if variant.imitation_mode == "liked" else variant.ranking_mode
    online_hidden, _ = online_network(action_space, next_observation)
    online_scores = compute_ranking_scores(
        online_network, action_space, online_hidden, next_observation, ranking_mode, variant.support_threshold
    )
    target_weights = target_network.score_layer.build_weights(action_space)
    if variant.imitation_mode == "advantaged":
        weighted_scores = jax.nn.softmax(online_scores) * target_weights(target_hidden)
        return target_values + (weighted_scores * (action_space.items > 0)).sum(1)
    greedy_scores = target_weights.score_actions(target_hidden, online_scores.argmax(1))
    has_available_action = is_unmasked(online_scores.max(1))
    return target_values + greedy_scores * has_available_action


def compute_q_learning_loss(
    network: PolicyNetwork, constants: _QLossConstants, transitions: PolicyTransition, key: PRNGKeyArray
) -> Array:
    """Returns the Double DQN loss of `network` on `transitions`, plus the terms that `constants.variant` selects.

    Those are the CQL penalty and a weighted cross-entropy of the imitation layer. `key` is unused.
    """
    action_space = constants.action_space
    variant = constants.variant
    hidden, values = network(action_space, transitions.observation)
    action_weights = network.score_layer.build_weights(action_space)
    action_scores = action_weights.score_actions(hidden, transitions.action)
    next_values = _compute_bootstrap_values(stop_gradient(network), constants, transitions)
    td_targets = compute_td_target(transitions.reward, transitions.stay_probability, next_values, constants.discount)
    losses = (values + action_scores - td_targets) ** 2 / 2

    if variant.conservatism:
        losses += variant.conservatism * compute_cql_penalty(action_weights(hidden), action_scores)

    if network.imitation_layer is not None:
        log_probabilities = jax.nn.log_softmax(network.imitation_layer.build_weights(action_space)(hidden))
        if variant.imitation_mode == "liked":
            imitation_weights = transitions.reward > constants.like_threshold
        elif variant.imitation_mode == "advantaged":
            expected_scores = (jnp.exp(log_probabilities) * action_weights(hidden)).sum(1)
            imitation_weights = compute_crr_weight(action_scores - expected_scores, CRR_TEMPERATURE)
        else:
            imitation_weights = jnp.ones(())
        action_log_probabilities = log_probabilities[jnp.arange(len(action_scores)), transitions.action]
        losses -= stop_gradient(imitation_weights) * action_log_probabilities
    return losses.mean()


@eqx.filter_jit
def _collect_epsilon_greedy_transitions(
    environment: LearnedEnvironment, action_space: ActionSpace, network: PolicyNetwork, epsilon: Array, seed: Array
) -> PolicyTransition:
    def select_actions(scores: Array, uniform_samples: Array) -> tuple[Array, None]:
        random_actions = (uniform_samples[:, 1] * (action_space.items > 0).sum()).astype(jnp.int32)
        is_exploring = uniform_samples[:, 0] < epsilon
        is_available = is_unmasked(scores[jnp.arange(len(scores)), random_actions])
        return jnp.where(is_exploring & is_available, random_actions, scores.argmax(1)), None

    start_key, rollout_key = jax.random.split(jax.random.key(seed))
    environment_states = environment.sample_start_states(start_key, DQN_ENVIRONMENT_COUNT)
    _, (transitions, _) = collect_rollouts(
        environment, action_space, network, environment_states, select_actions, DQN_ROLLOUT_STEPS, rollout_key
    )
    return flatten_rollouts(transitions)


def _extend_replay_buffer(replay_buffer: PolicyTransition | None, transitions: PolicyTransition) -> PolicyTransition:
    """Prepends `transitions` to `replay_buffer`, and drops the oldest rows beyond `DQN_REPLAY_CAPACITY`."""
    if replay_buffer is not None:
        transitions = jax.tree.map(lambda *leaves: np.concatenate(leaves), transitions, replay_buffer)
    return take_rows(transitions, slice(DQN_REPLAY_CAPACITY))


def train_q_network(
    source: LearnedEnvironment | PolicyTransition,
    action_space: ActionSpace,
    network: PolicyNetwork,
    rng: np.random.Generator,
    *,
    learning_rate: float,
    discount: float,
    variant: QLearningVariant,
    epsilon: float = 0.0,
    like_threshold: float = 0.0,
) -> Iterator[PolicyNetwork]:
    """Trains indefinitely, and yields the network after each round of `TARGET_UPDATE_INTERVAL` gradient steps.

    Args:
        source: Logged transitions for offline learning, or an environment to collect transitions in.
        action_space: The actions.
        network: The initial network.
        rng: Seeds the rollouts, and samples the batches.
        learning_rate: Adam's peak learning rate.
        discount: The discount factor for each step.
        variant: Selects the algorithm.
        epsilon: In an environment, the probability of a random action decays from 1 to this value.
        like_threshold: SQN imitates the actions whose reward exceeds this value.
    """
    replay_buffer = None if isinstance(source, LearnedEnvironment) else source
    decayed_epsilon = 1.0
    schedule = TrainingSchedule(TARGET_UPDATE_INTERVAL, DQN_BATCH_SIZE, learning_rate, validation_count=1)
    while True:
        if isinstance(source, LearnedEnvironment):
            seed = np.array(rng.integers(2**31), np.int32)
            round_epsilon = np.array(max(decayed_epsilon, epsilon), np.float32)
            transitions = _collect_epsilon_greedy_transitions(source, action_space, network, round_epsilon, seed)
            replay_buffer = _extend_replay_buffer(replay_buffer, jax.device_get(transitions))
            decayed_epsilon *= EPSILON_DECAY
        constants = _QLossConstants(
            action_space=action_space,
            target_network=network,
            variant=variant,
            discount=np.array(discount, np.float32),
            like_threshold=np.array(like_threshold, np.float32),
        )
        network, _ = fit_by_gradient_descent(
            compute_q_learning_loss,
            network,
            replay_buffer,
            schedule,
            rng,
            constants=constants,
            budget=TimeBudget(),
            label="Fitting Q",
        )
        yield network
