"""The items' counters, against a brute-force count."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longplay.state.item_states import (
    DAILY_EXCESS_REWARD_COLUMN,
    DRN_WINDOWS,
    WINDOW_SECONDS,
    YEARLY_EXCESS_REWARD_COLUMN,
)
from longplay.state.item_timeline import ItemTimeline, split_into_time_buckets

ITEM_COUNT = 4
TIMES = st.sampled_from([0, 1, 900, 3599, 3600, 3601, 30_000, 86_400, 10**6, 4 * 10**7]).map(lambda time: 1.7e9 + time)
# An event is its time, item and reward. Batches arrive in any order of time.
BATCHES = st.lists(st.lists(st.tuples(TIMES, st.integers(0, 3), st.integers(0, 3)), min_size=1), min_size=1, max_size=6)
EMPTY_TIMELINE = ItemTimeline((), like_threshold=1.5, reward_scale=2.0, is_likes_only=False, mean_reward=0.25)


def add_batch(timeline, batch, **options):
    times, items, rewards = np.array(batch).T
    return timeline.add_events(times, items.astype(np.int32), rewards, **options)


def count_by_brute_force(events, item, time):
    """Returns the event counts, like counts, reward sums and elapsed seconds of `item` strictly before `time`."""
    times, items, rewards = np.array(events).T
    is_earlier = (times < time) & (items > 0)
    end_time = times[is_earlier].max(initial=0)
    is_item_event = is_earlier & (items == item)
    mask = is_item_event & (times > end_time - WINDOW_SECONDS[:, None])
    elapsed_seconds = [0, 0]
    if is_item_event.any():
        elapsed_seconds = [end_time - times[is_item_event].min(), end_time - times[is_item_event].max()]
    return np.concatenate([mask.sum(1), mask @ (1.0 * (rewards > 1.5)), mask @ rewards / 2, elapsed_seconds])


@given(BATCHES, TIMES)
def test_rows_and_the_catalogue_count_exactly_the_events_before_a_time(batches, time):
    timeline = EMPTY_TIMELINE
    for batch in batches:
        timeline = add_batch(timeline, batch)
    events = [event for batch in batches for event in batch]
    expected = [count_by_brute_force(events, item, time) for item in range(ITEM_COUNT)]

    row_states = timeline.compute_row_states(np.arange(ITEM_COUNT)[::-1], np.full(ITEM_COUNT, time))
    np.testing.assert_allclose(np.column_stack(row_states[:4])[::-1], expected, rtol=1e-6)
    catalogue_states = timeline.compute_catalogue_states(ITEM_COUNT, time)
    np.testing.assert_allclose(np.column_stack(catalogue_states[:4]), expected, rtol=1e-6)


def test_retraction_cancels_an_event():
    timeline = add_batch(EMPTY_TIMELINE, [(5, 1, 0), (6, 1, 2)])
    timeline = add_batch(timeline, [(5, 1, 0)], is_retraction=True)
    states = timeline.compute_catalogue_states(2)
    assert states.event_counts[1].tolist() == [1] * len(WINDOW_SECONDS)
    assert states.reward_sums[1].tolist() == [1] * len(WINDOW_SECONDS)


def test_model_of_implicit_feedback_counts_only_likes():
    timeline = add_batch(EMPTY_TIMELINE._replace(is_likes_only=True), [(5, 1, 0), (6, 1, 2)])
    assert timeline.compute_catalogue_states(2).event_counts[1, -1] == 1


def test_segments_stay_few():
    timeline = EMPTY_TIMELINE
    for time in range(300):
        timeline = add_batch(timeline, [(time, 1, 2)])
    assert len(timeline.segments) <= 4
    assert timeline.compute_catalogue_states(2).like_counts[1, -1] == 300


def test_features_match_known_values():
    """Item 1 had two clicks in two events three days before the latest event, and the mean reward is 0.25."""
    timeline = add_batch(EMPTY_TIMELINE, [(0, 1, 2), (0, 1, 2), (3 * 86_400, 2, 0)])
    (features,) = timeline.compute_row_states(np.array([1]), np.array([1e9])).compute_counter_features(DRN_WINDOWS)
    assert features[:5] == pytest.approx(np.log([1, 1, 1, 3, 3]))
    assert features[DAILY_EXCESS_REWARD_COLUMN] == pytest.approx(0)
    assert features[YEARLY_EXCESS_REWARD_COLUMN] == pytest.approx(np.arcsinh((2 - 0.5) / (2 + 8) / 0.25))


@pytest.mark.parametrize(("request_count", "expected_sizes"), [(3, [3]), (600, [512, 88]), (1024, [256] * 4)])
def test_time_buckets_are_consecutive_periods_of_whole_batches(request_count, expected_sizes):
    times = np.random.default_rng(0).permutation(request_count)
    buckets = split_into_time_buckets(times, item_count=10)
    assert [len(bucket) for bucket in buckets] == expected_sizes
    assert times[np.concatenate(buckets)].tolist() == list(range(request_count))
