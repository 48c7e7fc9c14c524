"""Shrinkage of advantages, on synthetic targets with a known effect."""

import numpy as np
import pytest
from ranker_logs import TWO_USER_EVENTS
from tiny_logs import TAGGED_ITEMS, build_events_frame, build_log_and_data

from longplay.agents.rankers.shrinkage import estimate_shrinkage, fit_item_advantages

TRANSITION_COUNT = 6000


def test_shrinkage_retains_true_effect_and_removes_noise():
    log, data = build_log_and_data(build_events_frame(TWO_USER_EVENTS), TAGGED_ITEMS)
    treated_items = log.items.encode_exact(["d", "e"])
    control_items = log.items.encode_exact(["a", "c"])
    rng = np.random.default_rng(0)
    items = rng.integers(1, 7, TRANSITION_COUNT)
    is_liked = rng.random(TRANSITION_COUNT) < 0.5
    noise, independent_noise = rng.normal(size=(2, TRANSITION_COUNT))
    true_effects = np.where(is_liked & np.isin(items, treated_items), 0.6, 0)

    item_advantages, _ = fit_item_advantages(data.catalogue, items, is_liked, noise + true_effects)
    skip_advantages, like_advantages = item_advantages.T
    assert like_advantages[treated_items] - like_advantages[control_items] == pytest.approx([0.6, 0.6], abs=0.12)
    assert np.abs(skip_advantages).max() < 0.02

    users = np.arange(TRANSITION_COUNT) // 10
    assert estimate_shrinkage(noise, independent_noise, users) < 0.02
    assert estimate_shrinkage(noise, noise / 2 + independent_noise, users) == pytest.approx(0.5, abs=0.05)
