"""DRRM's objectives: the graded reward, DDPG (Lillicrap et al., 2016), and REINFORCE for the mode network.

The log is the environment, and it can be reset to any step. Each batch therefore takes new actions in randomly sampled
steps, which replaces a replay buffer and keeps REINFORCE on-policy.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from longplay.agents.drrm.actor import Actor, UserMemory
from longplay.arrays import Array
from longplay.learning.rl_losses import compute_td_target
from longplay.nets.layers import MLP, apply_dropout, apply_rms_norm

REWARD_TOP_N = 5  # the length of the list that the reward evaluates
CRITIC_HIDDEN_SIZE = 64
ACTOR_DROPOUT_RATE = 0.3
MODE_ENTROPY_WEIGHT = 0.01


class DDPGTransitions(NamedTuple):
    """Steps of users' like sequences. Every field comes from the training events, so that no held-out item leaks."""

    memory: UserMemory
    next_memory: UserMemory
    has_next_step: Bool[np.ndarray, " batch"]
    target_item: Int[np.ndarray, " batch"]  # the item that the user liked next
    earlier_items: Int[np.ndarray, "batch window"]  # the user's items before the target, padded with item 0
    later_items: Int[np.ndarray, "batch window"]  # the user's items after the target, padded with item 0


class DDPGNetworks(NamedTuple):
    """An actor and its critic."""

    actor: Actor
    critic: MLP

    @classmethod
    def initialize(cls, rng: np.random.Generator, actor: Actor, width: int) -> DDPGNetworks:
        """Returns `actor` with an untrained critic for preference vectors of size `width`."""
        return cls(actor, MLP.initialize(rng, (7 * width, CRITIC_HIDDEN_SIZE, CRITIC_HIDDEN_SIZE, 1)))

    def compute_q_value(
        self, states: Float[Array, "batch 3*width"], actions: Float[Array, "batch width"]
    ) -> Float[Array, " batch"]:
        """Returns the critic's Q(s, a) from `states`, the normalised `actions`, and their elementwise products."""
        normalised_actions = apply_rms_norm(actions)
        interactions = states * jnp.tile(normalised_actions, 3)
        return self.critic(jnp.column_stack([states, normalised_actions, interactions]))[:, 0]


class DDPGLossConstants(NamedTuple):
    """The inputs of `compute_ddpg_loss` that are not trained."""

    target_networks: DDPGNetworks
    item_vectors: Float[Array, "items width"]
    item_biases: Float[Array, " items"]
    negatives: Int[Array, " negatives"]  # the most liked items, against which the reward ranks an item
    is_negative: Bool[Array, " items"]
    noise_scale: Array  # of the exploration noise
    discount: Array
    is_warm_started: bool


class WarmStartNetwork(NamedTuple):
    """The weights that the supervised warm start trains."""

    actor: Actor
    item_vectors: Float[Array, "items width"]


class WarmStartExamples(NamedTuple):
    """The inputs and labels of next-item prediction."""

    memory: UserMemory
    target_item: Int[np.ndarray, " batch"]


class _SampledStates(NamedTuple):
    states: Float[Array, "batch 3*width"]  # each of a mode that was sampled from the mode network
    mode_log_probabilities: Float[Array, " batch"]  # of the sampled modes
    mode_entropies: Float[Array, " batch"]


def compute_graded_reward(is_target_in_top_n: Array, is_other_in_top_n: Array) -> Array:
    """Returns DRRM's reward function: 1 if `is_target_in_top_n`, else 1/2 if `is_other_in_top_n`, else -1.

    The target is the user's true next item, and the others are the remaining items of the user's sequence.
    """
    partial_reward = jnp.where(is_other_in_top_n, 0.5, -1.0)
    return jnp.where(is_target_in_top_n, 1.0, partial_reward)


def compute_action_reward(
    constants: DDPGLossConstants,
    action: Float[Array, " width"],
    target_item: Array,
    earlier_items: Array,
    later_items: Array,
) -> Array:
    """Returns the graded reward of the top `REWARD_TOP_N` items under the preference vector `action`.

    `target_item`, `earlier_items` and `later_items` are one row of `DDPGTransitions`. If `constants.is_warm_started`,
    the list is evaluated as it will be served: `earlier_items` are excluded from it, and earn no reward.
    """

    def score_items(items: Array) -> Array:
        return jnp.where(items > 0, constants.item_biases[items] + constants.item_vectors[items] @ action, -jnp.inf)

    negative_scores = score_items(constants.negatives)
    earlier_negative_scores = score_items(earlier_items * constants.is_negative[earlier_items])

    def is_in_top_n(score: Array) -> Array:
        score += 1e-4  # so that rounding does not rank an item below its own copy among the negatives
        rank = (negative_scores > score).sum()
        if constants.is_warm_started:
            rank -= (earlier_negative_scores > score).sum()
        return (rank < REWARD_TOP_N) & (score > -jnp.inf)

    other_items = later_items if constants.is_warm_started else jnp.append(earlier_items, later_items)
    is_target_in_top_n = is_in_top_n(score_items(target_item[None])[0])
    is_other_in_top_n = is_in_top_n(score_items(other_items).max())
    return compute_graded_reward(is_target_in_top_n, is_other_in_top_n)


def _sample_states(actor: Actor, item_vectors: Array, memories: UserMemory, key: PRNGKeyArray) -> _SampledStates:
    readouts = jax.vmap(actor.read_memory, (None, 0))(item_vectors, memories)
    rows = jnp.arange(len(readouts.states))
    modes = jax.random.categorical(key, readouts.mode_logits)
    log_probabilities = jax.nn.log_softmax(readouts.mode_logits)
    return _SampledStates(
        states=readouts.states[rows, modes],
        mode_log_probabilities=log_probabilities[rows, modes],
        mode_entropies=-(jnp.exp(log_probabilities) * log_probabilities).sum(1),
    )


def compute_reinforce_loss(
    rewards: Float[Array, " batch"], log_probabilities: Float[Array, " batch"], entropies: Float[Array, " batch"]
) -> Array:
    """Returns the REINFORCE policy-gradient loss of the mode network (Williams, 1992).

    Args:
        rewards: The reward of each sampled mode. Their mean is the baseline.
        log_probabilities: The log probability of each sampled mode.
        entropies: The entropy of each distribution over modes, which is a bonus with weight `MODE_ENTROPY_WEIGHT`.
    """
    advantages = stop_gradient(rewards - rewards.mean())
    return -jnp.mean(advantages * log_probabilities + MODE_ENTROPY_WEIGHT * entropies)


def _compute_next_item_losses(
    actor: Actor, item_vectors: Array, states: Array, target_items: Array, dropout_key: PRNGKeyArray | None
) -> Float[Array, " batch"]:
    """Returns the softmax cross-entropy of each of `target_items`, with in-batch negatives.

    Those negatives are sampled in proportion to popularity, which `ActorScorer.item_biases` adds back.
    """
    preferences = jax.vmap(actor)(apply_dropout(states, ACTOR_DROPOUT_RATE, dropout_key))
    logits = preferences @ item_vectors[target_items].T
    return jax.nn.logsumexp(logits, 1) - jnp.diag(logits)


def compute_warm_start_loss(
    network: WarmStartNetwork, constants: None, examples: WarmStartExamples, key: PRNGKeyArray
) -> Array:
    """Returns the mean next-item cross-entropy of `network` on `examples`. `key` samples the modes and the dropout."""
    actor, item_vectors = network
    mode_key, dropout_key = jax.random.split(key)
    states = _sample_states(actor, item_vectors, examples.memory, mode_key).states
    return _compute_next_item_losses(actor, item_vectors, states, examples.target_item, dropout_key).mean()


def compute_mode_loss(
    mode_network: MLP, frozen_network: WarmStartNetwork, transitions: DDPGTransitions, key: PRNGKeyArray
) -> Array:
    """Returns the REINFORCE loss of `mode_network` within the warm-started `frozen_network`, on held-out `transitions`.

    A mode's reward is the log-likelihood that it gives the next item. `key` samples the modes.
    """
    actor = eqx.tree_at(lambda actor: actor.reader.mode_network, frozen_network.actor, mode_network)
    item_vectors = frozen_network.item_vectors
    sampled = _sample_states(actor, item_vectors, transitions.memory, key)
    # The baseline is the same step under a second sample, because rewards vary far more by step than by mode.
    baseline = _sample_states(actor, item_vectors, transitions.memory, jax.random.fold_in(key, 1))
    losses = _compute_next_item_losses(actor, item_vectors, sampled.states, transitions.target_item, None)
    baseline_losses = _compute_next_item_losses(actor, item_vectors, baseline.states, transitions.target_item, None)
    return compute_reinforce_loss(baseline_losses - losses, sampled.mode_log_probabilities, sampled.mode_entropies)


def add_exploration_noise(
    actions: Float[Array, "batch width"], noise_scale: Array, is_relative: bool, key: PRNGKeyArray
) -> Float[Array, "batch width"]:
    """Returns `actions` plus DDPG's Gaussian exploration noise, with standard deviation `noise_scale`.

    If `is_relative`, `noise_scale` is multiplied by each action's root mean square, which suits unbounded actions.
    """
    if is_relative:
        noise_scale = noise_scale * jnp.sqrt(jnp.mean(actions**2, 1, keepdims=True))
    return actions + noise_scale * jax.random.normal(key, actions.shape)


def compute_critic_loss(networks: DDPGNetworks, states: Array, actions: Array, td_targets: Array) -> Array:
    """Returns DDPG's critic loss, `mean((Q(states, actions) - td_targets)^2) / 2`, for the critic of `networks`."""
    q_values = networks.compute_q_value(stop_gradient(states), actions)
    return jnp.mean((q_values - td_targets) ** 2) / 2


def compute_actor_loss(networks: DDPGNetworks, states: Array, policy_actions: Array) -> Array:
    """Returns DDPG's actor loss, `-mean(Q(states, policy_actions))`, with the critic of `networks` held constant.

    Its gradient through `policy_actions` is the deterministic policy gradient.
    """
    frozen_networks = stop_gradient(networks)
    return -frozen_networks.compute_q_value(stop_gradient(states), policy_actions).mean()


def compute_ddpg_loss(
    networks: DDPGNetworks, constants: DDPGLossConstants, transitions: DDPGTransitions, key: PRNGKeyArray
) -> Array:
    """Acts in `transitions`, and returns the sum of the critic loss, the actor loss and a third loss of `networks`.

    The third is the next-item loss if `constants.is_warm_started`, and otherwise the mode network's REINFORCE loss.
    `key` samples the modes, the exploration noise and the dropout.
    """
    mode_key, noise_key, next_mode_key, dropout_key = jax.random.split(key, 4)
    item_vectors = constants.item_vectors
    sampled = _sample_states(networks.actor, item_vectors, transitions.memory, mode_key)
    states = sampled.states
    policy_actions = jax.vmap(networks.actor)(states)
    actions = add_exploration_noise(policy_actions, constants.noise_scale, constants.is_warm_started, noise_key)
    actions = stop_gradient(actions)
    rewards = jax.vmap(compute_action_reward, (None, 0, 0, 0, 0))(
        constants, actions, transitions.target_item, transitions.earlier_items, transitions.later_items
    )

    target_networks = constants.target_networks
    next_states = _sample_states(target_networks.actor, item_vectors, transitions.next_memory, next_mode_key).states
    next_actions = jax.vmap(target_networks.actor)(next_states)
    next_values = target_networks.compute_q_value(next_states, next_actions)
    td_targets = compute_td_target(rewards, transitions.has_next_step, next_values, constants.discount)

    critic_loss = compute_critic_loss(networks, states, actions, td_targets)
    actor_loss = compute_actor_loss(networks, states, policy_actions)
    loss = critic_loss + actor_loss
    if constants.is_warm_started:
        losses = _compute_next_item_losses(networks.actor, item_vectors, states, transitions.target_item, dropout_key)
        return loss + losses.mean()
    return loss + compute_reinforce_loss(rewards, sampled.mode_log_probabilities, sampled.mode_entropies)
