"""Validation events with the user's state at each, and a scorer's scores and ranks on them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import LARGE_CATALOGUE_SIZE, Array, Events, get_positions_in_group, mark_group_starts
from longplay.scorers.base import ItemSelection, Scorer, TrainingData, score_request_rows
from longplay.state.eligibility import EXCLUDED
from longplay.state.item_timeline import split_into_time_buckets
from longplay.state.replay import concatenate_in_order, get_batch_sizes, map_batches, take_rows
from longplay.state.request_rows import RequestRows, build_logged_rows
from longplay.state.types import Catalogue, State

MAX_RANKED_EVENTS = 4_096  # the sample size with implicit feedback, where each event requires a ranking
MAX_SLOW_RANKED_EVENTS = 256  # the same for a scorer that runs a network on every item for each event
MAX_PREDICTED_EVENTS = 32_768  # the sample size with explicit feedback, where each event requires one score
RANKING_CHUNK_ITEM_COUNT = 2**14  # a large catalogue is ranked in chunks of this many items


class ValidationSet(NamedTuple):
    """A sample of the validation events.

    Attributes:
        data: The whole log, including the validation events.
        row_indices: The ascending indices of the sampled events in `data.events`.
        request_rows: The sampled events with the user state, and the item state, from before their requests.
        item_chunks: A partition of the catalogue, starting with the most frequent items, or `[None]` for a small one.
        time_buckets: With implicit feedback and timestamps, each sampled event's index into `bucket_catalogues`.
        bucket_catalogues: The catalogue with the item states at the start of each bucket.
    """

    data: TrainingData
    row_indices: Int[np.ndarray, " n"]
    request_rows: RequestRows
    item_chunks: list[ItemSelection]
    time_buckets: Int[np.ndarray, " n"]
    bucket_catalogues: list[Catalogue]

    @classmethod
    def from_training_data(
        cls,
        data: TrainingData,
        validation_mask: Bool[np.ndarray, " events"],
        rng: np.random.Generator,
        max_ranked_events: int = MAX_RANKED_EVENTS,
    ) -> ValidationSet:
        """Samples validation events and replays the log to obtain their states.

        Args:
            data: The whole log.
            validation_mask: Marks the events to sample from.
            rng: Draws the sample.
            max_ranked_events: The sample size with implicit feedback. Otherwise it is `MAX_PREDICTED_EVENTS`.
        """
        events = data.events
        rows = rng.permutation(np.flatnonzero(validation_mask))
        if data.feedback_type == "choice":
            # Users are the sampling unit, so a few very active users must not fill the sample.
            rows = np.sort(_interleave_users(events, rows)[:max_ranked_events])
        else:
            rows = _sample_whole_pages(events, rows)
        start_rows = data.get_request_start_rows()[rows]
        request_rows = build_logged_rows(data.catalogue, events, rows, start_rows, data.item_timeline)

        time_buckets = np.zeros(len(rows), int)
        bucket_catalogues = []
        if data.feedback_type == "choice" and data.item_timeline is not None:
            times = events.time[start_rows]
            item_count = data.catalogue.n_items
            for bucket, indices in enumerate(split_into_time_buckets(times, item_count)):
                time_buckets[indices] = bucket
                item_states = data.item_timeline.compute_catalogue_states(item_count, times[indices[0]])
                bucket_catalogues.append(data.catalogue.replace_item_states(item_states))
        return cls(data, rows, request_rows, _split_catalogue(data), time_buckets, bucket_catalogues)

    @property
    def is_page_start(self) -> Bool[np.ndarray, " n"] | None:
        """Marks the first validation event of each page. None if no page has several events with explicit feedback."""
        is_page_start = mark_group_starts(self.request_rows.request_indices)
        if self.data.feedback_type == "choice" or is_page_start.all():
            return None
        return is_page_start

    def get_states(self, indices: Int[np.ndarray, " batch"]) -> State:
        """Returns the user states of the validation events with `indices`."""
        return take_rows(self.request_rows.states, self.request_rows.state_indices[indices])

    def map_events[T](
        self,
        scorer: Scorer,
        function: Callable[[Catalogue, np.ndarray], T],
        indices: Int[np.ndarray, " m"],
        batch_sizes: tuple[int, ...],
    ) -> T:
        """Calls `function` on batches of the event `indices`, with the catalogue that `scorer` may see for them."""

        def map_bucket(catalogue: Catalogue, bucket_indices: np.ndarray) -> T:
            return map_batches(lambda rows: function(catalogue, bucket_indices[rows]), len(bucket_indices), batch_sizes)

        if not (scorer.reads_item_states and self.bucket_catalogues):
            return map_bucket(self.data.catalogue, indices)
        buckets = self.time_buckets[indices]
        outputs = [
            map_bucket(self.bucket_catalogues[bucket], indices[buckets == bucket]) for bucket in np.unique(buckets)
        ]
        return concatenate_in_order(outputs, np.argsort(buckets, kind="stable"))

    def score_logged_items(self, scorer: Scorer) -> Float[np.ndarray, " n"]:
        """Returns the score that `scorer` gives each validation event's item, with the exact item states."""
        return score_request_rows(scorer, self.data.catalogue, self.request_rows)

    @property
    def items(self) -> Int[np.ndarray, " n"]:
        """The logged item of each validation event."""
        return self.data.events.item[self.row_indices]

    def compute_scores(self, scorer: Scorer, items: Int[np.ndarray, "n m"]) -> Float[np.ndarray, "n m"]:
        """Returns the scores that `scorer` gives to each validation event's row of `items`."""
        catalogue = self.data.catalogue
        contexts = self.data.events.context[self.row_indices]
        all_indices = np.arange(len(self.row_indices))
        items_per_event = items.shape[1]

        def select_from_all_scores(catalogue: Catalogue, indices: np.ndarray) -> np.ndarray:
            scores = score_shared_items(scorer, catalogue, self.get_states(indices), contexts[indices], None)
            return np.take_along_axis(np.asarray(scores), items[indices], 1)

        def score_selected_items(catalogue: Catalogue, indices: np.ndarray) -> Array:
            return score_items_per_state(scorer, catalogue, self.get_states(indices), contexts[indices], items[indices])

        is_small_catalogue = catalogue.n_items <= RANKING_CHUNK_ITEM_COUNT // 2
        if items_per_event > 1 and is_small_catalogue and scorer.scores_all_items:
            # Ranking has already compiled the function that scores the whole catalogue.
            batch_sizes: tuple[int, ...] = _get_ranking_batch_sizes(catalogue.n_items)
            return self.map_events(scorer, select_from_all_scores, all_indices, batch_sizes)
        batch_sizes = get_batch_sizes(catalogue, items_per_event)[-1:]
        return self.map_events(scorer, score_selected_items, all_indices, batch_sizes)

    def get_eligibility(
        self, indices: Int[np.ndarray, " batch"], items: Int[np.ndarray, "#batch m"] | None
    ) -> Int[np.ndarray, "batch m"]:
        """Returns the eligibility level of `items` (None for all) at the validation events with `indices`."""
        events = self.data.events
        rows = self.row_indices[indices]
        history_starts = events.get_user_ranges(events.user[rows])[0]
        history_lengths = rows - history_starts
        rules = self.data.eligibility_rules
        return rules.get_eligibility(events, history_starts, history_lengths, events.time[rows], items)

    def get_allowed_mask(
        self, indices: Int[np.ndarray, " batch"], items: Int[np.ndarray, "#batch m"] | None
    ) -> Bool[np.ndarray, "batch m"]:
        """Marks which `items` (None for all) could have been recommended at the validation events with `indices`."""
        return self.get_eligibility(indices, items) != EXCLUDED

    def compute_ranks(self, scorer: Scorer, max_rank: int) -> Float[np.ndarray, " n"]:
        """Returns the zero-based rank that `scorer` gives each logged item among all eligible items.

        A rank of `max_rank` or more is a lower bound: most items reach it in the first chunk of a large catalogue, and
        are not compared with the other chunks. An ineligible item has an infinite rank.
        """
        target_items = self.items[:, None]
        is_eligible = self.get_allowed_mask(np.arange(len(self.row_indices)), target_items)[:, 0]
        ranks = np.where(is_eligible, 0, np.inf)
        target_scores = None
        if len(self.item_chunks) > 1:
            target_scores = self.compute_scores(scorer, target_items)[:, 0]
        for chunk in self.item_chunks:
            pending_indices = np.flatnonzero(ranks < max_rank)
            if len(pending_indices) == 0:
                break
            chunk_ranks, _ = self._rank_in_chunk(scorer, pending_indices, chunk, target_scores, 0)
            ranks[pending_indices] += chunk_ranks
        return ranks

    def get_top_items(self, scorer: Scorer, top_count: int) -> Int[np.ndarray, "n m"]:
        """Returns the `top_count` best items of `scorer` in the first chunk, for each validation event.

        If there are more chunks, up to `top_count` of its sparse candidates follow.
        """
        event_count = len(self.row_indices)
        is_chunked = len(self.item_chunks) > 1
        unused_target_scores = np.zeros(event_count, np.float32) if is_chunked else None
        _, top_items = self._rank_in_chunk(
            scorer, np.arange(event_count), self.item_chunks[0], unused_target_scores, top_count
        )
        if not is_chunked:
            return top_items
        sparse_candidates = _get_sparse_candidates(scorer, self.data.catalogue, self.get_states(np.arange(event_count)))
        if sparse_candidates is None:
            return top_items
        return np.column_stack([top_items, np.asarray(sparse_candidates)[:, :top_count]])

    def _rank_in_chunk(
        self,
        scorer: Scorer,
        event_indices: np.ndarray,
        chunk: ItemSelection,
        target_scores: np.ndarray | None,
        top_count: int,
    ) -> tuple:
        """Scores `chunk` for the validation events with `event_indices`, and returns the result of `_rank_targets`."""
        catalogue = self.data.catalogue
        contexts = self.data.events.context[self.row_indices]
        target_items = self.items

        def rank_batch(catalogue: Catalogue, indices: np.ndarray) -> tuple[Array, Array]:
            scores = score_shared_items(scorer, catalogue, self.get_states(indices), contexts[indices], chunk)
            is_allowed = self.get_allowed_mask(indices, None if chunk is None else chunk[None])
            batch_target_scores = None if target_scores is None else target_scores[indices]
            return _rank_targets(scores, is_allowed, chunk, target_items[indices], batch_target_scores, top_count)

        item_count = catalogue.n_items if chunk is None else len(chunk)
        return self.map_events(scorer, rank_batch, event_indices, _get_ranking_batch_sizes(item_count))


def _sample_whole_pages(events: Events, shuffled_rows: np.ndarray) -> np.ndarray:
    """Returns about `MAX_PREDICTED_EVENTS` of `shuffled_rows` in ascending order, without splitting a page."""
    pages = np.cumsum(~events.is_same_page)[shuffled_rows]
    is_page_start = ~events.is_same_page[shuffled_rows]
    page_count = math.ceil(is_page_start.mean() * MAX_PREDICTED_EVENTS)
    rejected_pages = pages[is_page_start][page_count:]
    return np.sort(shuffled_rows[~np.isin(pages, rejected_pages)])


def _interleave_users(events: Events, rows: np.ndarray) -> np.ndarray:
    """Reorders `rows` of `events` so that every user's first row precedes every user's second row, and so on."""
    rows_by_user = rows[np.argsort(events.user[rows], kind="stable")]
    is_user_start = np.diff(events.user[rows_by_user], prepend=-1) != 0
    position_in_user = np.zeros(events.row_count, int)
    position_in_user[rows_by_user] = get_positions_in_group(is_user_start)
    return rows[np.argsort(position_in_user[rows], kind="stable")]


def _split_catalogue(data: TrainingData) -> list[ItemSelection]:
    """Returns chunks of equal size in descending order of frequency, each sorted by item. The padding is item 0."""
    item_count = data.catalogue.n_items
    if item_count <= LARGE_CATALOGUE_SIZE:
        return [None]
    event_counts = np.bincount(data.events.item, minlength=item_count)
    items_by_frequency = np.argsort(-event_counts, kind="stable").astype(np.int32)
    padded_items = np.pad(items_by_frequency, (0, -item_count % RANKING_CHUNK_ITEM_COUNT))
    return list(np.sort(padded_items.reshape(-1, RANKING_CHUNK_ITEM_COUNT)))


def _get_ranking_batch_sizes(item_count: int) -> tuple[int]:
    return (256,) if item_count <= RANKING_CHUNK_ITEM_COUNT else (64,)


@eqx.filter_jit
def score_shared_items(
    scorer: Scorer, catalogue: Catalogue, states: State, contexts: Array, items: ItemSelection
) -> Float[Array, "batch n"]:
    """Applies `scorer` to a batch of `states` and `contexts`, with the same `items` of `catalogue` for each."""
    return jax.vmap(lambda state, context: scorer(catalogue, state, context, items))(states, contexts)


@eqx.filter_jit
def score_items_per_state(
    scorer: Scorer, catalogue: Catalogue, states: State, contexts: Array, items: Int[Array, "batch n"]
) -> Float[Array, "batch n"]:
    """Applies `scorer` to a batch of `states` and `contexts`, with one row of `items` of `catalogue` for each."""

    def score_row(state: State, context: Array, row_items: Array) -> Array:
        return scorer(catalogue, state, context, row_items)

    return jax.vmap(score_row)(states, contexts, items)


@eqx.filter_jit
def _get_sparse_candidates(scorer: Scorer, catalogue: Catalogue, states: State) -> Array:
    return jax.vmap(lambda state: scorer.get_sparse_candidates(catalogue, state))(states)


@eqx.filter_jit
def _rank_targets(
    scores: Float[Array, "batch m"],
    is_allowed: Bool[Array, "batch m"],
    chunk: ItemSelection,
    target_items: Int[Array, " batch"],
    target_scores: Float[Array, " batch"] | None,
    top_count: int,
) -> tuple[Float[Array, " batch"], Int[Array, "batch top_count"]]:
    """Returns how many allowed items of `chunk` outrank each of `target_items`, and the `top_count` best items.

    `target_scores` is None if `scores` covers the whole catalogue, and so includes them.
    """
    scores = jnp.where(is_allowed, scores, -jnp.inf)
    chunk_items = jnp.arange(scores.shape[1]) if chunk is None else chunk
    if target_scores is None:
        target_column = jnp.take_along_axis(scores, target_items[:, None], 1)
    else:
        target_column = target_scores[:, None]
    # A tie counts as a half, so that a constant scorer has no advantage.
    comparisons = (scores > target_column) + (scores == target_column) / 2
    ranks = (comparisons * (chunk_items != target_items[:, None])).sum(1)
    if top_count == 0:
        return ranks, target_items[:, None][:, :0]
    _, top_indices = jax.lax.top_k(scores, min(top_count, len(chunk_items)))
    return ranks, chunk_items[top_indices]


def compute_ndcg_from_ranks(ranks: np.ndarray, k: int) -> np.ndarray:
    """Returns NDCG@`k` for each of the zero-based `ranks` of a single relevant item."""
    return (ranks < k) / np.log2(ranks + 2)
