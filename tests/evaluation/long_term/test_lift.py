import numpy as np
import pytest

from longplay.evaluation.long_term.lift import reconcile_with_doubly_robust, span_judges, sum_horizon_rewards
from longplay.learning.confidence_intervals import ConfidenceInterval

LIFT = ConfidenceInterval(0.3, 0.2, 0.4)


def test_interval_spans_the_judges_and_keeps_the_first_estimate():
    assert span_judges([LIFT, ConfidenceInterval(0.5, 0.45, 0.6), ConfidenceInterval(0.2, 0.1, 0.3)]) == (0.3, 0.1, 0.6)


def test_doubly_robust_estimate_counts_only_if_it_contradicts_the_simulation():
    assert reconcile_with_doubly_robust(LIFT, ConfidenceInterval(0.1, -0.5, 0.7)) == LIFT
    assert reconcile_with_doubly_robust(LIFT, ConfidenceInterval(0, -0.1, 0.1)) == (0, -0.1, 0.4)


@pytest.mark.parametrize(
    ("visit_rates", "expected"),
    [
        ([2, 4, 2], 8 + 4 + 2 / 2),  # the absences are 1/2, 1/4 and 1/2, of which half fits
        ([8, 8, 8], 8 + 4 + 2 * 6),  # the last visit repeats
        ([0.5, 9, 9], 8 / 2),
    ],
)
def test_horizon_reward_counts_the_visits_that_fit(visit_rates, expected):
    assert sum_horizon_rewards(np.array([8.0, 4, 2]), np.array(visit_rates, float)) == pytest.approx(expected)
