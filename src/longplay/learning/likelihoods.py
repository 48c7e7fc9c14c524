"""The likelihood families of generalised linear models.

| Family | Distribution | Link function |
|---|---|---|
| `binary` | Bernoulli | logit |
| `real` | Gaussian | identity |
| `count` | Poisson | log |
"""

from types import ModuleType
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from longplay.arrays import Array

LikelihoodFamily = Literal["binary", "real", "count"]


def _get_array_namespace(array: Array) -> ModuleType:
    return jnp if isinstance(array, jax.Array) else np


def apply_inverse_link(family: LikelihoodFamily, linear_predictor: Array) -> Array:
    """Returns the mean outcome under `family` for `linear_predictor`, a NumPy or JAX array."""
    if family == "binary":
        sigmoid = jax.nn.sigmoid if isinstance(linear_predictor, jax.Array) else scipy.special.expit
        return sigmoid(linear_predictor)
    if family == "real":
        return linear_predictor
    return _get_array_namespace(linear_predictor).exp(linear_predictor.clip(max=20))


def compute_negative_log_likelihood(family: LikelihoodFamily, linear_predictor: Array, outcome: Array) -> Array:
    """Returns the negative log-likelihood of each `outcome`, without the terms that are free of `linear_predictor`.

    By `family` it is the log loss, half the squared error, or the Poisson loss. It accepts NumPy and JAX arrays.
    """
    if family == "binary":
        return _get_array_namespace(linear_predictor).logaddexp(0, linear_predictor) - outcome * linear_predictor
    if family == "real":
        return (linear_predictor - outcome) ** 2 / 2
    return apply_inverse_link(family, linear_predictor) - outcome * linear_predictor


def compute_gradient_and_curvature(
    family: LikelihoodFamily, linear_predictor: np.ndarray, outcome: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first derivative and the negated second derivative of each `outcome`'s log-likelihood.

    Both are with respect to `linear_predictor`. For the `real` `family`, the variance is the mean squared residual.
    """
    mean = apply_inverse_link(family, linear_predictor)
    residual = outcome - mean
    if family == "binary":
        return residual, mean * (1 - mean)
    if family == "real":
        variance = max(np.mean(residual**2), 1e-6)
        return residual / variance, np.full_like(linear_predictor, 1 / variance)
    return residual, mean


def apply_link(family: LikelihoodFamily, mean: Array) -> Array:
    """Returns the linear predictor under `family` for `mean`, which is clipped so that the result is finite."""
    xp = _get_array_namespace(mean)
    if family == "binary":
        probability = xp.clip(mean, 1e-4, 1 - 1e-4)
        return xp.log(probability / (1 - probability))
    if family == "real":
        return mean
    return xp.log(xp.clip(mean, 1e-4, None))


class ListwiseLoss(NamedTuple):
    """A loss that depends only on the differences between the predictors of a page, and its derivatives."""

    total: float
    gradients: np.ndarray
    curvatures: np.ndarray  # the diagonal of the Hessian


def compute_listwise_loss(
    family: LikelihoodFamily, linear_predictor: np.ndarray, outcome: np.ndarray, is_page_start: np.ndarray
) -> ListwiseLoss:
    """Returns the listwise loss of `linear_predictor` for `outcome`. `is_page_start` marks each page's first row.

    For the `binary` `family` it is the softmax cross-entropy of each like within its page (ListNet, Cao et al., 2007).
    Otherwise it is half the squared error after subtracting each page's mean error.
    """
    page_starts = np.flatnonzero(is_page_start)
    page_sizes = np.diff(page_starts, append=len(outcome))

    def reduce_pages(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        return np.repeat(operation.reduceat(values, page_starts), page_sizes)

    if family != "binary":
        errors = linear_predictor - outcome
        row_page_sizes = np.repeat(page_sizes, page_sizes)
        centred_errors = errors - reduce_pages(np.add, errors) / row_page_sizes
        return ListwiseLoss(float(centred_errors @ centred_errors / 2), centred_errors, 1 - 1 / row_page_sizes)
    shifted_predictor = linear_predictor - reduce_pages(np.maximum, linear_predictor)
    weights = np.exp(shifted_predictor)
    normalisers = reduce_pages(np.add, weights)
    probabilities = weights / normalisers
    expected_likes = reduce_pages(np.add, outcome) * probabilities
    total = (outcome * (np.log(normalisers) - shifted_predictor)).sum(dtype=float)
    return ListwiseLoss(float(total), expected_likes - outcome, expected_likes * (1 - probabilities))
