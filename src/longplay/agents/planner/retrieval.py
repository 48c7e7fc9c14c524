"""The planner's candidate generation.

The top items by immediate reward are not sufficient: all of them may make users leave, or share one topic.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from longplay.agents.ann.index import get_topic_indices
from longplay.agents.base import CandidateMask, best
from longplay.arrays import Array
from longplay.scorers.base import select_item_rows
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.transition import likeness
from longplay.state.types import Catalogue, State

BISECTION_STEP_COUNT = 8


class RetrievedCandidates(NamedTuple):
    """The candidates of one request, and the quantities that are constant across its slots."""

    items: Int[Array, " candidates"]  # padded with item 0
    static_linear_predictors: Float[Array, " candidates"]  # the head's, minus the terms that change between slots
    leave_risk_discount: Float[Array, " candidates"]  # 1 for an item with no more than the baseline leave risk
    visit_value: Float[Array, ""]  # the value of one additional visit


def compute_retrieval_predictors(
    head: ScorerEnsemble, catalogue: Catalogue, state: State, context: Array, candidate_mask: CandidateMask
) -> Float[Array, " n"]:
    """Returns the linear predictors of `candidate_mask`. If `head` has a shortlist, the candidates will be that."""
    if head.shortlist_size:
        return head.approximate_scores(catalogue, state, context, candidate_mask.items)
    return head.link(catalogue, state, context, candidate_mask.items)


def count_candidate_topics(candidate_count: int) -> int:
    """Returns the number of topics from which `select_candidate_indices` takes one of `candidate_count` items each."""
    return candidate_count // 4


def select_candidate_indices(
    catalogue: Catalogue,
    state: State,
    rewards: Float[Array, " n"],
    retrieval_scores: Float[Array, " n"],
    candidate_mask: CandidateMask,
    candidate_count: int,
    clusters: Int[Array, " items"] | None = None,
) -> Int[Array, " candidates"]:
    """Selects distinct candidates from four sources.

    A quarter are the top items by `rewards`. The others are the top items by `retrieval_scores`: three eighths overall,
    an eighth among the items that share a tag with the user's latest item, and a quarter as one for each topic.

    Args:
        catalogue: The items' tags.
        state: The user's state.
        rewards: The expected immediate reward of each item of `candidate_mask`.
        retrieval_scores: An approximation of the long-term value of each item of `candidate_mask`.
        candidate_mask: The items to select from.
        candidate_count: The number of indices to return.
        clusters: Each item's cluster, which replaces its topic in a catalogue without tags.

    Returns:
        Indices into `candidate_mask`, which are 0 where a source has too few allowed items.
    """
    topic_count = count_candidate_topics(candidate_count)
    reward_count = candidate_count // 4
    similar_count = candidate_count // 8
    overall_count = candidate_count - topic_count - reward_count - similar_count

    all_indices = jnp.arange(len(rewards))
    is_similar = likeness(catalogue, candidate_mask.get_items(all_indices), state.items[:1])[0, 0] > 0
    sources = (
        (rewards, True, reward_count),
        (retrieval_scores, True, overall_count),
        (retrieval_scores, is_similar, similar_count),
    )
    is_remaining = candidate_mask.is_allowed
    index_groups = []
    for scores, source_mask, count in sources:
        indices = best(scores, is_remaining & source_mask, count).items
        index_groups.append(indices)
        is_remaining = is_remaining.at[indices].set(False)

    tags = catalogue.tags if clusters is None else clusters[:, None]
    topics = get_topic_indices(select_item_rows(tags, candidate_mask.items), topic_count)
    remaining_scores = jnp.where(is_remaining, retrieval_scores, -jnp.inf)
    max_score_by_topic = jax.ops.segment_max(remaining_scores, topics, topic_count)
    is_topic_maximum = is_remaining & (remaining_scores == max_score_by_topic[topics])
    index_groups.append(jnp.zeros(topic_count, jnp.int32).at[topics].max(all_indices * is_topic_maximum))
    return jnp.concatenate(index_groups)


def estimate_reward_at_rank(rewards: Float[Array, " items"], allowed: Bool[Array, " items"], rank: Array) -> Array:
    """Approximates the `rank`-th highest of the `allowed` `rewards`. Returns 0 if that is negative or does not exist.

    Bisection needs no sort, and accepts a `rank` that is known only at run time.
    """
    rewards = jnp.where(allowed, rewards, 0)
    lower_bound = jnp.zeros(())
    interval_width = rewards.max()
    for _ in range(BISECTION_STEP_COUNT):
        interval_width /= 2
        is_above_midpoint = (rewards > lower_bound + interval_width).sum() >= rank
        lower_bound += interval_width * is_above_midpoint
    return lower_bound
