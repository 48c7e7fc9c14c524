"""The false positive rate of the sequential test."""

import numpy as np

from longplay.serving.maintenance.sequential_test import SIGNIFICANCE_LEVEL, compute_lift_interval

RUN_COUNT = 200
DAY_COUNT = 40


def has_false_positive(treatment_by_day, control_by_day, alpha_by_day):
    """Returns whether any day's interval excludes 0."""
    for treatment, control, alpha in zip(treatment_by_day, control_by_day, alpha_by_day, strict=True):
        interval = compute_lift_interval(treatment, control, alpha)
        if not interval.low < 0 < interval.high:
            return True
    return False


def test_alpha_spending_bounds_the_false_positive_rate_of_daily_looks():
    """The two arms have one reward distribution. A fixed 95% interval gives far more false positives."""
    rng = np.random.default_rng(0)
    spending_alphas = [SIGNIFICANCE_LEVEL / ((day + 1) * (day + 2)) for day in range(DAY_COUNT)]
    fixed_alphas = [SIGNIFICANCE_LEVEL] * DAY_COUNT
    spending_outcomes = []
    fixed_outcomes = []
    for _ in range(RUN_COUNT):
        treatment_by_day = rng.poisson(0.5, (DAY_COUNT, 500)).cumsum(0)
        control_by_day = rng.poisson(0.5, (DAY_COUNT, 50)).cumsum(0)
        spending_outcomes.append(has_false_positive(treatment_by_day, control_by_day, spending_alphas))
        fixed_outcomes.append(has_false_positive(treatment_by_day, control_by_day, fixed_alphas))
    assert np.mean(spending_outcomes) <= 0.05
    assert np.mean(fixed_outcomes) > 0.12
