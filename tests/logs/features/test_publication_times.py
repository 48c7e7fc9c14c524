"""An item's publication time as the start of its availability."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

import longplay
from longplay.logs.incremental.catalogue_growth import merge_new_data

EVENTS = pl.DataFrame({"user_id": [1, 2], "item_id": ["a", "b"], "timestamp": ["2026-01-05", "2026-01-06"]})


def get_timestamp(day):
    return datetime(2026, 1, day, tzinfo=UTC).timestamp()


def read_start_times(**columns):
    log = longplay.read_log(EVENTS, items=pl.DataFrame({"item_id": list("abcd"), **columns}))
    return log.availability_windows[log.items.encode(list("abcd")), 0].tolist()


@pytest.mark.parametrize("name", ["published_time", "Published At", "releaseDate", "upload_dt"])
def test_item_is_available_from_its_publication_or_an_earlier_event(name):
    start_times = read_start_times(**{name: ["2026-01-01", "2026-01-09", "2026-01-20", None]})
    assert start_times == [get_timestamp(1), get_timestamp(6), get_timestamp(20), -np.inf]


@pytest.mark.parametrize("values", [[True, False, True, True], [1995, 2001, 2020, 2024], ["soon", "no", "yes", "no"]])
def test_column_without_calendar_times_is_no_publication_time(values):
    assert read_start_times(published=values) == [-np.inf] * 4


@pytest.mark.parametrize(("values", "has_note"), [([46036.5, 46037.5], True), (["2026-01-01", "2026-01-02"], False)])
def test_unread_publication_column_has_a_note(values, has_note):
    log = longplay.read_log(EVENTS, items=pl.DataFrame({"item_id": ["a", "b"], "published_time": values}))
    assert any("'published_time' does not say when" in note for note in log.summary()["notes"]) == has_note


def test_available_from_takes_precedence():
    start_times = read_start_times(published_time=["2026-01-01"] * 4, available_from=["2026-01-02"] * 4)
    assert start_times == [get_timestamp(2)] * 4


def test_later_items_file_gives_a_new_item_its_publication_time():
    later_events = EVENTS.with_columns(timestamp=pl.lit("2026-01-07"))
    new_items = pl.DataFrame({"item_id": ["z"], "published_time": ["2026-01-08"]})
    log = merge_new_data(longplay.read_log(EVENTS), later_events, items=new_items).log
    assert log.availability_windows[log.items.encode(list("az")), 0].tolist() == [-np.inf, get_timestamp(8)]
