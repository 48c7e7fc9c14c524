"""Leaving, returning and censoring after each step."""

import numpy as np
import pytest

from longplay.arrays import Events
from longplay.logs.events.outcomes import censor_capped_visits, compute_visit_outcomes


def build_events(users, times, is_visit_start, is_same_page=False):
    row_count = len(users)
    return Events(
        user=np.array(users, np.int32),
        item=np.array(users, np.int32),
        reward=np.zeros(row_count),
        time=np.array(times, float),
        is_visit_start=np.array(is_visit_start, bool),
        is_same_page=np.full(row_count, is_same_page, bool),
        context=np.zeros((row_count, 0), int),
    )


def test_leaving_returning_and_censoring():
    events = build_events([1, 1, 1, 2, 2], [0, 5, 50, 80, 90], is_visit_start=[1, 0, 1, 1, 0])
    outcomes = compute_visit_outcomes(events, end_time=100, gap_seconds=10)
    assert outcomes.has_left.tolist() == [0, 1, 1, 0, 0]
    assert outcomes.is_known.tolist() == [1, 1, 1, 1, 0]
    assert outcomes.absence_seconds.tolist() == [0, 45, 50, 0, 0]
    assert outcomes.has_returned.tolist() == [0, 1, 0, 0, 0]
    assert compute_visit_outcomes(events, end_time=100, gap_seconds=20).is_known.tolist() == [1, 1, 1, 0, 0]


def test_without_an_end_time_every_visit_has_ended():
    events = build_events([1, 1, 2], [0, 0, 0], is_visit_start=[1, 0, 1])
    outcomes = compute_visit_outcomes(events, end_time=None, gap_seconds=10)
    assert outcomes.has_left.tolist() == [0, 1, 1]
    assert outcomes.is_known.tolist() == [1, 1, 1]
    assert outcomes.absence_seconds.tolist() == [0, 0, 0]
    assert outcomes.has_returned.tolist() == [0, 0, 0]


def test_rows_of_a_page_share_one_outcome():
    events = build_events([1] * 5, [0, 1, 1, 95, 95], is_visit_start=[1, 0, 0, 1, 0], is_same_page=[0, 0, 1, 0, 1])
    outcomes = compute_visit_outcomes(events, end_time=100, gap_seconds=10)
    assert outcomes.has_left.tolist() == [0, 1, 1, 0, 0]
    assert outcomes.is_known.tolist() == [1, 1, 1, 0, 0]
    assert outcomes.absence_seconds.tolist() == [0, 94, 94, 0, 0]


def test_empty_events_have_no_outcomes():
    events = build_events([], [], is_visit_start=[])
    assert compute_visit_outcomes(events, end_time=0, gap_seconds=1).has_left.size == 0


@pytest.mark.parametrize(("max_length", "expected_cap"), [(5, 5), (1000, None)])
def test_visits_that_reach_a_cap_are_censored(max_length, expected_cap):
    lengths = np.random.default_rng(0).geometric(0.2, 5000).clip(max=max_length)
    users = np.arange(5000).repeat(lengths)
    events = build_events(users, 0 * users, is_visit_start=np.diff(users, prepend=-1))
    outcomes, step_cap = censor_capped_visits(events, compute_visit_outcomes(events, end_time=None, gap_seconds=10))
    assert step_cap == expected_cap
    assert outcomes.has_left[outcomes.is_known].mean() == pytest.approx(0.2, abs=0.02)
    assert outcomes.has_left.sum() == 5000
