"""Shrinkage of the learned advantages, for the setting `cautious`.

One item's effect on future reward is small relative to the noise, and a network fits the noise too. A cautious agent
therefore ranks by two regularised terms: random effects of the item and of its tags and features, and the fraction of
the network's advantage that generalises to validation users.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.drn.network_types import RESPONSE_OUTCOME_COUNT
from longplay.arrays import SparseMatrix
from longplay.learning.confidence_intervals import compute_ratio_and_error
from longplay.learning.random_effects import fit_random_effects
from longplay.scorers.design_blocks import build_item_blocks
from longplay.state.types import Catalogue

MIN_SHRINKAGE_USERS = 10
TransitionValues = Float[np.ndarray, " transitions"]


def fit_item_advantages(
    catalogue: Catalogue,
    items: Int[np.ndarray, " transitions"],
    is_liked: Bool[np.ndarray, " transitions"],
    target_advantages: TransitionValues,
) -> tuple[Float[np.ndarray, "items responses"], TransitionValues]:
    """Fits random effects of items, tags and item features, separately for skips and for likes.

    Args:
        catalogue: The catalogue that has the items' tags and features.
        items: The item that was shown in each transition.
        is_liked: Whether the response to it was a like.
        target_advantages: Each transition's temporal-difference target, minus the mean Q of its candidates.

    Returns:
        Each item's advantage after a skip and after a like, and the residuals of `target_advantages`.
    """
    item_blocks = build_item_blocks(catalogue)
    item_advantages = np.zeros((catalogue.n_items, RESPONSE_OUTCOME_COUNT))
    residuals = target_advantages.astype(float)
    target_scale = target_advantages.std() + 1e-9
    for response in np.unique(is_liked):
        response_mask = is_liked == response
        shown_items = items[response_mask]
        design_blocks: dict[str, SparseMatrix] = {name: block[shown_items] for name, block in item_blocks.items()}
        fit = fit_random_effects("real", target_advantages[response_mask] / target_scale, design_blocks, sweeps=4)
        item_effects = target_scale * fit.compute_linear_predictor(item_blocks)
        # Both responses are centred on all shown items. Centring each on its own transitions would add a spurious
        # difference between a like and a skip.
        item_advantages[:, int(response)] = item_effects - item_effects[items].mean()
        residuals[response_mask] -= item_effects[shown_items] + target_scale * fit.intercept
    return item_advantages, residuals


def estimate_shrinkage(
    predicted_advantages: TransitionValues, target_advantages: TransitionValues, users: Int[np.ndarray, " transitions"]
) -> float:
    """Returns the factor, between 0 and 1, by which to multiply a network's advantages.

    It is the regression slope of `target_advantages` on `predicted_advantages`, minus its standard error clustered by
    `users`. With fewer than `MIN_SHRINKAGE_USERS` distinct users it is 0.
    """
    distinct_users, user_indices = np.unique(users, return_inverse=True)
    if len(distinct_users) < MIN_SHRINKAGE_USERS:
        return 0.0
    cross_products = np.bincount(user_indices, predicted_advantages * target_advantages)
    sums_of_squares = np.bincount(user_indices, predicted_advantages**2)
    slope, standard_error = compute_ratio_and_error(cross_products, sums_of_squares)
    return float(np.clip(slope - standard_error, 0, 1))
