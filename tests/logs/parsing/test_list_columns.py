"""Cells that contain lists of chosen or shown items."""

import json

import polars as pl
import pytest
from sample_logs import START_TIME, decode_events, decode_item_rewards, parse_frame, parse_timed_frame

from longplay.logs.incremental.reader import read_new_events
from longplay.logs.reader import read_log


@pytest.mark.parametrize(
    "source",
    [
        parse_timed_frame("user,time,item,shown; u,0,b,a|b|c; u,60,,c|d; u,99,e,"),
        parse_timed_frame("user,time,impressions; u,0,a-0 b-1 c-0; u,60,c-0 d-0; u,99,e-1"),
        parse_timed_frame("user,time; u,0; u,60; u,99").with_columns(
            item_ids=pl.Series([["b"], [], ["e"]]), inview=pl.Series([list("abc"), list("cd"), ["e"]])
        ),
    ],
)
def test_lists_of_shown_items_become_pages(source):
    log = read_log(source)
    assert decode_item_rewards(log) == [("a", 0), ("b", 1), ("c", 0), ("c", 0), ("d", 0), ("e", 1)]
    assert log.events.is_same_page.tolist() == [0, 1, 1, 0, 1, 0]
    assert log.impressions.position.tolist() == [0, 1, 2, 0, 1, 0]

    new_events = read_new_events(log, source.with_columns(pl.col("time") + 9000)).events
    assert decode_events(log, new_events) == decode_events(log)


def test_explicit_shown_column_gives_the_positions():
    log = read_log(parse_timed_frame("item,time,position,row; b,0,2,a|b|c"), columns={"shown": "row"})
    assert decode_item_rewards(log) == [("a", 0), ("b", 1), ("c", 0)]
    assert log.impressions.position.tolist() == [0, 1, 2]


@pytest.mark.parametrize("impression_count", ["12", '"1,204"'])
def test_impression_count_is_not_a_list(impression_count):
    log = read_log(parse_frame(f"item,impressions; a,{impression_count}"))
    assert "shown" not in log.columns


@pytest.mark.parametrize(
    "cell",
    [
        "101|102",
        "{101,102}",
        '[{"item_id": "101", "price": 9.5}, {"item_id": 102}]',
        [{"item_id": 101}, {"item_id": 102}],
    ],
)
def test_item_list_becomes_one_event_per_item(cell):
    log = read_log(pl.DataFrame({"user": "u", "items": [cell]}))
    assert decode_events(log) == [("u", "101", 1), ("u", "102", 1)]


def build_tracker_rows(timestamp):
    products = [{"sku": item.upper(), "product_id": item} for item in "abc"]
    return [
        {"event": "Product List Viewed", "ts": timestamp, "properties": {"products": products}},
        {"event": "Product Clicked", "ts": timestamp + 5, "properties": {"product_id": "b", "position": 2}},
        {"event": "Order Completed", "ts": timestamp + 9, "properties": {"products": products[1:2]}},
    ]


def build_ranking_rows(timestamp):
    return [
        {"event": "ranking", "id": f"r{timestamp}", "ts": timestamp, "items": [{"id": item} for item in "abc"]},
        {
            "event": "interaction",
            "id": "e",
            "ranking": f"r{timestamp}",
            "ts": timestamp + 5,
            "type": "click",
            "item": "b",
        },
        {"event": "item", "id": "m", "ts": timestamp + 6, "item": "z"},
    ]


@pytest.mark.parametrize(
    ("build_rows", "columns"),
    [
        (build_tracker_rows, {}),
        (build_tracker_rows, {"item": "properties.products"}),
        (build_ranking_rows, {}),
        (build_ranking_rows, {"shown": "items"}),
    ],
)
def test_item_column_and_item_list_column_are_combined(tmp_path, build_rows, columns):
    for file_name, timestamp in (("initial", START_TIME), ("new", START_TIME + 9000)):
        lines = map(json.dumps, build_rows(timestamp))
        (tmp_path / file_name).write_text("\n".join(lines))
    log = read_log(tmp_path / "initial", columns=columns)
    new_events = read_new_events(log, tmp_path / "new").events

    for events in (log.events, new_events):
        assert decode_item_rewards(log, events) == [("a", 0), ("b", 1), ("c", 0)]
        assert events.context[:, -1].tolist() == [1, 2, 3]
