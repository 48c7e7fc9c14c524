"""Any split of a log into files, with any overlap, gives the events of one full read."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longplay import InputError, read_log
from longplay.logs.incremental.catalogue_growth import merge_new_data
from longplay.logs.incremental.reader import read_new_events
from longplay.model.storage.codec import decode, encode

START_TIME = 1_767_225_600
GAP_SECONDS = st.sampled_from((1, 7, 7, 600, 5000, 90_000))
TYPED_ROWS = pl.DataFrame(
    [
        ("u", "a", START_TIME, "impression"),
        ("u", "a", START_TIME + 5, "click"),
        ("u", "b", START_TIME + 10, "impression"),
        ("u", "b", START_TIME + 12, "purchase"),
        ("u", "c", START_TIME + 20, "impression"),
        ("u", "c", START_TIME + 25, "click"),
        ("u", "b", START_TIME + 90_000, "refund"),
    ],
    ["user_id", "item_id", "timestamp", "event"],
    orient="row",
)


def list_events(log):
    events = log.events
    columns = {
        "user": log.users.decode(events.user),
        "item": log.items.decode(events.item),
        "reward": events.reward,
        "time": events.time,
        "is_visit_start": events.is_visit_start,
        "is_same_page": events.is_same_page,
    }
    if log.impressions:
        columns["is_request_start"] = log.impressions.is_request_start
        columns["position"] = log.impressions.position
    return pl.DataFrame(columns).rows()


def serialize_and_restore(log):
    arrays = {}
    structure = encode(log, arrays)
    return decode(structure, arrays)


def draw_rows(data, **extra_strategies):
    strategies = {"user_id": st.sampled_from("uv"), "item_id": st.sampled_from("abc"), "timestamp": GAP_SECONDS}
    records = data.draw(st.lists(st.fixed_dictionaries(strategies | extra_strategies), min_size=3, max_size=14))
    rows = pl.DataFrame(records, infer_schema_length=None)
    return rows.with_columns(pl.col("timestamp").cum_sum() + START_TIME)


def read_incrementally(data, rows, min_split_index=1, **arguments):
    """Reads `rows` as two to four files, whose boundaries and overlaps are drawn from `data`."""
    split_indices = sorted(data.draw(st.sets(st.integers(min_split_index, len(rows) - 1), min_size=1, max_size=3)))
    end_indices = [*split_indices[1:], len(rows)]
    log = read_log(rows[: split_indices[0]], **arguments)
    start_index = 0
    for split_index, end_index in zip(split_indices, end_indices, strict=True):
        start_index = data.draw(st.integers(start_index, split_index))
        log = merge_new_data(serialize_and_restore(log), rows[start_index:end_index]).log
    return log


def build_server_export(records):
    rows = pl.DataFrame(records, ["item_id", "timestamp", "reward", "request_id"], orient="row")
    return rows.with_columns(
        pl.col("timestamp") + START_TIME, user_id=pl.lit("u"), propensity_kind=pl.lit("conditional")
    )


@given(st.data())
def test_responses_and_refunds_are_merged_into_rows_of_earlier_files(data):
    event_types = st.sampled_from(("impression", "impression", "click", "purchase", "refund"))
    label_strategies = {"session_id": st.sampled_from("xy"), "request_id": st.sampled_from("pq")}
    label_columns = data.draw(st.sets(st.sampled_from(sorted(label_strategies))))
    rows = draw_rows(data, event=event_types, **{name: label_strategies[name] for name in label_columns})
    log = read_incrementally(data, rows)
    assert list_events(log) == list_events(read_log(rows))


@given(st.data())
def test_weighted_responses_count_once_for_each_type(data):
    drawn_rows = draw_rows(data, event=st.sampled_from(("impression", "click", "like")))
    first_rows = pl.DataFrame({"user_id": "w", "item_id": "a", "timestamp": START_TIME, "event": ["click", "like"]})
    rows = pl.concat([first_rows, drawn_rows], how="diagonal_relaxed")
    weights = {"click": 1, "like": 3}
    log = read_incrementally(data, rows, min_split_index=2, rewards=weights)
    assert list_events(log) == list_events(read_log(rows, rewards=weights))


@given(st.data())
def test_a_partial_return_does_not_cancel_its_purchase(data):
    rows = draw_rows(data, quantity=st.sampled_from((1, 3, -1, -2)))
    log = read_incrementally(data, rows)
    assert list_events(log) == list_events(read_log(rows))


@given(st.data())
def test_a_page_that_spans_two_files_is_one_page(data):
    rows = draw_rows(data, reward=st.integers(0, 1), request_id=st.sampled_from("pq"))
    settings = {"surface": "page"}
    log = read_incrementally(data, rows, settings=settings)
    assert list_events(log) == list_events(read_log(rows, settings=settings))


@given(st.data())
def test_anonymous_rows_are_assigned_to_a_login_in_another_file(data):
    fallback_column = data.draw(st.sampled_from(("anonymous_id", "session_id")))
    rows = draw_rows(data, reward=st.integers(0, 1), is_logged_in=st.booleans())
    rows = rows.with_columns(pl.format("of-{}", "user_id").alias(fallback_column))
    is_first_row = pl.int_range(pl.len()) == 0
    rows = rows.with_columns(user_id=pl.when(is_first_row | pl.col("is_logged_in")).then("user_id"))
    rows = rows.drop("is_logged_in")
    log = read_incrementally(data, rows)
    expected_log = read_log(rows)
    assert list_events(log) == list_events(expected_log)
    assert log.users == expected_log.users


@pytest.mark.parametrize("has_source_rows", [True, False])
@pytest.mark.parametrize("overlap_start", [0, 1, 5])
def test_a_late_click_and_a_late_refund_update_rewards(overlap_start, has_source_rows):
    log = read_log(TYPED_ROWS[:5])
    if not has_source_rows:  # as in format versions 1 to 4
        log = replace(log, source_rows=None)
    assert log.events.reward.tolist() == [1, 1, 0]
    log, is_new_event = merge_new_data(log, TYPED_ROWS[overlap_start:])
    assert log.events.reward.tolist() == [1, 0, 1]
    assert is_new_event.tolist() == [False, True, True]


def test_an_already_merged_click_is_not_a_new_event():
    log = read_log(TYPED_ROWS[:4])
    events = read_new_events(log, TYPED_ROWS[1:5]).events
    assert log.items.decode(events.item).to_list() == [None]
    with pytest.raises(InputError, match="trained on every event"):
        merge_new_data(log, TYPED_ROWS[1:4])


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_a_later_export_replaces_the_rows_of_an_earlier_one(has_timestamps):
    rows = pl.DataFrame(
        {"user_id": "u", "item_id": list("ba"), "reward": [0, 1], "timestamp": [START_TIME, START_TIME + 1]}
    )
    if not has_timestamps:
        rows = rows.drop("timestamp")
    first_export = build_server_export([("a", 50, 1, "r1"), ("c", 60, 0, "r2")])
    second_export = build_server_export([("a", 50, 1, "r1"), ("c", 65, 1, "r2"), ("a", 70, 0, "r3")])
    log = merge_new_data(read_log(rows), first_export).log
    log = merge_new_data(log, second_export).log
    assert "".join(log.items.decode(log.events.item)) == "baaca"
    assert log.events.reward.tolist() == [0, 1, 1, 1, 0]
    assert np.flatnonzero(log.is_appended).tolist() == [2, 3, 4]


def test_a_log_without_source_rows_counts_an_overlapping_weighted_click_once():
    log = read_log(TYPED_ROWS[:4], rewards={"click": 1, "purchase": 5})
    log = replace(log, source_rows=None)
    merged_log = merge_new_data(log, TYPED_ROWS[1:6]).log
    assert merged_log.events.reward.tolist() == [1, 5, 1]


@pytest.mark.parametrize("has_source_rows", [True, False])
def test_a_repeated_log_without_timestamps_counts_once_in_any_order(has_source_rows):
    rows = pl.DataFrame({"user_id": "u", "item_id": list("cbbade"), "quantity": [1, 1, -1, 1, 1, 1]})
    log = read_log(rows[:5])
    if not has_source_rows:
        log = replace(log, source_rows=None)
    expected_events = list_events(read_log(rows))
    for new_rows in (rows, rows.sort("item_id", maintain_order=True)):
        assert list_events(merge_new_data(log, new_rows).log) == expected_events


def test_simultaneous_requests_that_share_an_item_remain_distinct():
    rows = pl.DataFrame(
        {"item_id": list("abac"), "request_id": list("ppqq"), "timestamp": START_TIME, "reward": [0, 1, 1, 0]}
    )
    log = merge_new_data(read_log(rows[:2]), rows[2:]).log
    assert list_events(log) == list_events(read_log(rows))
