"""Builds an agent's approximate index from the states of a sample of users."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.ann.index import QUANTISATION_OFFSET, ANNIndex, get_topic_indices
from longplay.agents.ann.search import compute_query_inputs
from longplay.agents.base import IndexableAgent
from longplay.arrays import SECONDS_PER_DAY, Array, mark_group_starts
from longplay.backend.jax_executor import CompiledFunctionCache
from longplay.runtime.progress import track_progress
from longplay.runtime.resources import limit_blas_threads
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.transition import apply_request
from longplay.state.types import Catalogue, RequestTiming, State

INDEX_SAMPLE_USERS = 512
INDEX_CHUNK_SIZE = 2**13  # items that are scored in one call
ANCHOR_COUNT = 384
ANCHOR_SAMPLE_CHUNK_COUNT = 8  # the anchors are selected from this many chunks of random items
ANCHOR_CANDIDATES_PER_USER = 8
MAX_INDEX_RANK = 128
RETAINED_VARIANCE = 0.998  # the fraction of the variance of the anchor scores that the rank must explain
KEY_WIDTH_MULTIPLE = 16  # the number of columns that FAISS reads at once
MEAN_CELL_SIZE = 128  # in items
KMEANS_SAMPLES_PER_CELL = 48
DEFAULT_PROBE_COUNT = 32


class _AnchorFactorisation(NamedTuple):
    """The truncated singular value decomposition of the sample users' centred scores on the anchor items."""

    anchor_items: Int[np.ndarray, " anchors"]
    mean_scores: Float[np.ndarray, "users 1"]
    query_projection: Float[np.ndarray, "anchors rank"]  # maps one user's centred anchor scores to a query
    key_projection: Float[np.ndarray, "users rank"]  # maps one item's centred scores to a key


@eqx.filter_jit
def _compute_score_matrix(
    head: ScorerEnsemble, catalogue: Catalogue, states: State, contexts: Array, items: Array
) -> Float[Array, "users items"]:
    def score_items(state: State, context: Array) -> Array:
        return head.compute_dense_scores(catalogue, state, context, items)

    return jax.vmap(score_items)(states, contexts)


@eqx.filter_jit
def _compute_retrieval_features(agent: IndexableAgent, catalogue: Catalogue) -> Float[Array, "items features"]:
    return agent.compute_retrieval_features(catalogue, None).T


@jax.jit
def _apply_sample_requests(states: State, is_visit_start: Bool[Array, " users"]) -> State:
    """Advances `states` to a request, which is a day later where `is_visit_start`, and otherwise immediate."""

    def apply_sample_request(state: State, starts_visit: Array) -> State:
        return apply_request(state, RequestTiming(SECONDS_PER_DAY * starts_visit, starts_visit, np.False_))

    return jax.vmap(apply_sample_request)(states, is_visit_start)


def _select_anchor_columns(scores: Float[np.ndarray, "users items"], rng: np.random.Generator) -> np.ndarray:
    """Returns `ANCHOR_COUNT` columns of `scores`: up to three quarters are users' top items, and the others random.

    Top items make the factorisation most accurate for the items that lists contain.
    """
    item_count = scores.shape[1]
    partitioned_columns = np.argpartition(-scores, min(ANCHOR_CANDIDATES_PER_USER, item_count - 1))
    top_columns = partitioned_columns[:, :ANCHOR_CANDIDATES_PER_USER].T.ravel()
    random_columns = rng.integers(item_count, size=ANCHOR_COUNT)
    columns = np.concatenate([top_columns, random_columns])
    _, first_occurrences = np.unique(columns, return_index=True)
    distinct_columns = columns[np.sort(first_occurrences)]
    prioritised_columns = np.concatenate([distinct_columns[: ANCHOR_COUNT * 3 // 4], distinct_columns[::-1]])
    return np.resize(prioritised_columns, ANCHOR_COUNT)


def _factorise_anchor_scores(
    score_chunk: Callable[[np.ndarray], np.ndarray], items: np.ndarray, rng: np.random.Generator
) -> _AnchorFactorisation:
    """Selects anchors from `items` and factorises their scores. `score_chunk` maps items to [users, items] scores."""
    sample_items = rng.permutation(items)[: ANCHOR_SAMPLE_CHUNK_COUNT * INDEX_CHUNK_SIZE]
    chunk_starts = range(0, len(sample_items), INDEX_CHUNK_SIZE)
    scores = np.hstack([score_chunk(sample_items[start : start + INDEX_CHUNK_SIZE]) for start in chunk_starts])
    anchor_columns = _select_anchor_columns(scores, rng)
    anchor_scores = scores[:, anchor_columns]
    mean_scores = anchor_scores.mean(1, keepdims=True)

    left_vectors, singular_values, right_vectors = np.linalg.svd(anchor_scores - mean_scores, full_matrices=False)
    variances = singular_values**2
    rank = min(np.searchsorted(np.cumsum(variances), RETAINED_VARIANCE * np.sum(variances)) + 1, MAX_INDEX_RANK)
    user_count = len(scores)
    return _AnchorFactorisation(
        anchor_items=sample_items[anchor_columns],
        mean_scores=mean_scores,
        query_projection=right_vectors[:rank].T / singular_values[:rank].clip(1e-6) * user_count**0.5,
        key_projection=left_vectors[:, :rank] / user_count**0.5,
    )


def _compute_keys(
    score_chunk: Callable[[np.ndarray], np.ndarray],
    items: np.ndarray,
    factorisation: _AnchorFactorisation,
    scaled_features: Float[np.ndarray, "items features"],
) -> Float[np.ndarray, "items width"]:
    """Returns the centred keys of `items`: their projected scores, zero padding, and then `scaled_features`."""
    rank = factorisation.key_projection.shape[1]
    feature_count = scaled_features.shape[1]
    width = math.ceil((rank + feature_count) / KEY_WIDTH_MULTIPLE) * KEY_WIDTH_MULTIPLE
    keys = np.zeros((len(items), width), np.float32)
    for start in track_progress(range(0, len(items), INDEX_CHUNK_SIZE), "Indexing items"):
        chunk = slice(start, start + INDEX_CHUNK_SIZE)
        centred_scores = score_chunk(items[chunk]) - factorisation.mean_scores
        keys[chunk, :rank] = centred_scores.T @ factorisation.key_projection
    keys[:, width - feature_count :] = scaled_features
    keys -= keys.mean(0, dtype=np.float64).astype(np.float32)
    return keys


def _cluster_keys(keys: Float[np.ndarray, "items width"], rng: np.random.Generator) -> Int[np.ndarray, " items"]:
    """Returns the k-means cluster of each of `keys`.

    The training sample is weighted by squared norm, because only a key with a large norm can rank first.
    """
    import faiss  # imported lazily, because a small catalogue does not need it

    cluster_count = len(keys) // MEAN_CELL_SIZE
    if cluster_count < 2:
        return np.zeros(len(keys), int)
    log_norms = np.log(np.linalg.norm(keys - keys.mean(0), axis=1) + 1e-9)
    kmeans = faiss.Kmeans(keys.shape[1], cluster_count, niter=8, seed=int(rng.integers(2**31)))
    sampling_order = np.argsort(-2 * log_norms - rng.gumbel(size=len(keys)))  # Gumbel top-k sampling
    with limit_blas_threads():
        kmeans.train(keys[sampling_order[: KMEANS_SAMPLES_PER_CELL * cluster_count]])
        _, clusters = kmeans.assign(keys)
    return clusters


def _assign_cells(keys: np.ndarray, topics: np.ndarray, rng: np.random.Generator) -> Int[np.ndarray, " items"]:
    """Clusters `keys` within each of `topics`, and returns cell ids that have the topic in their upper 32 bits."""
    cell_ids = np.zeros(len(keys), np.int64)
    for topic in np.unique(topics):
        is_in_topic = topics == topic
        cell_ids[is_in_topic] = (int(topic) << 32) | _cluster_keys(keys[is_in_topic], rng)
    return cell_ids


def _group_cells_by_topic(
    cell_topics: Int[np.ndarray, " cells"], topic_count: int
) -> Int[np.ndarray, "topics max_cells"]:
    """Returns the cell indices of each topic, padded with -1."""
    cells_by_topic = [np.flatnonzero(cell_topics == topic) for topic in range(topic_count)]
    max_cell_count = max(map(len, cells_by_topic))
    return np.stack([np.pad(cells, (0, max_cell_count - len(cells)), constant_values=-1) for cells in cells_by_topic])


def build_ann_index(
    agent: IndexableAgent,
    catalogue: Catalogue,
    states: State,
    contexts: Int[np.ndarray, "users fields"],
    expiry_times: Float[np.ndarray, " items"],
    current_time: float,
    rng: np.random.Generator,
) -> ANNIndex:
    """Returns an index of the unexpired items, or of all items if every item has expired.

    Args:
        agent: The agent whose scores the index approximates.
        catalogue: The items to index.
        states: The states of a sample of users, after their latest events.
        contexts: The context of one request for each of those users.
        expiry_times: The time in seconds at which each item expires.
        current_time: The time in seconds that `expiry_times` are compared with.
        rng: Samples the anchor items, and seeds k-means.
    """
    is_indexed = expiry_times[1:] > current_time
    if not is_indexed.any():
        is_indexed = np.ones_like(is_indexed)
    items = np.flatnonzero(is_indexed).astype(np.int32) + 1
    is_visit_start = np.arange(len(contexts)) % 2 == 0
    states = _apply_sample_requests(states, is_visit_start)

    def score_chunk(chunk_items: np.ndarray) -> np.ndarray:
        padded_items = np.resize(chunk_items, INDEX_CHUNK_SIZE)  # a single shape is compiled once
        scores = _compute_score_matrix(agent.head, catalogue, states, contexts, padded_items)
        return np.asarray(scores)[:, : len(chunk_items)]

    factorisation = _factorise_anchor_scores(score_chunk, items, rng)
    query_functions = CompiledFunctionCache(agent, catalogue, jax.device_put(factorisation.anchor_items))
    _, retrieval_weights, _, _ = query_functions(compute_query_inputs, (states, None, contexts))
    weight_scales = np.sqrt(np.mean(retrieval_weights**2, 0)).clip(1e-6)
    scaled_features = np.asarray(_compute_retrieval_features(agent, catalogue))[items] * weight_scales
    keys = _compute_keys(score_chunk, items, factorisation, scaled_features)

    topics = get_topic_indices(np.asarray(catalogue.tags), agent.index_topic_count)[items]
    cell_ids = _assign_cells(keys, topics, rng)
    order = np.argsort(cell_ids, kind="stable")
    keys = keys[order]
    cell_starts = np.flatnonzero(mark_group_starts(cell_ids[order]))
    keys_by_cell = np.split(keys, cell_starts[1:])

    quantisation_scales = (np.maximum(keys.max(0), -keys.min(0)) / 127).clip(1e-9)

    def quantise_keys(cell_keys: np.ndarray) -> np.ndarray:
        return (cell_keys / quantisation_scales + QUANTISATION_OFFSET).astype(np.uint8)

    return ANNIndex(
        anchor_items=factorisation.anchor_items,
        query_projection=factorisation.query_projection.astype(np.float32),
        retrieval_weight_scales=weight_scales,
        quantisation_scales=quantisation_scales,
        quantised_keys=np.concatenate([quantise_keys(cell_keys) for cell_keys in keys_by_cell]),
        key_items=items[order],
        cell_offsets=np.append(cell_starts, len(items)),
        centroids=np.stack([cell_keys.mean(0) for cell_keys in keys_by_cell]),
        cell_radii=np.array([np.sqrt(cell_keys.var(0).sum()) for cell_keys in keys_by_cell]),
        topic_cells=_group_cells_by_topic(topics[order[cell_starts]], agent.index_topic_count),
        item_count=catalogue.n_items,
        expiry_cutoff_time=-np.inf if is_indexed.all() else current_time,
        probe_count=DEFAULT_PROBE_COUNT,
    )
