"""The dashboard's daily statistics, from every event of the latest days. Each update reads only what has changed."""

import math
from collections import Counter
from itertools import batched
from typing import Any

import polars as pl
from sqlalchemy import Connection, Integer, case, cast, exists, func, select

from longplay.arrays import SECONDS_PER_DAY
from longplay.logs.events.outliers import MAX_FUTURE_SECONDS
from longplay.serving.store.events import get_deletions_since
from longplay.serving.store.feedback_log import FeedbackRow, read_feedback_rows
from longplay.serving.store.tables import events_table

WINDOW_DAYS = 28
MAX_GAP_DAYS = 3  # days with events that are further apart belong to separate periods
MAX_OUTLIER_EVENTS = 100  # a period with this many events is never an outlier
EVENT_CHUNK_SIZE = 20_000
USER_CHUNK_SIZE = 200
_EVENT_SCHEMA = {"user": pl.Int64, "time": pl.Float64, "reward": pl.Float64}


def find_regular_days(event_counts: Counter[int]) -> list[int]:
    """Returns the days, in order, except those of isolated periods with less than half a typical day's events.

    Args:
        event_counts: The number of events on each day that has any. Days count from 1970.
    """
    periods: list[list[int]] = []
    for day in sorted(event_counts):
        if not periods or day - periods[-1][-1] > MAX_GAP_DAYS:
            periods.append([])
        periods[-1].append(day)
    period_totals = [sum(event_counts[day] for day in period) for period in periods]
    largest_total, day_count = max(zip(period_totals, map(len, periods), strict=True), default=(0, 1))
    min_events = min(largest_total / day_count / 2, MAX_OUTLIER_EVENTS)
    regular_days = []
    for period, period_total in zip(periods, period_totals, strict=True):
        if period_total >= min_events:
            regular_days += period
    return regular_days


def _mark_visit_starts(gap_seconds: float) -> pl.Expr:
    """Marks the rows that follow over `gap_seconds` of idle time, in a frame sorted by user and start."""
    previous_end = pl.col("end").cum_max().shift().over("user")
    return (pl.col("start") - previous_end > gap_seconds).fill_null(True)


def _merge_visits(visits: pl.DataFrame, gap_seconds: float) -> pl.DataFrame:
    """Merges the segments of each visit within a day. The result does not depend on the order of `visits`."""
    numbered_visits = visits.sort("user", "start").with_columns(visit=_mark_visit_starts(gap_seconds).cum_sum())
    merged_visits = numbered_visits.group_by("visit", "user", "day").agg(
        pl.col("start").min(), pl.col("end").max(), pl.col("events", "reward").sum()
    )
    return merged_visits.drop("visit")


def build_daily_visits(events: pl.DataFrame, gap_seconds: float) -> pl.DataFrame:
    """Returns one row for each day of each visit.

    Args:
        events: A frame with the columns user, time and reward.
        gap_seconds: The idle time that ends a visit.
    """
    day = (pl.col("time") // SECONDS_PER_DAY).cast(pl.Int64)
    visits = events.select("user", "reward", day=day, start="time", end="time", events=pl.lit(1, pl.Int64))
    return _merge_visits(visits, gap_seconds)


def compute_daily_stats(visits: pl.DataFrame, gap_seconds: float, days: list[int]) -> list[dict[str, Any]]:
    """Returns a row for each day. Its `returns` is the share of that day's users who are active on the next day.

    Args:
        visits: From `build_daily_visits`.
        gap_seconds: The idle time that ends a visit.
        days: The days to report, counted from 1970.
    """
    visits = visits.sort("user", "start").with_columns(starts=_mark_visit_starts(gap_seconds))
    user_days = visits.group_by("user", "day").agg(pl.col("reward", "events", "starts").sum()).sort("user", "day")
    has_returned = (pl.col("day").shift(-1).over("user") == pl.col("day") + 1).fill_null(False)
    user_days = user_days.with_columns(has_returned=has_returned).filter(pl.col("day").is_in(days))
    stats = user_days.group_by("day").agg(
        users=pl.len(),
        reward_per_user=pl.col("reward").mean(),
        visit_length=pl.col("events").sum() / pl.col("starts").sum().clip(1),
        returns=pl.col("has_returned").mean(),
    )
    # The latest day is incomplete, so the return rate of the day before it is not yet known.
    stats = stats.with_columns(returns=pl.when(pl.col("day") < pl.col("day").max() - 1).then("returns"))
    return stats.sort("day").with_columns(day=pl.col("day").cast(pl.Date).cast(pl.String)).to_dicts()


def _convert_key_to_int(key: str) -> int:
    """Returns the first 60 bits of the hexadecimal user `key`, which fit a signed 64-bit column."""
    return int(key[:15], 16)


class DailyStatsAggregator:
    """Computes the daily statistics incrementally. It holds the window's visits in memory, at 48 bytes each.

    Args:
        gap_seconds: The idle time that ends a visit.
        max_reward: The largest magnitude that one event counts as.
    """

    def __init__(self, gap_seconds: float, max_reward: float = math.inf) -> None:
        self.gap_seconds = gap_seconds
        self.max_reward = max_reward
        self._last_read_seq = 0
        self._event_count_by_day = Counter[int]()  # over the whole store
        self._first_seq_by_day: dict[int, int] = {}
        self._future_event_count = 0
        self._first_day: int | None = None  # `_visits` is complete from this day on
        self._visits = self._build_visits([], 0)

    def _build_visits(self, rows: list[FeedbackRow], first_day: int) -> pl.DataFrame:
        # An event dated after its arrival counts on arrival, and beyond MAX_FUTURE_SECONDS not at all.
        records = [
            (_convert_key_to_int(row["key"]), min(row["time"], row["received"]), row["reward"])
            for row in rows
            if row["time"] <= row["received"] + MAX_FUTURE_SECONDS
        ]
        events = pl.DataFrame(records, _EVENT_SCHEMA, orient="row")
        events = events.with_columns(pl.col("reward").clip(-self.max_reward, self.max_reward))
        events = events.filter(pl.col("time") >= first_day * SECONDS_PER_DAY)
        return build_daily_visits(events, self.gap_seconds)

    def _count_events(self, connection: Connection, after_seq: int, until_seq: int) -> None:
        """Adds the events above `after_seq` and up to `until_seq` to the counts. An `after_seq` of 0 resets them."""
        columns = events_table.c
        day = case((columns.time < columns.received, columns.time), else_=columns.received) / SECONDS_PER_DAY
        # SQLite's cast truncates, and its floor is a Python callback. PostgreSQL's cast rounds.
        if connection.dialect.name != "sqlite":
            day = func.floor(day)
        day_or_null = case((columns.time <= columns.received + MAX_FUTURE_SECONDS, cast(day, Integer))).label("day")
        dated_events = select(columns.seq, day_or_null).where(columns.seq > after_seq, columns.seq <= until_seq)
        dated_columns = dated_events.subquery().c
        query = select(dated_columns.day, func.count(), func.min(dated_columns.seq)).group_by(dated_columns.day)
        rows = connection.execute(query).all()
        if not after_seq:
            self._event_count_by_day.clear()
            self._first_seq_by_day.clear()
            self._future_event_count = 0
        for day_number, event_count, first_seq in rows:
            if day_number is None:
                self._future_event_count += event_count
            else:
                self._event_count_by_day[day_number] += event_count
                self._first_seq_by_day.setdefault(day_number, first_seq)

    def _read_visits(
        self, connection: Connection, first_day: int, until_seq: int, deleted_keys: set[str]
    ) -> pl.DataFrame:
        """Returns the visits from `first_day` on, of the events up to `until_seq`.

        A click replaces its request's earlier impression or skip, so all of that user's visits are read again.
        """
        window_start_seq = min(seq for day, seq in self._first_seq_by_day.items() if day >= first_day) - 1
        if self._first_day is not None and self._first_day <= first_day:
            frames = [self._visits.filter(pl.col("day") >= first_day)]
            after_seq = self._last_read_seq
        else:
            frames = [self._visits.clear()]
            after_seq = window_start_seq

        stale_keys = set(deleted_keys)
        earlier_events = events_table.alias()
        for chunk_start in range(after_seq, until_seq, EVENT_CHUNK_SIZE):
            chunk_end = min(chunk_start + EVENT_CHUNK_SIZE, until_seq)
            frames.append(self._build_visits(read_feedback_rows(connection, chunk_start, chunk_end), first_day))
            continues_request = exists().where(
                earlier_events.c.request == events_table.c.request, earlier_events.c.seq <= chunk_start
            )
            is_in_chunk = events_table.c.seq.between(chunk_start + 1, chunk_end)
            stale_keys.update(connection.scalars(select(events_table.c.key).where(is_in_chunk, continues_request)))

        stale_users = [_convert_key_to_int(key) for key in stale_keys]
        frames = [pl.concat(frames).filter(~pl.col("user").is_in(stale_users))]
        for keys in batched(stale_keys, USER_CHUNK_SIZE, strict=False):
            rows = read_feedback_rows(connection, window_start_seq, until_seq, keys)
            frames.append(self._build_visits(rows, first_day))
        return _merge_visits(pl.concat(frames), self.gap_seconds)

    def update_stats(self, connection: Connection, until_seq: int) -> dict[str, Any]:
        """Returns the summary's `days` and `outlying_events`. If it raises, discard this object.

        Args:
            connection: A connection to the store.
            until_seq: The sequence number of the last event to count. It must not decrease between calls.
        """
        deleted_keys = set(get_deletions_since(connection, self._last_read_seq))
        after_seq = 0 if deleted_keys else self._last_read_seq
        self._count_events(connection, after_seq, until_seq)
        regular_days = find_regular_days(self._event_count_by_day)
        days = [day for day in regular_days if day > regular_days[-1] - WINDOW_DAYS]
        first_day = None
        if days:
            first_day = days[-1] - WINDOW_DAYS  # one day before the window, for visits that cross midnight
            self._visits = self._read_visits(connection, first_day, until_seq, deleted_keys)
        self._first_day = first_day
        self._last_read_seq = until_seq
        regular_event_count = sum(self._event_count_by_day[day] for day in regular_days)
        isolated_event_count = self._event_count_by_day.total() - regular_event_count
        return {
            "days": compute_daily_stats(self._visits, self.gap_seconds, days),
            "outlying_events": self._future_event_count + isolated_event_count,
        }
