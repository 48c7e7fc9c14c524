"""Candidate generation: runs a function on each request's retrieved items, or on all items if there is no index.

Filters are exact in both cases, because each candidate's eligibility is looked up after the search.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from longplay.agents.ann.index import ANNIndex, get_topic_indices
from longplay.agents.base import Agent, CandidateMask, IndexableAgent
from longplay.arrays import Array, to_epoch_minutes
from longplay.backend.jax_executor import CompiledFunctionCache
from longplay.state.eligibility import ELIGIBLE
from longplay.state.replay import get_batch_sizes, iterate_padded_batches, map_batches, put_rows, take_rows
from longplay.state.transition import apply_request
from longplay.state.types import Catalogue, RequestTiming, State

# Each row is sorted and starts with item 0, which is the only item that may repeat.
CandidateItems = Int[np.ndarray, "requests candidates"]
# (request indices, their candidates or None for the whole catalogue) -> the eligibility of each candidate.
EligibilityFunction = Callable[[np.ndarray, CandidateItems | None], Int[np.ndarray, "requests candidates"]]
MAX_INDEXED_SLATE_LENGTH = 256  # a longer slate is ranked from all items
SEARCH_BATCH_SIZES = (1, 16, 64)


class RequestBatch(NamedTuple):
    """The inputs of several requests, with the requests on the first axis."""

    states: State  # after each user's latest event
    timings: Any  # a `RequestTiming`, or None if `apply_request` has already been applied to `states`
    contexts: Int[np.ndarray, "requests fields"]


class CandidateBatch(NamedTuple):
    """The candidates of several requests, and their eligibility."""

    items: CandidateItems | None  # None selects the whole catalogue
    eligibility: Int[np.ndarray, "requests candidates"]

    def build_candidate_mask(self, allowed: Bool[np.ndarray, "requests candidates"]) -> Any:
        """Converts `allowed`, a mask over these candidates, to the `allowed` argument of `Agent.recommend`."""
        if self.items is None:
            return allowed
        return CandidateMask(self.items, allowed)


def get_request_state(state: State, timing: RequestTiming | None) -> State:
    """Returns `state` at the time of a request. A `timing` of None means that it is at that time already."""
    if timing is None:
        return state
    return apply_request(state, timing)


def compute_query_inputs(
    agent: IndexableAgent,
    catalogue: Catalogue,
    anchor_items: Array,
    state: State,
    timing: RequestTiming | None,
    context: Array,
) -> tuple[Array, ...]:
    """Computes the inputs of candidate generation for the request of `state`, `timing` and `context`.

    Returns:
        The head's dense scores on `anchor_items`, the retrieval weights of `agent`, the head's sparse candidates, and
        the tags of the user's latest item.
    """
    head = agent.head
    state = get_request_state(state, timing)
    anchor_scores = head.compute_dense_scores(catalogue, state, context, anchor_items)
    retrieval_weights = agent.compute_retrieval_weights(catalogue, state, head.bias + anchor_scores)
    sparse_candidates = head.get_sparse_candidates(catalogue, state)
    latest_tags = catalogue.tags[state.items[0]]
    return anchor_scores, retrieval_weights, sparse_candidates, latest_tags


class CandidateSearch:
    """Generates the candidates of one agent.

    Args:
        agent: The agent. Unless it `is_indexable`, `index` is ignored.
        catalogue: The items.
        index: An approximate index, or the top items of a ranking that all users share, or None to rank all items.
        allows_repeats: Whether the items in a user's state may be recommended again, which makes them candidates.
    """

    def __init__(
        self, agent: Agent, catalogue: Catalogue, index: ANNIndex | np.ndarray | None, *, allows_repeats: bool = False
    ) -> None:
        self.agent = agent
        self.catalogue = catalogue
        self.index = index if agent.is_indexable else None
        self.allows_repeats = allows_repeats

    @cached_property
    def compiled_functions(self) -> CompiledFunctionCache:
        """Compiles functions whose first two arguments are the agent and the catalogue."""
        return CompiledFunctionCache(self.agent, self.catalogue)

    @cached_property
    def _query_functions(self) -> CompiledFunctionCache:
        assert isinstance(self.index, ANNIndex)
        return CompiledFunctionCache(self.agent, self.catalogue, jax.device_put(self.index.anchor_items))

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The default batch sizes of `map_requests`, in ascending order."""
        if self.index is None:
            return get_batch_sizes(self.catalogue)
        return SEARCH_BATCH_SIZES

    def _retrieve_items(self, requests: RequestBatch, k: int) -> CandidateItems:
        index = self.index
        request_count = len(requests.contexts)
        item_groups = [np.zeros(request_count, int)]
        if isinstance(index, ANNIndex):
            query_inputs = self._query_functions(compute_query_inputs, requests)
            anchor_scores, retrieval_weights, sparse_candidates, latest_tags = query_inputs
            latest_topics = get_topic_indices(latest_tags, len(index.topic_cells))
            item_groups.append(index.search_items(anchor_scores, retrieval_weights, latest_topics, k))
            item_groups.append(sparse_candidates)
            items_added_since_indexing = np.arange(index.item_count, self.catalogue.n_items)
            item_groups.append(np.tile(items_added_since_indexing, (request_count, 1)))
            if self.allows_repeats:
                item_groups.append(requests.states.items)
        else:
            item_groups.append(np.tile(np.asarray(index), (request_count, 1)))
        items = np.sort(np.column_stack(item_groups).clip(0).astype(np.int32))
        is_first_occurrence = items[:, 1:] != items[:, :-1]
        items[:, 1:] *= is_first_occurrence
        return np.sort(items)

    def _find_insufficient_rows(
        self, requests: RequestBatch, candidates: CandidateBatch, k: int
    ) -> Bool[np.ndarray, " requests"]:
        """Returns which of `requests` cannot rely on their retrieved `candidates`.

        Either fewer than `k` or fewer than a quarter of the candidates are eligible, or the request precedes the
        index's expiry cutoff, so that the index lacks some items that were available at its time.
        """
        index = self.index
        assert candidates.items is not None
        is_indexed = candidates.items > 0
        if isinstance(index, ANNIndex):
            is_indexed &= candidates.items < index.item_count
        eligible_counts = (candidates.eligibility == ELIGIBLE).sum(1)
        is_insufficient = eligible_counts < np.maximum(is_indexed.sum(1) // 4, k)
        if isinstance(index, ANNIndex):
            request_minutes = (requests.timings or requests.states).epoch_minute
            if request_minutes is not None:
                is_insufficient |= request_minutes < to_epoch_minutes(np.array(index.expiry_cutoff_time))
        return is_insufficient

    def map_requests[T](
        self,
        function: Callable[[np.ndarray, CandidateBatch], T],
        requests: RequestBatch,
        get_eligibility: EligibilityFunction,
        k: int,
        batch_sizes: tuple[int, ...] | None = None,
        label: str | None = None,
        iterate_batches: Callable = iterate_padded_batches,
    ) -> T:
        """Calls `function` on batches of requests with their candidates, and concatenates its outputs.

        Args:
            function: Maps request indices and their candidates to a tree of arrays with one row for each request.
            requests: The requests.
            get_eligibility: Looks up the eligibility of candidates.
            k: The number of items that each request needs.
            batch_sizes: The permitted batch sizes, by default `self.batch_sizes`.
            label: The description of a progress bar. By default there is no bar.
            iterate_batches: `iterate_padded_batches` or `iterate_dense_batches`.
        """

        def run_on_all_items(rows: np.ndarray) -> T:
            return function(rows, CandidateBatch(None, get_eligibility(rows, None)))

        def run_without_index(row: int, candidate_count: int) -> T:
            """Runs one request on all its eligible items, as `candidate_count` candidates if they fit."""
            rows = np.array([row])
            eligibility = get_eligibility(rows, None)
            items = np.flatnonzero(eligibility)
            if len(items) >= candidate_count:
                return function(rows, CandidateBatch(None, eligibility))
            padded_items = np.pad(items, (candidate_count - len(items), 0)).astype(np.int32)[None]
            return function(rows, CandidateBatch(padded_items, eligibility[0, padded_items]))

        def run_on_retrieved_items(rows: np.ndarray) -> T:
            batch_requests = take_rows(requests, rows)
            items = self._retrieve_items(batch_requests, k)
            candidates = CandidateBatch(items, get_eligibility(rows, items))
            outputs = jax.tree.map(np.array, function(rows, candidates))  # writable copies
            is_insufficient = self._find_insufficient_rows(batch_requests, candidates, k)
            for row in np.unique(rows[is_insufficient]):
                put_rows(outputs, rows == row, run_without_index(row, items.shape[1]))
            return outputs

        request_count = len(requests.contexts)
        if self.index is not None and k > MAX_INDEXED_SLATE_LENGTH:
            return map_batches(run_on_all_items, request_count, get_batch_sizes(self.catalogue), label)
        run_batch = run_on_all_items if self.index is None else run_on_retrieved_items
        return map_batches(run_batch, request_count, batch_sizes or self.batch_sizes, label, iterate_batches)
