"""Validation splits and cross-validation folds."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from longplay.arrays import Events, mark_group_starts
from longplay.logs.splits import assign_user_folds, split_by_time


def build_single_visit_events(users, times, is_same_page=False):
    user = np.array(users, np.int32)
    is_visit_start = mark_group_starts(user)
    return Events(
        user=user,
        item=user,
        reward=np.zeros(len(user)),
        time=np.array(times, float),
        is_visit_start=is_visit_start,
        is_same_page=np.array(is_same_page, bool) & ~is_visit_start,
        context=np.zeros((len(user), 0), int),
    )


def test_empty_events_give_empty_splits():
    events = build_single_visit_events([], [])
    assert split_by_time(events, 0.2, has_timestamps=True).size == 0
    assert assign_user_folds(events, 2, 0).size == 0


def test_split_by_time_uses_one_cutoff_for_all_users():
    events = build_single_visit_events([1, 1, 1, 2, 2], [1, 8, 9, 2, 3])
    assert split_by_time(events, 0.4, has_timestamps=True).tolist() == [0, 1, 1, 0, 0]


def test_split_by_time_marks_each_users_last_events_if_timestamps_are_equal():
    events = build_single_visit_events([1] * 10 + [2, 2, 3], [7] * 13)
    for has_timestamps in (True, False):
        assert split_by_time(events, 0.2, has_timestamps=has_timestamps).tolist() == [0] * 8 + [1, 1, 0, 1, 0]


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9), st.booleans()), min_size=1),
    st.booleans(),
    st.integers(1, 4),
)
def test_splits_keep_pages_whole_and_folds_keep_users_whole(rows, has_timestamps, fold_count):
    users, times, is_same_page = zip(*sorted(rows), strict=True)
    events = build_single_visit_events(users, times, is_same_page)
    is_first_event = events.get_first_event_mask()
    is_same_user = ~is_first_event[1:]

    validation_mask = split_by_time(events, 0.3, has_timestamps=has_timestamps)
    mask_changes = np.diff(validation_mask.astype(int))
    assert not validation_mask.all()
    assert (mask_changes[is_same_user] >= 0).all()
    assert not mask_changes[events.is_same_page[1:]].any()

    folds = assign_user_folds(events, fold_count, seed=1)
    assert not np.diff(folds)[is_same_user].any()
    users_per_fold = np.bincount(folds[is_first_event], minlength=fold_count)
    assert np.ptp(users_per_fold) <= 1
