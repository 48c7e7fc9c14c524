"""Dropping bots, and counting every dropped row."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_logs import START_TIME, decode_events

from longplay.logs.reader import read_log


def test_bots_are_dropped_and_heavy_users_are_kept():
    rng = np.random.default_rng(0)
    intervals_by_user = {f"user {index}": rng.exponential(40, 30 + index) for index in range(60)}
    intervals_by_user["heavy user"] = rng.exponential(40, 600)
    intervals_by_user["fast bot"] = np.full(300, 0.5)
    intervals_by_user["continuous bot"] = rng.exponential(100, 5000)
    frame = pl.concat(
        pl.DataFrame({"user": user, "item": 1, "time": START_TIME + intervals.cumsum()})
        for user, intervals in intervals_by_user.items()
    )
    user_agent = pl.when(user="user 0").then(pl.lit("Googlebot/2.1")).otherwise(pl.lit("Firefox"))
    frame = frame.with_columns(user_agent=user_agent)

    assert read_log(frame).ingestion_stats.dropped_counts == {"bot": 5330}
    assert read_log(frame, settings={"bots": "keep"}).ingestion_stats.dropped_counts == {}


@pytest.mark.parametrize("time_columns", [{}, {"time": range(1100)}])
def test_heavy_user_is_not_a_bot_without_calendar_times(time_columns):
    frame = pl.DataFrame({"user": [0] * 1000 + list(range(1, 101)), "item": range(1100), **time_columns})
    assert read_log(frame).ingestion_stats.dropped_counts == {}


ROW_SCHEMA = {"user": str, "visit": str, "item": str, "time": int, "event": str}
ROW_STRATEGY = st.tuples(
    st.sampled_from(["u", "v", None, "NULL"]),
    st.sampled_from(["s", "t", None]),
    st.sampled_from(["a", "b", None]),
    st.sampled_from([START_TIME, START_TIME + 5, START_TIME + 9000, None]),
    st.sampled_from(["impression", "click", "purchase", "refund", None]),
)


@given(st.lists(ROW_STRATEGY, max_size=25), st.randoms(use_true_random=False))
def test_every_row_is_kept_or_counted_in_any_order(rows, random):
    rows = [("u", "s", "a", START_TIME, "impression"), *rows]
    shuffled_rows = random.sample(rows, len(rows))
    log = read_log(pl.DataFrame(rows, ROW_SCHEMA, orient="row"))
    shuffled_log = read_log(pl.DataFrame(shuffled_rows, ROW_SCHEMA, orient="row"))

    dropped_counts = log.ingestion_stats.dropped_counts
    assert log.events.row_count + sum(dropped_counts.values()) == len(rows)
    assert sorted(decode_events(shuffled_log)) == sorted(decode_events(log))
    assert shuffled_log.ingestion_stats.dropped_counts == dropped_counts
