import numpy as np
import pytest

from longplay.agents.planner.retrieval import estimate_reward_at_rank


@pytest.mark.parametrize(("rank", "expected_reward"), [(1, 0.8), (3, 0.4), (9, 0)])
def test_reward_at_rank_counts_only_allowed_items(rank, expected_reward):
    rewards = np.float32([0.9, 0.2, 0.8, 0.4, 0.6])
    allowed = np.array([False, True, True, True, True])
    assert estimate_reward_at_rank(rewards, allowed, rank) == pytest.approx(expected_reward, abs=0.005)
