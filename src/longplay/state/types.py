"""The catalogue, the user state, and the inputs of the state transition."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array, FeatureField
from longplay.state.item_states import ItemStates


class Catalogue(eqx.Module):
    """The features of items and users, the state of the items, and the interpretation of rewards.

    Items, users, tags and feature values are integer indices. Index 0 means none or unknown.

    Attributes:
        n_items: The number of item rows, including row 0. An agent scores this many items.
        n_users: The number of user rows, including row 0.
        tags: Each item's tag indices, padded with 0, of shape `[n_items, tags per item]`.
        topics: The fraction of each item's tags that each topic makes up, of shape `[n_items, topics]`. The topics are
            the most frequent tags.
        item_codes: Each item's feature codes, of shape `[n_items, len(item_fields)]`.
        user_codes: Each user's feature codes, of shape `[n_users, len(user_fields)]`.
        similarity_codes: The columns of `item_codes` that `likeness` compares.
        similarity_tolerance: For each of those columns, the maximum difference between two similar codes.
        like_threshold: A logged reward above this is a like, and any other is a skip.
        reward_scale: The divisor that converts logged rewards to the units of `State.rewards`.
        n_tags: The number of tag indices, including 0.
        item_fields: The cardinality of each item feature, and whether its codes are bins of a number.
        user_fields: The same for each user feature.
        context_fields: The same for each feature of a request.
        window_size: The number of latest events that a `State` stores.
        listed_row_count: If a server has reserved rows for new items, the number of rows before them. Otherwise None.
        item_states: The items' counters at the time of the request. None if the log has no timestamps, and in a
            trained model that does not read them.
        user_histories: The items that each user chose before the log, latest first and padded with 0, or None.
        item_appeals: Each item's like rate in excess of the log's, or None if features do not discount it.
    """

    tags: Int[Array, "items tags"]
    topics: Float[Array, "items topics"]
    item_codes: Int[Array, "items item_fields"]
    user_codes: Int[Array, "users user_fields"]
    similarity_codes: Int[Array, "items similarity_fields"]
    similarity_tolerance: Int[Array, " similarity_fields"]
    like_threshold: Float[Array, ""]
    reward_scale: Float[Array, ""]
    n_tags: int = eqx.field(static=True)
    item_fields: tuple[FeatureField, ...] = eqx.field(static=True)
    user_fields: tuple[FeatureField, ...] = eqx.field(static=True)
    context_fields: tuple[FeatureField, ...] = eqx.field(static=True)
    window_size: int = eqx.field(static=True)
    listed_row_count: Int[Array, ""] | None = None
    item_states: ItemStates | None = None
    user_histories: Int[Array, "users history"] | None = None
    item_appeals: Float[Array, " items"] | None = None

    def replace_item_states(self, item_states: ItemStates | None) -> Catalogue:
        """Returns a copy with `item_states`."""
        return dataclasses.replace(self, item_states=item_states)

    def get_item_states(self, items: Int[Array, " n"] | None) -> ItemStates:
        """Returns the states of `items`, or of all items for None. The caller must declare `reads_item_states`."""
        assert self.item_states is not None
        return self.item_states.select_items(items)

    @property
    def n_items(self) -> int:
        """The number of item rows, including row 0 and any reserved rows."""
        return self.tags.shape[0]

    @property
    def n_users(self) -> int:
        """The number of user rows, including row 0."""
        return self.user_codes.shape[0]

    def _count_listed_rows(self) -> Array:
        return self.n_items if self.listed_row_count is None else self.listed_row_count

    def is_listed_item(self, items: Int[Array, " n"]) -> Bool[Array, " n"]:
        """Returns which indices in `items` are neither the unknown item nor a reserved row."""
        return (items > 0) & (items < self._count_listed_rows())

    def sample_items(self, sample_size: int) -> tuple[Int[Array, " sample_size"], Float[Array, " sample_size"]]:
        """Returns `sample_size` evenly spaced items, and the number of items that each represents.

        The sample is padded with item 0 at weight 0. Reserved rows do not affect it.
        """
        stride = (self._count_listed_rows() + sample_size - 1) // sample_size
        items = stride * jnp.arange(sample_size)
        is_listed = self.is_listed_item(items)
        return items * is_listed, 1.0 * stride * is_listed


class RequestTiming(NamedTuple):
    """The time of a request, relative to the user's latest event."""

    elapsed_seconds: Float[Array, ""]
    is_visit_start: Bool[Array, ""]
    is_same_page: Bool[Array, ""]  # the request is for a further slot of the latest event's page
    epoch_minute: Int[Array, ""] | None = None  # since 1970; None, in a simulated step, keeps the state's value


class ItemResponse(NamedTuple):
    """A user's response to an item. In an expected response, `liked` is a probability."""

    item: Int[Array, ""]
    reward: Float[Array, ""]  # in units of `Catalogue.reward_scale`
    liked: Float[Array, ""]


class State(NamedTuple):
    """One user's state at the time of a request.

    `items`, `rewards`, `liked`, `ages` and `steps` describe the latest `Catalogue.window_size` events, latest first.

    Attributes:
        user: The user's index, or 0 for an unknown user.
        items: The item index of each event, padded with 0.
        rewards: The reward of each event, in units of `Catalogue.reward_scale`.
        liked: 1 for a like and 0 for a skip, or the probability of a like for a predicted response.
        ages: The seconds between each event and the request.
        steps: The zero-based step of each event within its visit, padded with -1.
        step: The step of the request within its visit. The slots of a page share a step.
        depth: The number of events so far in the current visit. It exceeds `step` if a page has several slots.
        visit_count: The number of completed visits.
        total_reward: The sum of all the user's rewards, in units of `Catalogue.reward_scale`.
        absence_totals: Two sums over the absences between visits: of days, and of log(1 + hours).
        decayed_counts: The event count and the like count, decayed at half-lives of an hour, a day and a week, of shape
            `[3, 2]`.
        condition_counts: The counts of events, of likes and of departures under each condition, of shape
            `[3, conditions]`. The conditions are any event, a like, mid-visit, each kind of repeat, and each topic.
        last_event_conditions: The conditions of the latest event, for which a departure is not yet known.
        epoch_minute: The time of the request, in whole minutes since 1970.
    """

    user: Int[Array, ""]
    items: Int[Array, " window"]
    rewards: Float[Array, " window"]
    liked: Float[Array, " window"]
    ages: Float[Array, " window"]
    steps: Int[Array, " window"]
    step: Int[Array, ""]
    depth: Int[Array, ""]
    visit_count: Float[Array, ""]
    total_reward: Float[Array, ""]
    absence_totals: Float[Array, " 2"]
    decayed_counts: Float[Array, "half_lives 2"]
    condition_counts: Float[Array, "3 conditions"]
    last_event_conditions: Float[Array, " conditions"]
    epoch_minute: Int[Array, ""]


class DecayedItemCounts(NamedTuple):
    """Each item's event count and total reward, decayed at each of `transition.ITEM_HALF_LIVES`."""

    event_counts: Float[np.ndarray, "half_lives items"]
    reward_sums: Float[np.ndarray, "half_lives items"]
