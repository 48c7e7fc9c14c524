"""Item kNN and EASE. Both score an item by its weights from the user's liked items, with a decay for older likes."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Float, Int

from longplay.arrays import Array, SparseMatrix, get_positions_in_group
from longplay.nets.layers import to_device_float32
from longplay.runtime.resources import get_cpu_count, limit_blas_threads
from longplay.scorers.base import (
    FitContext,
    FitResult,
    ItemSelection,
    Scorer,
    TrainingData,
    compute_recency_weights,
    scatter_add,
)
from longplay.scorers.cooccurrence import ItemCooccurrences, count_cooccurrences
from longplay.scorers.hyperparameter_search import search_hyperparameters
from longplay.settings.algorithms import EASEConfig, ScorerConfig
from longplay.state.types import Catalogue, State

MAX_NEIGHBOURS_PER_ITEM = 128
MAX_NEIGHBOUR_TABLE_CELLS = 2**24  # a catalogue that would exceed this has fewer neighbours for each item
MAX_QUERY_LIKES = 32  # the number of latest likes whose neighbours are scored
SPARSE_CANDIDATE_COUNT = 96
RECENCY_DECAY_GRID = (0.8, 0.6, 0.93)
MAX_RIDGE_SEARCH_ITEMS = 4000  # with more liked items, an inversion for each of EASE's ridge penalties is too slow


class ItemNeighbourScorer(Scorer):
    """A sparse item-to-item model.

    Attributes:
        neighbour_items: Each item's neighbours, padded with item 0.
        weights: The contribution of a like of the item to the score of each neighbour.
        recency_decay: The factor by which each later like reduces a like's weight.
    """

    neighbour_items: Int[Array, "items neighbours"]
    weights: Float[Array, "items neighbours"]
    recency_decay: Float[Array, ""]

    def _gather_neighbours(self, catalogue: Catalogue, state: State) -> tuple[Int[Array, " m"], Float[Array, " m"]]:
        """Returns the neighbours of the latest likes in `state`, with duplicates, and the contribution to each."""
        recency_weights = compute_recency_weights(state, self.recency_decay)
        like_weights, window_indices = jax.lax.top_k(recency_weights, min(MAX_QUERY_LIKES, catalogue.window_size))
        liked_items = state.items[window_indices]
        neighbours = self.neighbour_items[liked_items].ravel()
        neighbour_weights = self.weights[liked_items]
        like_weights = like_weights / jnp.maximum(like_weights.sum(), 1)
        contributions = neighbour_weights * like_weights[:, None]
        return neighbours, contributions.ravel()

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        neighbours, contributions = self._gather_neighbours(catalogue, state)
        # The sums are roughly proportional to probabilities, and an ensemble adds its members on a logarithmic scale.
        return jnp.arcsinh(scatter_add(catalogue, neighbours, contributions, items))

    def get_sparse_candidates(self, catalogue: Catalogue, state: State) -> Array:
        """Returns up to `SPARSE_CANDIDATE_COUNT` items with the highest positive scores for `state`, padded with 0."""
        neighbours, contributions = self._gather_neighbours(catalogue, state)
        neighbours, contributions = jax.lax.sort_key_val(neighbours, contributions)
        neighbour_count = len(neighbours)
        segment_ids = jnp.cumsum(neighbours != jnp.roll(neighbours, 1)) % neighbour_count
        segment_sums = jax.ops.segment_sum(contributions, segment_ids, neighbour_count)
        top_sums, top_segments = jax.lax.top_k(segment_sums, min(SPARSE_CANDIDATE_COUNT, neighbour_count))
        item_by_segment = jnp.zeros_like(neighbours).at[segment_ids].set(neighbours)
        return item_by_segment[top_segments] * (top_sums > 0)


def get_top_entries_per_row(
    matrix: SparseMatrix,
) -> tuple[Int[np.ndarray, "rows neighbours"], Float[np.ndarray, "rows neighbours"]]:
    """Returns the columns and values of the largest entries in each row of a non-negative `matrix`, padded with 0."""
    row_count, column_count = matrix.shape
    neighbour_count = min(MAX_NEIGHBOURS_PER_ITEM, column_count, max(MAX_NEIGHBOUR_TABLE_CELLS // column_count, 16))
    entries = matrix.tocoo()
    # The fractional part of the key decreases with the value, so one sort orders by row and then by descending value.
    order = np.argsort(entries.row + 1 / (2 + entries.data.astype(np.float64)), kind="stable")
    is_row_start = np.diff(entries.row[order], prepend=-1) != 0
    ranks = get_positions_in_group(is_row_start)
    is_top_entry = ranks < neighbour_count
    top_entries = order[is_top_entry]
    output_cells = (entries.row[top_entries], ranks[is_top_entry])

    columns = np.zeros((row_count, neighbour_count), np.int32)
    columns[output_cells] = entries.col[top_entries]
    values = np.zeros((row_count, neighbour_count), np.float32)
    values[output_cells] = entries.data[top_entries]
    return columns, values


def _build_neighbour_scorer(neighbours: np.ndarray, weights: np.ndarray, recency_decay: float) -> ItemNeighbourScorer:
    """Returns a scorer whose non-zero `weights` are rescaled to a mean magnitude of 2."""
    mean_magnitude = np.abs(weights[weights != 0]).mean() if weights.any() else 1.0
    return ItemNeighbourScorer(
        neighbour_items=jax.device_put(neighbours),
        weights=to_device_float32(weights / mean_magnitude * 2),
        recency_decay=to_device_float32(recency_decay),
    )


class _NeighbourGraph:
    """Each item's nearest neighbours. They are computed once, so that tuning their weights is cheap."""

    def __init__(self, data: TrainingData) -> None:
        cooccurrences = count_cooccurrences(data)
        self.like_counts = cooccurrences.like_counts
        popularity_discounts = (self.like_counts + 1) ** -0.2

        def find_neighbours(rows: slice, symmetric_weights: SparseMatrix) -> tuple[np.ndarray, ...]:
            symmetric_weights.data *= popularity_discounts[symmetric_weights.indices]
            neighbours, similarities = get_top_entries_per_row(symmetric_weights)
            row_indices = np.repeat(np.arange(len(neighbours)), neighbours.shape[1])
            forward_weights = cooccurrences.ordered_pair_weights[rows][row_indices, neighbours.ravel()]
            forward_weights = forward_weights.reshape(neighbours.shape)
            backward_weights = np.maximum(similarities / popularity_discounts[neighbours] - forward_weights, 0)
            return neighbours, forward_weights * (similarities > 0), backward_weights

        self.neighbours, self.forward_weights, self.backward_weights = cooccurrences.map_row_batches(find_neighbours)

    def build_scorer(self, backward: float, damping: float, decay: float) -> ItemNeighbourScorer:
        """Returns the item kNN scorer with the given hyperparameters.

        Args:
            backward: The weight of the pairs in which the neighbour was liked first, relative to the other order.
            damping: The exponent of the neighbour's like count, by which its weight is divided.
            decay: The recency decay of the user's likes.
        """
        pair_weights = self.forward_weights + backward * self.backward_weights
        weights = pair_weights / (self.like_counts[:, None] + 20) ** 0.7
        weights = weights / (self.like_counts[self.neighbours] + 1) ** damping
        return _build_neighbour_scorer(self.neighbours, weights, decay)


def fit_knn(data: TrainingData, fit_context: FitContext, config: ScorerConfig) -> FitResult:
    """Fits item kNN to the likes in `data`, and tunes its weighting on the validation score of `fit_context`."""
    graph = _NeighbourGraph(data)
    best_values = search_hyperparameters(
        fit_context, graph.build_scorer, backward=(0.4, 0.1, 1.0), damping=(0.15, 0.0, 0.45), decay=RECENCY_DECAY_GRID
    )
    return FitResult(graph.build_scorer(**best_values), best_values)


def compute_ease_weights(gram_matrix: Float[np.ndarray, "n n"]) -> Float[np.ndarray, "n n"]:
    """Returns the closed-form item-to-item weights of EASE (Steck, 2019, equation 8).

    Args:
        gram_matrix: The items' Gram matrix, with the ridge penalty added to its diagonal. It is overwritten.
    """
    thread_count = get_cpu_count() if len(gram_matrix) > 2000 else 1
    with limit_blas_threads(thread_count):
        weights = scipy.linalg.inv(gram_matrix.T, overwrite_a=True, check_finite=False, assume_a="gen").T
    weights /= -np.diag(weights).copy()
    np.fill_diagonal(weights, 0)
    return weights


def _solve_ease(cooccurrences: ItemCooccurrences, ridge: float, max_megabytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each item's neighbours and their EASE weights.

    The solution is exact among the core items, which are the most liked items whose dense matrix fits in
    `max_megabytes`. The other weights are a first-order approximation.
    """
    like_counts = cooccurrences.like_counts
    diagonal = like_counts + np.float32(ridge)
    max_core_count = int((max_megabytes * 2**20 / 4) ** 0.5)  # a float32 has 4 bytes
    core_count = min(max_core_count, int(np.count_nonzero(like_counts)))
    core_items = np.sort(np.argsort(-like_counts, kind="stable")[:core_count])

    def approximate_weights(rows: slice, gram_rows: SparseMatrix) -> tuple[np.ndarray, np.ndarray]:
        return get_top_entries_per_row(scipy.sparse.diags_array(1 / diagonal[rows]) @ gram_rows)

    neighbours, weights = cooccurrences.map_row_batches(approximate_weights)
    if core_count < 2:
        return neighbours, weights

    core_pair_weights = cooccurrences.ordered_pair_weights[core_items][:, core_items]
    gram_matrix = (core_pair_weights + core_pair_weights.T).toarray()
    np.fill_diagonal(gram_matrix, diagonal[core_items])
    exact_weights = compute_ease_weights(gram_matrix)
    non_core_weights = weights[core_items] * ~np.isin(neighbours[core_items], core_items)

    # A core item keeps the largest in magnitude of its exact weights and its approximate weights to other items.
    neighbour_count = neighbours.shape[1]
    for rows in np.array_split(np.arange(core_count), core_count // 256 + 1):
        batch_items = core_items[rows]
        candidate_weights = np.column_stack([exact_weights[rows], non_core_weights[rows]])
        candidates = np.column_stack([np.broadcast_to(core_items, (len(rows), core_count)), neighbours[batch_items]])
        top_indices = np.argpartition(-np.abs(candidate_weights), neighbour_count - 1, axis=1)[:, :neighbour_count]
        neighbours[batch_items] = np.take_along_axis(candidates, top_indices, 1)
        weights[batch_items] = np.take_along_axis(candidate_weights, top_indices, 1)
    return neighbours, weights


def fit_ease(data: TrainingData, fit_context: FitContext, config: EASEConfig) -> FitResult:
    """Fits EASE to the likes in `data`, and tunes its ridge penalty and recency decay.

    The size of the dense matrix is limited by `config.ease_memory_mb` and by `fit_context.budget`.
    """
    cooccurrences = count_cooccurrences(data)
    if fit_context.previous_result is None:
        # The matrix must be invertible in the remaining time: about 6,000 items take 3 seconds.
        invertible_megabytes = 1 + 30 * max(fit_context.budget.remaining_seconds, 0) ** (2 / 3)
        max_megabytes = int(min(config.ease_memory_mb, invertible_megabytes))
    else:
        max_megabytes = fit_context.previous_result.hyperparameters["megabytes"]

    solutions_by_ridge: dict[float, tuple[np.ndarray, np.ndarray]] = {}

    def build_scorer(decay: float, ridge: float) -> ItemNeighbourScorer:
        if ridge not in solutions_by_ridge:
            solutions_by_ridge[ridge] = _solve_ease(cooccurrences, ridge, max_megabytes)
        neighbours, weights = solutions_by_ridge[ridge]
        return _build_neighbour_scorer(neighbours, weights, decay)

    liked_item_count = np.count_nonzero(cooccurrences.like_counts)
    ridge_grid = (150, 40, 600) if liked_item_count <= MAX_RIDGE_SEARCH_ITEMS else (150,)
    best_values = search_hyperparameters(fit_context, build_scorer, ridge=ridge_grid, decay=RECENCY_DECAY_GRID)
    return FitResult(build_scorer(**best_values), best_values | {"megabytes": max_megabytes})
