"""Confidence intervals, clustered by user because one user's rows are not independent."""

from typing import NamedTuple

import numpy as np
import scipy


class ConfidenceInterval(NamedTuple):
    """A point estimate and its bounds. An unknown bound is infinite."""

    mean: float
    low: float
    high: float

    def as_dict(self) -> dict[str, float | None]:
        """Returns the fields with None for each non-finite value, because JSON has no infinity."""
        return {name: value if np.isfinite(value) else None for name, value in self._asdict().items()}

    def clip(self, minimum: float, maximum: float = np.inf) -> ConfidenceInterval:
        """Clips the interval to the possible values, `minimum` to `maximum`. An unknown bound stays unknown."""

        def clip_value(value: float) -> float:
            return float(np.clip(value, minimum, maximum)) if np.isfinite(value) else value

        return ConfidenceInterval(*map(clip_value, self))


def compute_t_interval(
    mean: float, standard_error: float, degrees_of_freedom: float, level: float = 0.95
) -> ConfidenceInterval:
    """Returns Student's t interval at confidence `level` for a `mean` with `standard_error`.

    The interval is unbounded unless `degrees_of_freedom` is positive.
    """
    if degrees_of_freedom > 0:
        half_width = scipy.special.stdtrit(degrees_of_freedom, (1 + level) / 2) * standard_error
    else:
        half_width = np.inf
    return ConfidenceInterval(float(mean), float(mean - half_width), float(mean + half_width))


def compute_ratio_and_error(numerators: np.ndarray, denominators: np.ndarray) -> tuple[float, float]:
    """Returns `sum(numerators) / sum(denominators)` and its standard error by the delta method.

    Each element of the arrays belongs to one independent sampling unit.
    """
    denominator_sum = denominators.sum()
    if denominator_sum == 0:
        return 0.0, np.inf
    unit_count = len(denominators)
    ratio = numerators.sum() / denominator_sum
    residual_sum_of_squares = np.sum((numerators - ratio * denominators) ** 2)
    standard_error = np.sqrt(residual_sum_of_squares * unit_count / max(unit_count - 1, 1)) / abs(denominator_sum)
    return ratio, standard_error


def _sum_by_user(values: np.ndarray, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sum of `values` and the row count for each distinct element of `users`."""
    _, user_indices, row_counts = np.unique(users, return_inverse=True, return_counts=True)
    return np.bincount(user_indices, values), row_counts


def compute_mean_interval(values: np.ndarray, users: np.ndarray, level: float = 0.95) -> ConfidenceInterval:
    """Returns the mean of `values` with a t interval at confidence `level`. `users` has each row's user."""
    user_sums, row_counts = _sum_by_user(values, users)
    mean, standard_error = compute_ratio_and_error(user_sums, row_counts)
    return compute_t_interval(mean, standard_error, len(row_counts) - 1, level)


def compute_wilson_interval(values: np.ndarray, users: np.ndarray) -> ConfidenceInterval:
    """Returns the mean of `values`, which lie between 0 and 1, with a 95% interval within the same range.

    It is Wilson's score interval at the effective sample size (Kish, 1965) of the standard error clustered by `users`.
    If all values are 0, or all are 1, the effective sample size is the number of users.
    """
    user_sums, row_counts = _sum_by_user(values, users)
    proportion, standard_error = compute_ratio_and_error(user_sums, row_counts)
    user_count = len(row_counts)
    if user_count < 2:
        return ConfidenceInterval(float(proportion), -np.inf, np.inf)
    variance = proportion * (1 - proportion)
    inverse_sample_size = standard_error**2 / variance if variance > 1e-12 else 1 / user_count
    weight = scipy.special.stdtrit(user_count - 1, 0.975) ** 2 * inverse_sample_size
    centre = (proportion + weight / 2) / (1 + weight)
    half_width = np.sqrt(weight * max(variance, 0) + weight**2 / 4) / (1 + weight)
    low = min(centre - half_width, proportion)
    high = max(centre + half_width, proportion)
    return ConfidenceInterval(proportion, low, high).clip(0, 1)


def compute_skewed_mean_interval(values: np.ndarray, users: np.ndarray) -> ConfidenceInterval:
    """Returns the mean of heavy-tailed `values`, such as weighted rewards, with a 95% interval clustered by `users`.

    A sample that lacks the rare large values underestimates both the mean and the variance. The interval is therefore
    extended on the side of the skew (Hall, 1992), and its degrees of freedom are reduced by the kurtosis.
    """
    user_sums, row_counts = _sum_by_user(values, users)
    mean, standard_error = compute_ratio_and_error(user_sums, row_counts)
    user_count = len(row_counts)
    if user_count < 2 or standard_error < 1e-12:
        return compute_t_interval(mean, standard_error, user_count - 1)
    residuals = (user_sums - mean * row_counts) / (standard_error * row_counts.sum())
    degrees_of_freedom = min(2 / np.sum(residuals**4), user_count - 1)
    _, low, high = compute_t_interval(mean, standard_error, degrees_of_freedom)
    skew_correction = float(standard_error * np.sum(residuals**3) * (2 * 1.96**2 + 1) / 6)
    return ConfidenceInterval(float(mean), low + min(skew_correction, 0), high + max(skew_correction, 0))


def compute_relative_gain(values: np.ndarray, baseline_values: np.ndarray) -> ConfidenceInterval:
    """Returns `sum(values) / sum(baseline_values) - 1` with a 95% interval. The arrays are paired by user."""
    gain, standard_error = compute_ratio_and_error(values - baseline_values, baseline_values)
    return compute_t_interval(gain, standard_error, len(baseline_values) - 1)
