"""A2C (Mnih et al., 2016), and PPO (Schulman et al., 2017) as A2C with additional epochs on each batch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Float, Int, PRNGKeyArray

from longplay.agents.policy.networks import ActionSpace, ActionWeights, PolicyNetwork
from longplay.agents.policy.simulator import (
    EnvironmentState,
    LearnedEnvironment,
    PolicyTransition,
    collect_rollouts,
    flatten_rollouts,
)
from longplay.arrays import Array
from longplay.learning.optimizer import apply_adam_step, initialize_optimizer_state
from longplay.learning.rl_losses import compute_gae_advantages, compute_ppo_clipped_objective, compute_td_target
from longplay.learning.sampling import sample_by_inverse_cdf

A2C_ENVIRONMENT_COUNT = 100
A2C_ROLLOUT_STEPS = 5  # in each environment between two updates
A2C_UPDATES_PER_ROUND = 100  # a round is one compiled call
VALUE_LOSS_WEIGHT = 0.5
GAE_LAMBDA = 0.95
PPO_CLIP_RANGE = 0.2


class _PolicySamples(NamedTuple):
    """What the sampling policy records with each action."""

    extra_actions: Int[Array, "batch samples"]  # from the same softmax as the action that was taken
    log_probability: Float[Array, " batch"]  # of the action that was taken


class _ActorCriticBatch(NamedTuple):
    transitions: PolicyTransition
    samples: _PolicySamples
    advantages: Float[Array, " batch"]  # centred
    value_targets: Float[Array, " batch"]


def _sample_softmax_actions(logits: Array, uniform_samples: Array) -> tuple[Array, _PolicySamples]:
    # Clipping keeps the exponential finite, without the pass that would find the largest logit.
    weights = jnp.exp(logits.clip(-60, 60))
    sampled_actions, weight_sums = sample_by_inverse_cdf(weights, uniform_samples)
    actions = sampled_actions[:, 0]
    log_probability = jnp.log(weights[jnp.arange(len(weight_sums)), actions] / weight_sums)
    return actions, _PolicySamples(sampled_actions[:, 1:], log_probability)


def _compute_policy_gradient_objective(action_weights: ActionWeights, hidden: Array, batch: _ActorCriticBatch) -> Array:
    """Returns a surrogate whose gradient is A2C's policy gradient, `advantage * grad log pi(action)`.

    The gradient of a log softmax is that of the action's logit minus its mean under the policy. The network is the one
    that sampled the batch, so its extra samples estimate that mean without bias, and no other logit is computed.
    """
    logits = action_weights.score_actions(
        hidden[:, None], jnp.column_stack([batch.transitions.action, batch.samples.extra_actions])
    )
    return batch.advantages * (logits[:, 0] - logits[:, 1:].mean(1))


def _compute_ppo_objective(
    action_weights: ActionWeights, action_space: ActionSpace, hidden: Array, batch: _ActorCriticBatch
) -> Array:
    transitions = batch.transitions
    logits = action_space.mask_used_actions(action_weights(hidden), transitions.observation)
    log_normaliser = jax.nn.logsumexp(logits, 1)
    log_probability = action_weights.score_actions(hidden, transitions.action) - log_normaliser
    log_ratio = log_probability - batch.samples.log_probability
    return compute_ppo_clipped_objective(jnp.exp(log_ratio.clip(max=10)), batch.advantages, PPO_CLIP_RANGE)


def compute_actor_critic_loss(
    network: PolicyNetwork, action_space: ActionSpace, batch: _ActorCriticBatch, is_on_policy: bool
) -> Array:
    """Returns the critic's weighted squared error on `batch`, minus the actor's objective.

    This is the A2C loss if `is_on_policy`, which requires that `network` sampled `batch`, and otherwise the PPO loss.
    """
    hidden, values = network(action_space, batch.transitions.observation)
    action_weights = network.score_layer.build_weights(action_space)
    if is_on_policy:
        objective = _compute_policy_gradient_objective(action_weights, hidden, batch)
    else:
        objective = _compute_ppo_objective(action_weights, action_space, hidden, batch)
    return jnp.mean(VALUE_LOSS_WEIGHT * (values - batch.value_targets) ** 2 - objective)


def _build_batch(
    network: PolicyNetwork,
    action_space: ActionSpace,
    rollouts: tuple[PolicyTransition, _PolicySamples],
    discount: Array,
) -> _ActorCriticBatch:
    """Flattens `rollouts`, of shape [steps, environments], and adds their GAE advantages and value targets."""
    time_major_transitions, _ = rollouts
    transitions, samples = flatten_rollouts(rollouts)
    _, values = network(action_space, transitions.observation)
    _, next_values = network(action_space, transitions.next_observation)
    td_errors = compute_td_target(transitions.reward, transitions.stay_probability, next_values, discount) - values
    advantages = compute_gae_advantages(
        td_errors.reshape(A2C_ROLLOUT_STEPS, -1),
        time_major_transitions.stay_probability,
        time_major_transitions.is_done,
        discount * GAE_LAMBDA,
    ).ravel()
    return stop_gradient(_ActorCriticBatch(transitions, samples, advantages - advantages.mean(), values + advantages))


@eqx.filter_jit
def _run_training_round(
    environment: LearnedEnvironment,
    action_space: ActionSpace,
    network: PolicyNetwork,
    optimizer_state: Any,
    hyperparameters: Float[Array, " 2"],
    seed: Array,
    epoch_count: int,
) -> tuple[PolicyNetwork, Any]:
    learning_rate, discount = hyperparameters

    def run_update(carry: tuple[EnvironmentState, PolicyNetwork, Any], key: PRNGKeyArray) -> tuple[tuple, None]:
        environment_states, network, optimizer_state = carry
        environment_states, rollouts = collect_rollouts(
            environment, action_space, network, environment_states, _sample_softmax_actions, A2C_ROLLOUT_STEPS, key
        )
        batch = _build_batch(network, action_space, rollouts, discount)

        def run_epoch(network: PolicyNetwork, optimizer_state: Any, is_on_policy: bool) -> tuple[PolicyNetwork, Any]:
            gradients = jax.grad(compute_actor_critic_loss)(network, action_space, batch, is_on_policy)
            return apply_adam_step(network, optimizer_state, gradients, learning_rate)

        def run_ppo_epoch(_: Array, training_state: tuple[PolicyNetwork, Any]) -> tuple[PolicyNetwork, Any]:
            return run_epoch(*training_state, is_on_policy=False)

        network, optimizer_state = run_epoch(network, optimizer_state, is_on_policy=True)
        if epoch_count > 1:
            network, optimizer_state = jax.lax.fori_loop(1, epoch_count, run_ppo_epoch, (network, optimizer_state))
        return (environment_states, network, optimizer_state), None

    keys = jax.random.split(jax.random.key(seed), A2C_UPDATES_PER_ROUND + 1)
    environment_states = environment.sample_start_states(keys[0], A2C_ENVIRONMENT_COUNT)
    final_carry, _ = jax.lax.scan(run_update, (environment_states, network, optimizer_state), keys[1:])
    _, network, optimizer_state = final_carry
    return network, optimizer_state


def train_actor_critic(
    environment: LearnedEnvironment,
    action_space: ActionSpace,
    network: PolicyNetwork,
    rng: np.random.Generator,
    *,
    learning_rate: float,
    discount: float,
    epoch_count: int = 1,
) -> Iterator[PolicyNetwork]:
    """Trains indefinitely, and yields the network after each round of `A2C_UPDATES_PER_ROUND` updates.

    Each update uses `A2C_ENVIRONMENT_COUNT * A2C_ROLLOUT_STEPS` new transitions.

    Args:
        environment: The simulator.
        action_space: The actions.
        network: The initial network.
        rng: Seeds each round.
        learning_rate: Adam's learning rate.
        discount: The discount factor for each step.
        epoch_count: The number of epochs on each batch: 1 for A2C, and more for PPO.
    """
    optimizer_state = initialize_optimizer_state(network)
    hyperparameters = np.array([learning_rate, discount], np.float32)  # an array needs no recompilation
    while True:
        seed = np.array(rng.integers(2**31), np.int32)
        network, optimizer_state = _run_training_round(
            environment, action_space, network, optimizer_state, hyperparameters, seed, epoch_count
        )
        yield network
