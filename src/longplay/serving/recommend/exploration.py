"""Builds the slates for requests that share a model and an agent, with exploration and its propensities."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.ann.search import RequestBatch
from longplay.agents.base import Agent
from longplay.inference.slates import build_request_timing
from longplay.serving import telemetry
from longplay.serving.recommend.model_cache import EligibilityMatrix, ModelSnapshot, make_eligibility_lookup
from longplay.serving.recommend.slates import SlateRequest, SlateResult, build_fallback_slates
from longplay.serving.recommend.state_cache import stack_states
from longplay.state.eligibility import ELIGIBLE
from longplay.state.item_states import COUNTER_PRIOR_EVENT_COUNT


def _build_request_batch(snapshot: ModelSnapshot, requests: Sequence[SlateRequest]) -> RequestBatch:
    """Stacks `requests` into a batch. Where both are known, visit ids decide whether a request starts a visit."""
    log = snapshot.model.log
    user_states = [request.cached_state for request in requests]
    times = np.array([request.time if log.has_timestamps else log.end_time for request in requests])
    last_event_times = np.array([user_state.last_event_time for user_state in user_states])
    has_recent_events = np.array(
        [user_state.events.row_count > user_state.trained_event_count for user_state in user_states]
    )
    timings = build_request_timing(log, times, last_event_times, has_recent_events)
    if "visit" in log.columns:
        for row_index, request in enumerate(requests):
            if request.body.visit and request.cached_state.visit_id:
                timings.is_visit_start[row_index] = request.body.visit != request.cached_state.visit_id
    states = stack_states([user_state.state for user_state in user_states])
    contexts = np.array([request.context for request in requests])
    return RequestBatch(states, timings, contexts)


def compute_exploration_weights(
    is_eligible: Bool[np.ndarray, " items"],
    uncertain_items: Int[np.ndarray, " n"],
    event_counts: Float[np.ndarray, " n"],
) -> Float[np.ndarray, " items"]:
    """Returns each item's relative probability of being explored.

    Every item with `is_eligible` has weight 1. `uncertain_items` share up to as much weight again, in proportion to the
    posterior variance of their mean reward, which falls with their `event_counts`.
    """
    if not len(uncertain_items):
        return is_eligible.copy()  # converting a large catalogue's mask would slow every request
    weights = is_eligible.astype(float)
    variances = weights[uncertain_items] / (1 + event_counts / COUNTER_PRIOR_EVENT_COUNT)
    weights[uncertain_items] += weights.sum() * variances / max(variances.sum(), 1)
    return weights


def _sample_epsilon_greedy_slate(
    greedy_items: list[int], weights: Float[np.ndarray, " items"], epsilon: float, rng: np.random.Generator
) -> tuple[list[int], list[float]]:
    """Samples an epsilon-greedy slate, and returns its items and each slot's propensity.

    Each slot gets the best remaining of `greedy_items` or, with probability `epsilon`, a draw from the remaining items
    in proportion to `weights`, which it modifies. Items without weight are in cooldown, and their slots never explore.
    """
    items = []
    propensities = []
    remaining_items = list(greedy_items)
    remaining_weight = float(weights.sum())
    for draw in rng.random(len(greedy_items)).tolist():
        greedy_item = remaining_items[0]
        item = greedy_item
        propensity = 1.0
        if weights[greedy_item]:
            if draw < epsilon:
                item = int(rng.choice(len(weights), p=weights / weights.sum()))
            propensity = epsilon * min(float(weights[item]) / remaining_weight, 1)
            if item == greedy_item:
                propensity += 1 - epsilon
        items.append(item)
        propensities.append(propensity)
        if item in remaining_items:
            remaining_items.remove(item)
        remaining_weight -= float(weights[item])
        weights[item] = 0
    return items, propensities


def _build_online_results(
    snapshot: ModelSnapshot,
    batch: RequestBatch,
    eligibility: EligibilityMatrix,
    slate_sizes: list[int],
    k: int,
    rng: np.random.Generator,
) -> list[SlateResult]:
    """Builds slates of `k` slots with an online agent's own exploration, and truncates them to `slate_sizes`."""
    slates = snapshot.build_online_slates(batch, eligibility, k, rng)
    scores = np.minimum.accumulate(slates.scores, 1)  # a response's scores never increase
    is_personalised = (batch.states.steps[:, 0] >= 0).tolist()
    results = []
    for row_index, slate_size in enumerate(slate_sizes):
        result = SlateResult(
            items=slates.items[row_index, :slate_size].tolist(),
            scores=scores[row_index, :slate_size].tolist(),
            propensities=slates.propensities[row_index, :slate_size].tolist(),
            is_personalised=is_personalised[row_index],
            candidates=slates.candidates[row_index].tolist(),
            explorer_credits=slates.explorer_credit[row_index, :slate_size].tolist(),
        )
        results.append(result)
    return results


def _replace_invalid_slates(
    snapshot: ModelSnapshot, requests: Sequence[SlateRequest], eligibility: EligibilityMatrix, slates: list[SlateResult]
) -> None:
    """Replaces with the fallback each of `slates` that has an empty slot or a score that is not finite."""
    invalid_indices = [
        index for index, slate in enumerate(slates) if 0 in slate.items or not math.isfinite(sum(slate.scores))
    ]
    if not invalid_indices:
        return
    telemetry.FAILURE_COUNTER.labels("model failed").inc(len(invalid_indices))
    failed_requests = [requests[index] for index in invalid_indices]
    fallback_slates = build_fallback_slates(snapshot, failed_requests, eligibility[invalid_indices])
    for index, fallback_slate in zip(invalid_indices, fallback_slates, strict=True):
        slates[index] = fallback_slate


def build_agent_slates(
    snapshot: ModelSnapshot,
    agent: Agent,
    requests: Sequence[SlateRequest],
    eligibility: EligibilityMatrix,
    k: int,
    epsilon: float,
    rng: np.random.Generator,
) -> list[SlateResult]:
    """Returns a slate for each of `requests`. An invalid one is replaced with the fallback slate.

    Args:
        snapshot: The model.
        agent: The model's agent, or its myopic agent.
        requests: The requests.
        eligibility: From `compute_request_eligibility`.
        k: The compiled slate size, which is at least that of every request.
        epsilon: The probability that a slot explores. Above 0, an online agent uses its own strategy instead.
        rng: The source of the exploration's random draws.
    """
    model = snapshot.model
    batch = _build_request_batch(snapshot, requests)
    eligible_counts = [int(np.count_nonzero(is_eligible)) for is_eligible in eligibility == ELIGIBLE]
    slate_sizes = [
        min(request.body.k, int(np.count_nonzero(request_eligibility)))
        for request, request_eligibility in zip(requests, eligibility, strict=True)
    ]
    is_online = snapshot.version.is_online and agent is model.agent and snapshot.online_weights is not None
    if is_online and epsilon and model.log.settings.exploration != "none" and min(eligible_counts) >= k:
        slates = _build_online_results(snapshot, batch, eligibility, slate_sizes, k, rng)
    else:
        get_eligibility = make_eligibility_lookup(eligibility)
        greedy_slates, is_personalised = model.predictor.recommend_indices(
            agent, batch, get_eligibility, k, snapshot.batch_sizes
        )
        uncertain_items = snapshot.updated_catalogue.uncertain_items
        items_by_row = greedy_slates.items.tolist()
        scores_by_row = greedy_slates.scores.tolist()
        slates = []
        for row_index, slate_size in enumerate(slate_sizes):
            greedy_items = items_by_row[row_index][:slate_size]
            greedy_scores = scores_by_row[row_index][:slate_size]
            eligible_count = eligible_counts[row_index]
            items = greedy_items
            propensities = [1.0] * len(items)
            if epsilon:
                weights = compute_exploration_weights(
                    eligibility[row_index] == ELIGIBLE, uncertain_items, snapshot.uncertain_event_counts
                )
                items, propensities = _sample_epsilon_greedy_slate(greedy_items, weights, epsilon, rng)
            slates.append(
                SlateResult(
                    items, greedy_scores, propensities, bool(is_personalised[row_index]), greedy_items, eligible_count
                )
            )
    _replace_invalid_slates(snapshot, requests, eligibility, slates)
    return slates
