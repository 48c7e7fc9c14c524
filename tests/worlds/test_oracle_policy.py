"""The reference policy that has access to the true leave rule."""

import jax
import numpy as np
from worlds.sample_worlds import PREFERENCES

from longplay.worlds.behaviours import build_behaviour_world
from longplay.worlds.oracle_policy import build_oracle_list
from longplay.worlds.world import create_simulated_user


def build_fatigue_list(horizon):
    """Returns the oracle's list of 8 items, where the reward decreases with the item index and item 0 is excluded."""
    world = build_behaviour_world("fatigue", PREFERENCES)
    user_state = create_simulated_user(world, np.int32(0), jax.random.PRNGKey(0))
    rewards = np.linspace(0.9, 0.1, 600, dtype=np.float32)
    is_allowed = np.arange(600) > 0
    return build_oracle_list(world, user_state, rewards, rewards, is_allowed, horizon, 8)


def test_oracle_list_is_myopic_with_zero_horizon():
    assert build_fatigue_list(horizon=0).tolist() == list(range(1, 9))


def test_oracle_list_avoids_repeated_tags_with_positive_horizon():
    items = build_fatigue_list(horizon=9)
    for start in range(5):
        tag_counts = PREFERENCES.tags[items[start : start + 4]].sum(0)
        assert tag_counts.max() == 1
