import numpy as np
import pytest

from longplay.learning import rl_losses


def test_td_target_scales_the_next_value_by_the_stay_probability():
    targets = rl_losses.compute_td_target(1.0, np.array([0, 0.5, 1]), next_value=10.0, discount=0.9)
    assert targets.tolist() == [1, 5.5, 10]


def test_gae_does_not_cross_visit_boundaries():
    advantages = rl_losses.compute_gae_advantages(
        td_errors=np.float32([1, 2, 4, 8]),
        stay_probabilities=np.float32([0.5, 1, 1, 1]),
        is_visit_end=np.array([False, True, False, False]),
        trace_decay=0.5,
    )
    assert advantages.tolist() == [1 + 0.25 * 2, 2, 4 + 0.5 * 8, 8]


def test_ppo_objective_clips_improvements_but_not_deteriorations():
    objective = rl_losses.compute_ppo_clipped_objective(
        probability_ratio=np.array([1.5, 1.5, 0.5, 0.5]), advantage=np.array([2, -2, 2, -2]), clip_epsilon=0.2
    )
    np.testing.assert_allclose(objective, [2.4, -3, 1, -1.6], rtol=1e-6)


def test_cql_penalty_matches_a_known_value():
    assert rl_losses.compute_cql_penalty(np.log([1, 3]), np.log(1)) == pytest.approx(np.log(4))


def test_crr_weight_is_exponential_up_to_its_maximum():
    weights = rl_losses.compute_crr_weight(np.array([0, 1, 9]), temperature=0.5)
    np.testing.assert_allclose(weights, [1, np.e**2, 20], rtol=1e-6)


def test_dueling_q_values_subtract_the_mean_advantage():
    assert rl_losses.compute_dueling_q_values(np.float32(2), np.float32([1, 2, 6])).tolist() == [0, 1, 5]


def test_double_q_selects_with_the_online_network_and_evaluates_with_the_target_network():
    value = rl_losses.compute_double_q_value(
        online_q=np.float32([1, 5, 9]), target_q=np.float32([7, 2, 4]), action_mask=np.array([True, True, False])
    )
    assert value == 2
