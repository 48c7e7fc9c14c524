"""`read_log`: column roles, rewards, event order, visits and pages."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longplay.arrays import FeatureField
from longplay.errors import InputError
from longplay.logs.reader import read_log

PAGE_SETTINGS = {"surface": "page"}


def build_frame(**columns):
    return pl.DataFrame(columns)


def join_item_ids(log):
    return "".join(log.items.decode(log.events.item))


def test_standard_names_get_roles_and_unused_outcomes_are_reported():
    log = read_log(build_frame(userId=["secret"], movieId=[1], likes=[2.0], timestamp=[5], date=["x"]))
    assert log.columns == {"user": "userId", "item": "movieId", "time": "timestamp"}
    assert log.events.reward.tolist() == [1]
    summary_json = json.dumps(log.summary(), allow_nan=False)
    assert "outcomes: 'likes'" in summary_json
    assert "secret" not in summary_json


def test_kuairand_preset_assigns_roles_that_the_caller_can_override():
    frame = build_frame(user_id=[1, 1], video_id=[2, 3], time_ms=[1, 2], is_click=[0, 1], is_like=[1, 0], tab=[0, 1])
    expected_roles = {"user": "user_id", "item": "video_id", "time": "time_ms", "reward": "is_click"}
    assert read_log(frame.drop("tab", "is_like")).columns == expected_roles
    like_log = read_log(frame, columns={"reward": "is_like"})
    assert like_log.columns == expected_roles | {"reward": "is_like", "context": ("tab",)}
    assert read_log(frame, columns={"context": []}).columns == expected_roles


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({}, "'click', 'clicked' could each be the reward.*--column reward="),
        ({"columns": {"colour": "x"}}, "Unknown column role 'colour'"),
        ({"columns": {"user": "who"}}, "no column 'who' for --column user"),
        ({"columns": {"user": ["a", "b"]}}, "takes one column"),
        ({"columns": {"tags": "genre"}}, "--items"),
        ({"rewards": {"buy": 1}}, "--reward buy names no column or event type"),
        ({"rewards": {"click": "nan"}}, "weight of 'click'"),
        ({"settings": PAGE_SETTINGS}, "--column request="),
        ({"settings": {"colour": 1}}, "Unknown setting"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_log(build_frame(item=[1], click=[1], clicked=[0]), **arguments)


@pytest.mark.parametrize(
    ("weights", "expected_rewards"),
    [
        (None, [0, 1, 1, 0]),
        ({"add to cart": 3, "skip": -1}, [0, 0, 3, -1]),
        ({"click": 1, "spent": 0.5}, [0, 1, 2, 0]),
    ],
)
def test_event_types_determine_rewards(weights, expected_rewards):
    frame = build_frame(item=list("abcd"), event=["Impression", "click", "add_to_cart", "skip"], spent=[0, 0, 4, 0])
    assert read_log(frame, rewards=weights).events.reward.tolist() == expected_rewards


def test_numeric_event_types_keep_their_sign():
    frame = build_frame(item=list("abc"), event=["-1", "0.0", "1"])
    assert read_log(frame, rewards={"1": 2}).events.reward.tolist() == [0, 0, 2]


def test_weights_add_to_an_explicit_reward_and_replace_an_inferred_one():
    frame = build_frame(item=[1], click=[1], like=[1])
    assert read_log(frame, rewards={"like": 2}).events.reward.tolist() == [2]
    assert read_log(frame, columns={"reward": "click"}, rewards={"like": 2}).events.reward.tolist() == [3]


def test_missing_user_column_falls_back_to_visits_or_one_anonymous_user():
    assert read_log(build_frame(item=[1, 2], session_id=[8, 9])).users.names.to_list() == ["8", "9"]
    assert read_log(build_frame(item=[1, 2])).users.names.to_list() == ["anonymous"]


def test_duplicates_are_dropped_only_with_timestamps():
    frame = build_frame(item=list("aaaa"), time=[1, 1, 1, 2], reward=[1, 1, 0, 1], unused=[1, 2, 3, 4])
    summary = read_log(frame).summary()
    assert summary["events"] == 4
    assert summary["kept"] == 3
    assert summary["dropped"] == {"duplicate": 1}
    assert read_log(frame.drop("time")).events.row_count == 4


def test_visits_start_by_idle_time_by_user_or_by_visit_column():
    frame = build_frame(user=list("uuuuv"), item=list("abcde"), time=[0, 1800, 3601, 3602, 3603])
    assert read_log(frame).events.is_visit_start.tolist() == [1, 0, 1, 0, 1]
    assert read_log(frame.drop("time")).events.is_visit_start.tolist() == [1, 0, 0, 0, 1]
    labelled_frame = frame.with_columns(visit=pl.Series([1, 1, 1, 2, 2]))
    assert read_log(labelled_frame).events.is_visit_start.tolist() == [1, 0, 0, 1, 1]


def test_pages_are_ordered_by_position_within_a_request():
    frame = build_frame(item=list("bdac"), time=5, request=list("yxyx"), position=[2, 2, 1, 1])
    for source in (frame, frame.drop("time")):
        log = read_log(source, settings=PAGE_SETTINGS)
        assert join_item_ids(log) == "abcd"
        assert log.events.is_same_page.tolist() == [0, 1, 0, 1]
        assert log.events.context.tolist() == [[1], [2], [1], [2]]
        assert log.context_fields == (FeatureField(3, True),)
        assert log.default_context.tolist() == [1]
    assert not read_log(frame).events.is_same_page.any()
    assert join_item_ids(read_log(frame.drop("time", "request"))) == "bdac"
    single_page_log = read_log(frame.select("item", "time"), settings=PAGE_SETTINGS)
    assert single_page_log.events.context[:, 0].tolist() == [1, 2, 3, 4]


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    st.lists(
        st.tuples(st.integers(0, 11), st.integers(0, 11), st.integers(0, 11)), min_size=1, unique_by=lambda row: row[2]
    ),
    st.randoms(),
)
def test_row_order_and_duplicates_have_no_effect_with_timestamps(rows, rng):
    def read_rows(source_rows):
        frame = pl.DataFrame(source_rows, ["user", "item", "time"], orient="row")
        return read_log(frame, settings={"visit_gap_minutes": 0.03})

    expected_log = read_rows(rows)
    duplicated_rows = rows + rows
    shuffled_log = read_rows(rng.sample(duplicated_rows, len(duplicated_rows)))
    np.testing.assert_equal(shuffled_log.events, expected_log.events)
    assert shuffled_log.users == expected_log.users
    assert shuffled_log.items == expected_log.items


def test_summary_of_the_kuairand_files(shared_data):
    data_directory = shared_data / "kuairand"
    log_path = data_directory / "log_standard_4_25_to_5_08_pure.csv.gz"
    summary = read_log(log_path, items=data_directory / "video_features_basic_pure.csv").summary()
    assert summary["events"] == 228_329
    assert summary["users"] == 25_156
    assert summary["items"] == 6_361
    assert summary["features"]["context"] == ["tab", "duration_ms"]
    assert summary["time"]["end"].startswith("2022-05-08")
