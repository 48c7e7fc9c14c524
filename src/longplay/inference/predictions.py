"""Predicts rows from the events before them: reconstructs each row's user state and item state."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Events, get_positions_in_group, mark_group_starts, merge_histories
from longplay.inference.predictor import Predictor
from longplay.inference.rewards import predict_expected_rewards
from longplay.inference.slates import build_request_timing
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.item_timeline import ItemTimeline
from longplay.state.reindex import reindex_axis
from longplay.state.replay import REPLAY_CHUNK_USER_COUNT, observe_next_state, put_rows, replay_events, take_rows
from longplay.state.request_rows import RequestRows, get_request_start_rows
from longplay.state.transition import create_initial_states
from longplay.state.types import Catalogue, State

UNKNOWN_ITEM_ROW_MULTIPLE = 1024  # rows are added in multiples of this, because each size is compiled separately


class PredictionRows(NamedTuple):
    """The rows to predict.

    Attributes:
        users: Each row's user. An index of `log.users.size` or more denotes a user who has no training events.
        items: Each row's item. An index of `log.items.size` or more denotes an item that the log lacks.
        times: The time of each row's request, in seconds since 1970.
        contexts: Each row's context codes.
        request_keys: Distinguishes the requests of one user at one time.
        recent_event_counts: The number of the user's recent events that precede each row. By default they are those
            strictly before its time or, in a log without timestamps, all.
        is_visit_start: Whether each row's request starts a visit. By default it is inferred from the times.
    """

    users: Int[np.ndarray, " n"]
    items: Int[np.ndarray, " n"]
    times: Float[np.ndarray, " n"]
    contexts: Int[np.ndarray, "n fields"]
    request_keys: Int[np.ndarray, " n"]
    recent_event_counts: Int[np.ndarray, " n"] | None = None
    is_visit_start: Bool[np.ndarray, " n"] | None = None


def count_earlier_events(
    histories: Events, users: Int[np.ndarray, " n"], times: Float[np.ndarray, " n"]
) -> Int[np.ndarray, " n"]:
    """Returns the length of the longest prefix of each user's `histories` that is strictly before each of `times`."""
    distinct_times, time_ranks = np.unique(histories.time, return_inverse=True)
    # An event that arrived late has the key of the latest event before it in its user's history.
    event_keys = np.maximum.accumulate((histories.user.astype(np.int64) << 32) | time_ranks)
    user_keys = users.astype(np.int64) << 32
    stop_rows = np.searchsorted(event_keys, user_keys | np.searchsorted(distinct_times, times))
    return stop_rows - np.searchsorted(event_keys, user_keys)


def _number_distinct_rows(*columns: np.ndarray) -> tuple[Int[np.ndarray, " distinct"], Int[np.ndarray, " n"]]:
    """Returns one row of each distinct combination of `columns`, in ascending order, and each row's combination."""
    order = np.lexsort(columns[::-1])
    is_first = np.any([mark_group_starts(column[order]) for column in columns], axis=0)
    combination_indices = np.empty(len(order), int)
    combination_indices[order] = np.cumsum(is_first) - 1
    return order[is_first], combination_indices


def _get_training_event_counts(predictor: Predictor, users: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    _, event_counts = predictor.log.events.get_user_ranges(users)
    return event_counts


def _get_last_training_times(predictor: Predictor, users: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    return predictor.last_event_times[users * (users < predictor.log.users.size)]


def _compute_history_lengths(
    predictor: Predictor, rows: PredictionRows, recent_events: Events
) -> Int[np.ndarray, " n"]:
    """Returns the number of its user's events, training events included, that precede each of `rows`."""
    times = rows.times if predictor.log.has_timestamps else np.full(len(rows.times), np.inf)
    recent_counts = rows.recent_event_counts
    if recent_counts is None:
        recent_counts = count_earlier_events(recent_events, rows.users, times)
    lengths = _get_training_event_counts(predictor, rows.users) + recent_counts
    last_training_times = _get_last_training_times(predictor, rows.users)
    is_within_training = times < last_training_times
    if (times == last_training_times).any() and not predictor.log.events.has_coarse_times():
        is_within_training = times <= last_training_times
    if is_within_training.any():
        users, user_indices = np.unique(rows.users[is_within_training], return_inverse=True)
        histories = predictor.log.events.select_users(users)
        lengths[is_within_training] = count_earlier_events(histories, user_indices, times[is_within_training])
    return lengths


def _compute_prefix_states(
    predictor: Predictor,
    catalogue: Catalogue,
    recent_events: Events,
    users: Int[np.ndarray, " n"],
    history_lengths: Int[np.ndarray, " n"],
) -> tuple[State, Float[np.ndarray, " n"]]:
    """Returns the state of each of `users` after their first `history_lengths` events, and the last one's time."""
    distinct_users, user_indices = np.unique(users, return_inverse=True)
    known_users = distinct_users * (distinct_users < predictor.log.users.size)
    start_states = predictor.get_states(known_users)
    start_times = predictor.last_event_times[known_users]
    applied_counts = _get_training_event_counts(predictor, known_users)
    events = recent_events.select_users(distinct_users)

    # The stored state is too late for a row within its user's training events, so that user is replayed from the start.
    is_restarted = np.bincount(user_indices, history_lengths < applied_counts[user_indices]) > 0
    if is_restarted.any():
        put_rows(start_states, is_restarted, create_initial_states(catalogue, known_users[is_restarted]))
        start_times[is_restarted] = 0
        applied_counts[is_restarted] = 0
        events = merge_histories(predictor.log.events.select_users(known_users * is_restarted), events)

    states = take_rows(start_states, user_indices)
    last_event_times = start_times[user_indices]
    pending_counts = history_lengths - applied_counts[user_indices]
    is_pending = pending_counts > 0
    if is_pending.any():
        first_rows, _ = events.get_user_ranges(user_indices[is_pending])
        last_rows = first_rows + pending_counts[is_pending] - 1
        replay = replay_events(
            catalogue, start_states, events, last_event_times=start_times, observer=observe_next_state, rows=last_rows
        )
        put_rows(states, is_pending, replay.observations)
        last_event_times[is_pending] = np.maximum(last_event_times[is_pending], events.time[last_rows])
    return states, last_event_times


def _add_unknown_item_rows(
    head: ScorerEnsemble, catalogue: Catalogue, item_count: int
) -> tuple[ScorerEnsemble, Catalogue]:
    """Extends `head` and `catalogue` to `item_count` items with copies of item 0, so that each has its own state."""
    missing_count = item_count - catalogue.n_items
    if missing_count <= 0:
        return head, catalogue
    rows = np.arange(item_count + -missing_count % UNKNOWN_ITEM_ROW_MULTIPLE)
    catalogue = dataclasses.replace(catalogue, listed_row_count=jax.device_put(np.int32(catalogue.n_items)))
    return reindex_axis(head, "items", rows), reindex_axis(catalogue, "items", rows)


def _select_item_timeline(predictor: Predictor, rows: PredictionRows, recent_events: Events) -> ItemTimeline | None:
    """Returns the timeline that gives the item states of `rows`, or None if those in the model's catalogue apply."""
    if not predictor.reads_item_states:
        return None
    if not recent_events.row_count and rows.times.min() > predictor.log.end_time:
        return None
    return predictor.build_item_timeline(recent_events)


def predict_rewards(predictor: Predictor, rows: PredictionRows, recent_events: Events) -> Float[np.ndarray, " n"]:
    """Returns the expected reward of each of `rows`, in the log's reward units.

    Args:
        predictor: The model.
        rows: The rows to predict.
        recent_events: The events since training, indexed like `rows`. A row's item state includes those strictly
            before its time, and its user state those that precede it.
    """
    if not len(rows.users):
        return np.zeros(0)
    head = predictor.agent.head
    catalogue = predictor.catalogue
    item_timeline = _select_item_timeline(predictor, rows, recent_events)
    if item_timeline is None:
        rows = rows._replace(items=predictor.mask_unknown_items(rows.items))
        recent_events = recent_events._replace(item=predictor.mask_unknown_items(recent_events.item))
    else:
        head, catalogue = _add_unknown_item_rows(head, catalogue, recent_events.item.max(initial=rows.items.max()) + 1)

    history_lengths = _compute_history_lengths(predictor, rows, recent_events)
    has_recent_events = history_lengths > _get_training_event_counts(predictor, rows.users)
    state_rows, state_indices = _number_distinct_rows(rows.users, history_lengths)
    _, request_indices = _number_distinct_rows(state_indices, rows.times, rows.request_keys)

    rewards = np.zeros(len(rows.users))
    for start in range(0, len(state_rows), REPLAY_CHUNK_USER_COUNT):
        chunk_state_rows = state_rows[start : start + REPLAY_CHUNK_USER_COUNT]
        states, last_event_times = _compute_prefix_states(
            predictor, catalogue, recent_events, rows.users[chunk_state_rows], history_lengths[chunk_state_rows]
        )
        in_chunk = (start <= state_indices) & (state_indices < start + REPLAY_CHUNK_USER_COUNT)
        chunk = take_rows(rows, in_chunk)
        chunk_state_indices = state_indices[in_chunk] - start
        timings = build_request_timing(
            predictor.log, chunk.times, last_event_times[chunk_state_indices], has_recent_events[in_chunk]
        )
        if chunk.is_visit_start is not None:
            timings = timings._replace(is_visit_start=chunk.is_visit_start)
        item_states = None if item_timeline is None else item_timeline.compute_row_states(chunk.items, chunk.times)
        request_rows = RequestRows(
            states, chunk_state_indices, timings, chunk.contexts, chunk.items, request_indices[in_chunk], item_states
        )
        rewards[in_chunk] = predict_expected_rewards(head, catalogue, request_rows)
    return rewards * float(catalogue.reward_scale)


def predict_logged_rewards(
    predictor: Predictor, events: Events, rows: Int[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """Predicts the `rows` of `events`, which follow the training events, each from the events before its request."""
    start_rows = get_request_start_rows(events, merge_simultaneous=predictor.log.has_timestamps)[rows]
    earlier_event_counts = get_positions_in_group(events.get_first_event_mask())[start_rows]
    prediction_rows = PredictionRows(
        users=events.user[rows],
        items=events.item[rows],
        times=events.time[start_rows],
        contexts=events.context[rows],
        request_keys=np.cumsum(~events.is_same_page)[rows],
        recent_event_counts=earlier_event_counts,
        is_visit_start=events.is_visit_start[start_rows],
    )
    return predict_rewards(predictor, prediction_rows, events)
