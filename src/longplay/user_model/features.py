"""The inputs of the stay and return heads.

History features describe the user before an item is selected. Pair features compare an item with that history.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array, EventOutcomes, Events
from longplay.scorers.base import TrainingData
from longplay.state.features import (
    RECENT_EVENT_COUNT,
    compute_smoothed_logit,
    compute_smoothed_rate,
    compute_topic_affinity,
    compute_user_features,
    get_response_signs,
)
from longplay.state.replay import collect_observations
from longplay.state.transition import (
    REPEAT_WINDOWS,
    SIMILARITY_LAG_COUNT,
    compute_repeat_indicators,
    count_similarity_channels,
    get_current_visit_mask,
    likeness,
    split_conditions,
)
from longplay.state.types import Catalogue, State
from longplay.user_model.confounders import Confounders, encode_confounders

MAX_STEP_INDEX = 63  # later steps of a visit are clipped to this index
CURRENT_VISIT_FEATURE_COUNT = 11  # the leading history features, which do not depend on earlier visits
USER_TOPIC_FEATURE_COUNT = 7  # the trailing pair features, which do depend on earlier visits
MAX_ENGAGEMENT_ROWS = 600_000  # a larger log is sampled by user

# Indices on the first axis of `State.condition_counts`.
_EVENTS = 0
_DEPARTURES = 2


def _compute_leave_log_odds_ratio(condition_counts: Array, total_counts: Array) -> Array:
    """Returns the smoothed log odds ratio of leaving under a condition, relative to leaving without it.

    `condition_counts` counts the events that met the condition, and `total_counts` those with or without it.
    """
    overall_rate = compute_smoothed_rate(total_counts[_DEPARTURES], total_counts[_EVENTS], 0.2, 4)
    condition_rate = compute_smoothed_rate(condition_counts[_DEPARTURES], condition_counts[_EVENTS], overall_rate, 6)
    complement_departures = total_counts[_DEPARTURES] - condition_counts[_DEPARTURES]
    complement_events = total_counts[_EVENTS] - condition_counts[_EVENTS]
    complement_rate = compute_smoothed_rate(complement_departures, complement_events, overall_rate, 6)
    return compute_smoothed_logit(condition_rate) - compute_smoothed_logit(complement_rate)


def compute_repeat_sensitivity(catalogue: Catalogue, state: State) -> Float[Array, " windows*channels"]:
    """Returns how each kind of repeat in `catalogue` has affected the user in `state`, between -1 and 1.

    A value is positive if the user left more often after such a repeat, and negative if they left less often.
    """
    _, _, mid_visit_counts, repeat_counts, _ = split_conditions(catalogue, state.condition_counts)
    return jnp.tanh(_compute_leave_log_odds_ratio(repeat_counts, mid_visit_counts))


def _compute_current_visit_features(state: State) -> list[Array]:
    """Returns vectors of features of the current visit in `state`, of total length `CURRENT_VISIT_FEATURE_COUNT`."""
    is_current_visit = jnp.arange(RECENT_EVENT_COUNT) < state.depth
    response_signs = get_response_signs(state, RECENT_EVENT_COUNT) * is_current_visit
    consecutive_skip_count = jnp.argmin(jnp.append(response_signs < 0, False))
    log_step = jnp.log1p(state.step)
    is_first_step = state.step == 0
    log_like_count = jnp.log1p(state.liked[:RECENT_EVENT_COUNT] @ is_current_visit)
    mean_response = response_signs.sum() / (is_current_visit.sum() + 2)
    recent_rewards = state.rewards[:RECENT_EVENT_COUNT]
    recency_weights = is_current_visit * 0.7 ** jnp.arange(RECENT_EVENT_COUNT)
    decayed_reward = recent_rewards @ recency_weights
    log_skip_count = jnp.log1p(consecutive_skip_count)
    summary = jnp.stack([log_step, is_first_step, log_like_count, mean_response, decayed_reward, log_skip_count])
    return [summary, response_signs[:5]]


def compute_history_features(catalogue: Catalogue, state: State) -> Float[Array, " history"]:
    """Returns the features of `state` that are known before an item of `catalogue` is selected."""
    total_counts, like_counts, mid_visit_counts, repeat_counts, _ = split_conditions(catalogue, state.condition_counts)
    visit_features = _compute_current_visit_features(state)
    like_sensitivity = _compute_leave_log_odds_ratio(like_counts, total_counts)[None]
    user_features = compute_user_features(state)
    repeat_sensitivity = compute_repeat_sensitivity(catalogue, state)
    # Channel 0 compares tags, so this slice selects the tag repeat of each window.
    tag_repeats = slice(None, None, count_similarity_channels(catalogue))
    tag_repeat_rates = compute_smoothed_rate(repeat_counts[_EVENTS], mid_visit_counts[_EVENTS], 0.3, 4)[tag_repeats]
    _, _, _, last_event_repeats, _ = split_conditions(catalogue, state.last_event_conditions)
    last_tag_repeats = last_event_repeats[tag_repeats] * (state.depth > 0)
    return jnp.concatenate(
        [*visit_features, like_sensitivity, user_features, repeat_sensitivity, tag_repeat_rates, last_tag_repeats]
    )


def compute_item_history_features(
    catalogue: Catalogue, state: State, items: Int[Array, " candidates"]
) -> Float[Array, "candidates pair"]:
    """Returns the pair features, which compare each of `items` of `catalogue` with the history in `state`.

    The leading columns, one for each similarity channel, indicate whether the item repeats any of the latest three
    items of the visit. Column 0 is the channel of tags.
    """
    similarity = likeness(catalogue, items, state.items[:SIMILARITY_LAG_COUNT])
    similarity = similarity * get_current_visit_mask(state)[:, None]
    repeat_indicators = compute_repeat_indicators(similarity)
    repeat_signs = (2 * repeat_indicators - 1) * (state.depth > 0)
    leading_window_offset = count_similarity_channels(catalogue) * REPEAT_WINDOWS.index(3)
    reordered_indicators = jnp.roll(repeat_indicators, -leading_window_offset, 0)
    tag_similarity_by_lag = similarity[0, 1:]  # lag 0 equals the indicator of the shortest window
    similar_item_counts = similarity.sum(1) / 4
    response_signs = get_response_signs(state, SIMILARITY_LAG_COUNT)
    similar_item_responses = jnp.einsum("l,ln->n", response_signs, similarity[0])[None] / 2
    personal_repeat_effects = repeat_signs * compute_repeat_sensitivity(catalogue, state)[:, None]
    topic_affinity = compute_topic_affinity(catalogue, state) @ catalogue.topics[items].T
    is_same_item = (state.items[:RECENT_EVENT_COUNT, None] == items) & (items > 0)
    is_recently_seen = is_same_item.any(0)[None]
    return jnp.concatenate(
        [
            reordered_indicators,
            tag_similarity_by_lag,
            similar_item_counts,
            similar_item_responses,
            personal_repeat_effects,
            topic_affinity,
            is_recently_seen,
        ]
    ).T


class EngagementRows(NamedTuple):
    """The training examples of the stay and return heads, with one row for each logged event."""

    user: Int[np.ndarray, " rows"]
    item: Int[np.ndarray, " rows"]
    time: Float[np.ndarray, " rows"]  # in seconds
    step: Int[np.ndarray, " rows"]  # clipped to `MAX_STEP_INDEX`
    is_liked: Bool[np.ndarray, " rows"]
    is_visit_start: Bool[np.ndarray, " rows"]
    is_same_page: Bool[np.ndarray, " rows"]
    reward: Float[np.ndarray, " rows"]
    confounders: Confounders
    history_features: Float[np.ndarray, "rows history"]
    pair_features: Float[np.ndarray, "rows pair"]
    outcomes: EventOutcomes
    fold: Int[np.ndarray, " rows"]  # the cross-validation fold of the row's user


def _observe_features(_: None, catalogue: Catalogue, state: State, item: Array, context: Array) -> tuple[Array, ...]:
    """Returns the step, history features and pair features of one event, for `collect_observations`."""
    history_features = compute_history_features(catalogue, state)
    pair_features = compute_item_history_features(catalogue, state, item[None])[0]
    return state.step, history_features, pair_features


def _sample_rows_by_user(data: TrainingData, rng: np.random.Generator) -> Int[np.ndarray, " rows"]:
    """Returns the row indices of a sample of the users of `data`, who have about `MAX_ENGAGEMENT_ROWS` rows at most."""
    is_user_sampled = rng.random(data.catalogue.n_users) * data.events.row_count < MAX_ENGAGEMENT_ROWS
    row_indices = np.flatnonzero(is_user_sampled[data.events.user])
    if len(row_indices) == 0:
        return np.arange(data.events.row_count)
    return row_indices


def build_engagement_rows(
    data: TrainingData, outcomes: EventOutcomes, folds: np.ndarray, rng: np.random.Generator
) -> EngagementRows:
    """Replays the log, and returns the training examples of the stay and return heads.

    Args:
        data: The catalogue and the events.
        outcomes: The outcome of each event.
        folds: The fold index of each event, which is constant for each user.
        rng: Samples the users of a log that has more than `MAX_ENGAGEMENT_ROWS` events.
    """
    row_indices = _sample_rows_by_user(data, rng)
    sample = data.select_events(row_indices)
    events = sample.events
    steps, history_features, pair_features = collect_observations(sample.catalogue, events, _observe_features)
    return EngagementRows(
        user=events.user,
        item=events.item,
        time=events.time,
        step=np.minimum(steps, MAX_STEP_INDEX),
        is_liked=sample.is_liked,
        is_visit_start=events.is_visit_start,
        is_same_page=events.is_same_page,
        reward=events.reward,
        confounders=encode_confounders(events),
        history_features=history_features,
        pair_features=pair_features,
        outcomes=EventOutcomes(*(column[row_indices] for column in outcomes)),
        fold=folds[row_indices],
    )


def replace_items(catalogue: Catalogue, rows: EngagementRows, items: Int[np.ndarray, " rows"]) -> EngagementRows:
    """Returns `rows` as if `items` of `catalogue` had been shown.

    The pair features are recomputed by replay, so `rows` must have each user's complete history. The history features
    are unchanged.
    """
    events = Events(
        rows.user, items, rows.reward, rows.time, rows.is_visit_start, rows.is_same_page, rows.confounders.context
    )
    _, _, pair_features = collect_observations(catalogue, events, _observe_features)
    return rows._replace(item=items, pair_features=pair_features)
