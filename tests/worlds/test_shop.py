"""The `shop` world."""

import numpy as np

from longplay.worlds.shop import ShopWorld


def test_purchase_changes_target_category_and_skip_lowers_view_probability():
    """User 0 purchases item 5, and user 1 skips it."""
    world = ShopWorld(2, 0)
    users = np.arange(2)
    items = np.array([5, 5])
    initial_view_probabilities = world.compute_funnel_probabilities(users, items)[0]

    rewards, _ = world.simulate_response(users, items, draws=np.array([0.0, 1.0]))

    assert rewards.tolist() == [5, 0]
    assert world.target_categories[0] == world.next_categories[world.topics[5]]
    view_probabilities = world.compute_funnel_probabilities(users, items)[0]
    assert view_probabilities[1] < initial_view_probabilities[1]
