"""The planner's value function V: the expected remaining reward of a visit, given that the user stays after an item."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from longplay.arrays import Array
from longplay.nets.layers import MLP

VALUE_SCALE_TOP_K = 16


def average_over_outcomes(values_by_outcome: Float[Array, "... 2"], like_probability: Array) -> Float[Array, "..."]:
    """Returns the expectation under `like_probability` of `values_by_outcome`, whose last axis is (skip, like)."""
    return values_by_outcome[..., 0] * (1 - like_probability) + values_by_outcome[..., 1] * like_probability


def compute_value_scale(candidate_rewards: Float[Array, " candidates"]) -> Float[Array, ""]:
    """Returns the mean magnitude of the `VALUE_SCALE_TOP_K` largest non-zero `candidate_rewards`.

    V is learned in this unit, so that it generalises to users with higher or lower rewards, and to later days when
    their best items have been consumed.
    """
    top_rewards, _ = jax.lax.top_k(jnp.abs(candidate_rewards), min(VALUE_SCALE_TOP_K, len(candidate_rewards)))
    return top_rewards.sum() / jnp.maximum((top_rewards > 0).sum(), 1) + 1e-6


def compute_value_features(
    step: Array, standardised_history: Float[Array, " history"], remaining_candidate_count: Array
) -> Float[Array, " features"]:
    """Returns the inputs of V: `step`, `remaining_candidate_count` and `standardised_history`, each rescaled."""
    step_feature = step / 8 - 2
    candidate_count_feature = jnp.minimum(remaining_candidate_count / VALUE_SCALE_TOP_K, 2) - 2
    return jnp.concatenate([jnp.stack([step_feature, candidate_count_feature]), standardised_history / 4])


class ValueFunction(eqx.Module):
    """Predicts V as a relative deviation from `mean_visit_length`."""

    network: MLP
    mean_visit_length: Float[Array, ""]  # in the log, in items. It is the value that an untrained network predicts

    def __call__(self, features: Float[Array, "... features"]) -> Float[Array, "... 2"]:
        """Returns V at `features` after a skip and after a like, in units of `compute_value_scale`."""
        outputs = self.network(features)
        skip_value = 1 + outputs[..., :1]
        like_effect = outputs[..., 1:] * jnp.array([0, 0.2])
        return self.mean_visit_length * (skip_value + like_effect)
