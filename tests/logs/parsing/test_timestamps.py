"""Timestamp formats and units."""

from datetime import UTC, date, datetime

import numpy as np
import polars as pl
import pytest
from sample_logs import START_TIME

from longplay.errors import InputError
from longplay.logs.incremental.reader import parse_timestamp
from longplay.logs.reader import read_log

MIDNIGHT = datetime(2026, 3, 14, tzinfo=UTC).timestamp()
TIMESTAMP = MIDNIGHT + 15.5 * 3600


def read_log_with_times(*times, **overrides):
    frame = pl.DataFrame({"item": range(len(times)), "time": list(times)})
    return read_log(frame, settings=overrides)


@pytest.mark.parametrize(
    "value",
    [
        TIMESTAMP,
        int(TIMESTAMP * 1e3),
        str(int(TIMESTAMP * 1e6)),
        int(TIMESTAMP) * 10**9,
        20260314153000,
        datetime(2026, 3, 14, 15, 30),
        datetime.fromisoformat("2026-03-14T17:30+02:00"),
        "2026-03-14T15:30:00Z",
        "2026-03-14T17:30:00.000+02:00",
        "2026-03-14 10:30:00 -0500",
        "2026-03-14 15:30:00+00",
        "2026-03-14 15:30:00 UTC",
        "2026/03/14 15:30",
        "14.03.2026 15:30:00",
        "3/14/2026 3:30:00 PM",
        "14 Mar 2026 15:30",
        "March 14, 2026 3:30 PM",
        "Sat, 14 Mar 2026 15:30:00 GMT",
        "Sat Mar 14 15:30:00 +0000 2026",
        "Sat Mar 14 2026 16:30:00 GMT+0100 (CET)",
        "March 14, 2026 at 3:30 PM",
        "3/14/26 15:30",
    ],
)
def test_timestamp_formats_are_parsed(value):
    assert read_log_with_times(value).end_time == TIMESTAMP


@pytest.mark.parametrize("value", [date(2026, 3, 14), "2026-03-14", 20260314, 2026031400, "14-Mar-2026"])
def test_date_formats_are_parsed(value):
    assert read_log_with_times(value).end_time == MIDNIGHT


def test_formats_may_be_mixed_in_a_column():
    log = read_log_with_times("2026-03-14", "2026-03-14T16:30:00+01:00")
    assert log.events.time.tolist() == [MIDNIGHT, TIMESTAMP]


def test_two_digit_year_is_last_if_the_last_number_varies_less():
    assert read_log_with_times("13.03.26", "14.03.26").end_time == MIDNIGHT
    with pytest.raises(InputError, match="year first or last"):
        read_log_with_times("26/03/13", "26/03/14")


def test_ambiguous_day_and_month_need_a_known_order():
    march_4 = MIDNIGHT - 10 * 86400
    with pytest.raises(InputError, match=r"row 0.*'03/04/2026'.*--set time_format="):
        read_log_with_times("03/04/2026")
    assert read_log_with_times("03/04/2026", time_format="%m/%d/%Y").end_time == march_4
    assert read_log_with_times("03/04/2026 00:01", time_format="%m/%d/%Y").end_time == march_4 + 60
    day_first_log = read_log_with_times("14/03/2026")
    assert parse_timestamp(day_first_log, "04/03/2026") == march_4


@pytest.mark.parametrize(
    "times",
    [["14/03/26"], ["15:30:00"], ["2026-02-30"], [True], [np.inf], [TIMESTAMP, TIMESTAMP, TIMESTAMP * 1e3]],
)
def test_invalid_timestamps_are_rejected(times):
    with pytest.raises(InputError, match="column 'time'"):
        read_log_with_times(*times)


def test_invalid_time_format_is_rejected():
    with pytest.raises(InputError, match="time_format"):
        read_log_with_times("03/04/2026", time_format="%Q")


def test_numeric_timestamps_use_the_unit_of_the_training_log():
    assert read_log_with_times(5, 90).events.time.tolist() == [5, 90]

    millisecond_log = read_log_with_times(int(TIMESTAMP * 1e3))
    assert parse_timestamp(millisecond_log, 5 * 10**10) == 5e7
    assert parse_timestamp(millisecond_log, date(2026, 3, 14)) == MIDNIGHT
    assert parse_timestamp(millisecond_log, np.datetime64("2026-03-14")) == MIDNIGHT
    for invalid_value in (TIMESTAMP, "soon", None, [1]):
        with pytest.raises(InputError, match=r"^at: "):
            parse_timestamp(millisecond_log, invalid_value)


def test_date_and_time_of_day_columns_are_combined():
    log = read_log(pl.DataFrame({"item": [1, 2], "Date": "14/11/2023", "Time": ["10:13:20 PM", "22:14"]}))
    assert log.events.time.tolist() == [START_TIME, START_TIME + 40]
