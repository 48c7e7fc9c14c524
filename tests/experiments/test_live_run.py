"""`simulate` in a live world."""

import numpy as np
import pytest

import longplay
from longplay.arrays import SECONDS_PER_DAY
from longplay.experiments.live_run import compute_live_metrics
from longplay.worlds.live import VisitBatch
from longplay.worlds.news import NewsWorld


def test_agent_that_follows_item_counters_outperforms_a_frozen_agent():
    settings = {"live_users": 200, "live_days": 2}
    recent_result, content_result = longplay.simulate("news", ["recent", "content"], seeds=1, settings=settings)
    assert recent_result["protocol"] == "online"
    assert recent_result["ctr"] > 1.1 * content_result["ctr"]


def test_live_metrics_match_worked_example():
    """User 0 returns within a day once, in a visit that is too late to count towards retention. User 1 never does."""
    world = NewsWorld(2, 0)
    world.now = 2 * SECONDS_PER_DAY
    world.topics[:] = np.arange(len(world.topics)) % 2
    rewards = np.zeros((3, 10), np.float32)
    rewards[0, 1] = 1
    rewards[2, 0] = 1
    slots = np.tile(np.arange(10), (3, 1))
    visits = VisitBatch(
        users=np.array([0, 1, 0]),
        times=np.array([0.5, 0.5, 1.2])[:, None] * SECONDS_PER_DAY,
        items=slots,
        is_viewed=slots < 4,
        rewards=rewards,
    )
    expected = {
        "reward": 1,
        "ctr": 1 / 6,
        "visits": 1.5,
        "retention": 0.5,
        "precision@5": 2 / 15,
        "map": 0.75,
        "ndcg": (1 + 1 / np.log2(3)) / 2,
        "similarity": 4 / 9,
    }
    assert compute_live_metrics(world, visits) == pytest.approx(expected)
