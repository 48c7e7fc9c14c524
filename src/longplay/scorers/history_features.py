"""Features through which what a user was shown, and when, can change their next response.

A step is one item of a feed, or one page. An event's lag is the number of steps since it. An item's groups are its
topics or, in a catalogue without tags, its cluster of embeddings.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.arrays import Array
from longplay.scorers.base import ItemSelection, scatter_add, select_item_rows
from longplay.scorers.item_profiles import CLUSTER_COUNT, ItemProfiles
from longplay.state.features import compute_user_features, encode_context_features
from longplay.state.transition import mark_similar_features, split_conditions
from longplay.state.types import Catalogue, State

EXACT_LAG_COUNT = 12
LAG_DECAYS = np.array([0.5, 0.8, 0.95, 1], np.float32)
RECENT_FILTER = EXACT_LAG_COUNT + 1  # the index of the filter with decay 0.8
WINDOW_FILTER = EXACT_LAG_COUNT + 3  # the index of the filter with no decay
AGE_HALF_LIFE_SECONDS = 6 * 3600
FILTER_COUNT = EXACT_LAG_COUNT + len(LAG_DECAYS) + 2
MAX_PAGE_SECONDS = 600  # events that are further apart are in different steps
ACTIVE_GROUP_COUNT = 3
SKIP_FEATURE_COUNT = 3 * (FILTER_COUNT - EXACT_LAG_COUNT)


def compute_filters(lags: Int[Array, " n"], is_in_visit: Array, ages: Array) -> Float[Array, "filters n"]:
    """Returns the weights with which each filter sums events at `lags`, which are 0 at lag 0.

    There is one for each of the first lags, one for each of `LAG_DECAYS`, one for the events with `is_in_visit`, and
    one that decays with their `ages` in seconds.
    """
    exact_lags = lags == np.arange(1, EXACT_LAG_COUNT + 1)[:, None]
    decayed_lags = jnp.exp(np.log(LAG_DECAYS)[:, None] * (lags - 1))
    decayed_ages = jnp.exp2(-ages / AGE_HALF_LIFE_SECONDS)
    return jnp.vstack([exact_lags, decayed_lags, is_in_visit, decayed_ages]) * (lags > 0)


def compress_sums(values: Array) -> Array:
    """Returns `values` on a scale that is linear near 0 and a square root beyond 1. A logarithm is slower."""
    return values * jax.lax.rsqrt(1 + abs(values))


def compute_page_lags(state: State) -> Int[Array, " window"]:
    """Returns the lag in pages of each event of `state`. It is 0 for the earlier slots of the request's own page."""
    is_page_open = (state.depth > 0) & (state.steps[0] == state.step)
    is_other_page = (jnp.diff(state.steps) != 0) | (jnp.diff(state.ages) > MAX_PAGE_SECONDS)
    return jnp.cumsum(jnp.append(~is_page_open, is_other_page))


def has_topic_groups(catalogue: Catalogue) -> bool:
    """Returns whether `catalogue` has enough topics for them to be the groups."""
    return catalogue.topics.shape[1] >= ACTIVE_GROUP_COUNT


class HistorySummary(NamedTuple):
    """Filtered sums over a user's events. The axis of length 2 has the count of events and their total reward."""

    groups: Float[Array, "groups 2 filters"]
    totals: Float[Array, "2 filters"]
    item_effects: Float[Array, "3 2 filters"]  # of `ItemProfiles.effects`


class HistoryFeatures(eqx.Module):
    """Compares candidates with a user's history.

    Attributes:
        profiles: The items' embeddings and effects.
        clusters: Each item's cluster, which is 0 for none, or None if the groups are the topics.
        is_page: Whether a step is a page.
    """

    profiles: ItemProfiles
    clusters: Int[Array, " items"] | None
    is_page: bool = eqx.field(static=True)

    def get_groups(self, catalogue: Catalogue, items: ItemSelection) -> Float[Array, "n groups"]:
        """Returns 1 where one of `items` is in a group, and 0 elsewhere."""
        if self.clusters is None:
            return jnp.sign(select_item_rows(catalogue.topics, items))
        return jax.nn.one_hot(select_item_rows(self.clusters, items) - 1, CLUSTER_COUNT)

    def _compute_event_weights(self, state: State, lag_offset: int) -> Float[Array, "2 filters window"]:
        indices = jnp.arange(len(state.items))
        lags = compute_page_lags(state) if self.is_page else indices + 1
        filters = compute_filters(lags + lag_offset, indices < state.depth, state.ages) * (state.steps >= 0)
        return jnp.stack([filters, filters * state.rewards])

    def _sum_events(self, catalogue: Catalogue, items: Array, weights: Float[Array, "2 filters n"]) -> HistorySummary:
        effects = self.profiles.effects[items]
        return HistorySummary(
            groups=jnp.einsum("cfn,ng->gcf", weights, self.get_groups(catalogue, items)),
            totals=weights.sum(2),
            item_effects=jnp.einsum("cfn,ne->ecf", weights, effects),
        )

    def summarise_earlier_events(self, catalogue: Catalogue, state: State) -> HistorySummary:
        """Returns the summary of the events of `state`, at the lags that they will have after the current step."""
        return self._sum_events(catalogue, state.items, self._compute_event_weights(state, lag_offset=1))

    def summarise_event(self, catalogue: Catalogue, item: Array, reward: Array) -> HistorySummary:
        """Returns what `item` with `reward` in the current step adds to `summarise_earlier_events`."""
        filters = compute_filters(np.ones(1, int), np.ones(1), np.zeros(1))[:, 0]
        totals = jnp.stack([filters, filters * reward])
        groups = self.get_groups(catalogue, item)[:, None, None] * totals
        return HistorySummary(groups, totals, self.profiles.effects[item][:, None, None] * totals)

    def compute_request_features(self, catalogue: Catalogue, state: State, context: Array) -> Float[Array, " features"]:
        """Returns the features of `state` and `context` that all candidates share. They omit the position on a page."""
        summary = self._sum_events(catalogue, state.items, self._compute_event_weights(state, lag_offset=0))
        recent_counts, recent_rewards = summary.groups[:, :, RECENT_FILTER].T
        activity = recent_counts / 4 + abs(recent_rewards)
        _, active_groups = jax.lax.top_k(activity, ACTIVE_GROUP_COUNT)
        context_features = encode_context_features(catalogue, context)
        sums = [summary.totals, summary.groups[active_groups, :, :EXACT_LAG_COUNT], recent_counts, recent_rewards]
        return jnp.concatenate(
            [
                *(compress_sums(values).ravel() for values in sums),
                summary.item_effects[..., EXACT_LAG_COUNT:].ravel(),
                jnp.stack([jnp.log1p(state.step), state.step == 0, jnp.log1p(state.visit_count)]),
                *(context_features[:-1] if self.is_page else [compute_user_features(state), *context_features]),
            ]
        )

    def _compute_lifetime_features(self, catalogue: Catalogue, state: State, items: Array) -> Float[Array, "n 3"]:
        """Returns the likes and the like rates in the topics of `items`, including events before the window."""
        total_counts, *_, topic_counts = split_conditions(catalogue, state.condition_counts[:2])
        if self.is_page:
            is_on_page = (compute_page_lags(state) == 0) * jnp.stack([jnp.ones_like(state.liked), state.liked])
            total_counts -= is_on_page.sum(1)
            topic_counts -= is_on_page @ catalogue.topics[state.items]
        event_counts, like_counts = topic_counts @ catalogue.topics[items].T
        like_rate = total_counts[1] / (total_counts[0] + 1)
        excess_rates = (like_counts - like_rate * event_counts) / (event_counts + 4)
        like_shares = like_counts / (total_counts[1] + 1)
        return jnp.column_stack([jnp.log1p(abs(like_counts)), 4 * excess_rates, like_shares])

    def compute_pair_features(self, catalogue: Catalogue, state: State, items: Array) -> Float[Array, "n features"]:
        """Returns each way in which `items` resemble the events of `state`, crossed with the response and the lag.

        The first `SKIP_FEATURE_COUNT` columns count skips of the same item and of close embeddings. No other column
        depends on those.
        """
        weights = self._compute_event_weights(state, lag_offset=0)
        smooth_weights = weights[:, EXACT_LAG_COUNT:]
        like_weights = smooth_weights[1] * state.liked
        skip_weights = smooth_weights[0] * (1 - state.liked)
        embeddings = self.profiles.embeddings
        cosines = embeddings[state.items] @ embeddings[items].T
        is_same_item = (state.items[:, None] == items) & (items > 0)
        positive_cosines = jax.nn.relu(cosines)
        similarities = jnp.stack([is_same_item, positive_cosines**2, positive_cosines**8])
        item_sums = jnp.einsum("cfw,swn->ncsf", jnp.stack([skip_weights, like_weights]), similarities)
        mean_cosines = like_weights @ cosines / (abs(like_weights).sum(1, keepdims=True) + 1)
        is_earlier_like = weights[0, WINDOW_FILTER] * state.liked

        groups = self.get_groups(catalogue, items)
        group_shares = groups / jnp.maximum(groups.sum(1, keepdims=True), 1)
        group_sums = jnp.einsum("ng,gcf->ncf", group_shares, self._sum_events(catalogue, state.items, weights).groups)
        field_sums = jnp.einsum("cfw,swn->nscf", smooth_weights, mark_similar_features(catalogue, items, state.items))
        content_sums = jnp.concatenate([field_sums, group_sums[:, None, :, EXACT_LAG_COUNT:]], axis=1)
        event_count, total_reward = weights[:, WINDOW_FILTER].sum(1)
        content_counts = content_sums[:, :, 0]
        excess_rewards = content_sums[:, :, 1] - content_counts * total_reward / (event_count + 1)
        columns = [
            compress_sums(item_sums),
            mean_cosines.T,
            (is_earlier_like[:, None] * cosines).max(0),
            compress_sums(group_sums[:, :, :EXACT_LAG_COUNT]),
            compress_sums(content_sums),
            4 * excess_rewards / (content_counts + 1),
            self.profiles.effects[items, 0],
            groups,
            self._compute_lifetime_features(catalogue, state, items),
            jnp.zeros(len(items)),  # the control of `mark_forgotten_likes`, which is set only in training
        ]
        return jnp.column_stack([column.reshape(len(items), -1) for column in columns])

    def compute_retrieval_features(
        self, catalogue: Catalogue, state: State, items: ItemSelection
    ) -> Float[Array, "n features"]:
        """Returns the few features of `items` that are fast enough for a whole catalogue."""
        counts, rewards = self._compute_event_weights(state, lag_offset=0)[:, [RECENT_FILTER, WINDOW_FILTER]]
        event_counts = counts.sum(1, keepdims=True) + 2
        residuals = (rewards - counts * rewards.sum(1, keepdims=True) / event_counts) / event_counts
        embeddings = self.profiles.embeddings
        preferences = residuals @ embeddings[state.items]
        group_preferences = residuals @ self.get_groups(catalogue, state.items)
        repeat_sums = [scatter_add(catalogue, state.items, values, items) for values in (counts[1], *rewards)]
        return jnp.column_stack(
            [
                select_item_rows(self.profiles.effects, items)[:, 0],
                select_item_rows(embeddings, items) @ preferences.T,
                self.get_groups(catalogue, items) @ group_preferences.T,
                *(values / (1 + abs(values)) for values in repeat_sums),
            ]
        )
