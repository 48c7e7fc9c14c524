"""Reinforcement-learning targets and objectives, one equation in each function.

A stay probability is the probability that the visit continues after a step. It distinguishes termination from
truncation: the value after a user leaves is zero, whereas a truncated visit is bootstrapped.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from longplay.arrays import Array

TimeMajorArray = Float[Array, "steps ..."]


def compute_td_target(reward: Array, stay_probability: Array, next_value: Array, discount: Array) -> Array:
    """Returns the one-step temporal-difference target, `reward + discount * stay_probability * next_value`."""
    return reward + discount * stay_probability * next_value


def compute_dueling_q_values(value: Float[Array, ""], advantages: Float[Array, "actions ..."]) -> Array:
    """Returns the dueling Q-values, `value + advantages - mean(advantages)` (Wang et al., 2016, equation 9)."""
    return value + advantages - advantages.mean()


def compute_double_q_value(
    online_q: Float[Array, "... actions"],
    target_q: Float[Array, "... actions"],
    action_mask: Bool[Array, "... actions"],
) -> Float[Array, "..."]:
    """Returns `target_q` at the argmax of `online_q` within `action_mask`.

    This is the bootstrap value of Double DQN (van Hasselt et al., 2016, equation 4).
    """
    greedy_action = jnp.where(action_mask, online_q, -jnp.inf).argmax(axis=-1, keepdims=True)
    return jnp.take_along_axis(target_q, greedy_action, axis=-1)[..., 0]


def compute_gae_advantages(
    td_errors: TimeMajorArray,
    stay_probabilities: TimeMajorArray,
    is_visit_end: Bool[Array, "steps ..."],
    trace_decay: Array,
) -> TimeMajorArray:
    """Returns the advantages by generalised advantage estimation, GAE (Schulman et al., 2016).

    Args:
        td_errors: The one-step temporal-difference errors.
        stay_probabilities: The probability that the visit continues after each step.
        is_visit_end: Marks each step whose successor belongs to another visit.
        trace_decay: The discount multiplied by lambda.
    """

    def accumulate_advantage(next_advantage: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        td_error, step_decay = step
        advantage = td_error + step_decay * next_advantage
        return advantage, advantage

    final_advantage = jnp.zeros_like(td_errors[0])
    step_decays = trace_decay * stay_probabilities * ~is_visit_end
    _, advantages = jax.lax.scan(accumulate_advantage, final_advantage, (td_errors, step_decays), reverse=True)
    return advantages


def compute_ppo_clipped_objective(probability_ratio: Array, advantage: Array, clip_epsilon: float) -> Array:
    """Returns PPO's clipped surrogate objective (Schulman et al., 2017, equation 7).

    Args:
        probability_ratio: The action's probability under the current policy, over that under the sampling policy. At a
            ratio of 1, the gradient equals A2C's.
        advantage: The action's estimated advantage.
        clip_epsilon: The distance from 1 at which the ratio is clipped.
    """
    unclipped_objective = probability_ratio * advantage
    clipped_objective = probability_ratio.clip(1 - clip_epsilon, 1 + clip_epsilon) * advantage
    return jnp.minimum(unclipped_objective, clipped_objective)


def compute_cql_penalty(q_values: Float[Array, "... actions"], logged_action_q: Array) -> Array:
    """Returns `logsumexp(q_values) - logged_action_q`.

    This is the regulariser of conservative Q-learning, CQL (Kumar et al., 2020, equation 4).
    """
    return jax.nn.logsumexp(q_values, axis=-1) - logged_action_q


def compute_crr_weight(advantage: Array, temperature: float, max_weight: float = 20.0) -> Array:
    """Returns `min(exp(advantage / temperature), max_weight)`.

    This is an action's imitation weight in critic-regularised regression, CRR (Wang et al., 2020, equation 4).
    """
    return jnp.minimum(jnp.exp(advantage / temperature), max_weight)
