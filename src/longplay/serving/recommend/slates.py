"""The input and output of slate building, the items that are eligible for a request, and the fallback slates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from longplay.arrays import Events
from longplay.inference.filters import build_item_mask
from longplay.logs.log import Log
from longplay.serving.recommend.model_cache import EligibilityMatrix, ModelSnapshot
from longplay.serving.recommend.state_cache import CachedUserState
from longplay.serving.schemas import RecommendRequest
from longplay.state.eligibility import COOLDOWN, ELIGIBLE, EXCLUDED


class SlateRequest(NamedTuple):
    """All that is needed to build one request's slate."""

    body: RecommendRequest
    time: float  # in seconds since 1970
    context: Int[np.ndarray, " fields"]
    returned_item_ids: list[str]  # from earlier requests of this visit
    cached_state: CachedUserState
    is_ranking: bool = False  # if so, neither the user's history nor `returned_item_ids` excludes a candidate


class SlateResult(NamedTuple):
    """One request's slate, in item indices."""

    items: list[int]
    scores: list[float]  # in units of the model's reward scale
    propensities: list[float]  # each conditional on the slots before it
    is_personalised: bool
    candidates: list[int]  # the items that the agent selected from
    eligible_count: int = 0  # the number of items that an epsilon-greedy draw selects from
    explorer_credits: list[float] | None = None  # each slot's, from an online agent
    has_model_failed: bool = False  # if so, this is the fallback slate

    def pad_slots(self, slot_count: int) -> SlateResult:
        """Returns a copy with values for `slot_count` slots. The added slots have the lowest score, and never vary."""
        added_count = slot_count - len(self.items)
        return self._replace(
            scores=self.scores + [min(self.scores, default=0.0)] * added_count,
            propensities=self.propensities + [1.0] * added_count,
            explorer_credits=self.explorer_credits and self.explorer_credits + [0.0] * added_count,
        )


def compute_request_eligibility(
    snapshot: ModelSnapshot, requests: Sequence[SlateRequest]
) -> tuple[EligibilityMatrix, list[list[str]]]:
    """Applies the rules of `snapshot`, item availability, and the filters and earlier slates of `requests`.

    Returns:
        Each item's eligibility in each request, and for each request the returned item ids that remain excluded.
    """
    log = snapshot.model.log
    times = np.array([request.time for request in requests])
    log_times = times if log.has_timestamps else np.full(len(requests), log.end_time, float)
    events = Events.concatenate_rows(request.cached_state.events for request in requests)
    event_counts = np.array([request.cached_state.events.row_count for request in requests])
    event_starts = event_counts.cumsum() - event_counts
    eligibility = snapshot.model.rules.get_history_eligibility(events, event_starts, event_counts, log_times)
    eligibility[[request.is_ranking for request in requests], 1:] = ELIGIBLE
    snapshot.updated_catalogue.exclude_unavailable_items(eligibility, times)
    returned_ids_by_request = []
    for request_eligibility, request in zip(eligibility, requests, strict=True):
        body = request.body
        filter_mask = build_item_mask(log, body.candidates, body.exclude, body.tags, body.exclude_tags)
        if filter_mask is not None:
            request_eligibility[: log.items.size] *= filter_mask
        returned_item_ids = request.returned_item_ids
        if not request.is_ranking:
            returned_item_ids = _exclude_returned_items(log, request_eligibility, returned_item_ids)
        returned_ids_by_request.append(returned_item_ids)
    return eligibility, returned_ids_by_request


def _exclude_returned_items(log: Log, eligibility: Int[np.ndarray, " items"], item_ids: list[str]) -> list[str]:
    """Excludes `item_ids` in `eligibility`, unless no item would remain. Returns the ids that are then excluded."""
    if not item_ids:
        return item_ids
    items = [log.items.encode_one(item_id) for item_id in item_ids]
    previous_eligibility = eligibility[items]
    eligibility[items] = EXCLUDED
    if eligibility.any():
        return item_ids
    # The visit has been given every eligible item, so pagination restarts.
    eligibility[items] = previous_eligibility
    return [item_id for item_id, value in zip(item_ids, previous_eligibility, strict=True) if value == EXCLUDED]


def list_unranked_candidates(log: Log, candidate_ids: list[str], ranked_items: list[int]) -> dict[str, bool]:
    """Maps each of `candidate_ids` that is not among `ranked_items` to whether `log` lacks it, in the given order."""
    ranked_item_set = set(ranked_items)
    items = [log.items.encode_one(item_id) for item_id in candidate_ids]
    return {
        log.items.canonicalize_id(item_id): item == 0
        for item_id, item in zip(candidate_ids, items, strict=True)
        if item not in ranked_item_set
    }


def build_fallback_slates(
    snapshot: ModelSnapshot, requests: Sequence[SlateRequest], eligibility: EligibilityMatrix
) -> list[SlateResult]:
    """Returns the most liked items of `snapshot` that `eligibility` allows, for `requests` where the model failed."""
    ranked_items = snapshot.model.predictor.items_by_like_count
    slates = []
    for request, ranked_eligibility in zip(requests, eligibility[:, ranked_items], strict=True):
        eligible_items = ranked_items[ranked_eligibility == ELIGIBLE]
        cooldown_items = ranked_items[ranked_eligibility == COOLDOWN]
        items = np.concatenate([eligible_items, cooldown_items])[: request.body.k].tolist()
        slate = SlateResult(
            items,
            scores=[0.0] * len(items),
            propensities=[1.0] * len(items),
            is_personalised=False,
            candidates=items,
            has_model_failed=True,
        )
        slates.append(slate)
    return slates
