"""An item's expected reward before it has any events, from the items that share its tags and features."""

import numpy as np
from jaxtyping import Float

from longplay.learning.random_effects import cross_fit_random_effects, fit_random_effects
from longplay.scorers.base import TrainingData
from longplay.scorers.design_blocks import build_item_blocks, select_block_rows

PRIOR_FOLD_COUNT = 5
PRIOR_EVENT_COUNT = 10  # the pseudo-events that shrink an item's mean reward before the regression


def compute_content_priors(data: TrainingData) -> Float[np.ndarray, " items"]:
    """Returns each item's expected scaled reward in excess of the mean of `data`, from its tags and features.

    The regression is cross-fitted over items, so no item's prior depends on its own events.
    """
    item_count = data.catalogue.n_items
    rewards = data.scaled_rewards
    event_counts = np.bincount(data.events.item, minlength=item_count)
    excess_sums = np.bincount(data.events.item, rewards - rewards.mean(), minlength=item_count)
    logged_items = np.flatnonzero(event_counts)
    excess_means = excess_sums[logged_items] / (event_counts[logged_items] + PRIOR_EVENT_COUNT)
    # The prior variances of `fit_random_effects` suit an outcome of unit scale.
    scale = excess_means.std() + 1e-6
    outcomes = excess_means / scale

    blocks = build_item_blocks(data.catalogue)
    del blocks["item"]
    logged_blocks = select_block_rows(blocks, logged_items)
    folds = np.arange(item_count) % PRIOR_FOLD_COUNT
    full_fit = fit_random_effects("real", outcomes, logged_blocks)
    fold_fits = cross_fit_random_effects(
        "real", outcomes, logged_blocks, folds[logged_items], PRIOR_FOLD_COUNT, full_fit, refit=logged_blocks
    )
    priors = np.zeros(item_count)
    for fold, fit in enumerate(fold_fits):
        priors[folds == fold] = fit.compute_linear_predictor(blocks)[folds == fold]
    return scale * (priors - priors[logged_items].mean())
