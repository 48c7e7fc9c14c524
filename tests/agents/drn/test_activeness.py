"""User activeness, compared with the recursion in the DRN paper."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ranker_logs import NOON, TWO_USER_EVENTS
from tiny_logs import TAGGED_ITEMS, build_events_frame, build_log_and_data

from longplay.agents.drn.activeness import compute_activeness
from longplay.arrays import Events
from longplay.state.replay import collect_observations, observe_full_state, take_rows

VISIT_GAP_SECONDS = 1800
_, DATA = build_log_and_data(build_events_frame(TWO_USER_EVENTS), TAGGED_ITEMS)


@given(st.lists(st.sampled_from([20, 1900, 5000, 86_400, 10**6]), min_size=1, max_size=30))
def test_activeness_matches_recursion_in_paper(intervals):
    elapsed_seconds = np.array([0, *intervals])
    is_visit_start = elapsed_seconds > VISIT_GAP_SECONDS
    is_visit_start[0] = True
    expected = [0.5]
    for interval, is_return in zip(intervals, is_visit_start[1:], strict=True):
        activeness = expected[-1] * np.exp(-1.2e-5 * interval)
        if is_return:
            activeness += 0.32
        expected.append(min(activeness, 1))

    event_count = len(elapsed_seconds)
    events = Events(
        user=np.ones(event_count, np.int32),
        item=np.ones(event_count, np.int32),
        reward=np.ones(event_count, np.float32),
        time=NOON + elapsed_seconds.cumsum().astype(float),
        is_visit_start=is_visit_start,
        is_same_page=np.zeros(event_count, bool),
        context=np.zeros((event_count, 0), np.int32),
    )
    states = collect_observations(DATA.catalogue, events, observe_full_state)
    compiled_function = jax.jit(compute_activeness)
    actual = [float(compiled_function(take_rows(states, event_index))) for event_index in range(event_count)]
    assert actual == pytest.approx(expected, rel=1e-4)
