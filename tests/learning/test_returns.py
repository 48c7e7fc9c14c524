import numpy as np

from longplay.learning.returns import compute_continuation_values, compute_survival_probabilities


def test_survival_probabilities_and_continuation_values_on_a_feed():
    rewards = np.array([1.0, 2, 4])
    stay_probabilities = np.array([0.5, 0.5, 0.25])
    assert compute_survival_probabilities(stay_probabilities).tolist() == [1, 0.5, 0.25]
    values = compute_continuation_values(rewards, stay_probabilities, np.ones(3, bool), terminal_value=np.array(8.0))
    # After the second slot: 4 + 0.25 x 8. After the first: 2 + 0.5 x 6.
    assert values.tolist() == [5, 6, 8]


def test_slots_of_a_page_have_the_same_continuation_value():
    rewards = np.array([1.0, 2, 3, 4])
    stay_probabilities = np.array([1, 0.5, 1, 0.5])
    is_step_end = np.array([False, True, False, True])
    values = compute_continuation_values(rewards, stay_probabilities, is_step_end, terminal_value=np.array(2.0))
    assert values.tolist() == [8, 8, 2, 2]
