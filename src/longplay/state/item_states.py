"""The state of items: their counters over sliding time windows, and the features that models derive from them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.arrays import SECONDS_PER_DAY, Array

WINDOW_SECONDS = np.array([1 / 96, 1 / 24, 1 / 4, 1, 7, 30, 365, np.inf]) * SECONDS_PER_DAY
# Indices into `WINDOW_SECONDS`.
HOUR_WINDOW = 1
SIX_HOUR_WINDOW = 2
DAY_WINDOW = 3
WEEK_WINDOW = 4
MONTH_WINDOW = 5
YEAR_WINDOW = 6
LIFETIME_WINDOW = 7
DRN_WINDOWS = np.array([HOUR_WINDOW, SIX_HOUR_WINDOW, DAY_WINDOW, WEEK_WINDOW, YEAR_WINDOW])
# Columns of `ItemStates.compute_counter_features` for `DRN_WINDOWS`.
DAILY_EXCESS_REWARD_COLUMN = 12
YEARLY_EXCESS_REWARD_COLUMN = 14
COUNTER_PRIOR_EVENT_COUNT = 8  # the pseudo-events that shrink an item's mean reward


class ItemStates(NamedTuple):
    """The counters of items at one time. `ItemTimeline` computes them from events.

    Every window ends at the latest event of any item before that time. A model that receives no new events therefore
    keeps its last counters, instead of inferring that all traffic has stopped.

    Attributes:
        event_counts: Each item's number of events in each of `WINDOW_SECONDS`.
        like_counts: Its number of likes in each window.
        reward_sums: Its total reward in each window, in units of `Catalogue.reward_scale`.
        elapsed_seconds: The time since its first event and since its latest event. Both are 0 if it has none.
        mean_reward: The mean reward of a training event, in the same units.
        item_indices: The item of each row. None if row `i` is item `i`.
    """

    event_counts: Float[Array, "items windows"]
    like_counts: Float[Array, "items windows"]
    reward_sums: Float[Array, "items windows"]
    elapsed_seconds: Float[Array, "items 2"]
    mean_reward: Float[Array, ""]
    item_indices: Int[Array, " rows"] | None = None

    def take(self, rows: Int[Array, "..."]) -> ItemStates:
        """Returns the states at `rows`, which may have any shape."""
        return ItemStates(
            self.event_counts[rows],
            self.like_counts[rows],
            self.reward_sums[rows],
            self.elapsed_seconds[rows],
            self.mean_reward,
        )

    def select_items(self, items: Int[Array, " n"] | None) -> ItemStates:
        """Returns one row for each of `items`, or all rows if `items` is None."""
        if items is None:
            return self
        if self.item_indices is None:
            return self.take(items)
        return self.take(jnp.argmax(items[:, None] == self.item_indices, axis=1))

    def compute_counter_features(self, windows: Int[np.ndarray, " windows"]) -> Float[Array, "... 3*windows"]:
        """Returns three groups of log-scaled features, each with one column for each of `windows`.

        They are the event count, the total reward, and the shrunk mean reward's relative excess over `mean_reward`.
        The result is a NumPy array if the counters are.
        """
        xp = self.event_counts.__array_namespace__()
        event_counts = self.event_counts[..., windows]
        reward_sums = self.reward_sums[..., windows]
        reward_scale = xp.maximum(abs(self.mean_reward), 0.01)
        excess_sums = reward_sums - self.mean_reward * event_counts
        relative_excess = excess_sums / (event_counts + COUNTER_PRIOR_EVENT_COUNT) / reward_scale
        return xp.concat([xp.log1p(event_counts), xp.asinh(reward_sums), xp.asinh(relative_excess)], axis=-1)


class ItemCounterSnapshot(NamedTuple):
    """`ItemStates.compute_counter_features` of all items for `DRN_WINDOWS`, at the end of training."""

    features: Float[Array, "items 3*windows"]
