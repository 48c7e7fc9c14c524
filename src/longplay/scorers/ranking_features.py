"""The inputs of the ranking stage. Each depends only on the events before the request."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array, to_epoch_minutes
from longplay.nets.layers import to_device_float32
from longplay.scorers.base import ItemSelection, TrainingData, select_item_rows
from longplay.scorers.content_prior import compute_content_priors
from longplay.state import item_states
from longplay.state.features import (
    compute_smoothed_rate,
    compute_topic_affinity,
    compute_user_features,
    get_event_appeals,
    get_response_signs,
)
from longplay.state.transition import likeness, mark_similar_features
from longplay.state.types import Catalogue, State

RESPONSE_SIGN_COUNT = 6
CONTENT_PRIOR_EVENT_COUNT = 30  # the number of events that an item's content prior counts for
MAX_CODE_COLUMNS = 32  # of the item features, and of the user features
HISTORY_DECAYS = np.array([1, 0.95, 0.7, 0], np.float32)  # for each event of lag; 0 selects the latest event alone
UNKNOWN_RELEASE_MINUTE = int(to_epoch_minutes(np.array(-np.inf)))
MAX_AGE_SECONDS = 1e9  # also the time since an event that has not happened
COUNTER_WINDOWS = np.array([0, 1, 2, 3, 4, 7])  # indices into `item_states.WINDOW_SECONDS`
SUMMARY_WINDOWS = np.array([item_states.HOUR_WINDOW, item_states.DAY_WINDOW, item_states.LIFETIME_WINDOW])


def compute_page_standing(
    features: Float[Array, "n features"], is_item: Bool[Array, " n"]
) -> Float[Array, "n 2*features"]:
    """Returns each of `features` as a quantile among the page's items, and as its distance from their maximum.

    `is_item` is false for the padding. Neither measure grows with the length of the page, so they also apply to a
    shortlist that is longer than any logged page.
    """
    comparisons = jnp.sign(features[:, None] - features)
    quantiles = (comparisons * is_item[:, None]).sum(1) / jnp.maximum(is_item.sum() - 1, 1)
    maxima = features.max(0, where=is_item[:, None], initial=-MAX_AGE_SECONDS)
    return jnp.column_stack([quantiles, features - maxima])


def _compute_request_features(catalogue: Catalogue, state: State) -> Float[Array, " features"]:
    is_event = state.steps >= 0
    lag_weights = HISTORY_DECAYS[:3, None] ** np.arange(catalogue.window_size) * is_event
    minute_of_day = state.epoch_minute % (24 * 60)
    return jnp.concatenate(
        [
            compute_user_features(state),
            get_response_signs(state, RESPONSE_SIGN_COUNT),
            lag_weights @ state.rewards / (lag_weights.sum(1) + 1),
            jnp.stack([state.ages[0], state.step, state.depth, minute_of_day]),
            catalogue.user_codes[state.user, :MAX_CODE_COLUMNS],
        ]
    )


def _compute_history_features(catalogue: Catalogue, state: State, items: Array) -> Float[Array, "n features"]:
    """Returns the user's history with each of `items` itself, and with items that share its tags or features."""
    is_same_item = (state.items[:, None] == items) & (items > 0)
    similarities = jnp.concatenate([is_same_item[None], likeness(catalogue, items, state.items)])
    lag_weights = HISTORY_DECAYS[:, None] ** np.arange(catalogue.window_size)
    net_likes = state.liked - get_event_appeals(catalogue, state)
    user_like_rate = net_likes.sum() / jnp.maximum((state.steps >= 0).sum(), 1)
    event_counts = lag_weights @ similarities
    like_counts = (lag_weights * net_likes) @ similarities
    excess_like_rates = compute_smoothed_rate(like_counts, event_counts, user_like_rate, 4) - user_like_rate
    ages = state.ages[:, None] + 0 * is_same_item
    seconds_since_shown = ages.min(0, where=is_same_item, initial=MAX_AGE_SECONDS)
    return jnp.column_stack(
        [
            seconds_since_shown,
            state.liked @ is_same_item,
            event_counts[:, ::2].reshape(-1, len(items)).T,
            excess_like_rates.reshape(-1, len(items)).T,
        ]
    )


def _compute_profile_features(catalogue: Catalogue, history: Array, items: Array) -> Float[Array, "n features"]:
    """Returns the fraction of a user's clicks before the log that are each of `items`, or resemble it."""
    weights = (history > 0) / jnp.maximum((history > 0).sum(), 1)
    topic_shares = catalogue.topics[items] @ (weights @ catalogue.topics[history])
    feature_shares = weights @ mark_similar_features(catalogue, items, history)
    return jnp.column_stack([topic_shares, feature_shares.T, weights @ (history[:, None] == items)])


class RankingFeatures(eqx.Module):
    """Computes the features of a request's candidates.

    Attributes:
        release_minutes: The minute since 1970 from which each item is available, or `UNKNOWN_RELEASE_MINUTE`.
        has_timestamps: Whether the features include the item states and ages.
        has_standing: Whether they include each candidate's standing among the others.
        content_priors: From `compute_content_priors`, or None if the features do not include them.
        page_lengths: The median and the maximum length of a logged page, or None if they do not describe the page.
    """

    release_minutes: Int[Array, " items"]
    has_timestamps: bool = eqx.field(static=True)
    has_standing: bool = eqx.field(static=True)
    content_priors: Float[Array, " items"] | None = None
    page_lengths: Float[Array, " 2"] | None = None

    @classmethod
    def from_training_data(cls, data: TrainingData) -> RankingFeatures:
        """Returns the features that `data` supports."""
        release_minutes = jax.device_put(to_epoch_minutes(data.eligibility_rules.availability_periods[:, 0]))
        if data.feedback_type == "choice":
            return cls(release_minutes, data.has_timestamps, has_standing=False)
        has_pages = bool(data.events.is_same_page.any())
        page_lengths = None
        if has_pages:
            page_lengths = to_device_float32(np.quantile(data.events.get_page_lengths(), [0.5, 1]))
        content_priors = to_device_float32(compute_content_priors(data))
        return cls(release_minutes, data.has_timestamps, has_pages, content_priors, page_lengths)

    def reset_new_items(
        self, is_new: Bool[np.ndarray, " items"], release_minutes: Int[np.ndarray, " items"]
    ) -> RankingFeatures:
        """Returns a copy in which each item with `is_new` has its `release_minutes`."""
        minutes = np.where(is_new, release_minutes, self.release_minutes)
        return dataclasses.replace(self, release_minutes=jax.device_put(minutes))

    def _compute_age_hours(self, catalogue: Catalogue, state: State, items: ItemSelection) -> Float[Array, " n"]:
        """Returns the time since each item's release or, if that is unknown, since its first event."""
        release_minutes = select_item_rows(self.release_minutes, items)
        hours_since_release = jnp.maximum(state.epoch_minute - release_minutes, 0) / 60
        hours_since_first_event = catalogue.get_item_states(items).elapsed_seconds[:, 0] / 3600
        return jnp.where(release_minutes == UNKNOWN_RELEASE_MINUTE, hours_since_first_event, hours_since_release)

    def compute_summary(self, catalogue: Catalogue, state: State, items: ItemSelection) -> Float[Array, "n summary"]:
        """Returns the few features of `items` that are fast enough for a whole catalogue, on a linear model's scale."""
        topics = select_item_rows(catalogue.topics, items)
        columns = [topics @ compute_topic_affinity(catalogue, state)[0]]
        if self.has_timestamps:
            columns.append(jnp.log1p(self._compute_age_hours(catalogue, state, items)))
            columns.append(catalogue.get_item_states(items).compute_counter_features(SUMMARY_WINDOWS))
        if self.content_priors is not None:
            columns.append(self._compute_content_features(catalogue, items))
        return jnp.column_stack(columns)

    def _compute_content_features(self, catalogue: Catalogue, items: ItemSelection) -> Float[Array, "n features"]:
        """Returns the content prior of `items` and, with timestamps, its posterior given the item's own events."""
        priors = select_item_rows(self.content_priors, items)
        if not self.has_timestamps:
            return priors[:, None]
        states = catalogue.get_item_states(items)
        event_counts = states.event_counts[:, item_states.LIFETIME_WINDOW]
        excess_sums = states.reward_sums[:, item_states.LIFETIME_WINDOW] - states.mean_reward * event_counts
        posteriors = compute_smoothed_rate(excess_sums, event_counts, priors, CONTENT_PRIOR_EVENT_COUNT)
        return jnp.column_stack([priors, posteriors]) / jnp.maximum(abs(states.mean_reward), 0.01)

    def _compute_page_features(self, summary: Float[Array, "n summary"], is_item: Array) -> Float[Array, " features"]:
        """Returns the page's length, and the mean of its items' `summary`."""
        assert self.page_lengths is not None
        median_length, max_length = self.page_lengths
        item_count = is_item.sum()
        # More candidates than any logged page had are a shortlist, from which a typical page will be shown.
        page_length = jnp.where(item_count > max_length, median_length, item_count)
        return jnp.append(is_item @ summary / jnp.maximum(item_count, 1), page_length)

    def __call__(
        self, catalogue: Catalogue, state: State, contexts: Int[Array, "#n fields"], items: Int[Array, " n"]
    ) -> Float[Array, "n features"]:
        """Returns all features of `items`, which are padded with item 0. They begin with `compute_summary`."""
        summary = self.compute_summary(catalogue, state, items)
        topic_features = catalogue.topics[items] @ compute_topic_affinity(catalogue, state)[1:].T
        history_features = _compute_history_features(catalogue, state, items)
        columns = [summary, topic_features, history_features]
        compared_columns = [summary, history_features[:, :3]]
        if catalogue.user_histories is not None:
            profile_features = _compute_profile_features(catalogue, catalogue.user_histories[state.user], items)
            columns.append(profile_features)
            compared_columns.append(profile_features[:, :-1])
        if self.has_timestamps:
            states = catalogue.get_item_states(items)
            other_counters = states.compute_counter_features(np.setdiff1d(COUNTER_WINDOWS, SUMMARY_WINDOWS))
            # The trend is the event rate in one window relative to that in the next longer one.
            counts = states.event_counts[:, COUNTER_WINDOWS]
            trends = counts[:, :-1] / (counts[:, 1:] + 1)
            columns.extend([other_counters, trends, states.elapsed_seconds])
            compared_columns.extend([other_counters[:, 0::3], states.elapsed_seconds])
        if self.has_standing:
            columns.append(compute_page_standing(jnp.column_stack(compared_columns), items > 0))
        request_features = _compute_request_features(catalogue, state)
        if self.page_lengths is not None:
            request_features = jnp.append(request_features, self._compute_page_features(summary, items > 0))
        columns.append(jnp.broadcast_to(request_features, (len(items), len(request_features))))
        columns.append(jnp.broadcast_to(contexts, (len(items), contexts.shape[-1])))
        columns.extend([catalogue.item_codes[items, :MAX_CODE_COLUMNS], catalogue.tags[items, :2]])
        return jnp.column_stack(columns).astype(jnp.float32)
