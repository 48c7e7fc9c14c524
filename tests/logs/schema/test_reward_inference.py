"""Inferring rewards from event types, outcomes, ratings and watch times."""

import polars as pl
import pytest
from sample_logs import join_notes, parse_frame

from longplay.errors import InputError
from longplay.logs.incremental.reader import read_new_events
from longplay.logs.reader import read_log


@pytest.mark.parametrize(
    ("text", "expected_rewards"),
    [
        ("item,FeedbackType; a,read; b,dislike; c,star", [1, 0, 1]),
        ("item,event; a,view_promotion; b,select_promotion; c,block", [0, 1, 0]),
        ("item,weight; a,3; b,0; c,-1", [3, 0, -1]),
        ("item,weight; a,3; b,900", [1, 1]),
        ("item,liked; a,true; b,false", [1, 0]),
        ("item,skipped; a,True; b,False", [0, 1]),
        ("item,My Rating; a,5; b,2; c,0", [5, 0, 3.5]),
        ("item,event; a,impression; b,impresion; c,click", [0, 1]),
        ("item,event; a,impression; b,tapped_x; c,reservation", [0, 1, 1]),
        ("item,event_type; a,0; b,1; c,4", [0, 1, 1]),
        ("item,skipped; a,True; b,; c,False", [0, 1, 1]),
        ("item,type; a,report; b,article; c,show", [1, 1, 1]),
        ("item,type; a,impression; b,click", [0, 1]),
        ("item,trip_type; a,return; b,one-way; c,return", [1, 1, 1]),
        ("item,source_type; a,recommendation; b,search; c,recommendation", [1, 1, 1]),
        ("item,is_recommended; a,true; b,false", [1, 1]),
        ("item,event; a,impression; b,zapped", [0, 1]),
    ],
)
def test_inferred_outcomes_apply_to_the_log_and_to_new_events(text, expected_rewards):
    frame = parse_frame(text)
    log = read_log(frame)
    assert log.events.reward.tolist() == expected_rewards
    assert read_new_events(log, frame).events.reward.tolist() == expected_rewards


@pytest.mark.parametrize(
    ("text", "options", "expected_rewards", "expected_row_type"),
    [
        ("item,rating; a,5; b,3.5; c,4; d,1", {}, [5, 0, 4, 0], "chosen"),
        ("item,rating; a,5; b,3.5; c,4; d,1", {"columns": {"reward": "rating"}}, [5, 0, 4, 0], "chosen"),
        ("item,rating; a,5; b,3.5; c,4; d,1", {"settings": {"liked_from": 3}}, [5, 3.5, 4, 0], "chosen"),
        ("item,rating; a,5; b,3.5; c,4; d,1", {"settings": {"rows": "shown"}}, [5, 3.5, 4, 1], "shown"),
        ("item,stars; a,10; b,7; c,8", {}, [10, 0, 8], "chosen"),
        ("item,note; a,5; b,2", {"columns": {"rating": "note"}}, [5, 0], "chosen"),
        ("item,event_type,event_value; a,rating,2; b,rating,5; c,click,1", {}, [0, 1, 1], "chosen"),
        ("item,event; a,view; b,remove_from_cart; c,purchase", {}, [1, 0, 1], "chosen"),
        ("item,event; a,play; b,skip", {}, [1, 0], "shown"),
        ("item,type; a,adImpression; b,impression_click; c,cart_remove", {}, [0, 1, 0], "shown"),
        ("item,event,rating; a,Order Completed,3.2; b,product_rated,2; c,view,0", {}, [1, 0, 1], "chosen"),
        (
            "item,event,rating; a,view,; b,rating,1; c,rating,5",
            {"rewards": {"view": 1, "rating": 3}},
            [1, 0, 3],
            "chosen",
        ),
        ("item,rating; a,-1; b,1; c,9", {}, [7, 0, 9], "chosen"),
        ("item,watched_pct; a,0; b,0; c,0; d,25; e,100", {}, [0, 0, 0, 0.25, 1], "shown"),
        ("item,event,qty; a,add_to_cart,1; a,remove_from_cart,-1; a,purchase,1", {}, [1, 0, 1], "chosen"),
        ("item,qty; a,-1; a,1", {}, [0, 1], "chosen"),
        ("item,event; a,sale; a,refund; a,sale", {"rewards": {"sale": 5}}, [0, 5], "chosen"),
        ("item,watch_time,duration; a,30,60; b,0,10; c,900,10", {}, [0.5, 0, 2], "shown"),
        ("item,ms_played,length_s; a,30000,60; b,0,10", {}, [0.5, 0], "shown"),
        (
            "item,watch_time; a,30; b,0",
            {"items": pl.DataFrame({"item": ["a", "b"], "duration": 120})},
            [0.25, 0],
            "shown",
        ),
        ("item,percent_watched; a,50; b,0; c,100", {}, [0.5, 0, 1], "shown"),
        ("item,clicked; a,1; b,NULL; c,", {}, [1, 0, 0], "shown"),
        ("item,clicked; a,1; b,NA; c,0", {}, [1, 0], "shown"),
    ],
)
def test_rewards_and_row_type_are_inferred(text, options, expected_rewards, expected_row_type):
    frame = parse_frame(text)
    log = read_log(frame, **options)
    assert log.events.reward.tolist() == expected_rewards
    assert log.summary()["rows"] == expected_row_type
    assert read_new_events(log, frame).events.reward.tolist() == expected_rewards


@pytest.mark.parametrize(
    ("column", "expected_row_type"), [("plays", "chosen"), ("revenue", "chosen"), ("dwell", "shown")]
)
def test_amounts_are_implicit_feedback_and_other_values_get_a_median_threshold(column, expected_row_type):
    log = read_log(pl.DataFrame({"item": range(41), column: range(1, 42)}), rewards={column: 1})
    assert log.summary()["rows"] == expected_row_type
    has_threshold_note = "Rewards of 21 or less count as skips" in join_notes(log)
    assert has_threshold_note == (expected_row_type == "shown")


def test_average_item_rating_is_not_a_reward():
    log = read_log(pl.DataFrame({"user": range(40), "item": [1, 2] * 20, "rating": [2.7, 4.4] * 20}))
    assert log.events.reward.all()


def test_watch_time_and_duration_in_different_units_are_rejected():
    with pytest.raises(InputError, match=r"one unit.*--column reward=watch_time"):
        read_log(parse_frame("item,watch_time,duration; a,30000,60"))
