"""Samples from a categorical distribution over many items, with one random number for each sample."""

import jax.numpy as jnp
from jaxtyping import Float, Int

from longplay.arrays import Array

SAMPLING_GROUP_SIZE = 64


def _invert_cdf(weights: Float[Array, " n #samples m"], mass: Float[Array, "n samples"]) -> tuple[Array, Array]:
    """Returns the index at which the cumulative sum of `weights` exceeds `mass`, and the mass remaining at that index.

    A rounding error never selects an index of zero weight.
    """
    category_count = weights.shape[-1]
    exclusive_sums = weights @ jnp.triu(jnp.ones((category_count, category_count)), 1)
    is_reached = (exclusive_sums <= mass[..., None]) & (weights > 0)
    index = jnp.max(jnp.arange(category_count) * is_reached, axis=-1)
    remaining_mass = mass - jnp.max(exclusive_sums * is_reached, axis=-1)
    return index, remaining_mass


def sample_by_inverse_cdf(
    weights: Float[Array, "n items"], uniform_samples: Float[Array, "n samples"]
) -> tuple[Int[Array, "n samples"], Float[Array, " n"]]:
    """Samples items with replacement by a two-level inverse CDF: first a group of items, then an item within it.

    Args:
        weights: Unnormalised probabilities. The item count must be a multiple of `SAMPLING_GROUP_SIZE`.
        uniform_samples: One number between 0 and 1 for each item to sample.

    Returns:
        The sampled item indices, and the sum of each row of `weights`.
    """
    row_count = len(weights)
    grouped_weights = weights.reshape(row_count, -1, SAMPLING_GROUP_SIZE)
    group_sums = grouped_weights.sum(2)
    row_sums = group_sums.sum(1)
    group_indices, remaining_mass = _invert_cdf(group_sums[:, None], uniform_samples * row_sums[:, None])
    group_starts = group_indices * SAMPLING_GROUP_SIZE
    sampled_group_weights = grouped_weights[jnp.arange(row_count)[:, None], group_indices]
    indices_in_group, _ = _invert_cdf(sampled_group_weights, remaining_mass)
    return group_starts + indices_in_group, row_sums
