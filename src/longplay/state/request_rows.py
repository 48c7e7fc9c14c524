"""Applies a compiled function to (request, item) rows, with each request's user state and item states."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Int

from longplay.arrays import Array, Events, get_positions_in_group, mark_group_starts
from longplay.state.item_states import ItemStates
from longplay.state.item_timeline import ItemTimeline
from longplay.state.replay import (
    collect_observations,
    get_batch_sizes,
    map_batches,
    observe_full_state,
    put_rows,
    take_rows,
)
from longplay.state.transition import apply_request
from longplay.state.types import Catalogue, RequestTiming, State

MAX_GROUP_SIZE = 128  # the rows of one request that are computed together. A longer page is split
PAGE_GROUP_SIZES = (16, 32, MAX_GROUP_SIZE)  # few sizes, because each is compiled separately
ROWS_PER_COMPILATION = 200_000  # the padding that takes as long as compiling one more group size
MAX_GROUPED_REQUEST_FRACTION = 0.25  # with more requests per row than this, groups would be mostly padding

# (parameters, catalogue, state, context, items) -> a tree of arrays with one row for each item. `items` is padded with
# item 0. For a function of pages, `context` has one row for each item.
RowFunction = Callable[[Any, Catalogue, State, Array, Array], Any]


class RequestRows(NamedTuple):
    """Items that are scored in requests.

    Attributes:
        states: A batch of user states.
        state_indices: Each row's index in `states`.
        timings: The timing of each row's request, or None if `states` are already those at the requests.
        contexts: Each row's context codes.
        items: Each row's item.
        request_indices: Equal for the rows of one request, which have the same state and timing.
        item_states: Each row's item state. If it is None, the catalogue's are used.
    """

    states: State
    state_indices: Int[np.ndarray, " n"]
    timings: RequestTiming | None
    contexts: Int[np.ndarray, "n fields"]
    items: Int[np.ndarray, " n"]
    request_indices: Int[np.ndarray, " n"]
    item_states: ItemStates | None


def mark_request_starts(events: Events, *, merge_simultaneous: bool) -> Bool[np.ndarray, " n"]:
    """Marks the first of each request's `events`. A page is one request.

    With `merge_simultaneous`, so are all events of one user at one time, since none is strictly before another. That
    does not apply to coarse times, within which the log's order is a sequence.
    """
    is_continuation = events.is_same_page
    if merge_simultaneous and not events.has_coarse_times():
        is_continuation = is_continuation | ~mark_group_starts(events.time)
    return ~is_continuation | events.get_first_event_mask()


def get_request_start_rows(events: Events, *, merge_simultaneous: bool) -> Int[np.ndarray, " n"]:
    """Returns, for each of `events`, the first row of its request as `mark_request_starts` defines it."""
    is_request_start = mark_request_starts(events, merge_simultaneous=merge_simultaneous)
    return np.arange(events.row_count) - get_positions_in_group(is_request_start)


def build_logged_rows(
    catalogue: Catalogue,
    events: Events,
    rows: Int[np.ndarray, " n"],
    start_rows: Int[np.ndarray, " n"],
    item_timeline: ItemTimeline | None,
) -> RequestRows:
    """Returns the events at `rows` with the states before their requests.

    Args:
        catalogue: The catalogue that the events refer to.
        events: A complete log.
        rows: The events to return.
        start_rows: The first row of each one's request, from `get_request_start_rows`.
        item_timeline: The timeline of `events`, or None if they have no timestamps.
    """
    distinct_start_rows, state_indices = np.unique(start_rows, return_inverse=True)
    states = collect_observations(catalogue, events, observe_full_state, rows=distinct_start_rows)
    items = events.item[rows]
    item_states = None
    if item_timeline is not None:
        item_states = item_timeline.compute_row_states(items, events.time[start_rows])
    page_indices = np.cumsum(~events.is_same_page)[rows]
    return RequestRows(states, state_indices, None, events.context[rows], items, page_indices, item_states)


class _GroupBatch(NamedTuple):
    """The arguments of a `RowFunction` for several groups of rows."""

    states: State
    timings: RequestTiming | None
    contexts: Array
    items: Int[Array, "groups size"]
    item_states: ItemStates | None


@eqx.filter_jit
def _apply_to_groups(function: RowFunction, parameters: Any, catalogue: Catalogue, batch: _GroupBatch) -> Any:
    def apply_to_group(group: _GroupBatch) -> Any:
        state = group.states if group.timings is None else apply_request(group.states, group.timings)
        group_catalogue = catalogue
        if group.item_states is not None:
            group_catalogue = catalogue.replace_item_states(group.item_states._replace(item_indices=group.items))
        return function(parameters, group_catalogue, state, group.contexts, group.items)

    return jax.vmap(apply_to_group)(batch)


def _build_group_batch(rows: RequestRows, row_indices: Int[np.ndarray, "groups size"], is_page: bool) -> _GroupBatch:
    """Gathers the groups with `row_indices`, which are padded with -1."""
    first_rows = row_indices[:, 0]
    item_states = None
    if rows.item_states is not None:
        mean_rewards = np.full(len(row_indices), rows.item_states.mean_reward)
        item_states = rows.item_states.take(row_indices)._replace(mean_reward=mean_rewards)
    return _GroupBatch(
        states=take_rows(rows.states, rows.state_indices[first_rows]),
        timings=take_rows(rows.timings, first_rows),
        contexts=rows.contexts[row_indices if is_page else first_rows],
        items=rows.items[row_indices] * (row_indices >= 0),
        item_states=item_states,
    )


def _group_rows(rows: RequestRows, is_page: bool) -> list[Int[np.ndarray, "groups size"]]:
    """Partitions the row indices into groups of one request, padded with -1. There is one array for each size."""
    keys = [rows.request_indices] if is_page else [*rows.contexts.T, rows.request_indices]
    # Sorting by item makes the groups of a long page independent of the order of its rows.
    order = np.lexsort([rows.items, *keys])
    is_request_start = np.any([mark_group_starts(key[order]) for key in keys], axis=0)
    if not is_page and is_request_start.mean() > MAX_GROUPED_REQUEST_FRACTION:
        return [order[:, None]]

    positions = get_positions_in_group(is_request_start) % MAX_GROUP_SIZE
    group_starts = np.flatnonzero(positions == 0)
    row_counts = np.diff(group_starts, append=len(order))
    group_sizes = np.array(PAGE_GROUP_SIZES if is_page else [MAX_GROUP_SIZE])
    padded_counts = group_sizes[np.searchsorted(group_sizes, row_counts)]
    for group_size, next_size in pairwise(group_sizes):
        has_size = padded_counts == group_size
        if has_size.sum() * (next_size - group_size) < ROWS_PER_COMPILATION and (padded_counts > group_size).any():
            padded_counts[has_size] = padded_counts[padded_counts > group_size].min()
    groups_by_size = []
    for group_size in np.unique(padded_counts):
        has_size = padded_counts == group_size
        offsets = np.arange(group_size)
        row_indices = order.take(group_starts[has_size, None] + offsets, mode="clip")
        groups_by_size.append(np.where(offsets < row_counts[has_size, None], row_indices, -1))
    return groups_by_size


def map_request_rows(
    function: RowFunction,
    parameters: Any,
    catalogue: Catalogue,
    rows: RequestRows,
    *,
    is_page: bool = False,
    reads_all_items: bool = False,
    label: str | None = None,
) -> Any:
    """Returns the output of `function` for each of the non-empty `rows`. A request's rows share its computation.

    Args:
        function: A `RowFunction`.
        parameters: Its first argument.
        catalogue: The catalogue that `rows` refer to.
        rows: The rows.
        is_page: Whether `function` needs all items of a request in one call, with a context for each.
        reads_all_items: Whether `function` scores the whole catalogue, which limits the batch size.
        label: The description of a progress bar. By default there is no bar.
    """
    outputs = None
    for groups in _group_rows(rows, is_page):

        def apply_to_batch(group_indices: np.ndarray, groups: np.ndarray = groups) -> Any:
            batch = _build_group_batch(rows, groups[group_indices], is_page)
            return _apply_to_groups(function, parameters, catalogue, batch)

        batch_sizes = get_batch_sizes(catalogue, None if reads_all_items else groups.shape[1])
        group_outputs = map_batches(apply_to_batch, len(groups), batch_sizes, label)
        if outputs is None:
            outputs = jax.tree.map(lambda leaf: np.empty((len(rows.items), *leaf.shape[2:]), leaf.dtype), group_outputs)
        is_valid = groups >= 0
        put_rows(outputs, groups[is_valid], take_rows(group_outputs, is_valid))
    assert outputs is not None
    return outputs
