"""New frames are parsed with the state of an existing log."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longplay.errors import InputError
from longplay.logs.incremental.catalogue_growth import merge_new_data
from longplay.logs.incremental.reader import encode_request_context, read_new_events, read_prediction_queries
from longplay.logs.reader import read_log

LOGGED_ROWS = pl.DataFrame(
    {
        "user": list("uuv"),
        "item": list("aba"),
        "time": [10, 20, 5000],
        "reward": [1, 0, 1],
        "device": ["tv", "phone", "tv"],
        "size": [1.5, 2.5, 2.5],
    }
)
CONTEXT_ROLES = {"context": ["device", "size"]}


@pytest.fixture(scope="module")
def log():
    return read_log(LOGGED_ROWS, columns=CONTEXT_ROLES)


def test_logged_rows_are_dropped_and_unknown_users_get_new_indices(log):
    new_rows = pl.DataFrame(
        {"User": list("zuuvw"), "item": list("abxba"), "timestamp": [1, 20, 30, 9000, 2], "reward": 1}
    )
    new_events = read_new_events(log, new_rows)
    events = new_events.events
    assert new_events.unknown_user_ids.to_list() == ["w", "z"]
    assert events.user.tolist() == [1, 2, 3, 4]
    assert events.item.tolist() == [0, 2, 1, 1]
    assert events.is_visit_start.tolist() == [0, 1, 1, 1]
    assert events.context.tolist() == [[2, 2]] * 4
    assert [column.dtype for column in events] == [column.dtype for column in log.events]


@pytest.mark.parametrize("first_new_row", [0, 2, 3])
def test_repeat_on_the_same_date_is_new_if_its_position_is(first_new_row):
    plays = pl.DataFrame({"user": "u", "item": list("abcaba"), "date": "2026-01-05", "position": range(1, 7)})
    log = read_log(plays[:3], settings={"surface": "feed"})
    assert read_new_events(log, plays[first_new_row:]).events.item.tolist() == [1, 2, 1]
    later_log = read_log(plays[first_new_row:], settings={"surface": "feed"})
    assert read_new_events(log, later_log).events.item.tolist() == [1, 2, 1]
    assert merge_new_data(log, plays[first_new_row:]).log.events.item.tolist() == [1, 2, 3, 1, 2, 1]


def test_rows_without_timestamps_are_new_and_get_the_request_time(log):
    new_rows = pl.DataFrame({"user": "v", "item": ["a", "a"], "reward": 1})
    assert read_new_events(log, new_rows).events.time.tolist() == [5000, 5000]
    assert read_new_events(log, new_rows, default_time=9000.0).events.is_visit_start.tolist() == [1, 0]


def test_logs_without_timestamps_match_duplicates_by_occurrence_count():
    log = read_log(pl.DataFrame({"user": "u", "item": list("aab")}))
    new_rows = pl.DataFrame({"user": "u", "item": list("abaac")})
    assert read_new_events(log, new_rows, default_time=5.0).events.time.tolist() == [0] * 5
    for source in (new_rows, read_log(new_rows)):
        events = read_new_events(log, source, new_only=True).events
        assert events.item.tolist() == [1, 0]
        assert events.is_visit_start.tolist() == [0, 0]


def test_sources_without_new_rows_give_empty_arrays(log):
    for source in (pl.DataFrame(), LOGGED_ROWS.clear(), LOGGED_ROWS, log):
        assert read_new_events(log, source).events.context.shape == (0, 2)
    assert read_prediction_queries(log, LOGGED_ROWS.clear()).context.shape == (0, 2)


@pytest.mark.parametrize("column", ["user", "item", "reward"])
def test_a_missing_required_column_is_rejected(log, column):
    with pytest.raises(InputError, match=f"no column '{column}'"):
        read_new_events(log, LOGGED_ROWS.drop(column))


def test_an_incompatible_log_is_rejected(log):
    log_without_timestamps = read_log(LOGGED_ROWS.drop("time"))
    with pytest.raises(InputError, match="with times"):
        read_new_events(log, log_without_timestamps)


def test_queries_keep_every_row_in_order(log):
    query_rows = pl.DataFrame({"user": ["v", None, "v"], "item": list("bxb"), "reward": "?", "size": [0, 9, None]})
    queries = read_prediction_queries(log, query_rows)
    assert queries.user_column.decode_rows(np.arange(3)).to_list() == ["v", None, "v"]
    assert queries.item_column.decode_rows(np.arange(3)).to_list() == list("bxb")
    assert queries.time.tolist() == [np.inf] * 3
    assert queries.context.tolist() == [[2, 1], [2, 2], [2, 0]]


def test_request_context_uses_the_logs_encoders(log):
    assert encode_request_context(log, None).tolist() == [2, 2]
    assert encode_request_context(log, {"Device": "phone", "size": "1.5"}).tolist() == [1, 1]
    assert encode_request_context(log, {"device": "watch", "size": None}).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("context", "expected_message"),
    [({"colour": 1}, "Unknown context 'colour'"), ({"size": "big"}, "'big' is not a number")],
)
def test_invalid_request_context_is_rejected(log, context, expected_message):
    with pytest.raises(InputError, match=expected_message):
        encode_request_context(log, context)


@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ms", "UTC"), pl.Duration("ms"), pl.Float32])
def test_a_source_log_is_reencoded_with_the_existing_bins(dtype):
    rows = LOGGED_ROWS.with_columns(size=pl.Series([1000, 2000, 3000]).cast(dtype))
    log = read_log(rows, columns=CONTEXT_ROLES)
    source_log = read_log(rows[2:].with_columns(time=6000), columns=CONTEXT_ROLES)
    assert read_new_events(log, source_log).events.context.tolist() == [[2, 3]]
    assert read_new_events(log, log).events.row_count == 0


BITS = st.integers(0, 1)
# The user; the increments of the time, the visit label and the request label; and the context value.
STEPS = st.tuples(st.sampled_from("uvw"), st.sampled_from([0, 0, 60, 4000]), BITS, BITS, BITS)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(STEPS, min_size=2, max_size=12),
    st.sets(st.sampled_from(["visit", "request"])),
    st.booleans(),
    st.data(),
)
def test_an_incremental_read_equals_a_full_read(steps, omitted_columns, is_page, data):
    # The first page has every context value and position, so both logs get the same encoders.
    first_page = [("first", 0, 0, 0, index % 2) for index in range(12)]
    rows = pl.DataFrame(first_page + steps, ["user", "time", "visit", "request", "size"], orient="row")
    rows = rows.with_columns(pl.col("time", "visit", "request").cum_sum())
    rows = rows.drop(omitted_columns).with_row_index("item")
    arguments = {
        "items": rows.select("item"),
        "users": rows.select("user"),
        "columns": {"context": "size"},
        "settings": {"surface": "page" if is_page else "feed"},
    }
    split_index = data.draw(st.integers(len(first_page), rows.height - 1))
    full_log = read_log(rows, **arguments)
    old_log = read_log(rows[:split_index], **arguments)
    row_indices = full_log.items.decode(full_log.events.item).cast(int).to_numpy()
    expected_events = full_log.events.take(row_indices >= split_index)
    new_rows = rows[split_index:]
    for source in (rows, new_rows, full_log, read_log(new_rows, **arguments)):
        np.testing.assert_equal(read_new_events(old_log, source).events, expected_events)
