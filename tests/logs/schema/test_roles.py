"""Assigning roles to columns whose names are non-standard or ambiguous."""

import numpy as np
import polars as pl
import pytest
from sample_logs import START_TIME, decode_item_rewards, join_notes, parse_frame

from longplay.errors import InputError
from longplay.logs.reader import read_log


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("endTime,trackName; 2026-02-25 06:13,a", {"item": "trackName", "time": "endTime"}),
        ("Profile Name,Title; ann,a", {"user": "Profile Name", "item": "Title"}),
        ("Name,Year; a,1990", {"item": "Name"}),
        ("title,spotify_track_uri; a,b", {"item": "spotify_track_uri"}),
        ("user,thread_id,event_id; u,a,1", {"user": "user", "item": "thread_id"}),
        (
            "item,release_date,load_time,last_seen_dt; a,2001-01-01,35,2026-01-01",
            {"item": "item", "time": "last_seen_dt"},
        ),
        ("item,date_read,date_added; a,,2026-01-01; b,2026-01-02,2026-01-01", {"item": "item", "time": "date_added"}),
        ("item,rec_action; a,liked; b,hid_it", {"item": "item", "event": "rec_action"}),
        ("item,type; a,idle; b,idle; c,purchase", {"item": "item", "event": "type"}),
        ("item,type; a,book; a,book; b,watch; b,watch", {"item": "item"}),
        ("item,avg_rating,given_stars; a,3,5", {"item": "item", "reward": "given_stars"}),
        ("sku,product_name; ,a; ,b; s,c", {"item": "product_name"}),
        ("isbn,title; ,a; ,b; 1,c", {"item": "title"}),
        ("variant_sku,product_title; ,a; ,b; s,c", {"item": "product_title"}),
        ("event,sku,title; page,,a; page,,b; buy,s,d", {"item": "sku", "event": "event"}),
        ("item,Play Date,Play Time; a,2026-01-01,09:30", {"item": "item", "date": "Play Date", "time": "Play Time"}),
        ("clicked_item,recommended_items; a,a|b", {"item": "clicked_item", "shown": "recommended_items"}),
        ("item,weight; a,0; a,0; b,2; b,2", {"item": "item"}),
        ("item,transaction_id; a,(not set); b,(not set); b,t1", {"item": "item"}),
    ],
)
def test_roles_are_inferred_from_names_and_values(tmp_path, text, expected):
    path = tmp_path / "log.csv"
    parse_frame(text).write_csv(path)
    assert read_log(path).columns == expected


@pytest.mark.parametrize("text", ["user,shop_id,dish_id; u,1,2", "name; click; click; click; click; view"])
def test_uninferable_item_column_is_an_error(text):
    with pytest.raises(InputError, match="--column item=NAME"):
        read_log(parse_frame(text))


@pytest.mark.parametrize(
    ("text", "expected_note"),
    [
        ("item,event; a,impression; b,impresion; c,click", "look misspelt, are left out: 'impresion'"),
        ("item,event; a,view; b,zapped", "unknown meaning count as positives: 'zapped'"),
        ("item,weight; a,3; b,900", "look like outcomes: 'weight'"),
        ("item_id:token,item_id_list:token_seq; 3,1 2", "earlier items are not read: 'item_id_list:token_seq'"),
        ("item,colour; a,red", "not read: 'colour'"),
        ("title; a", "'title' is taken for the item"),
        ("item" + "; a" * 10, "Every event has the same item"),
        ("item,time; a,1970-01-01; b,2026-01-01; c,2026-01-02", "dated before 1974"),
    ],
)
def test_assumptions_and_unread_columns_are_reported_in_notes(text, expected_note):
    log = read_log(parse_frame(text))
    assert expected_note in join_notes(log)


@pytest.mark.parametrize(
    ("columns", "role", "expected"),
    [
        ({"item": range(60), "ts": START_TIME + 61 * np.arange(60), "datetime": "2023-11-14"}, "time", "ts"),
        ({"item": range(60), "timestamp": START_TIME, "time": 35}, "time", "timestamp"),
        ({"item_id": range(60), "product_id": [1, 2] * 30}, "item", "product_id"),
        ({"item": ["pen", "ink"] * 30, "item_id": [1, 2] * 30}, "item", "item_id"),
        ({"item": range(60), "user_id": None, "user_pseudo_id": "x"}, "user", "user_pseudo_id"),
        ({"Item #": [1, 2] * 30, "SKU": range(60)}, "item", "SKU"),
        ({"item": range(60), "time": 35, "created_at": "2026-01-01 10:00"}, "time", "created_at"),
        (
            {
                "user": [1, 2] * 30,
                "item": range(60),
                "created_at": START_TIME,
                "event_date": START_TIME + np.arange(60),
            },
            "time",
            "event_date",
        ),
    ],
)
def test_two_candidate_columns_are_disambiguated_by_their_values(columns, role, expected):
    assert read_log(pl.DataFrame(columns)).columns[role] == expected


@pytest.mark.parametrize(
    ("columns", "role"),
    [
        ({"item_id": [1, 2, 3] * 20, "product_id": [1, 2] * 30}, "item"),
        ({"item": range(60), "timestamp": START_TIME, "time": START_TIME + 10**6}, "time"),
        ({"item": [1, 2] * 30, "sku": [f"s{index % 20}" for index in range(60)]}, "item"),
    ],
)
def test_two_plausible_columns_for_a_role_are_an_error(columns, role):
    with pytest.raises(InputError, match=f"could each be the {role}. Choose with --column {role}="):
        read_log(pl.DataFrame(columns))


def test_explicit_event_column_resolves_an_ambiguity():
    frame = parse_frame("item,event,event_type; a,view,skip; b,buy,play")
    log = read_log(frame, columns={"event": "event_type"})
    assert decode_item_rewards(log) == [("a", 0), ("b", 1)]


@pytest.mark.parametrize(
    ("column_name", "values"), [("subscriber", [0, 1]), ("member", ["yes", "no"]), ("player", ["a", "b"])]
)
def test_flag_or_platform_column_is_not_inferred_as_the_user(column_name, values):
    frame = pl.DataFrame({"session_id": range(60), "item_id": range(60), column_name: values * 30})
    assert read_log(frame).ingestion_stats.user_count == 60


def test_time_column_is_not_inferred_if_it_would_drop_rows():
    dates = [None, *(f"2026-01-{day:02}" for day in range(2, 21))]
    log = read_log(pl.DataFrame({"item_id": range(20), "date_read": dates, "_loaded_at": "2026-02-01"}))
    assert not log.has_timestamps
    assert log.events.row_count == 20
