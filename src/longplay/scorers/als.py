"""Matrix factorisation by alternating least squares (ALS). A user's factors are folded in from the state's window.

With implicit feedback, every unobserved cell is a zero of low confidence (Hu, Koren and Volinsky, 2008). With explicit
feedback, only the observed cells count, and the factors explain the residual of the item's and the user's means.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import scipy
from jaxtyping import Float

from longplay.arrays import Array, FeedbackType, SparseMatrix, split_sparse_rows
from longplay.learning.likelihoods import apply_inverse_link
from longplay.nets.layers import to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.runtime.resources import map_in_threads
from longplay.scorers.base import (
    FitContext,
    FitResult,
    ItemSelection,
    Scorer,
    TrainingData,
    compute_recency_weights,
    select_item_rows,
)
from longplay.scorers.hyperparameter_search import search_hyperparameters
from longplay.scorers.popularity import compute_popularity_scores
from longplay.settings.algorithms import EmbeddingConfig
from longplay.state.types import Catalogue, State

IMPLICIT_CONFIDENCE = 10.0  # added for a positive to the confidence of an unobserved cell, which is 1
ALS_ITERATION_COUNT = 6
ALS_BATCH_CELL_COUNT = 2**16  # the number of observed cells whose rows are solved together
CACHE_CHUNK_CELL_COUNT = 4096  # the factors of this many cells fit in the CPU cache


def _compute_weights_and_targets(feedback_type: FeedbackType, item_biases: Any, rewards: Any) -> tuple[Any, Any]:
    """Returns the least-squares weights and weighted targets of observed cells, for NumPy or JAX arrays.

    With explicit feedback they define one Newton step from `item_biases`, the cells' scores without factors.
    """
    if feedback_type == "choice":
        return IMPLICIT_CONFIDENCE * rewards, (IMPLICIT_CONFIDENCE + 1) * rewards
    expected_rewards = apply_inverse_link(feedback_type, item_biases)
    if feedback_type == "binary":
        return expected_rewards * (1 - expected_rewards), rewards - expected_rewards
    unit_weights = 1 + 0 * expected_rewards  # works in either array library
    return unit_weights, rewards - expected_rewards


class MatrixFactorisationScorer(Scorer):
    """Scores an item by its bias plus the dot product of its factors with the user's.

    Attributes:
        item_factors: The latent factors of each item.
        item_biases: Each item's score without factors. They are 0 with implicit feedback.
        regularization_matrix: The ridge penalty plus, with implicit feedback, the Gram matrix of `item_factors`, which
            accounts for the unobserved cells.
        recency_decay: With implicit feedback, the factor by which each later like reduces a like's weight.
        feedback_type: Selects the objective.
    """

    item_factors: Float[Array, "items rank"]
    item_biases: Float[Array, " items"]
    regularization_matrix: Float[Array, "rank rank"]
    recency_decay: Float[Array, ""]
    feedback_type: FeedbackType = eqx.field(static=True)

    def compute_user_factors(self, state: State) -> Float[Array, " rank"]:
        """Folds in the user: solves the normal equations of the events in `state` by conjugate gradients."""
        if self.feedback_type == "choice":
            rewards = compute_recency_weights(state, self.recency_decay)
        else:
            rewards = state.rewards
        weights, targets = _compute_weights_and_targets(self.feedback_type, self.item_biases[state.items], rewards)
        weights = weights * (state.items > 0)
        targets = targets * (state.items > 0)
        history_factors = self.item_factors[state.items]

        def apply_normal_matrix(vector: Array) -> Array:
            return self.regularization_matrix @ vector + (weights * (history_factors @ vector)) @ history_factors

        user_factors, _ = jax.scipy.sparse.linalg.cg(apply_normal_matrix, targets @ history_factors, maxiter=6)
        return user_factors

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        item_biases = select_item_rows(self.item_biases, items)
        item_factors = select_item_rows(self.item_factors, items)
        return item_biases + item_factors @ self.compute_user_factors(state)


class _RowBatch(NamedTuple):
    """The observed cells of consecutive users, or of consecutive items."""

    rows: slice
    weights: SparseMatrix
    targets: SparseMatrix


def _split_into_batches(weights: SparseMatrix, targets: SparseMatrix) -> list[_RowBatch]:
    row_slices = split_sparse_rows(weights.indptr, ALS_BATCH_CELL_COUNT)
    return [_RowBatch(rows, weights[rows], targets[rows]) for rows in row_slices]


def _build_batches(data: TrainingData, item_biases: np.ndarray) -> tuple[list[_RowBatch], list[_RowBatch]]:
    """Returns the observed cells of `data` in batches of users, and in batches of items."""
    events = data.events
    shape = (data.catalogue.n_users, len(item_biases))
    rewards = data.is_liked if data.feedback_type == "choice" else data.scaled_rewards

    def build_matrix(values: np.ndarray) -> SparseMatrix:
        return scipy.sparse.csr_array((values.astype(np.float32), (events.user, events.item)), shape)

    cell_values = _compute_weights_and_targets(data.feedback_type, item_biases.astype(np.float32)[events.item], rewards)
    weights, targets = map(build_matrix, cell_values)
    del cell_values, rewards  # lowers the peak memory use
    user_batches = _split_into_batches(weights, targets)
    item_batches = _split_into_batches(weights.T.tocsr(), targets.T.tocsr())
    return user_batches, item_batches


def _solve_least_squares(
    batch: _RowBatch,
    factors: Float[np.ndarray, "rows rank"],
    fixed_factors: Float[np.ndarray, "columns rank"],
    regularization_matrix: Float[np.ndarray, "rank rank"],
) -> Float[np.ndarray, "rows rank"]:
    """Returns `factors` after two conjugate-gradient steps on the least-squares problem of each row of `batch`."""
    row_count = len(factors)
    row_offsets = batch.weights.indptr
    cell_rows = np.repeat(np.arange(row_count), np.diff(row_offsets))
    cell_factors = fixed_factors.take(batch.weights.indices, 0)  # gathered once, so that later reads are sequential
    cell_count = len(cell_factors)
    chunk_starts = range(0, batch.weights.nnz + 1, CACHE_CHUNK_CELL_COUNT)
    chunks = [slice(start, start + CACHE_CHUNK_CELL_COUNT) for start in chunk_starts]

    def sum_factors_by_row(coefficients: np.ndarray) -> np.ndarray:
        cell_indices = np.arange(cell_count, dtype=row_offsets.dtype)
        coefficient_matrix = scipy.sparse.csr_array((coefficients, cell_indices, row_offsets), (row_count, cell_count))
        return coefficient_matrix @ cell_factors

    def apply_normal_matrix(vectors: np.ndarray) -> np.ndarray:
        dot_products = np.concatenate(
            [np.einsum("nr,nr->n", vectors.take(cell_rows[chunk], 0), cell_factors[chunk]) for chunk in chunks]
        )
        return vectors @ regularization_matrix + sum_factors_by_row(batch.weights.data * dot_products)

    residual = sum_factors_by_row(batch.targets.data) - apply_normal_matrix(factors)
    direction = residual
    for _ in range(2):
        product = apply_normal_matrix(direction)
        squared_residual_norm = np.vecdot(residual, residual)
        step_size = (squared_residual_norm / (np.vecdot(direction, product) + 1e-12))[:, None]
        factors = factors + step_size * direction
        residual = residual - step_size * product
        direction_weight = np.vecdot(residual, residual) / (squared_residual_norm + 1e-12)
        direction = residual + direction_weight[:, None] * direction
    return factors


def _run_als(
    data: TrainingData,
    ridge: float,
    initial_item_factors: Float[np.ndarray, "items rank"],
    iteration_count: int,
    budget: TimeBudget,
) -> MatrixFactorisationScorer:
    """Runs up to `iteration_count` iterations from `initial_item_factors`, and at least one whatever `budget` is."""
    is_implicit = data.feedback_type == "choice"
    item_factors = np.array(initial_item_factors)
    item_count, rank = item_factors.shape
    item_biases = np.zeros(item_count) if is_implicit else compute_popularity_scores(data)
    user_factors = np.zeros((data.catalogue.n_users, rank), np.float32)
    user_batches, item_batches = _build_batches(data, item_biases)

    def compute_regularization_matrix(fixed_factors: np.ndarray) -> np.ndarray:
        ridge_matrix = np.float32(ridge) * np.eye(rank, dtype=np.float32)
        if is_implicit:
            return ridge_matrix + fixed_factors.T @ fixed_factors
        return ridge_matrix

    def update_factors(factors: np.ndarray, batches: list[_RowBatch], fixed_factors: np.ndarray) -> None:
        regularization_matrix = compute_regularization_matrix(fixed_factors)

        def update_batch(batch: _RowBatch) -> None:
            solution = _solve_least_squares(batch, factors[batch.rows], fixed_factors, regularization_matrix)
            np.copyto(factors[batch.rows], solution)

        map_in_threads(update_batch, batches)
        if not is_implicit:
            item_factors[:, 0] = 1  # makes each user's first factor a bias

    is_warm_start = iteration_count < ALS_ITERATION_COUNT
    if is_warm_start:
        # User factors that are only two steps from zero would degrade the fitted item factors.
        update_factors(user_factors, user_batches, item_factors)
    for _ in range(iteration_count):
        update_factors(user_factors, user_batches, item_factors)
        update_factors(item_factors, item_batches, user_factors)
        if budget.remaining_seconds <= 0:
            break
    return MatrixFactorisationScorer(
        item_factors=to_device_float32(item_factors),
        item_biases=to_device_float32(item_biases),
        regularization_matrix=to_device_float32(compute_regularization_matrix(item_factors)),
        recency_decay=to_device_float32(1.0),
        feedback_type=data.feedback_type,
    )


def _initialize_item_factors(
    data: TrainingData, width: int, rng: np.random.Generator
) -> Float[np.ndarray, "items rank"]:
    item_count = data.catalogue.n_items
    if data.feedback_type == "choice":
        return rng.standard_normal((item_count, width), np.float32) * np.float32(0.1)
    item_factors = rng.standard_normal((item_count, width // 4), np.float32) * np.float32(0.3)
    item_factors[:, 0] = 1
    return item_factors


def fit_als(data: TrainingData, fit_context: FitContext, config: EmbeddingConfig) -> FitResult:
    """Fits a `MatrixFactorisationScorer` to `data`, and tunes its ridge penalty and recency decay.

    The rank is `config.width` with implicit feedback, and a quarter of that with explicit feedback. A refit starts
    from the item factors in `fit_context.previous_result`, and runs fewer iterations.
    """
    if fit_context.previous_result is None:
        initial_item_factors = _initialize_item_factors(data, config.width, fit_context.rng)
        iteration_count = ALS_ITERATION_COUNT
    else:
        initial_item_factors = np.asarray(fit_context.get_previous_scorer(MatrixFactorisationScorer).item_factors)
        iteration_count = ALS_ITERATION_COUNT // 2 if fit_context.is_new_event is None else 1

    scorers_by_ridge: dict[float, MatrixFactorisationScorer] = {}

    def build_scorer(ridge: float, decay: float) -> MatrixFactorisationScorer:
        if ridge not in scorers_by_ridge:
            scorers_by_ridge[ridge] = _run_als(data, ridge, initial_item_factors, iteration_count, fit_context.budget)
        return eqx.tree_at(lambda scorer: scorer.recency_decay, scorers_by_ridge[ridge], to_device_float32(decay))

    if data.feedback_type == "choice":
        best_values = search_hyperparameters(fit_context, build_scorer, decay=(0.8, 0.6, 0.95, 1.0), ridge=(30, 150))
    else:
        best_values = search_hyperparameters(fit_context, build_scorer, decay=(1,), ridge=(3, 1, 8))
    return FitResult(build_scorer(**best_values), best_values)
