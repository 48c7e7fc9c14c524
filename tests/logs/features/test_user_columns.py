"""Attributes and click histories on the rows of an event log, or in a file beside it."""

from datetime import datetime

import numpy as np
import polars as pl

import longplay
from longplay.logs.incremental.catalogue_growth import merge_new_data

EVENTS = pl.DataFrame(
    {
        "user_id": ["a", "a", "b", "b", "c", "c"],
        "item_id": ["1", "2", "1", "3", "2", "3"],
        "timestamp": [datetime(2026, 1, day) for day in (5, 6, 5, 7, 8, 9)],
        "reward": [1, 0, 0, 1, 1, 0],
    }
)


def get_history(log, user_id):
    history = log.user_histories[log.users.encode_one(user_id)]
    return log.items.decode(history[history > 0]).to_list()


def test_column_that_is_constant_for_each_user_is_an_attribute():
    events = EVENTS.with_columns(Gender=pl.Series(list("ffffmm")), premium=pl.Series([0, 1, 0, 1, 1, 0]))
    log = longplay.read_log(events)
    assert log.summary()["features"]["user"] == ["Gender"]
    a_code, b_code, c_code = log.user_codes[log.users.encode(["a", "b", "c"]), 0]
    assert a_code == b_code != c_code

    later_events = events.head(1).with_columns(user_id=pl.lit("0 new"), timestamp=datetime(2026, 1, 10))
    merged_log = merge_new_data(log, later_events).log
    assert merged_log.user_codes[merged_log.users.encode(["0 new", "a", "c"]), 0].tolist() == [a_code, a_code, c_code]


def test_context_column_is_not_an_attribute():
    log = longplay.read_log(EVENTS.with_columns(country=pl.Series(list("ffffmm"))), columns={"context": "country"})
    assert log.summary()["features"]["user"] == []


def test_history_on_the_rows_is_read_from_the_first_row_of_each_user():
    histories = pl.Series(["2 unknown 3", "2 3 1", None, "1 2", "1", "1 2"])
    log = longplay.read_log(EVENTS.with_columns(history=histories).reverse())
    assert [get_history(log, user_id) for user_id in "abc"] == [["3", "2"], [], ["1"]]

    later_events = EVENTS.head(1).with_columns(user_id=pl.lit("0 new"), timestamp=datetime(2026, 1, 10))
    merged_log = merge_new_data(log, later_events).log
    assert [get_history(merged_log, user_id) for user_id in ("0 new", "a")] == [[], ["3", "2"]]


def test_history_file_adds_no_events_and_omits_the_clicks_during_the_log(tmp_path):
    EVENTS.write_parquet(tmp_path / "impressions.parquet")
    click_times = [[datetime(2026, 1, day) for day in days] for days in ((2, 1, 5), (1,))]
    histories = {"user_id": ["a", "other"], "history": [["2", "3", "1"], ["1"]], "history_times": click_times}
    pl.DataFrame(histories).write_parquet(tmp_path / "history.parquet")
    log = longplay.read_log(tmp_path)
    np.testing.assert_equal(log.events, longplay.read_log(EVENTS).events)
    assert log.summary()["dropped"] == {}
    assert get_history(log, "a") == ["2", "3"]


def test_event_file_keeps_its_events_if_only_it_has_a_history_column(tmp_path):
    EVENTS.head(2).write_parquet(tmp_path / "first.parquet")
    EVENTS.tail(4).with_columns(history=pl.Series([["2"]] * 4)).write_parquet(tmp_path / "second.parquet")
    log = longplay.read_log(tmp_path)
    np.testing.assert_equal(log.events, longplay.read_log(EVENTS).events)
    assert get_history(log, "b") == ["2"]


def test_ebnerd_directory_is_one_log(shared_data):
    log = longplay.read_log(shared_data / "ebnerd/train", items=shared_data / "ebnerd/articles.parquet")
    summary = log.summary()
    assert summary["kept"] == 278_139
    assert "is_subscriber" in summary["features"]["user"]
    assert "published_time" not in summary["features"]["item"]
    assert np.count_nonzero(log.user_histories[:, 0]) > 1500
    assert (log.availability_windows[log.events.item, 0] <= log.events.time).all()
