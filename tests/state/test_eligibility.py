import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_logs import TAGGED_ITEMS, build_events_frame, build_log_and_data

import longplay
from longplay.arrays import SECONDS_PER_DAY
from longplay.state.eligibility import COOLDOWN, ELIGIBLE, EXCLUDED, has_rewarding_repeats
from longplay.training.data import prepare_training_data

ROWS = [
    ("u", "a", 0, 1),
    ("u", "b", 0, 0),
    ("u", "c", 20 * SECONDS_PER_DAY, 0),
    ("u", "a", 21 * SECONDS_PER_DAY, 0),
    ("v", "d", 0, 1),
]


@pytest.mark.parametrize(
    ("repeats", "day", "expected"),
    [
        ("forbid", 25, [EXCLUDED, COOLDOWN, COOLDOWN, ELIGIBLE]),
        ("forbid", 31, [EXCLUDED, ELIGIBLE, COOLDOWN, ELIGIBLE]),
        ("allow", 25, [ELIGIBLE, COOLDOWN, COOLDOWN, ELIGIBLE]),
    ],
)
def test_consumed_items_are_excluded_and_skipped_items_are_in_cooldown(repeats, day, expected):
    log, data = build_log_and_data(build_events_frame(ROWS), TAGGED_ITEMS, repeats=repeats)
    history_starts, history_lengths = data.events.get_user_ranges(log.users.encode_exact(["u"]))
    request_times = np.array([day * SECONDS_PER_DAY])
    eligibility = data.eligibility_rules.get_eligibility(data.events, history_starts, history_lengths, request_times)
    assert eligibility[0, :5].tolist() == [EXCLUDED, *expected]


def test_item_is_eligible_only_during_its_availability_period():
    _, data = build_log_and_data(build_events_frame(ROWS), TAGGED_ITEMS)
    data.eligibility_rules.availability_periods[5] = (10, 20)
    zeros = np.zeros(4, int)
    eligibility = data.eligibility_rules.get_eligibility(
        data.events, history_starts=zeros, history_lengths=zeros, request_times=np.array([9, 10, 19, 20])
    )
    assert eligibility[:, 5].tolist() == [EXCLUDED, ELIGIBLE, ELIGIBLE, EXCLUDED]


@pytest.mark.parametrize(
    ("items", "rewards", "expected"),
    [("abababab", [1] * 8, True), ("abcdefab", [1] * 6 + [0, 0], False), ("abcdef", [1] * 6, False)],
)
def test_repeats_are_rewarding_if_users_like_an_item_again(items, rewards, expected):
    rows = [("u", item, time, reward) for time, (item, reward) in enumerate(zip(items, rewards, strict=True))]
    _, data = build_log_and_data(build_events_frame(rows))
    assert has_rewarding_repeats(data.events, data.is_liked) is expected


@pytest.mark.parametrize(
    ("items", "rewards", "settings", "expected_days"),
    [
        ("abcdabcd", [0, 0, 1, 0, 1, 0, 0, 1], {}, 0),
        ("abcdabcd", [0, 0, 1, 0, 1, 0, 0, 1], {"rest_days": 2}, 2),
        ("abcdabcd", [0, 0, 1, 1, 0, 0, 1, 1], {}, 30),
        ("abcdefgh", [0, 0, 1, 0, 1, 0, 0, 1], {}, 30),
    ],
)
def test_skipped_items_have_no_cooldown_if_users_often_like_them_later(items, rewards, settings, expected_days):
    pairs = enumerate(zip(items, rewards, strict=True))
    rows = [(user, item, time, reward) for time, (item, reward) in pairs for user in "uvw"]
    data = prepare_training_data(longplay.read_log(build_events_frame(rows), settings=settings))
    assert data.eligibility_rules.cooldown_seconds == expected_days * SECONDS_PER_DAY


CANDIDATE_ROWS = st.lists(st.integers(0, 6), min_size=3, max_size=3, unique=True)


@given(st.lists(CANDIDATE_ROWS, min_size=2, max_size=2), st.booleans())
def test_eligibility_of_candidates_matches_that_of_the_whole_catalogue(candidate_rows, is_shared):
    _, data = build_log_and_data(build_events_frame(ROWS), TAGGED_ITEMS)
    rules = data.eligibility_rules
    rules.availability_periods[5] = (10, 30 * SECONDS_PER_DAY)
    history_starts, history_lengths = data.events.get_user_ranges(np.array([1, 2]))
    request_times = np.array([25, 31]) * SECONDS_PER_DAY
    candidates = np.sort(candidate_rows)
    if is_shared:
        candidates = candidates[:1]
    catalogue_eligibility = rules.get_eligibility(data.events, history_starts, history_lengths, request_times)
    expected = catalogue_eligibility[[[0], [1]], candidates]
    actual = rules.get_eligibility(data.events, history_starts, history_lengths, request_times, candidates)
    assert (actual == expected).all()
