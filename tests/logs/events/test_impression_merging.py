"""Merging responses into their impressions, and returns into their purchases."""

import numpy as np
import polars as pl
import pytest
from sample_logs import START_TIME, decode_events, parse_frame, parse_timed_frame

from longplay.logs.incremental.reader import read_new_events
from longplay.logs.reader import read_log


def test_click_is_merged_into_the_preceding_impression():
    frame = parse_timed_frame(
        "user,item,time,event; u,a,0,click; u,a,0,impression; u,b,0,impression; u,c,0,impression; u,a,9,click; "
        "u,a,20,purchase; u,c,9000,click; v,b,5,click"
    )
    log = read_log(frame)
    assert decode_events(log) == [("u", "a", 1), ("u", "b", 0), ("u", "c", 0), ("u", "c", 1), ("v", "b", 1)]
    assert log.ingestion_stats.dropped_counts == {"response, merged into its impression": 3}

    weighted_log = read_log(frame, rewards={"click": 1, "purchase": 5})
    assert decode_events(weighted_log)[0] == ("u", "a", 6)

    new_frame = parse_timed_frame("user,item,time,event; v,a,10000,impression; v,a,10004,click")
    new_events = read_new_events(log, new_frame).events
    assert decode_events(log, new_events) == [("v", "a", 1)]


@pytest.mark.parametrize(("column", "shown_value", "click_value"), [("event", "view", "click"), ("click", 0, 1)])
def test_rows_are_impressions_if_clicks_on_the_same_item_follow(column, shown_value, click_value):
    def read_log_with_clicks(clicked_item):
        shown_rows = [(user, item, START_TIME + item, shown_value) for user in range(6) for item in range(4)]
        click_rows = [(user, clicked_item, START_TIME + 9, click_value) for user in range(6)]
        return read_log(pl.DataFrame(shown_rows + click_rows, ["user", "item", "time", column], orient="row"))

    merged_log = read_log_with_clicks(clicked_item=2)
    assert merged_log.events.reward.tolist() == [0, 0, 1, 0] * 6
    assert merged_log.summary()["rows"] == "shown"

    unmerged_log = read_log_with_clicks(clicked_item=7)
    assert unmerged_log.events.row_count == 30


@pytest.mark.parametrize(("column", "values"), [("event", ["view", "click"]), ("reward", [0, 0, 1])])
@pytest.mark.parametrize("item_count", [5, 40])
def test_randomly_repeated_items_are_not_merged(column, values, item_count):
    row_count = 1500
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "user": rng.integers(5, size=row_count),
            "item": rng.integers(item_count, size=row_count),
            "time": START_TIME + np.arange(row_count),
            column: rng.choice(values, row_count),
        }
    )
    assert read_log(frame).events.row_count == row_count


def test_invoice_log_with_returns_guests_and_incomplete_rows():
    frame = parse_timed_frame(
        "InvoiceNo,StockCode,Quantity,time,CustomerID; 1,a,2,0,u; 1,b,12,0,u; C2,a,-2,9000,u; C2,b,-1,9000,u; "
        "C3,c,-1,9500,u; 4,a,1,5,; 5,,1,5,u; 6,a,1,,u"
    )
    log = read_log(frame)
    assert decode_events(log) == [("u", "a", 0), ("u", "b", 1), ("u", "c", 0), ("visit:4", "a", 1)]
    assert log.ingestion_stats.dropped_counts == {"no item": 1, "no time": 1, "return, set against its purchase": 2}


def test_refund_event_cancels_its_purchase():
    log = read_log(parse_frame("user,item,event; u,a,purchase; u,b,purchase; u,a,refund"))
    assert decode_events(log) == [("u", "a", 0), ("u", "b", 1)]
