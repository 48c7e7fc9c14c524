from operator import itemgetter

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from tiny_logs import TAGGED_ITEMS, build_events_frame, build_log_and_data

from longplay.arrays import Events
from longplay.state.replay import (
    build_cached_states,
    collect_observations,
    get_states,
    observe_full_state,
    replay_events,
    take_rows,
)
from longplay.state.transition import apply_event, apply_request, build_item_response, create_initial_states
from longplay.state.types import RequestTiming

USER_COUNT = 4
ROWS = [("u", item, time, time % 2) for time, item in enumerate("abcde")]
_, DATA = build_log_and_data(build_events_frame(ROWS), TAGGED_ITEMS)
CATALOGUE = DATA.catalogue


def assert_states_close(actual, expected):
    for name, actual_field, expected_field in zip(actual._fields, actual, expected, strict=True):
        np.testing.assert_allclose(actual_field, expected_field, rtol=1e-5, atol=1e-6, err_msg=name)


@st.composite
def generate_events(draw):
    row_strategy = st.tuples(
        st.integers(0, USER_COUNT - 1), st.integers(0, 6), st.sampled_from([0, 1, 45, 1801, 10**7]), st.booleans()
    )
    rows = draw(st.lists(row_strategy, min_size=1, max_size=70))
    users, items, elapsed_seconds, rewards = np.array(sorted(rows, key=itemgetter(0))).T
    is_first_event = np.diff(users, prepend=-1) != 0
    return Events(
        user=users,
        item=items.astype(np.int32),
        reward=rewards.astype(np.float32),
        time=1.7e9 + elapsed_seconds.cumsum(),
        is_visit_start=(elapsed_seconds > 1800) | is_first_event,
        is_same_page=np.zeros(len(rows), bool),
        context=np.zeros((len(rows), 0), np.int32),
    )


@jax.jit
def apply_logged_event(state, timing, item, reward):
    return apply_event(CATALOGUE, state, timing, build_item_response(CATALOGUE, item, reward))


@given(generate_events())
def test_batched_replay_matches_applying_one_event_at_a_time(events):
    initial_states = create_initial_states(CATALOGUE, np.arange(USER_COUNT))
    final_states, request_states = replay_events(CATALOGUE, initial_states, events, observer=observe_full_state)
    expected_states = [take_rows(initial_states, user) for user in range(USER_COUNT)]
    last_event_times = {}
    for row, (user, item, reward, time, is_visit_start, is_same_page, _) in enumerate(zip(*events, strict=True)):
        elapsed_seconds = np.float32(time - last_event_times.get(user, time))
        timing = RequestTiming(elapsed_seconds, is_visit_start, is_same_page, np.int32(time // 60))
        expected_request_state = jax.jit(apply_request)(expected_states[user], timing)
        assert_states_close(take_rows(request_states, row), expected_request_state)
        expected_states[user] = apply_logged_event(expected_states[user], timing, item, reward)
        last_event_times[user] = time
    for user in range(USER_COUNT):
        assert_states_close(take_rows(final_states, user), expected_states[user])


@given(generate_events(), st.floats(0, 1))
def test_replay_can_resume_at_any_time(events, split_quantile):
    initial_states = create_initial_states(CATALOGUE, np.arange(USER_COUNT))
    is_before_split = events.time <= np.quantile(events.time, split_quantile)
    earlier_events = events.take(is_before_split)
    later_events = events.take(~is_before_split)
    last_event_times = np.zeros(USER_COUNT)
    np.maximum.at(last_event_times, earlier_events.user, earlier_events.time)
    intermediate_states = replay_events(CATALOGUE, initial_states, earlier_events).states
    resumed_states = replay_events(
        CATALOGUE, intermediate_states, later_events, last_event_times=last_event_times
    ).states
    assert_states_close(resumed_states, replay_events(CATALOGUE, initial_states, events).states)


def test_uncached_states_are_replayed_in_chunks(monkeypatch):
    rows = []
    for user in range(7):
        for step in range(user + 1):
            rows.append((user, "abcdef"[(user + step) % 6], 900 * step, step % 2))
    _, data = build_log_and_data(build_events_frame(rows), TAGGED_ITEMS)
    initial_states = create_initial_states(data.catalogue, np.arange(8))
    expected = replay_events(data.catalogue, initial_states, data.events, observer=observe_full_state)
    bytes_per_state = sum(field[0].nbytes for field in expected.states)
    monkeypatch.setattr("longplay.state.replay.REPLAY_CHUNK_USER_COUNT", 2)
    monkeypatch.setattr("longplay.state.replay.MAX_CACHED_STATE_BYTES", 2 * bytes_per_state)

    cached_states = build_cached_states(data.catalogue, data.events)
    assert cached_states.user.tolist() == [0, 6, 7]

    users = np.array([7, 1, 0, 3, 1, 6])
    states = get_states(data.catalogue, data.events, users, cached_states)
    assert_states_close(states, take_rows(expected.states, users))

    event_rows = np.array([20, 3, 27, 4, 11, 0])
    observations = collect_observations(data.catalogue, data.events, observe_full_state, rows=event_rows)
    assert_states_close(observations, take_rows(expected.observations, event_rows))
