"""Top-k ranking metrics, and intra-list similarity."""

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import mark_group_starts
from longplay.evaluation.pair_keys import find_distinct_pairs


def compute_ranking_metrics(
    lists: Int[np.ndarray, "users slots"], users: Int[np.ndarray, " n"], items: Int[np.ndarray, " n"], k: int
) -> dict[str, Float[np.ndarray, " evaluated"]]:
    """Returns the metrics of `compute_hit_metrics` at `k`, for each user who has a like.

    `users[i]` liked `items[i]`, and indexes `lists`. An empty slot is a miss, and so is a like of an unknown item (0).
    """
    users, items = find_distinct_pairs(users, items)
    items = items.astype(lists.dtype)
    top_k_lists = lists[:, :k]
    target_items = np.where(items > 0, items, -1)  # so that an unknown item does not match an empty slot
    hit_rows, hit_slots = np.nonzero(top_k_lists[users] == target_items[:, None])

    is_first_like = mark_group_starts(users)
    user_indices = np.cumsum(is_first_like) - 1
    hits = np.zeros((np.count_nonzero(is_first_like), top_k_lists.shape[1]), bool)
    hits[user_indices[hit_rows], hit_slots] = True
    return compute_hit_metrics(hits, np.bincount(user_indices), k)


def compute_hit_metrics(
    hits: Bool[np.ndarray, "n slots"], relevant_counts: Int[np.ndarray, " n"], k: int
) -> dict[str, Float[np.ndarray, " n"]]:
    """Returns each list's hit ratio, precision, recall, average precision ("map") and NDCG at `k`.

    `hits` marks the slots that hold a relevant item. `relevant_counts`, at least 1, is each list's number of relevant
    items. Average precision and NDCG are normalised by the best possible list of `k` items.
    """
    slot_count = hits.shape[1]
    hit_counts = hits.sum(axis=1)
    max_hit_counts = np.minimum(relevant_counts, k)
    discount_count = max(slot_count, max_hit_counts.max(initial=1))
    discounts = 1 / np.log2(np.arange(discount_count) + 2)
    dcg = hits @ discounts[:slot_count]
    ideal_dcg = discounts.cumsum()[max_hit_counts - 1]
    precisions_by_slot = hits.cumsum(axis=1) / np.arange(1, slot_count + 1)
    return {
        "hit_ratio": hits.any(axis=1).astype(float),
        "precision": hit_counts / k,
        "recall": hit_counts / relevant_counts,
        "map": (precisions_by_slot * hits).sum(axis=1) / max_hit_counts,
        "ndcg": dcg / ideal_dcg,
    }


def sum_pairwise_similarities(
    tags: Int[np.ndarray, "lists slots tags"],
) -> tuple[Float[np.ndarray, " lists"], Int[np.ndarray, " lists"]]:
    """Returns each list's sum of cosine similarities between two items' `tags`, and its number of ordered pairs.

    An item with no tag is in no pair.
    """
    is_tag = tags > 0
    tag_counts = is_tag.sum(axis=-1)
    is_equal = tags[:, :, None, :, None] == tags[:, None, :, None, :]
    shared_counts = (is_equal & is_tag[:, :, None, :, None]).sum(axis=(3, 4))
    off_diagonal = 1 - np.eye(tags.shape[1])
    norms = np.sqrt(tag_counts[:, :, None] * tag_counts[:, None, :]) * off_diagonal
    is_pair = norms > 0
    similarities = shared_counts / np.where(is_pair, norms, np.inf)
    return similarities.sum(axis=(1, 2)), is_pair.sum(axis=(1, 2))


def compute_intra_list_similarity(tags: Int[np.ndarray, "lists slots tags"]) -> float:
    """Returns the mean cosine similarity of `tags` over the item pairs of all lists, or NaN if there is no pair."""
    similarity_sums, pair_counts = sum_pairwise_similarities(tags)
    if not pair_counts.any():
        return np.nan
    return float(similarity_sums.sum() / pair_counts.sum())
