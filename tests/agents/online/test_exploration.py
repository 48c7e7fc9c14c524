"""The exploration strategies, compared with probabilities calculated by hand."""

import numpy as np
import pytest

from longplay.agents.online.exploration import (
    create_alternating_strategy,
    create_boltzmann_strategy,
    create_dbgd_explorer,
    create_epsilon_greedy_strategy,
    create_interleaving_strategy,
    sample_slates,
)

CURRENT_SCORES = np.array([[3.0, 2, 1]])
EXPLORER_SCORES = np.array([[1.0, 2, 3]])
ALL_AVAILABLE = np.ones((1, 3), bool)


def test_dbgd_explorer_perturbs_each_weight_by_at_most_ten_percent():
    weights = {"layer": np.full(2000, -2.0, np.float32)}
    explorer_weights = create_dbgd_explorer(weights, np.int32(0))
    ratios = np.asarray(explorer_weights["layer"]) / weights["layer"]
    assert ratios.min() == pytest.approx(0.9, abs=0.005)
    assert ratios.mean() == pytest.approx(1, abs=0.005)
    assert ratios.max() == pytest.approx(1.1, abs=0.005)


def test_probabilistic_interleave_averages_inverse_cubed_ranks():
    rank_weights = np.array([1, 1 / 8, 1 / 27])
    rank_probabilities = rank_weights / rank_weights.sum()
    strategy = create_interleaving_strategy(CURRENT_SCORES, EXPLORER_SCORES)
    distribution = strategy(0, ALL_AVAILABLE)
    assert distribution.probabilities[0] == pytest.approx((rank_probabilities + rank_probabilities[::-1]) / 2)
    assert distribution.explorer_credit[0] == pytest.approx([-13 / 14, 0, 13 / 14])


def test_probabilistic_interleave_ranks_only_remaining_candidates():
    strategy = create_interleaving_strategy(CURRENT_SCORES, CURRENT_SCORES)
    distribution = strategy(1, np.array([[False, True, True]]))
    assert distribution.probabilities[0] == pytest.approx([0, 8 / 9, 1 / 9])


def test_alternating_strategy_gives_zero_credit_where_rankings_agree():
    is_explorer_first = np.array([False, True])
    strategy = create_alternating_strategy(CURRENT_SCORES.repeat(2, 0), EXPLORER_SCORES.repeat(2, 0), is_explorer_first)
    slates = sample_slates(strategy, ALL_AVAILABLE.repeat(2, 0), 4, np.random.default_rng(0))
    assert slates.candidate_indices.tolist() == [[0, 2, 1, -1], [2, 0, 1, -1]]
    assert slates.explorer_credit.tolist() == [[-1, 1, 0, 0], [1, -1, 0, 0]]
    assert slates.propensities[0].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("create_strategy", "first_slot_probabilities"),
    [
        (lambda scores, _: create_epsilon_greedy_strategy(scores, 0.3), [0.8, 0.1, 0.1]),
        (lambda scores, _: create_boltzmann_strategy(scores, 1 / np.log(2)), [4 / 7, 2 / 7, 1 / 7]),
        (create_interleaving_strategy, [0.446, 0.108, 0.446]),
    ],
    ids=["epsilon-greedy", "boltzmann", "interleaving"],
)
def test_propensities_match_sampling_frequencies(create_strategy, first_slot_probabilities):
    request_count = 20_000
    strategy = create_strategy(CURRENT_SCORES.repeat(request_count, 0), EXPLORER_SCORES.repeat(request_count, 0))
    slates = sample_slates(strategy, ALL_AVAILABLE.repeat(request_count, 0), 2, np.random.default_rng(0))

    expected_propensities = np.take(first_slot_probabilities, slates.candidate_indices[:, 0])
    assert slates.propensities[:, 0] == pytest.approx(expected_propensities, abs=1e-3)
    is_target_slate = (slates.candidate_indices == [0, 2]).all(1)
    slate_propensity = slates.propensities[is_target_slate][0].prod()
    assert is_target_slate.mean() == pytest.approx(slate_propensity, abs=0.01)
