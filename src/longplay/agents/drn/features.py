"""DRN's news, user, user-news and context features (section 4.2). News is called an item here.

An item's recent click counts come from `state.item_states.ItemStates.compute_counter_features`.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array
from longplay.state.features import encode_context_features
from longplay.state.item_states import DRN_WINDOWS, WINDOW_SECONDS
from longplay.state.transition import likeness
from longplay.state.types import Catalogue, State

EVENT_COUNT_WINDOWS = np.array([1, 3, 8, 24, np.inf])  # replace the time windows in a log without timestamps
PROFILE_TOPIC_COUNT = 16
MINUTES_PER_DAY = 24 * 60
EPOCH_WEEKDAY = 3  # 1 January 1970 was a Thursday, and Monday is 0
WindowMasks = Float[Array, "windows events"]


def get_pre_request_mask(state: State) -> Bool[Array, " events"]:
    """Returns which events of `state` precede its request.

    On a page, the state also has the earlier slots of the same request, whose responses were unknown at request time.
    """
    is_in_current_visit = jnp.arange(len(state.steps)) < state.depth
    is_in_current_request = is_in_current_visit & (state.steps == state.step)
    return (state.steps >= 0) & ~is_in_current_request


def build_window_masks(state: State, *, has_timestamps: bool, include_skips: bool) -> WindowMasks:
    """Returns a mask of the clicks of `state` in each of five windows.

    Args:
        state: The user's state at the request.
        has_timestamps: Selects `DRN_WINDOWS` (1 hour, 6 hours, 24 hours, 1 week and 1 year) as the windows.
            Otherwise they are `EVENT_COUNT_WINDOWS`.
        include_skips: Appends five masks of the skips in the same windows.
    """
    is_counted = get_pre_request_mask(state)
    if not include_skips:
        is_counted = is_counted & (state.liked > 0)
    if has_timestamps:
        is_in_window = state.ages < WINDOW_SECONDS[DRN_WINDOWS][:, None]
    else:
        is_in_window = jnp.cumsum(is_counted) <= EVENT_COUNT_WINDOWS[:, None]
    is_in_window = is_in_window & is_counted

    masks = [is_in_window * state.liked]
    if include_skips:
        masks.append(is_in_window * (1 - state.liked))
    return jnp.concatenate(masks)


def compute_user_click_features(
    catalogue: Catalogue, state: State, window_masks: WindowMasks
) -> Float[Array, " features"]:
    """Returns DRN's user features of `state`.

    They are log(1 + event count) in each of `window_masks`, and the smoothed fraction of each window's clicks on each
    of the first `PROFILE_TOPIC_COUNT` topics of `catalogue`.
    """
    event_counts = window_masks.sum(1)
    click_masks = window_masks[: len(DRN_WINDOWS)]
    topic_click_counts = click_masks @ catalogue.topics[state.items, :PROFILE_TOPIC_COUNT]
    topic_fractions = topic_click_counts / (click_masks.sum(1, keepdims=True) + 2)
    return jnp.concatenate([jnp.log1p(event_counts), topic_fractions.ravel()])


def compute_drn_context_features(catalogue: Catalogue, state: State, context: Array) -> Float[Array, " features"]:
    """Returns DRN's context features: the UTC time of day and weekday of `state`, and the encoded `context`."""
    minute_of_day = state.epoch_minute % MINUTES_PER_DAY
    harmonics = jnp.arange(1, 3)
    angles = 2 * jnp.pi * minute_of_day / MINUTES_PER_DAY * harmonics
    weekday = (state.epoch_minute // MINUTES_PER_DAY + EPOCH_WEEKDAY) % 7
    one_hot_weekday = weekday == jnp.arange(7)
    logged_context_features = encode_context_features(catalogue, context)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles), one_hot_weekday, *logged_context_features])


def compute_item_freshness(state: State, release_minutes: Int[Array, " candidates"]) -> Float[Array, " candidates"]:
    """Returns DRN's news freshness: log(1 + hours from `release_minutes`, since 1970, to the request of `state`)."""
    age_minutes = (state.epoch_minute - release_minutes).clip(0)
    return jnp.log1p(age_minutes / 60)


def compute_user_item_features(
    catalogue: Catalogue, state: State, window_masks: WindowMasks, items: Int[Array, " candidates"]
) -> Float[Array, "candidates features"]:
    """Returns DRN's user-news features of `items`, as log(1 + count).

    In each of `window_masks`, it counts the events of `state` that share a tag with the item, those that share each of
    its similarity features in `catalogue`, and those of the item itself.
    """
    is_similar = likeness(catalogue, items, state.items)
    if catalogue.n_tags == 1:  # there are no tags, so the tag channel is all zeros
        is_similar = is_similar[1:]
    is_same_item = (state.items[:, None] == items) & (items > 0)
    match_counts = window_masks @ jnp.concatenate([is_similar, is_same_item[None]])
    return jnp.log1p(match_counts).reshape(-1, len(items)).T
