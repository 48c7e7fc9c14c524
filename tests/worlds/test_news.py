"""The `news` world."""

import numpy as np
import pytest
from worlds.sample_worlds import run_static_policy

from longplay.worlds.news import NewsWorld


def test_users_return_sooner_after_high_quality_items():
    world = NewsWorld(300, 0)
    high_quality_visits = run_static_policy(world, world.item_quality)
    low_quality_visits = run_static_policy(world, -world.item_quality)
    assert len(high_quality_visits.users) > 1.15 * len(low_quality_visits.users)


def test_topic_preferences_drift_with_half_life_of_one_week():
    world = NewsWorld(300, 0)
    initial_preferences = world.topic_preferences.copy()
    world.generate_log(7)
    correlation = np.corrcoef(initial_preferences.ravel(), world.topic_preferences.ravel())[0, 1]
    assert correlation == pytest.approx(0.5, abs=0.06)
