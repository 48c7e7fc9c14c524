"""The propensities of epsilon-greedy exploration."""

from collections import Counter

import numpy as np
import pytest

from longplay.serving.recommend import exploration
from longplay.state.eligibility import COOLDOWN, ELIGIBLE

IS_ELIGIBLE = np.array([0, ELIGIBLE, ELIGIBLE, ELIGIBLE, ELIGIBLE, COOLDOWN]) == ELIGIBLE


@pytest.mark.parametrize(
    ("event_counts", "expected"),
    [([0, 0], [0, 1, 1, 1, 5, 0]), ([8, 0], [0, 1, 1, 1, 3, 0]), ([72, 0], [0, 1, 1, 1, 1.4, 0])],
)
def test_new_item_gets_up_to_half_of_the_exploration_and_less_with_each_event(event_counts, expected):
    weights = exploration.compute_exploration_weights(IS_ELIGIBLE, np.array([4, 5]), np.array(event_counts))
    assert weights == pytest.approx(expected)


@pytest.mark.parametrize(
    ("new_items", "greedy_probability"), [([], 0.7 * (0.6 + 0.4 / 3)), ([4], (0.6 + 0.4 / 8) * (0.6 + 0.4 / 7))]
)
def test_propensities_match_empirical_slate_frequencies(new_items, greedy_probability):
    weights = exploration.compute_exploration_weights(IS_ELIGIBLE, np.array(new_items, int), np.zeros(len(new_items)))
    rng = np.random.default_rng(0)
    sample_count = 4000
    slate_counts = Counter()
    slate_probabilities = {}
    for _ in range(sample_count):
        items, propensities = exploration._sample_epsilon_greedy_slate([3, 1], weights.copy(), 0.4, rng)
        slate_counts[tuple(items)] += 1
        slate_probabilities[tuple(items)] = np.prod(propensities)

    assert slate_probabilities[3, 1] == pytest.approx(greedy_probability)
    assert sum(slate_probabilities.values()) == pytest.approx(1)
    slate_frequencies = {slate: count / sample_count for slate, count in slate_counts.items()}
    assert slate_frequencies == pytest.approx(slate_probabilities, abs=0.02)
