"""Replays events through the state transition, for batches of users."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array, Events, concatenate_ranges, to_epoch_minutes
from longplay.runtime.progress import track_progress
from longplay.runtime.resources import map_in_threads
from longplay.state.transition import (
    apply_feedback,
    apply_request,
    build_item_response,
    create_initial_states,
    select_state,
)
from longplay.state.types import Catalogue, RequestTiming, State

# (parameters, catalogue, state at an event's request, the event's item, its context) -> a tree of arrays.
StateObserver = Callable[[Any, Catalogue, State, Array, Array], Any]
# A batch's row indices, padded by repeating the last row, and the number of rows before the padding.
type PaddedBatch = tuple[np.ndarray, int]

STEPS_PER_BATCH_CALL = 8  # events for each user in one compiled call
STEPS_PER_SINGLE_USER_CALL = 128  # the same, at a batch size of 1
USER_BATCH_SIZES = (1, 16, 256)  # few sizes, because each is compiled separately
BATCHES_PER_THREAD_GROUP = 32  # batches that are submitted to the thread pool together
MAX_SCORES_PER_BATCH = 2**22  # 16 MB of float32
LONG_HISTORY_EVENT_COUNT = 4096
REPLAY_CHUNK_USER_COUNT = 32_768  # users whose states are in memory together
MAX_CACHED_STATE_BYTES = 2**27  # for the states that a model stores
# Scoring one selected item takes about as much memory as scoring this many as part of the whole catalogue.
PAIR_SCORE_MEMORY_RATIO = 1024


class ReplayResult(NamedTuple):
    """The result of `replay_events`."""

    states: State  # after each user's last event
    observations: Any  # the observer's outputs, with one row for each requested event; None without an observer


class _EventBatch(NamedTuple):
    """The events of one compiled call. The leading axes of each array are [steps, users]."""

    is_valid: Bool[Array, "..."]  # false for the padding after a user's last event
    timing: RequestTiming
    item: Int[Array, "..."]
    reward: Float[Array, "..."]
    context: Int[Array, "... fields"]


def take_rows[T](tree: T, rows: Any) -> T:
    """Returns `tree` with each array indexed by `rows`."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def put_rows(tree: Any, rows: np.ndarray, values: Any) -> None:
    """Assigns each array of `values` to the `rows` of the corresponding array of `tree`, in place."""
    for leaf, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        leaf[rows] = value


def concatenate_in_order[T](trees: Sequence[T], row_indices: Int[np.ndarray, " n"]) -> T:
    """Concatenates the arrays of `trees`, and moves each row of the result to its element of `row_indices`."""
    order = np.argsort(row_indices)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[order], *trees)


def select_batch_size(row_count: int, batch_sizes: tuple[int, ...]) -> int:
    """Returns the first of the ascending `batch_sizes` that covers `row_count` rows in three batches, or the last."""
    for batch_size in batch_sizes:
        if 3 * batch_size >= row_count:
            return batch_size
    return batch_sizes[-1]


def _create_padded_batch(start: int, batch_size: int, row_count: int) -> PaddedBatch:
    row_indices = np.minimum(np.arange(start, start + batch_size), row_count - 1)
    return row_indices, min(batch_size, row_count - start)


def iterate_padded_batches(row_count: int, batch_sizes: tuple[int, ...] = USER_BATCH_SIZES) -> Iterator[PaddedBatch]:
    """Yields batches that cover `row_count` rows, all of the same size from `batch_sizes`."""
    batch_size = select_batch_size(row_count, batch_sizes)
    for start in range(0, row_count, batch_size):
        yield _create_padded_batch(start, batch_size, row_count)


def iterate_dense_batches(row_count: int, batch_sizes: tuple[int, ...]) -> Iterator[PaddedBatch]:
    """Yields batches that cover `row_count` rows, each with no more than a quarter of padding.

    It suits a caller that has already compiled all of `batch_sizes`, which must include 1.
    """
    start = 0
    while start < row_count:
        remaining_count = row_count - start
        batch_size = max(size for size in batch_sizes if 3 * size <= 4 * remaining_count)
        yield _create_padded_batch(start, batch_size, row_count)
        start += batch_size


def get_batch_sizes(catalogue: Catalogue, candidate_count: int | None = None) -> tuple[int, ...]:
    """Returns 1 and the other `USER_BATCH_SIZES` whose scores fit `MAX_SCORES_PER_BATCH`.

    Each user has scores for `candidate_count` selected items, or by default for all items of `catalogue`.
    """
    scores_per_user = catalogue.n_items
    if candidate_count is not None:
        scores_per_user = min(scores_per_user, candidate_count * PAIR_SCORE_MEMORY_RATIO)
    return tuple(size for size in USER_BATCH_SIZES if size == 1 or size * scores_per_user <= MAX_SCORES_PER_BATCH)


def map_batches[T](
    function: Callable[[np.ndarray], T],
    row_count: int,
    batch_sizes: tuple[int, ...],
    label: str | None = None,
    iterate_batches: Callable = iterate_padded_batches,
) -> T:
    """Calls `function` on padded batches of row indices, and concatenates its outputs without the padding.

    Args:
        function: Maps row indices to a tree of arrays with one row for each index. It may run in several threads.
        row_count: The number of rows to cover.
        batch_sizes: The permitted batch sizes, in ascending order.
        label: The description of a progress bar. By default there is no bar.
        iterate_batches: `iterate_padded_batches` or `iterate_dense_batches`.
    """
    batches = list(iterate_batches(row_count, batch_sizes))

    def run_batch(batch: PaddedBatch) -> T:
        row_indices, valid_count = batch
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:valid_count], function(row_indices))

    if len(batches) == 1:
        return run_batch(batches[0])
    # The first batch runs alone and compiles the function. After that, threads overlap one batch's Python code with
    # another's compiled code.
    use_threads = len(batches) > BATCHES_PER_THREAD_GROUP // 4 and jax.local_device_count() == 1
    group_size = BATCHES_PER_THREAD_GROUP if use_threads else 1
    groups = [batches[:1]]
    groups.extend(batches[start : start + group_size] for start in range(1, len(batches), group_size))
    outputs = []
    for group in track_progress(groups, label) if label else groups:
        outputs.extend(map_in_threads(run_batch, group))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *outputs)


def observe_full_state(_: Any, catalogue: Catalogue, state: State, item: Array, context: Array) -> State:
    """A `StateObserver` that returns `state` itself."""
    return state


def observe_next_state(_: Any, catalogue: Catalogue, state: State, item: Array, context: Array) -> State:
    """A `StateObserver` that returns the state after the event's response, which only this observer receives."""
    return state


def _apply_padded_event(catalogue: Catalogue, state: State, event: _EventBatch) -> tuple[State, State]:
    """Returns the state after one `event`, which is unchanged if that is padding, and the state at its request."""
    request_state = apply_request(state, event.timing)
    response = build_item_response(catalogue, event.item, event.reward)
    next_state = apply_feedback(catalogue, request_state, response)
    return select_state(event.is_valid, next_state, state), request_state


@eqx.filter_jit
def _advance_and_observe_states(
    catalogue: Catalogue, states: State, events: _EventBatch, observer: StateObserver, observer_parameters: Any
) -> tuple:
    def apply_step(state: State, event: _EventBatch) -> tuple[State, Any]:
        next_state, request_state = _apply_padded_event(catalogue, state, event)
        observed_state = next_state if observer is observe_next_state else request_state
        return next_state, observer(observer_parameters, catalogue, observed_state, event.item, event.context)

    return jax.lax.scan(jax.vmap(apply_step), states, events)


@jax.jit  # all arguments are arrays, and JAX's call overhead is a tenth of Equinox's
def _advance_states(catalogue: Catalogue, states: State, events: _EventBatch) -> State:
    apply_events = jax.vmap(_apply_padded_event, in_axes=(None, 0, 0))

    def apply_step(step_index: Array, states: State) -> State:
        next_states, _ = apply_events(catalogue, states, take_rows(events, step_index))
        return next_states

    step_count = events.is_valid.any(1).sum()
    return jax.lax.fori_loop(0, step_count, apply_step, states)


def _compute_request_timings(events: Events, last_event_times: np.ndarray | None) -> RequestTiming:
    """Returns the timing of each event. A user's first is relative to their element of `last_event_times`, if any."""
    initial_times = events.time if last_event_times is None else last_event_times[events.user]
    previous_times = np.where(events.get_first_event_mask(), initial_times, np.roll(events.time, 1))
    elapsed_seconds = np.maximum(events.time - previous_times, 0).astype(np.float32)
    return RequestTiming(elapsed_seconds, events.is_visit_start, events.is_same_page, to_epoch_minutes(events.time))


def _iterate_replay_batches(
    event_counts: Int[np.ndarray, " users"], batch_size: int
) -> Iterator[tuple[np.ndarray, int, np.ndarray, np.ndarray]]:
    """Splits the histories, whose lengths are `event_counts`, into compiled calls of up to `batch_size` users.

    Yields:
        The padded users, the number of users before the padding, the event rows [steps, users], and a mask of the
        rows that are within their user's history.
    """
    history_stops = np.cumsum(event_counts)
    history_starts = history_stops - event_counts
    max_event_count = event_counts.max(initial=0)
    # As histories end, smaller batches suffice. They repay their compilation only for a very long history.
    batch_sizes: tuple[int, ...] = (batch_size,)
    if max_event_count > LONG_HISTORY_EVENT_COUNT:
        batch_sizes = (*(size for size in USER_BATCH_SIZES if size < batch_size), batch_size)
    steps_per_call = STEPS_PER_SINGLE_USER_CALL if batch_size == 1 else STEPS_PER_BATCH_CALL
    active_users = np.argsort(-event_counts, kind="stable")
    for first_step in range(0, max_event_count, steps_per_call):
        active_users = active_users[event_counts[active_users] > first_step]
        for user_indices, valid_user_count in iterate_padded_batches(len(active_users), batch_sizes):
            users = active_users[user_indices]
            event_rows = history_starts[users] + first_step + np.arange(steps_per_call)[:, None]
            is_valid = event_rows < history_stops[users]
            yield users, valid_user_count, np.where(is_valid, event_rows, 0), is_valid


def replay_events(
    catalogue: Catalogue,
    initial_states: State,
    events: Events,
    *,
    last_event_times: np.ndarray | None = None,
    observer: StateObserver | None = None,
    observer_parameters: Any = None,
    rows: Int[np.ndarray, " n"] | None = None,
    batch_size: int | None = None,
) -> ReplayResult:
    """Advances each user's state through that user's events.

    Args:
        catalogue: The catalogue that the states and events refer to.
        initial_states: A batch of states, which is not modified.
        events: Their `user` column indexes `initial_states`.
        last_event_times: For each initial state, the time of its latest event, in seconds. By default no time elapses
            before a user's first event.
        observer: Called with the state at each event's request.
        observer_parameters: The first argument of `observer`.
        rows: The events whose observations are returned, in this order. By default all are.
        batch_size: The number of users in a batch, for a caller that replays about as many at every call. By default
            it depends on the number of users with events, or is the maximum if there is an observer.
    """
    states = State(*map(np.array, initial_states))
    event_counts = np.bincount(events.user, minlength=len(states.user))
    columns = (_compute_request_timings(events, last_event_times), events.item, events.reward, events.context)
    if rows is None:
        rows = np.arange(events.row_count)
    output_indices = np.full(events.row_count, -1)  # -1 for an event whose observation is discarded
    output_indices[rows] = np.arange(len(rows))
    observations = None
    if not batch_size and observer is not None:
        batch_size = USER_BATCH_SIZES[-1]
    elif not batch_size:
        batch_size = select_batch_size(int(np.count_nonzero(event_counts)), USER_BATCH_SIZES)

    for users, valid_user_count, event_rows, is_valid in _iterate_replay_batches(event_counts, batch_size):
        batch_states = take_rows(states, users)
        batch_events = _EventBatch(is_valid, *take_rows(columns, event_rows))
        if observer is None:
            batch_states = _advance_states(catalogue, batch_states, batch_events)
        else:
            batch_states, outputs = _advance_and_observe_states(
                catalogue, batch_states, batch_events, observer, observer_parameters
            )
            outputs = jax.device_get(outputs)
            if observations is None:
                observations = jax.tree.map(lambda leaf: np.zeros((len(rows), *leaf.shape[2:]), leaf.dtype), outputs)
            is_requested = is_valid & (output_indices[event_rows] >= 0)
            put_rows(observations, output_indices[event_rows[is_requested]], take_rows(outputs, is_requested))
        for field, batch_field in zip(states, batch_states, strict=True):
            field[users[:valid_user_count]] = np.asarray(batch_field)[:valid_user_count]
    return ReplayResult(states, observations)


def _iterate_user_chunks(user_count: int) -> Iterator[slice]:
    for start in range(0, user_count, REPLAY_CHUNK_USER_COUNT):
        yield slice(start, start + REPLAY_CHUNK_USER_COUNT)


def collect_observations(
    catalogue: Catalogue,
    events: Events,
    observer: StateObserver,
    observer_parameters: Any = None,
    rows: np.ndarray | None = None,
) -> Any:
    """Returns the output of `observer` for the state at the request of each of `rows`.

    Args:
        catalogue: The catalogue that the events refer to.
        events: A complete log, so that every history starts from the initial state.
        observer: Called with the state at each event's request.
        observer_parameters: The first argument of `observer`.
        rows: The events to observe, by default all. Only their users are replayed, each up to their last such row.
    """
    if rows is None:
        rows = np.arange(events.row_count)
    order = np.argsort(rows, kind="stable")
    sorted_rows = rows[order]
    # Each user's requested rows are one contiguous group of `sorted_rows`.
    users, group_starts, group_sizes = np.unique(events.user[sorted_rows], return_index=True, return_counts=True)
    observations = None
    for chunk in _iterate_user_chunks(len(users)):
        history_starts, _ = events.get_user_ranges(users[chunk])
        last_rows = sorted_rows[group_starts[chunk] + group_sizes[chunk] - 1]
        history_lengths = last_rows + 1 - history_starts
        chunk_events = events.take(concatenate_ranges(history_starts, history_lengths))
        chunk_events = chunk_events._replace(user=np.repeat(np.arange(len(history_lengths)), history_lengths))

        output_indices = order[concatenate_ranges(group_starts[chunk], group_sizes[chunk])]
        row_offsets = history_starts - history_lengths.cumsum() + history_lengths  # between `events` and `chunk_events`
        chunk_rows = rows[output_indices] - np.repeat(row_offsets, group_sizes[chunk])
        initial_states = create_initial_states(catalogue, users[chunk])
        outputs = replay_events(
            catalogue,
            initial_states,
            chunk_events,
            observer=observer,
            observer_parameters=observer_parameters,
            rows=chunk_rows,
        ).observations
        if observations is None:
            observations = jax.tree.map(lambda leaf: np.empty((len(rows), *leaf.shape[1:]), leaf.dtype), outputs)
        put_rows(observations, output_indices, outputs)
    return observations


def get_states(
    catalogue: Catalogue, events: Events, users: Int[np.ndarray, " n"], cached_states: State | None = None
) -> State:
    """Returns the state of each of `users` after all their events.

    Args:
        catalogue: The catalogue that the events refer to.
        events: A complete log.
        users: The user indices, in any order.
        cached_states: Cached states, sorted by user, as from `build_cached_states`. Only the other users are replayed.
    """
    if cached_states is None:
        states = create_initial_states(catalogue, users)
        missing_indices = np.arange(len(users))
    else:
        cache_rows = np.searchsorted(cached_states.user, users.astype(np.int32)).clip(max=len(cached_states.user) - 1)
        states = take_rows(cached_states, cache_rows)
        missing_indices = np.flatnonzero(states.user != users)
    for chunk in _iterate_user_chunks(len(missing_indices)):
        chunk_users = users[missing_indices[chunk]]
        initial_states = create_initial_states(catalogue, chunk_users)
        result = replay_events(catalogue, initial_states, events.select_users(chunk_users))
        put_rows(states, missing_indices[chunk], result.states)
    return states


def build_cached_states(catalogue: Catalogue, events: Events) -> State:
    """Returns the states after `events` of user 0 and of as many users of `catalogue` as fit `MAX_CACHED_STATE_BYTES`.

    The users with the longest histories have priority, because they take longest to replay.
    """
    bytes_per_state = sum(field.nbytes for field in create_initial_states(catalogue, np.zeros(1, int)))
    max_user_count = MAX_CACHED_STATE_BYTES // bytes_per_state
    event_counts = np.bincount(events.user, minlength=catalogue.n_users)[1:]
    cached_users = np.argsort(-event_counts, kind="stable")[:max_user_count] + 1
    return get_states(catalogue, events, np.r_[0, np.sort(cached_users)])
