"""Replays logged events to find the item that a target policy would have shown instead of each."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.agents.ann.search import CandidateBatch, RequestBatch
from longplay.agents.base import Agent
from longplay.arrays import Array, Events, Impressions, get_positions_in_group, merge_histories
from longplay.evaluation.pair_keys import pack_pairs
from longplay.inference.predictor import Predictor, UserBatch
from longplay.inference.slates import get_compiled_slate_size, recommend_slate
from longplay.logs.log import Log
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.eligibility import build_eligibility_mask
from longplay.state.replay import get_batch_sizes, map_batches, observe_full_state, replay_events, take_rows
from longplay.state.types import Catalogue, State
from longplay.user_model.features import compute_history_features, compute_item_history_features

MAX_REPLAYED_SLATE_SIZE = 256
FIRST_POSITION_CODE = 1


@eqx.filter_jit
def _compute_batch_features(
    head: ScorerEnsemble, catalogue: Catalogue, states: State, contexts: Array, items: Array
) -> Array:
    def compute_event_features(state: State, context: Array, items: Array) -> Array:
        history_features = jnp.tile(compute_history_features(catalogue, state), (len(items), 1))
        rewards = head.reward(head(catalogue, state, context, items))
        return jnp.column_stack([rewards, history_features, compute_item_history_features(catalogue, state, items)])

    return jax.vmap(compute_event_features)(states, contexts, items)


def get_request_contexts(log: Log, events: Events, rows: Int[np.ndarray, " n"]) -> Int[np.ndarray, "n fields"]:
    """Returns the contexts at `rows` of `events`. If `log` has a position field, it is set to the first position."""
    contexts = events.context[rows]
    if log.parser_state.position_encoder:
        contexts[:, -1] = FIRST_POSITION_CODE
    return contexts


def get_static_list_actions(
    lists: Int[np.ndarray, "users k"], events: Events, impressions: Impressions
) -> Int[np.ndarray, " n"]:
    """Returns the item that a system with fixed `lists` would show at the position in `impressions` of each event.

    At each request, a user's list omits the items of that user's earlier `events`. An exhausted list gives item 0.
    """
    event_keys, first_rows = np.unique(pack_pairs(events.user, events.item), return_index=True)
    list_keys = pack_pairs(np.arange(len(lists))[:, None], lists)
    key_indices = np.searchsorted(event_keys, list_keys).clip(max=len(event_keys) - 1)
    is_logged = event_keys[key_indices] == list_keys
    first_seen_rows = np.where(is_logged, first_rows[key_indices], events.row_count)

    request_start_rows = np.arange(events.row_count) - get_positions_in_group(impressions.is_request_start)
    is_unseen = first_seen_rows[events.user] >= request_start_rows[:, None]
    is_selected = is_unseen & (is_unseen.cumsum(axis=1) == impressions.position[:, None] + 1)
    return (lists[events.user] * is_selected).sum(axis=1)


class PolicyReplay:
    """The state and history before each of `events`, under `predictor`. `events.user` indexes `user_batch`."""

    def __init__(self, predictor: Predictor, user_batch: UserBatch, events: Events) -> None:
        self.predictor = predictor
        self.events = events
        replay = replay_events(
            predictor.catalogue,
            user_batch.states,
            events,
            last_event_times=user_batch.last_event_times,
            observer=observe_full_state,
        )
        self.states = replay.observations
        self.histories = merge_histories(user_batch.histories, events)
        self.history_starts, _ = self.histories.get_user_ranges(events.user)
        _, initial_lengths = user_batch.histories.get_user_ranges(events.user)
        self.history_lengths = initial_lengths + get_positions_in_group(events.get_first_event_mask())

    def _recommend_at_rows(
        self, predictor: Predictor, agent: Agent, request_rows: Int[np.ndarray, " n"], k: int
    ) -> Int[np.ndarray, "n k"]:
        """Returns `agent`'s slate of `k` items, under `predictor`, before each of the events at `request_rows`."""
        contexts = get_request_contexts(predictor.log, self.events, request_rows)
        requests = RequestBatch(take_rows(self.states, request_rows), None, contexts)
        search = predictor.get_search(agent)

        def get_eligibility(request_indices: np.ndarray, candidates: np.ndarray | None) -> np.ndarray:
            rows = request_rows[request_indices]
            starts = self.history_starts[rows]
            lengths = self.history_lengths[rows]
            return predictor.rules.get_eligibility(self.histories, starts, lengths, self.events.time[rows], candidates)

        def recommend_batch(request_indices: np.ndarray, candidates: CandidateBatch) -> np.ndarray:
            allowed = candidates.build_candidate_mask(build_eligibility_mask(candidates.eligibility, k))
            items, _ = search.compiled_functions(recommend_slate, (*take_rows(requests, request_indices), allowed), k)
            return items

        batch_sizes = search.batch_sizes[-1:]
        return search.map_requests(recommend_batch, requests, get_eligibility, k, batch_sizes, "Asking for lists")

    def compute_target_actions(
        self, agent: Agent, impressions: Impressions, later_events: Events
    ) -> Int[np.ndarray, " n"]:
        """Returns the item at each position of `impressions`, in `agent`'s slate at the start of that request.

        `later_events` advance the item states. A position beyond `MAX_REPLAYED_SLATE_SIZE` gets item 0.
        """
        request_rows = np.flatnonzero(impressions.is_request_start)
        position_count = min(int(impressions.position.max()) + 1, MAX_REPLAYED_SLATE_SIZE)
        k = get_compiled_slate_size(self.predictor.catalogue, position_count)
        slate_items = np.zeros((len(request_rows), k), np.int32)
        for predictor, indices in self.predictor.iterate_time_buckets(later_events, self.events.time[request_rows]):
            slate_items[indices] = self._recommend_at_rows(predictor, agent, request_rows[indices], k)
        event_requests = np.cumsum(impressions.is_request_start) - 1
        actions = slate_items[event_requests, impressions.position.clip(max=k - 1)]
        return actions * (impressions.position < k)

    def compute_action_features(self, items: Int[np.ndarray, "n m"]) -> Float[np.ndarray, "n m inputs"]:
        """Returns the expected reward, history features and item-history features of each event's `items`."""
        head = self.predictor.agent.head
        catalogue = self.predictor.catalogue

        def compute_rows(rows: np.ndarray) -> Array:
            states = take_rows(self.states, rows)
            return _compute_batch_features(head, catalogue, states, self.events.context[rows], items[rows])

        return map_batches(compute_rows, len(items), get_batch_sizes(catalogue, items.shape[1])[-1:])
