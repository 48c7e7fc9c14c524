"""Fixed-effects regression, which the analyses of leaving and returning share."""

from collections.abc import Callable, Sequence

import numpy as np

from longplay.learning.confidence_intervals import ConfidenceInterval, compute_ratio_and_error, compute_t_interval
from longplay.learning.random_effects import subtract_group_means

MAX_REPORTED_EFFECTS = 8
MIN_GROUP_ROWS = 30  # of a step, tag or item
type NameDecoder = Callable[[np.ndarray], Sequence[str]]  # gives the display names of item or tag indices


def estimate_effect(
    outcome: np.ndarray, treatment: np.ndarray, users: np.ndarray, *groups: np.ndarray, level: float = 0.95
) -> ConfidenceInterval:
    """Returns the slope of the 0/1 `outcome` on `treatment`, with fixed effects for `users` and each of `groups`.

    The interval has the confidence `level` and is clustered by user. It is unbounded if the fixed effects leave
    `treatment` varying in fewer than about `MIN_GROUP_ROWS` rows.
    """
    outcome_residuals = subtract_group_means(outcome, users, *groups)
    treatment_residuals = subtract_group_means(treatment, users, *groups)
    squares = treatment_residuals**2
    is_collinear = squares.sum() < 1e-3 * treatment.var() * len(treatment) + 1e-6
    has_few_effective_rows = squares.sum() ** 2 < MIN_GROUP_ROWS * (squares @ squares)
    if is_collinear or has_few_effective_rows:
        return ConfidenceInterval(0.0, -np.inf, np.inf)
    user_products = np.bincount(users, treatment_residuals * outcome_residuals)
    slope, standard_error = compute_ratio_and_error(user_products, np.bincount(users, squares))
    return compute_t_interval(slope, standard_error, len(np.unique(users)) - 1, level).clip(-1, 1)
