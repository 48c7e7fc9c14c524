import numpy as np

from longplay.agents.bandits import compute_ucb1_bonus


def test_ucb1_bonus_treats_zero_impressions_as_one():
    bonus = compute_ucb1_bonus(np.array([0, 2, 8]))
    np.testing.assert_allclose(bonus**2, np.log(10) * np.array([2, 1, 0.25]))
