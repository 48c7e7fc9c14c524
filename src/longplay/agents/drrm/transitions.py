"""Converts users' like sequences to the transitions that DRRM and DRR train on."""

import jax
import numpy as np
from jaxtyping import Bool, Int

from longplay.agents.drrm.actor import UserMemory, build_user_memory
from longplay.agents.drrm.ddpg import DDPGTransitions
from longplay.arrays import Array, Events, get_positions_in_group
from longplay.scorers.als import MatrixFactorisationScorer
from longplay.scorers.base import TrainingData
from longplay.settings.algorithms import DDPGConfig
from longplay.state.replay import collect_observations, take_rows
from longplay.state.types import Catalogue, State

MAX_DDPG_TRANSITIONS = 200_000
SEQUENCE_WINDOW_RADIUS = 16  # the number of the user's other items on each side of a step that the reward considers
MIN_PRIOR_LIKES = 2  # in the memory at a user's first step, as in the paper


def _to_half_precision(array: Array) -> Array:
    return array.astype(np.float16) if array.dtype == np.float32 else array


def _observe_user_memory(
    parameters: tuple[MatrixFactorisationScorer, int], catalogue: Catalogue, state: State, item: Array, context: Array
) -> UserMemory:
    factor_scorer, memory_size = parameters
    return jax.tree.map(_to_half_precision, build_user_memory(factor_scorer, memory_size, state))


def _get_neighbouring_items(events: Events, rows: np.ndarray, offsets: np.ndarray) -> Int[np.ndarray, "rows offsets"]:
    """Returns the items at `offsets` from each of `rows`, or 0 outside the same user's events."""
    neighbour_rows = rows[:, None] + offsets
    clipped_rows = neighbour_rows.clip(0, events.row_count - 1)
    is_same_user = (neighbour_rows == clipped_rows) & (events.user[clipped_rows] == events.user[rows, None])
    return events.item[clipped_rows] * is_same_user


def build_ddpg_transitions(
    likes: TrainingData,
    config: DDPGConfig,
    factor_scorer: MatrixFactorisationScorer,
    rng: np.random.Generator,
    event_mask: Bool[np.ndarray, " events"] | None = None,
) -> DDPGTransitions:
    """Returns a transition for each like that has enough earlier likes of the same user.

    Args:
        likes: The liked events alone.
        config: Sets the memory size. With `warm_start`, one earlier like is enough.
        factor_scorer: Provides the user vectors and the mean item vectors.
        rng: Samples the events if there are more than `MAX_DDPG_TRANSITIONS`.
        event_mask: The events of `likes` that may be targets, by default all.
    """
    events = likes.events
    if event_mask is None:
        event_mask = np.ones(events.row_count, bool)
    prior_like_counts = get_positions_in_group(events.get_first_event_mask())
    min_prior_likes = 1 if config.warm_start else MIN_PRIOR_LIKES
    min_prior_likes = min(min_prior_likes, (prior_like_counts * event_mask).max())  # so that some event qualifies
    eligible_rows = np.flatnonzero((prior_like_counts >= min_prior_likes) & event_mask)
    rows = np.sort(rng.permutation(eligible_rows)[:MAX_DDPG_TRANSITIONS])

    has_next_step = ~events.get_last_event_mask()[rows]
    next_rows = rows + has_next_step
    observed_rows = np.union1d(rows, next_rows)
    memories = collect_observations(
        likes.catalogue, events, _observe_user_memory, (factor_scorer, config.history), observed_rows
    )
    offsets = np.arange(1, SEQUENCE_WINDOW_RADIUS + 1)
    return DDPGTransitions(
        memory=take_rows(memories, np.searchsorted(observed_rows, rows)),
        next_memory=take_rows(memories, np.searchsorted(observed_rows, next_rows)),
        has_next_step=has_next_step,
        target_item=events.item[rows],
        earlier_items=_get_neighbouring_items(events, rows, -offsets),
        later_items=_get_neighbouring_items(events, rows, offsets),
    )
