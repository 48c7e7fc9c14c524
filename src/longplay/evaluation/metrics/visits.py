"""The metrics of the DORL paper, over simulated visits."""

import numpy as np
from jaxtyping import Bool, Float, Int

DOMINANT_TAG_COVERAGE = 0.8


def find_dominant_tags(liked_tags: Bool[np.ndarray, "rows tags"]) -> Int[np.ndarray, " dominant"]:
    """Returns the most frequent columns of `liked_tags` that together cover at most 80% of its rows, and at least one.

    `liked_tags` marks the tags of each positive event.
    """
    tags_by_frequency = np.argsort(-liked_tags.sum(axis=0), kind="stable")
    cumulative_coverage = np.logical_or.accumulate(liked_tags[:, tags_by_frequency], axis=1).mean(axis=0)
    dominant_count = max((cumulative_coverage <= DOMINANT_TAG_COVERAGE).sum(), 1)
    return tags_by_frequency[:dominant_count]


def compute_tag_diversity(tags: Bool[np.ndarray, "steps tags"]) -> float:
    """Returns the mean Jaccard distance between two rows of `tags`."""
    intersection_sizes = tags.astype(int) @ tags.T
    tag_counts = np.diag(intersection_sizes)
    union_sizes = tag_counts + tag_counts[:, None] - intersection_sizes
    jaccard_indices = intersection_sizes / np.maximum(union_sizes, 1)
    return float(1 - jaccard_indices[np.triu_indices(len(tags), 1)].mean())


def compute_visit_metrics(
    is_visit_start: Bool[np.ndarray, " n"],
    items: Int[np.ndarray, " n"],
    rewards: Float[np.ndarray, " n"],
    tags: Bool[np.ndarray, "items tags"],
    dominant_tags: Int[np.ndarray, " dominant"],
    popularity: Float[np.ndarray, " items"],
) -> dict[str, float]:
    """Returns reward and length per visit, reward per step, MCD, coverage, diversity and novelty in nats.

    Diversity is NaN if no visit has two steps.

    Args:
        is_visit_start: Marks each visit's first step.
        items: Each step's item.
        rewards: Each step's reward.
        tags: Marks each item's tags.
        dominant_tags: The result of `find_dominant_tags`, for majority category domination (MCD).
        popularity: For each item, the fraction of the log's users who have an event with it.
    """
    visits = np.split(items, np.flatnonzero(is_visit_start)[1:])
    diversities = [compute_tag_diversity(tags[visit]) for visit in visits if len(visit) > 1]
    dominant_fractions = [tags[visit][:, dominant_tags].any(axis=1).mean() for visit in visits]
    return {
        "reward": float(rewards.sum(dtype=float) / len(visits)),
        "length": len(items) / len(visits),
        "reward_per_step": float(rewards.mean(dtype=float)),
        "mcd": float(np.mean(dominant_fractions)),
        "coverage": len(np.unique(items)) / len(tags),
        "diversity": float(np.mean(diversities)) if diversities else np.nan,
        "novelty": float(-np.log(popularity[items]).mean()),
    }
