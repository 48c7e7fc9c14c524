"""A few extreme rows do not change a log's end time or dominate its rewards."""

import math
import time

import numpy as np
import polars as pl
import pytest

from longplay import InputError, read_log
from longplay.arrays import SECONDS_PER_DAY
from longplay.logs.events.outliers import SECONDS_PER_YEAR, find_reward_limit, find_time_limit
from longplay.logs.incremental.catalogue_growth import merge_new_data
from longplay.logs.incremental.reader import read_new_events

START_TIME = 1_400_000_000
ROW_INDICES = np.arange(40)
ROWS = pl.DataFrame({"user_id": ROW_INDICES % 4, "item_id": ROW_INDICES, "timestamp": START_TIME + 600 * ROW_INDICES})
END_TIME = ROWS["timestamp"].max()


@pytest.mark.parametrize(
    ("row_count", "span_seconds", "offset_seconds", "expected_count"),
    [
        (20, SECONDS_PER_DAY, [2 * SECONDS_PER_YEAR], 1),
        (20, SECONDS_PER_DAY, [300 * SECONDS_PER_DAY], 0),
        (20, SECONDS_PER_DAY, [2 * SECONDS_PER_YEAR] * 3, 0),  # over a tenth of the rows
        (40, SECONDS_PER_DAY, [2 * SECONDS_PER_YEAR, 5 * SECONDS_PER_YEAR, 9 * SECONDS_PER_YEAR], 3),
        (2000, SECONDS_PER_DAY, [2 * SECONDS_PER_YEAR] * 4, 0),  # logging resumed after a pause
        (20, 3 * SECONDS_PER_YEAR, [2 * SECONDS_PER_YEAR], 0),
        (2000, 14 * SECONDS_PER_DAY, [15 * SECONDS_PER_DAY] * 2, 2),
        (2000, 14 * SECONDS_PER_DAY, [15 * SECONDS_PER_DAY] * 3, 0),
        (2000, 14 * SECONDS_PER_DAY, [13 * SECONDS_PER_DAY], 0),
    ],
)
def test_time_limit_excludes_only_outliers(row_count, span_seconds, offset_seconds, expected_count):
    end_time = START_TIME + span_seconds
    times = np.r_[np.linspace(START_TIME, end_time, row_count), end_time + np.array(offset_seconds)]
    time_limit = find_time_limit(times, np.arange(len(times)))
    assert np.sum(times > time_limit) == expected_count


def test_a_future_time_is_an_outlier_even_after_a_long_log():
    times = np.linspace(time.time() - 20 * SECONDS_PER_YEAR, time.time(), 50)
    users = np.ones(51, int)
    assert find_time_limit(np.r_[times, times[-1] + 3 * SECONDS_PER_DAY], users) == times[-1]
    assert find_time_limit(np.r_[times[-2:], times[-1] + 300 * SECONDS_PER_DAY], users[:3]) == times[-1]
    assert find_time_limit(times + 30 * SECONDS_PER_YEAR, users[:50]) == math.inf


def test_many_rows_from_one_user_with_clock_skew_are_outliers():
    times = np.r_[START_TIME + np.arange(2000), START_TIME + 2 * SECONDS_PER_YEAR + np.arange(50)]
    users = np.r_[np.arange(2000) % 100, np.full(50, 7)]
    assert find_time_limit(times, users) == START_TIME + 1999


@pytest.mark.parametrize(
    ("large_rewards", "min_limit", "expected_limit"),
    [
        ([3], 1, math.inf),
        ([3.1], 1, 1),
        ([-1e6], 1, 1),
        ([50], 51, math.inf),  # within the range of the reward weights
        ([1e9, 1e6, 2], 1, 2),
        ([20] * 6, 1, 1),
        ([20] * 7, 1, math.inf),
    ],
)
def test_reward_limit_excludes_only_outliers(large_rewards, min_limit, expected_limit):
    rewards = np.r_[np.arange(2000) % 2, large_rewards]
    assert find_reward_limit(rewards, min_limit) == expected_limit


def test_an_outlying_time_is_dropped_and_reported():
    outlying_row = pl.DataFrame({"user_id": 0, "item_id": 1, "timestamp": [4_000_000_000]}, ROWS.schema)
    log = read_log(pl.concat([ROWS, outlying_row]))
    assert log.end_time == END_TIME
    assert log.ingestion_stats.dropped_counts == {"time far beyond the rest": 1}
    assert any("which end on 2014-05-13: 1." in note for note in log.ingestion_stats.notes)
    assert read_new_events(log, outlying_row).events.row_count == 0
    merged_log = merge_new_data(read_log(ROWS[:35]), pl.concat([ROWS[35:], outlying_row])).log
    assert merged_log.end_time == END_TIME
    with pytest.raises(InputError, match="time far beyond the rest"):
        merge_new_data(log, outlying_row)


def test_an_outlying_reward_is_clipped_in_full_and_incremental_reads():
    rows = ROWS.with_columns(watch_time_ms=pl.Series([*range(1000, 40_000, 1000), 2**32 - 1]))
    log = read_log(rows)
    assert log.events.reward.max() == 39_000
    assert any("up to 4.294967e+09: 1. They are clipped to 39,000" in note for note in log.ingestion_stats.notes)
    old_log = read_log(rows[:39])
    assert read_new_events(old_log, rows[39:]).events.reward.tolist() == [39_000]
    merged_log = merge_new_data(old_log, rows[39:]).log
    np.testing.assert_array_equal(merged_log.events.reward, log.events.reward)
