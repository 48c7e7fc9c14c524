"""The planner without its future: each slot of a feed gets the highest immediate reward, given the slots before it."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from longplay.agents.base import MAX_PLANNED_SLOTS, CandidateMask, Myopic, Slate
from longplay.agents.planner.retrieval import (
    compute_retrieval_predictors,
    count_candidate_topics,
    select_candidate_indices,
)
from longplay.agents.planner.value import average_over_outcomes
from longplay.arrays import Array
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.transition import apply_feedback, apply_request
from longplay.state.types import Catalogue, ItemResponse, RequestTiming, State


def complete_slate(
    head: ScorerEnsemble, catalogue: Catalogue, state: State, context: Array, allowed: Array, prefix: Slate, k: int
) -> Slate:
    """Extends `prefix` to `k` slots with the `allowed` items of the highest immediate reward by `head`."""
    items, scores = prefix
    if k > len(items):
        candidate_mask = CandidateMask.from_allowed(allowed)
        used_indices = items if candidate_mask.items is None else jnp.searchsorted(candidate_mask.items, items)
        candidate_mask = candidate_mask._replace(is_allowed=candidate_mask.is_allowed.at[used_indices].set(False))
        linear_predictors = head.link(catalogue, state, context, *candidate_mask)
        suffix = candidate_mask.select_top_k(linear_predictors, k - len(items))
        items = jnp.append(items, suffix.items)
        scores = jnp.append(scores, head.reward(suffix.scores))
    # Each score is conditional on the earlier slots. The running minimum lets a caller sort by score.
    return Slate(items, jax.lax.cummin(scores))


def select_planned_values(slate: Slate, planned_items: Array, planned_values: Array, default: Array | float) -> Array:
    """Returns the element of `planned_values` for each item of `slate` among `planned_items`, or else `default`."""
    is_same_item = slate.items[:, None] == planned_items
    return jnp.where(is_same_item.any(1), planned_values[is_same_item.argmax(1)], default)


def advance_position(catalogue: Catalogue, context: Array, is_step_end: Array | bool) -> Array:
    """Returns `context` at a page's next slot. Its last field is the position, counted from 1."""
    max_position = catalogue.context_fields[-1].cardinality - 1
    return context.at[-1].set(jnp.where(is_step_end, 1, jnp.minimum(context[-1] + 1, max_position)))


class FilledSlots(NamedTuple):
    """The sequentially filled slots of a slate."""

    items: Int[Array, " slots"]
    scores: Float[Array, " slots"]
    rewards: Float[Array, " slots"]  # the immediate part of each score


class SlotFiller(NamedTuple):
    """Retrieves candidates, and fills slots in order. Each is scored after an assumed response to those before it."""

    head: ScorerEnsemble
    step_seconds: Float[Array, ""]
    candidate_count: int
    is_page: bool = False
    clusters: Int[Array, " items"] | None = None  # for `select_candidate_indices`
    assumes_skips: bool = False  # otherwise, the assumed response is the one that `head` expects

    def fill_slots(
        self,
        catalogue: Catalogue,
        state: State,
        context: Array,
        allowed: Array,
        k: int,
        compute_advantages: Callable[[State, Array, Array], Array] | None = None,
    ) -> FilledSlots:
        """Returns the first slots of a slate of `k` `allowed` items for one request.

        `compute_advantages` maps a slot's state, the candidates and their like probabilities to terms that are added
        to their immediate rewards.
        """
        head = self.head
        candidate_mask = CandidateMask.from_allowed(allowed)
        predictors = compute_retrieval_predictors(head, catalogue, state, context, candidate_mask)
        indices = select_candidate_indices(
            catalogue, state, predictors, predictors, candidate_mask, self.candidate_count, self.clusters
        )
        items = candidate_mask.get_items(indices)
        static_predictors = head.compute_static_scores(catalogue, state, context, items, predictors[indices])
        timing = RequestTiming(self.step_seconds * (not self.is_page), jnp.array(False), jnp.array(self.is_page))

        def fill_slot(carry: tuple[State, Array, Array], _: None) -> tuple[tuple, FilledSlots]:
            slot_state, slot_context, is_remaining = carry
            contextual_scores = head.compute_contextual_scores(catalogue, slot_state, slot_context, items)
            slot_predictors = static_predictors + contextual_scores
            rewards = head.reward(slot_predictors)
            like_probabilities = head.compute_like_probability(rewards)
            scores = rewards
            keys = slot_predictors  # which still differ where the rewards round to one value
            if compute_advantages is not None:
                scores = keys = rewards + compute_advantages(slot_state, items, like_probabilities)
            index = jnp.argmax(jnp.where(is_remaining, keys, -jnp.inf))
            item = items[index] * is_remaining[index]
            slot = FilledSlots(item, jnp.where(is_remaining[index], scores[index], -jnp.inf), rewards[index])

            liked = like_probabilities[index] * (not self.assumes_skips)
            response = ItemResponse(item, average_over_outcomes(head.mean_reward_by_outcome, liked), liked)
            slot_state = apply_request(apply_feedback(catalogue, slot_state, response), timing)
            if self.is_page:
                slot_context = advance_position(catalogue, slot_context, is_step_end=False)
            return (slot_state, slot_context, is_remaining.at[index].set(False)), slot

        slot_count = min(k, MAX_PLANNED_SLOTS, self.candidate_count // 2)
        _, slots = jax.lax.scan(fill_slot, (state, jnp.asarray(context), items > 0), length=slot_count)
        return slots


class SequentialMyopic(Myopic):
    """Fills a feed's slots in order, each after an assumed response to those before it.

    Attributes:
        step_seconds: The typical time between two slots.
        candidate_count: The number of items that are retrieved for a list.
        assumes_skips: Whether that response is a skip, which spreads a list over topics, or the expected one.
    """

    step_seconds: Float[Array, ""]
    candidate_count: int = eqx.field(static=True)
    assumes_skips: bool = eqx.field(static=True, default=False)

    @property
    def index_topic_count(self) -> int:
        return count_candidate_topics(self.candidate_count)

    def recommend(self, catalogue: Catalogue, state: State, context: Array, allowed: Array, k: int) -> Slate:
        filler = SlotFiller(self.head, self.step_seconds, self.candidate_count, assumes_skips=self.assumes_skips)
        slots = filler.fill_slots(catalogue, state, context, allowed, k)
        return complete_slate(self.head, catalogue, state, context, allowed, Slate(slots.items, slots.scores), k)


def create_myopic_agent(head: ScorerEnsemble, step_seconds: Array, candidate_count: int, *, is_page: bool) -> Myopic:
    """Returns the myopic agent of `head`. It is sequential on a feed, if the scores of `head` change within a list."""
    if is_page or not head.has_contextual_member:
        return Myopic(head)
    return SequentialMyopic(head, step_seconds, candidate_count, assumes_skips=head.feedback_type != "choice")
