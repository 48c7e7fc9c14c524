"""Data and helpers that the tests of worlds share."""

import copy

import numpy as np

from longplay.worlds.behaviours import generated_tastes
from longplay.worlds.live import concatenate_visits, select_top_lists

_RNG = np.random.default_rng(0)
REWARDS = _RNG.integers(1, 6, (6, 40)).astype(np.float32)  # [users, items]
TAGS = _RNG.random((40, 12)) < 0.1  # [items, tags]
PREFERENCES = generated_tastes(users=128, items=600, seed=0)


def run_static_policy(world, item_scores, days=7):
    """Returns the visits of `days` in a copy of the live `world`, under a policy that ranks by `item_scores`."""
    world = copy.deepcopy(world)

    def recommend_items(users):
        return select_top_lists(np.where(world.build_item_mask(users), item_scores, -np.inf))

    return concatenate_visits(world.run_ticks(recommend_items, days))
