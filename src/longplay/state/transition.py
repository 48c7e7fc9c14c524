"""The transition function of the user state.

Training, simulation, evaluation and inference all advance a state with `apply_event`, so their states cannot differ.
The transition takes one state, and `jax.vmap` batches it. Times are represented as elapsed seconds and as whole minutes
since 1970, because 32 bits cannot hold a timestamp in seconds.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import SECONDS_PER_DAY, Array, FeatureField
from longplay.state.types import Catalogue, DecayedItemCounts, ItemResponse, RequestTiming, State

SIMILARITY_LAG_COUNT = 8  # the number of latest events that an item is compared with
REPEAT_WINDOWS = (1, 3, 6)  # an item is a repeat if it is similar to any of this many latest events of the visit
USER_HALF_LIVES = np.array([1 / 24, 1, 7], np.float32) * np.float32(SECONDS_PER_DAY)  # in seconds
ITEM_HALF_LIVES = (np.inf, 1 / 4, 1 / 16, 1 / 64)  # as fractions of the log's duration
MAX_TOPICS = 48
MAX_CATALOGUE_TAGS_PER_ITEM = 6
MAX_SIMILARITY_FIELDS = 4


def compute_topic_shares(tags: Int[np.ndarray, "items tags"], topic_count: int) -> Float[np.ndarray, "items topics"]:
    """Returns the fraction of each item's `tags` that each topic makes up. Tags 1..`topic_count` are the topics."""
    topic_codes = np.where(tags <= topic_count, tags, 0)
    indicators = np.zeros((len(tags), topic_count + 1), np.float32)
    np.put_along_axis(indicators, topic_codes, 1, axis=1)
    tag_counts = np.maximum((tags > 0).sum(1, keepdims=True), 1)
    return indicators[:, 1:] / tag_counts.astype(np.float32)


def select_similarity_fields(fields: tuple[FeatureField, ...]) -> list[int]:
    """Returns the indices of up to `MAX_SIMILARITY_FIELDS` of `fields`, by which items are compared.

    Categorical fields precede numeric ones, and higher cardinalities precede lower ones: a shared author is more
    informative than a shared format.
    """
    indices = sorted(range(len(fields)), key=lambda index: (fields[index].is_ordered, -fields[index].cardinality))
    return indices[:MAX_SIMILARITY_FIELDS]


def count_similarity_channels(catalogue: Catalogue) -> int:
    """Returns the number of channels of `likeness` for `catalogue`: one for tags, and one for each similarity field."""
    return 1 + catalogue.similarity_codes.shape[1]


def _get_topic_offset(catalogue: Catalogue) -> int:
    """Returns the index of the first topic on the condition axis."""
    return 3 + count_similarity_channels(catalogue) * len(REPEAT_WINDOWS)


def split_conditions(
    catalogue: Catalogue, values: Float[Array, "... conditions"]
) -> tuple[Array, Array, Array, Array, Array]:
    """Splits the last axis of `values`, which is laid out like that of `State.condition_counts` for `catalogue`.

    Returns:
        The values for any event, for a liked event, for an event after the first of its visit, for each kind of repeat
        [..., repeat windows * channels], and for each topic [..., topics].
    """
    topic_offset = _get_topic_offset(catalogue)
    return values[..., 0], values[..., 1], values[..., 2], values[..., 3:topic_offset], values[..., topic_offset:]


def create_initial_states(catalogue: Catalogue, users: Int[np.ndarray, " n"]) -> State:
    """Returns a batch of states without events for `users`. A user who is not in `catalogue` gets index 0."""
    condition_count = _get_topic_offset(catalogue) + catalogue.topics.shape[1]

    def create_zeros(*shape: int, dtype: type = np.float32) -> Array:
        return np.zeros((len(users), *shape), dtype)

    return State(
        user=np.where(users < catalogue.n_users, users, 0).astype(np.int32),
        items=create_zeros(catalogue.window_size, dtype=np.int32),
        rewards=create_zeros(catalogue.window_size),
        liked=create_zeros(catalogue.window_size),
        ages=create_zeros(catalogue.window_size),
        steps=np.full((len(users), catalogue.window_size), -1, np.int32),
        step=create_zeros(dtype=np.int32),
        depth=create_zeros(dtype=np.int32),
        visit_count=create_zeros(),
        total_reward=create_zeros(),
        absence_totals=create_zeros(2),
        decayed_counts=create_zeros(len(USER_HALF_LIVES), 2),
        condition_counts=create_zeros(3, condition_count),
        last_event_conditions=create_zeros(condition_count),
        epoch_minute=create_zeros(dtype=np.int32),
    )


def mark_similar_features(
    catalogue: Catalogue, items: Int[Array, " items"], others: Int[Array, " others"]
) -> Bool[Array, "similarity_fields others items"]:
    """Returns the channels of `likeness` that compare the features of `items` and `others` in `catalogue`."""
    item_codes = catalogue.similarity_codes[items].T[:, None, :]
    other_codes = catalogue.similarity_codes[others].T[:, :, None]
    is_within_tolerance = jnp.abs(item_codes - other_codes) <= catalogue.similarity_tolerance[:, None, None]
    return is_within_tolerance & (item_codes > 0) & (other_codes > 0)


def likeness(
    catalogue: Catalogue, items: Int[Array, " items"], others: Int[Array, " others"]
) -> Float[Array, "channels others items"]:
    """Returns whether each of `others` is similar to each of `items`, by tags and by item features.

    Args:
        catalogue: The catalogue that has the items' tags and features.
        items: A one-dimensional array of item indices.
        others: A one-dimensional array of item indices to compare them with, such as `state.items[:3]`.

    Returns:
        A float32 array of 0 and 1, of shape `[channels, len(others), len(items)]`. Channel 0 is 1 where the two items
        share a tag. Each further channel is one of up to four item features, and is 1 where the items have the same
        category or nearby numeric values. A missing value, or item 0, is similar to nothing.
    """
    item_tags = catalogue.tags[items].T
    other_tags = catalogue.tags[others].T
    other_tags = jnp.where(other_tags > 0, other_tags, -1)  # so that padding never matches padding
    shares_tag = jnp.zeros((len(others), len(items)), bool)
    for item_tag in item_tags:
        for other_tag in other_tags:
            shares_tag |= item_tag == other_tag[:, None]
    shares_feature = mark_similar_features(catalogue, items, others)
    return jnp.concatenate([shares_tag[None], shares_feature]).astype(jnp.float32)


def get_current_visit_mask(state: State) -> Bool[Array, " lags"]:
    """Returns which of the latest `SIMILARITY_LAG_COUNT` events of `state` belong to the current visit."""
    return jnp.arange(SIMILARITY_LAG_COUNT) < state.depth


def compute_repeat_indicators(
    similarity: Float[Array, "channels lags items"],
) -> Float[Array, "windows*channels items"]:
    """Returns the maximum of `similarity` over the latest lags, for each of `REPEAT_WINDOWS` and each channel."""
    return jnp.concatenate([similarity[:, :window].max(1) for window in REPEAT_WINDOWS])


def apply_request(state: State, timing: RequestTiming) -> State:
    """Returns `state` at the arrival of a request with `timing`. This is the first half of the transition."""
    has_events = state.steps[0] >= 0
    is_return = timing.is_visit_start & has_events
    is_new_visit = timing.is_visit_start | ~has_events
    absence = jnp.stack([timing.elapsed_seconds / SECONDS_PER_DAY, jnp.log1p(timing.elapsed_seconds / 3600)])
    decay_factors = jnp.exp2(-timing.elapsed_seconds / USER_HALF_LIVES)
    # A return shows that the user left after the previous event, which counts as a departure under its conditions.
    no_increment = 0 * state.last_event_conditions
    departure_increments = jnp.stack([no_increment, no_increment, state.last_event_conditions])
    return state._replace(
        ages=jnp.where(state.steps >= 0, state.ages + timing.elapsed_seconds, 0),
        step=jnp.where(is_new_visit, 0, state.steps[0] + ~timing.is_same_page),
        depth=jnp.where(is_new_visit, 0, state.depth),
        visit_count=state.visit_count + is_return,
        absence_totals=state.absence_totals + is_return * absence,
        decayed_counts=state.decayed_counts * decay_factors[:, None],
        condition_counts=state.condition_counts + is_return * departure_increments,
        epoch_minute=state.epoch_minute if timing.epoch_minute is None else timing.epoch_minute,
    )


def _push_front(window: Array, value: Array | float) -> Array:
    """Returns `window` with `value` inserted at index 0, and without its last element."""
    return jnp.concatenate([jnp.full(1, value, window.dtype), window[:-1]])


def apply_feedback(catalogue: Catalogue, state: State, response: ItemResponse) -> State:
    """Returns `state` after the `response` to an item of `catalogue`. This is the second half of the transition."""
    similarity = likeness(catalogue, response.item[None], state.items[:SIMILARITY_LAG_COUNT])
    visit_similarity = similarity * get_current_visit_mask(state)[:, None]
    # `split_conditions` documents this layout.
    conditions = jnp.concatenate(
        [
            jnp.stack([1.0, response.liked, state.depth > 0]),
            compute_repeat_indicators(visit_similarity)[:, 0],
            catalogue.topics[response.item],
        ]
    )
    return state._replace(
        items=_push_front(state.items, response.item),
        rewards=_push_front(state.rewards, response.reward),
        liked=_push_front(state.liked, response.liked),
        ages=_push_front(state.ages, 0.0),
        steps=_push_front(state.steps, state.step),
        depth=state.depth + 1,
        total_reward=state.total_reward + response.reward,
        decayed_counts=state.decayed_counts + jnp.stack([1.0, response.liked]),
        condition_counts=state.condition_counts + jnp.stack([1.0, response.liked, 0.0])[:, None] * conditions,
        last_event_conditions=conditions,
    )


def apply_event(catalogue: Catalogue, state: State, timing: RequestTiming, response: ItemResponse) -> State:
    """Returns `state` after a request with `timing`, and the `response` to the item of `catalogue` that it showed."""
    return apply_feedback(catalogue, apply_request(state, timing), response)


def build_item_response(catalogue: Catalogue, item: Array, reward: Array) -> ItemResponse:
    """Converts the logged `reward` for `item` to a response, by the like threshold and reward scale of `catalogue`."""
    liked = (reward > catalogue.like_threshold).astype(jnp.float32)
    return ItemResponse(item, reward / catalogue.reward_scale, liked)


def select_state(condition: Bool[Array, ""], true_state: State, false_state: State) -> State:
    """Returns `true_state` if `condition`, which may be traced, and otherwise `false_state`."""

    def select_field(true_field: Array, false_field: Array) -> Array:
        return jnp.where(condition, true_field, false_field)

    return jax.tree.map(select_field, true_state, false_state)


def compute_decayed_item_counts(
    item_count: int, items: np.ndarray, rewards: np.ndarray, ages: np.ndarray
) -> DecayedItemCounts:
    """Returns each item's event count and total reward, decayed at each of `ITEM_HALF_LIVES`.

    Args:
        item_count: The number of items, including item 0.
        items: The item of each event.
        rewards: The reward of each event.
        ages: The age of each event, as a fraction of the log's duration.
    """
    event_counts = []
    reward_sums = []
    for half_life in ITEM_HALF_LIVES:
        weights = np.exp2(-ages / half_life)
        event_counts.append(np.bincount(items, weights, minlength=item_count))
        reward_sums.append(np.bincount(items, weights * rewards, minlength=item_count))
    return DecayedItemCounts(np.stack(event_counts), np.stack(reward_sums))
