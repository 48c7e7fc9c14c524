"""Slates for batches of requests, as arrays of item indices."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.ann.search import (
    CandidateBatch,
    CandidateSearch,
    EligibilityFunction,
    RequestBatch,
    get_request_state,
)
from longplay.agents.base import Agent, Slate
from longplay.arrays import Array, to_epoch_minutes
from longplay.logs.log import Log
from longplay.state.eligibility import COOLDOWN, ELIGIBLE
from longplay.state.replay import iterate_dense_batches, iterate_padded_batches, take_rows
from longplay.state.types import Catalogue, RequestTiming, State

# Slates are computed at one of these lengths and truncated, so that few functions are compiled.
COMPILED_SLATE_SIZES = (1, 10, 32, 256, 4096)


def build_request_timing(
    log: Log,
    times: Float[np.ndarray, " n"],
    last_event_times: Float[np.ndarray, " n"],
    has_recent_events: Bool[np.ndarray, " n"],
) -> RequestTiming:
    """Returns the timing of requests at `times`, by users with `last_event_times`. Both are in seconds since 1970.

    If `log` has no timestamps, a request starts a visit only if the log has visit and user columns and the user's
    `has_recent_events` is false.
    """
    elapsed_seconds = times - last_event_times
    if log.has_timestamps:
        is_visit_start = elapsed_seconds > log.settings.visit_gap_minutes * 60
    else:
        has_visits = "visit" in log.columns and "user" in log.columns
        is_visit_start = ~has_recent_events & has_visits
    elapsed_seconds = np.maximum(elapsed_seconds, 0).astype(np.float32)
    is_same_page = np.zeros_like(is_visit_start)
    return RequestTiming(elapsed_seconds, is_visit_start, is_same_page, to_epoch_minutes(times))


def recommend_slate(
    agent: Agent, catalogue: Catalogue, state: State, timing: RequestTiming, context: Array, allowed: Any, k: int
) -> Slate:
    """Returns `agent`'s slate of `k` `allowed` items for one request, after applying its `timing` to `state`."""
    return agent.recommend(catalogue, get_request_state(state, timing), context, allowed, k)


def get_compiled_slate_size(catalogue: Catalogue, k: int) -> int:
    """Returns the length at which a slate of `k` items is computed, which is at most the size of `catalogue`."""
    slate_size = next((size for size in COMPILED_SLATE_SIZES if size >= k), k)
    return min(slate_size, catalogue.n_items)


def select_eligibility_rows(get_eligibility: EligibilityFunction, rows: Int[np.ndarray, " n"]) -> EligibilityFunction:
    """Returns `get_eligibility` for the batch that consists of the requests at `rows`."""
    return lambda selected_rows, candidates: get_eligibility(rows[selected_rows], candidates)


def _fill_empty_slots(slates: Slate, extra_slates: Slate) -> Slate:
    """Appends the items of `extra_slates` to those of `slates`, with empty slots last and scores non-increasing."""
    items = np.concatenate([slates.items, extra_slates.items], axis=1)
    scores = np.concatenate([slates.scores, extra_slates.scores], axis=1)
    order = np.argsort(items == 0, axis=1, kind="stable")
    items = np.take_along_axis(items, order, axis=1)
    scores = np.take_along_axis(scores, order, axis=1)
    return Slate(items, np.minimum.accumulate(scores, axis=1))


def build_slates(
    search: CandidateSearch,
    requests: RequestBatch,
    get_eligibility: EligibilityFunction,
    k: int,
    batch_sizes: tuple[int, ...] | None = None,
) -> Slate:
    """Returns a slate of `k` items for each of `requests`. Items in cooldown fill only slots that would be empty.

    Args:
        search: The agent and its candidate generation.
        requests: The requests.
        get_eligibility: Gives items' eligibility in the requests.
        k: The slate length, which is capped at the catalogue's size.
        batch_sizes: The only batch sizes to use, for a caller that has compiled them in advance.
    """
    compiled_size = get_compiled_slate_size(search.catalogue, k)
    slate_size = min(k, compiled_size)

    def recommend_batch(rows: np.ndarray, candidates: CandidateBatch) -> Slate:
        batch_requests = take_rows(requests, rows)

        def rank_candidates(mask: np.ndarray) -> Slate:
            allowed = candidates.build_candidate_mask(mask)
            return Slate(*search.compiled_functions(recommend_slate, (*batch_requests, allowed), compiled_size))

        slates = rank_candidates(candidates.eligibility == ELIGIBLE)
        if not slates.items[:, :k].all():
            has_empty_slot = (slates.items[:, :k] == 0).any(axis=1)
            is_in_cooldown = candidates.eligibility == COOLDOWN
            if (has_empty_slot & is_in_cooldown.any(axis=1)).any():
                slates = _fill_empty_slots(slates, rank_candidates(is_in_cooldown))
        return Slate(slates.items[:, :slate_size], slates.scores[:, :slate_size])

    iterate_batches = iterate_dense_batches if batch_sizes else iterate_padded_batches
    return search.map_requests(
        recommend_batch, requests, get_eligibility, compiled_size, batch_sizes, "Recommending", iterate_batches
    )
