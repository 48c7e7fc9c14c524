"""Explains each recommended item by the three components of its score and by the most influential past events."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from jaxtyping import Bool, Float, Int

from longplay.agents.ann.search import CandidateBatch, CandidateSearch, EligibilityFunction, RequestBatch
from longplay.agents.base import Agent, Slate
from longplay.arrays import Array
from longplay.inference.slates import get_compiled_slate_size, select_eligibility_rows
from longplay.logs.ids import Vocabulary
from longplay.state.eligibility import ELIGIBLE
from longplay.state.replay import take_rows
from longplay.state.transition import apply_request, split_conditions
from longplay.state.types import Catalogue, RequestTiming, State

INFLUENCE_HISTORY_LENGTH = 32  # the number of most recent events whose influence is measured
INFLUENTIAL_EVENT_COUNT = 3
MIN_INFLUENCE = 1e-3


class _SlotExplanations(NamedTuple):
    immediate_scores: Float[Array, "... k"]
    return_scores: Float[Array, "... k"]
    influential_items: Int[Array, "... k events"]
    influences: Float[Array, "... k events"]  # in descending order of magnitude


def _ablate_event(catalogue: Catalogue, state: State, history_index: Array) -> State:
    """Returns `state` as if the event at `history_index` had been of an unknown item."""
    topic_shares = catalogue.topics[state.items[history_index]]
    topic_counts = topic_shares * jnp.stack([1.0, state.liked[history_index], 0.0])[:, None]
    topic_column_count = split_conditions(catalogue, state.condition_counts)[-1].shape[1]
    first_topic_column = state.condition_counts.shape[1] - topic_column_count
    return state._replace(
        items=state.items.at[history_index].set(0),
        condition_counts=state.condition_counts.at[:, first_topic_column:].add(-topic_counts),
    )


@eqx.filter_jit
def _explain_batch(
    agent: Agent, catalogue: Catalogue, requests: RequestBatch, allowed: Array, slates: Slate
) -> _SlotExplanations:
    def explain_request(
        state: State, timing: RequestTiming, context: Array, allowed: Array, slate: Slate
    ) -> _SlotExplanations:
        state = apply_request(state, timing)
        history_indices = jnp.arange(INFLUENCE_HISTORY_LENGTH)
        ablated_states = jax.vmap(lambda index: _ablate_event(catalogue, state, index))(history_indices)
        # Row 0 is the actual state.
        states = jax.tree.map(lambda actual, ablated: jnp.concatenate([actual[None], ablated]), state, ablated_states)
        scores = jax.lax.map(
            lambda variant: agent.compute_attribution_scores(catalogue, variant, context, slate.items), states
        )
        score_changes = scores[0] - scores[1:]
        has_event = state.items[:INFLUENCE_HISTORY_LENGTH, None] > 0
        influences = (score_changes * has_event).T
        _, top_indices = jax.lax.top_k(jnp.abs(influences), INFLUENTIAL_EVENT_COUNT)
        immediate_scores, return_scores = agent.decompose_scores(catalogue, state, context, allowed, slate)
        return _SlotExplanations(
            immediate_scores, return_scores, state.items[top_indices], jnp.take_along_axis(influences, top_indices, 1)
        )

    return jax.vmap(explain_request)(*requests, allowed, slates)


def _explain_slates(
    search: CandidateSearch, requests: RequestBatch, get_eligibility: EligibilityFunction, slates: Slate
) -> _SlotExplanations:
    k = slates.items.shape[1]
    compiled_size = get_compiled_slate_size(search.catalogue, k)
    padded_slates = jax.tree.map(lambda values: np.pad(values, ((0, 0), (0, compiled_size - k))), slates)

    def explain_rows(rows: np.ndarray, candidates: CandidateBatch) -> _SlotExplanations:
        allowed = candidates.build_candidate_mask(candidates.eligibility == ELIGIBLE)
        batch_slates = take_rows(padded_slates, rows)
        return _explain_batch(search.agent, search.catalogue, take_rows(requests, rows), allowed, batch_slates)

    batch_sizes = search.batch_sizes[:2]
    padded = search.map_requests(explain_rows, requests, get_eligibility, compiled_size, batch_sizes, "Explaining")
    return _SlotExplanations(*(values[:, :k] for values in padded))


def _split_into_event_lists(values: pl.Series | np.ndarray, row_count: int) -> pl.Series:
    return pl.Series(values).reshape((row_count, INFLUENTIAL_EVENT_COUNT)).arr.to_list()


def explain_scores(
    search: CandidateSearch,
    requests: RequestBatch,
    get_eligibility: EligibilityFunction,
    slates: Slate,
    is_scorable: Bool[np.ndarray, " n"],
    item_vocabulary: Vocabulary,
) -> pl.DataFrame:
    """Returns the columns now, staying, returning, because and influence, with a row for each item in `slates`.

    An event's influence is the change in the item's score when that event is ablated.

    Args:
        search: The agent and its candidate generation.
        requests: The requests that `slates` answer.
        get_eligibility: Gives items' eligibility in the requests.
        slates: The recommendations.
        is_scorable: Marks the requests that the agent answered. The fallback's whole score counts as `now`.
        item_vocabulary: Decodes the items in `because`.
    """
    event_shape = (*slates.items.shape, INFLUENTIAL_EVENT_COUNT)
    explanations = _SlotExplanations(
        immediate_scores=slates.scores.copy(),
        return_scores=np.zeros(slates.items.shape),
        influential_items=np.zeros(event_shape, int),
        influences=np.zeros(event_shape),
    )
    rows = np.flatnonzero(is_scorable)
    if len(rows):
        get_row_eligibility = select_eligibility_rows(get_eligibility, rows)
        computed = _explain_slates(search, take_rows(requests, rows), get_row_eligibility, take_rows(slates, rows))
        for destination, values in zip(explanations, computed, strict=True):
            destination[rows] = values

    is_filled = slates.items > 0
    explanations = take_rows(explanations, is_filled)
    reward_scale = float(search.catalogue.reward_scale)
    scores = slates.scores[is_filled].astype(float) * reward_scale
    immediate_scores = explanations.immediate_scores.astype(float) * reward_scale
    return_scores = explanations.return_scores.astype(float) * reward_scale
    frame = pl.DataFrame(
        {
            "now": immediate_scores,
            "staying": scores - immediate_scores - return_scores,
            "returning": return_scores,
            "event_count": (np.abs(explanations.influences) >= MIN_INFLUENCE).sum(axis=1),
        }
    )
    frame = frame.with_columns(
        because=_split_into_event_lists(item_vocabulary.decode(explanations.influential_items), len(scores)),
        influence=_split_into_event_lists(explanations.influences.ravel(), len(scores)),
    )
    return frame.with_columns(pl.col("because", "influence").list.head("event_count")).drop("event_count")
