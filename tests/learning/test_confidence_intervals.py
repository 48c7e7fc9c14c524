import numpy as np
import pytest

from longplay.learning.confidence_intervals import (
    ConfidenceInterval,
    compute_mean_interval,
    compute_relative_gain,
    compute_wilson_interval,
)


def test_one_row_per_user_gives_the_t_interval():
    interval = compute_mean_interval(np.array([1.0, 2, 3]), np.arange(3))
    # Mean 2, standard error 1 / sqrt(3), and t = 4.303 on two degrees of freedom.
    assert interval == pytest.approx((2, -0.484, 4.484), abs=1e-3)


def test_duplicating_each_users_rows_does_not_narrow_the_interval():
    values = np.array([1.0, 2, 3])
    users = np.arange(3)
    expected = compute_mean_interval(values, users)
    assert compute_mean_interval(values.repeat(50), users.repeat(50)) == pytest.approx(expected)


def test_single_user_gives_an_unbounded_interval():
    interval = compute_mean_interval(np.ones(9), np.zeros(9))
    assert interval.as_dict() == {"mean": 1, "low": None, "high": None}


@pytest.mark.parametrize(
    ("success_count", "expected"),
    [
        (0, (0, 0, 0.3385)),  # t^2 / (10 + t^2), with t = 2.262 on nine degrees of freedom
        (1, (0.1, 0.0134, 0.4766)),  # Wilson's for 10% of 9; the t interval would start at -0.13
        (10, (1, 0.6615, 1)),
    ],
)
def test_wilson_interval_lies_between_0_and_1(success_count, expected):
    users = np.arange(10)
    values = users < success_count
    assert compute_wilson_interval(values, users) == pytest.approx(expected, abs=1e-3)
    assert compute_wilson_interval(values.repeat(50), users.repeat(50)) == pytest.approx(expected, abs=1e-3)


def test_clip_preserves_an_unknown_bound():
    interval = ConfidenceInterval(0.9, -np.inf, 1.2).clip(0, 1)
    assert interval.as_dict() == {"mean": 0.9, "low": None, "high": 1}


def test_equal_relative_gain_for_all_users_gives_a_zero_width_interval():
    interval = compute_relative_gain(np.array([3.0, 6, 15]), np.array([2.0, 4, 10]))
    assert interval == pytest.approx((0.5, 0.5, 0.5))
