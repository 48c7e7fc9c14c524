"""The dashboard's daily statistics."""

import random
from collections import Counter
from contextlib import closing
from itertools import batched

import polars as pl
import pytest
from sqlalchemy import select
from stored_events import insert_events

from longplay.arrays import SECONDS_PER_DAY
from longplay.serving.maintenance import daily_stats
from longplay.serving.maintenance.daily_stats import (
    DailyStatsAggregator,
    build_daily_visits,
    compute_daily_stats,
    find_regular_days,
)
from longplay.serving.store.database import Database
from longplay.serving.store.feedback_log import read_feedback_rows
from longplay.serving.store.tables import counters_table

on_both_databases = pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
FIRST_DAY = 20_500  # 2026-02-16
GAP_SECONDS = 1800


@pytest.fixture
def database(db):
    with closing(Database(db, create=True)) as database:
        yield database


def update_summary(aggregator, database):
    with database.begin_read() as connection:
        latest_seq = connection.scalar(select(counters_table.c.seq))
        return aggregator.update_stats(connection, latest_seq)


def build_events(days):
    """On each of `days`, ten users make two visits of two events, and each user gets a total reward of 2."""
    events = []
    for day in days:
        for index, offset_seconds in enumerate((50_000, 50_010, 80_000, 80_010)):
            timestamp = (FIRST_DAY + day) * SECONDS_PER_DAY + offset_seconds
            events += [(f"user {user}", timestamp, index % 2) for user in range(10)]
    return events


def test_daily_stats_match_a_worked_example():
    rows = [("a", 0, 1), ("a", 10, 0), ("a", 9000, 1), ("a", 90_000, 1), ("b", 5, 0), ("b", 200_000, 3)]
    events = pl.DataFrame(rows, ["user", "time", "reward"], orient="row")
    visits = build_daily_visits(events, GAP_SECONDS)
    first_day, *later_days = compute_daily_stats(visits, GAP_SECONDS, [0, 1, 2])
    assert first_day == {"day": "1970-01-01", "users": 2, "reward_per_user": 1, "visit_length": 4 / 3, "returns": 0.5}
    assert [day["returns"] for day in later_days] == [None, None]


@on_both_databases
def test_identical_days_have_identical_stats_and_each_event_is_read_once(database, monkeypatch):
    row_counts = []

    def read_and_count_rows(*arguments):
        rows = read_feedback_rows(*arguments)
        row_counts.append(len(rows))
        return rows

    monkeypatch.setattr(daily_stats, "EVENT_CHUNK_SIZE", 170)
    monkeypatch.setattr(daily_stats, "read_feedback_rows", read_and_count_rows)
    aggregator = DailyStatsAggregator(GAP_SECONDS)
    assert update_summary(aggregator, database) == {"days": [], "outlying_events": 0}
    for days in batched(range(32), 8, strict=True):
        insert_events(database, build_events(days))
        summary = update_summary(aggregator, database)
    assert sum(row_counts) == 32 * 40
    assert len(summary["days"]) == 28
    assert summary["days"][0]["day"] == "2026-02-20"
    for day in summary["days"]:
        assert day["users"] == 10
        assert day["reward_per_user"] == 2
        assert day["visit_length"] == 2
    assert update_summary(DailyStatsAggregator(GAP_SECONDS), database) == summary


@on_both_databases
def test_outlying_timestamps_are_counted_and_change_no_statistic(database):
    received_at = (FIRST_DAY + 3) * SECONDS_PER_DAY - 60
    insert_events(database, build_events(range(3)), received_at)
    aggregator = DailyStatsAggregator(GAP_SECONDS)
    expected_days = update_summary(aggregator, database)["days"]

    insert_events(database, [("user 1", 2_900_000_000, 5), ("epoch", 0, 5), ("before 1970", -1e9, 5)], received_at)
    insert_events(database, [("months later", (FIRST_DAY + 200) * SECONDS_PER_DAY, 5)])
    assert update_summary(aggregator, database) == {"days": expected_days, "outlying_events": 4}

    insert_events(database, [("clock ahead", received_at + 7200, 2)], received_at)
    summary = update_summary(aggregator, database)
    assert [day["users"] for day in summary["days"]] == [10, 10, 11]


def test_traffic_that_resumes_after_a_pause_is_not_an_outlier():
    assert find_regular_days(Counter({0: 10**6, 50: 99})) == [0]
    assert find_regular_days(Counter({0: 10**6, 50: 100})) == [0, 50]
    assert find_regular_days(Counter({0: 10, 1: 10, 50: 5})) == [0, 1, 50]


def test_incremental_updates_equal_one_full_read_after_late_clicks_and_deletions(serve):
    server = serve("popularity")
    rng = random.Random(0)
    aggregator = DailyStatsAggregator(GAP_SECONDS)
    pending_clicks = []
    for step in range(20):
        user_id = f"user {rng.randrange(4)}"
        request_time = FIRST_DAY * SECONDS_PER_DAY + 9000 * rng.randrange(30)
        response = server.recommend(user_id, time=request_time)
        item_ids = [slot["item"] for slot in response["items"]]
        shared_fields = {"user": user_id, "time": request_time, "request": response["request"]}
        server.send_feedback(shared_fields | {"item": item_ids[4], "event": "impression"})
        pending_clicks.append(shared_fields | {"item": item_ids[rng.randrange(7)], "reward": 1})
        if step % 2:
            click = pending_clicks.pop(rng.randrange(len(pending_clicks)))
            server.send_feedback(click)
        if step % 10 == 8:
            server.request_json("DELETE", f"/users/{user_id}")
        summary = update_summary(aggregator, server.database)
        if step % 4 == 3:
            assert summary == update_summary(DailyStatsAggregator(GAP_SECONDS), server.database)
    assert len(summary["days"]) > 1
