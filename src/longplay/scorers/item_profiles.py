"""What a log says about each item: which items the same users like, its mean reward, and what follows it."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from longplay.arrays import Array, Events, SparseMatrix, get_positions_in_group

EMBEDDING_SIZE = 16
SUBSPACE_ITERATION_COUNT = 6
ITEM_PRIOR_EVENT_COUNT = 15  # the pseudo-events that shrink an item's mean reward to its content prior
AFTEREFFECT_STEP_COUNT = 8
AFTEREFFECT_PRIOR_EVENT_COUNT = 100
MIN_EFFECT_SCALE = 0.003  # of a scaled reward
# The profile of an item with fewer users would mostly repeat one user's responses, which training rows never do.
MIN_PROFILE_USERS = 16
PRIOR_PAIR_COUNT = 5
CLUSTER_COUNT = 16


class ItemProfiles(NamedTuple):
    """Statistics of each item.

    Attributes:
        embeddings: Vectors of at most unit length, which are close for items that the same users like.
        effects: The item's mean reward in excess of the log's, the change in its users' rewards after it is shown, and
            the further change for each unit of its own reward. Each column is scaled to about unit variance.
    """

    embeddings: Float[Array, "items embedding"]
    effects: Float[Array, "items 3"]


def _build_residual_matrix(users: np.ndarray, columns: np.ndarray, rewards: np.ndarray) -> SparseMatrix:
    """Returns each user's mean reward for each item, without the item's and the user's means.

    Every pair counts once, because a logging policy repeats the items that a user liked.
    """
    matrix = scipy.sparse.csr_array((rewards.astype(float), (users, columns)))
    matrix.data /= scipy.sparse.csr_array((np.ones(len(users)), (users, columns))).data
    matrix.data -= matrix.data.mean()
    for indices in reversed(matrix.tocoo().coords):
        means = np.bincount(indices, matrix.data) / (np.bincount(indices) + PRIOR_PAIR_COUNT)
        matrix.data -= means[indices]
    return matrix


def compute_embeddings(
    events: Events, rewards: Float[np.ndarray, " n"], item_count: int, rng: np.random.Generator
) -> Float[np.ndarray, "items embedding"]:
    """Returns the leading eigenvectors of the covariance between one user's `rewards` for different items."""
    logged_items, columns = np.unique(events.item, return_inverse=True)
    _, users = np.unique(events.user, return_inverse=True)
    matrix = _build_residual_matrix(users, columns, rewards)
    matrix.data /= np.sqrt(np.bincount(matrix.indices) + PRIOR_PAIR_COUNT)[matrix.indices]
    variances = matrix.power(2).sum(0)[:, None]

    def multiply_by_covariance(vectors: np.ndarray) -> np.ndarray:
        return matrix.T @ (matrix @ vectors) - variances * vectors

    basis = rng.normal(size=(len(logged_items), 2 * EMBEDDING_SIZE))
    for _ in range(SUBSPACE_ITERATION_COUNT):
        basis, _ = np.linalg.qr(multiply_by_covariance(basis))
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ multiply_by_covariance(basis))
    # Noise has a symmetric spectrum, so the most negative eigenvalue shows how large a positive one is by chance.
    strengths = np.sqrt(np.maximum(eigenvalues - abs(eigenvalues[0]), 0))
    vectors = (basis @ eigenvectors * strengths)[:, -EMBEDDING_SIZE:]
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    embeddings = np.zeros((item_count, EMBEDDING_SIZE), np.float32)
    embeddings[logged_items, : vectors.shape[1]] = vectors / np.hypot(lengths, 0.3 * lengths.mean() + 1e-9)
    return embeddings


def compute_later_changes(events: Events, residuals: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Returns the mean of `residuals` in the user's steps after each of `events`, minus that in the steps before it.

    Each side has up to `AFTEREFFECT_STEP_COUNT` steps. The change is 0 if either has none.
    """
    is_step_start = ~events.is_same_page | events.get_first_event_mask()
    step_indices = np.cumsum(is_step_start) - 1
    step_means = np.bincount(step_indices, residuals) / np.bincount(step_indices)
    is_first_step = events.get_first_event_mask()[is_step_start]
    earlier_counts = np.minimum(get_positions_in_group(is_first_step), AFTEREFFECT_STEP_COUNT)
    is_last_step = np.roll(is_first_step, -1)
    later_counts = np.minimum(get_positions_in_group(is_last_step[::-1])[::-1], AFTEREFFECT_STEP_COUNT)
    sums = np.r_[0, step_means.cumsum()]
    steps = np.arange(len(step_means))
    earlier_means = (sums[steps] - sums[steps - earlier_counts]) / np.maximum(earlier_counts, 1)
    later_means = (sums[steps + 1 + later_counts] - sums[steps + 1]) / np.maximum(later_counts, 1)
    has_both_sides = (earlier_counts > 0) & (later_counts > 0)
    return np.where(has_both_sides, later_means - earlier_means, 0)[step_indices]


def find_first_responses(events: Events, item_count: int) -> Int[np.ndarray, " pairs"]:
    """Returns the row in `events` of each user's first response to each of `item_count` items."""
    return np.unique(events.user.astype(np.int64) * item_count + events.item, return_index=True)[1]


def compute_item_profiles(
    events: Events, rewards: Float[np.ndarray, " n"], content_priors: Float[np.ndarray, " items"], seed: int
) -> ItemProfiles:
    """Returns the profiles from `events` and their scaled `rewards`. A rare item has only its content prior."""
    item_count = len(content_priors)

    def sum_by_item(values: np.ndarray | None) -> np.ndarray:
        return np.bincount(events.item, values, minlength=item_count)

    event_counts = sum_by_item(None)
    # A user's first response counts, because a logging policy repeats the items that the user liked.
    first_rows = find_first_responses(events, item_count)
    first_items = events.item[first_rows]
    excess_sums = np.bincount(first_items, rewards[first_rows] - rewards[first_rows].mean(), minlength=item_count)
    mean_rewards = excess_sums + ITEM_PRIOR_EVENT_COUNT * content_priors
    user_counts = np.bincount(first_items, minlength=item_count)
    mean_rewards /= user_counts + ITEM_PRIOR_EVENT_COUNT
    residuals = rewards - rewards.mean() - mean_rewards[events.item]

    changes = compute_later_changes(events, residuals)
    changes -= changes.mean()
    exposure_effects = sum_by_item(changes) / (event_counts + AFTEREFFECT_PRIOR_EVENT_COUNT)
    prior_precision = AFTEREFFECT_PRIOR_EVENT_COUNT * residuals.var() + 1e-9
    reward_effects = sum_by_item(changes * residuals) / (sum_by_item(residuals**2) + prior_precision)
    effects = np.column_stack([mean_rewards, exposure_effects, reward_effects]).astype(np.float32)
    is_rare = user_counts < MIN_PROFILE_USERS
    effects[is_rare] = content_priors[is_rare, None] * [1, 0, 0]
    effects /= np.sqrt(event_counts @ effects**2 / events.row_count) + MIN_EFFECT_SCALE
    effects[0] = 0

    embeddings = compute_embeddings(events, rewards, item_count, np.random.default_rng(seed))
    embeddings[is_rare] = 0
    embeddings[0] = 0
    return ItemProfiles(embeddings, effects)


def cluster_items(embeddings: Float[np.ndarray, "items embedding"], seed: int) -> Int[np.ndarray, " items"]:
    """Returns each item's k-means cluster from 1 to `CLUSTER_COUNT`, or 0 if its row of `embeddings` is zero."""
    has_embedding = embeddings.any(1)
    clusters = np.zeros(len(embeddings), np.int32)
    if has_embedding.any():
        centroids, _ = scipy.cluster.vq.kmeans(
            embeddings[has_embedding][:: has_embedding.sum() // 10_000 + 1],
            min(CLUSTER_COUNT, has_embedding.sum()),
            iter=4,
            rng=seed,
        )
        clusters[has_embedding] = scipy.cluster.vq.vq(embeddings[has_embedding], centroids)[0] + 1
    return clusters
