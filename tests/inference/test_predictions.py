"""Which of a user's events precede a predicted row."""

import numpy as np
import polars as pl
import pytest

import longplay
from longplay.inference import predictions

TRAINING_EVENTS = pl.DataFrame(
    {"user_id": ["a"] * 30, "item_id": np.arange(30) % 6, "position": np.arange(30), "reward": np.arange(30) % 2}
)
START_TIME = 1_767_225_600


@pytest.fixture
def count_preceding_events(monkeypatch):
    """Returns a function that gives the number of events in the user state from which each row is predicted."""

    def get_event_counts(head, catalogue, rows):
        return rows.states.condition_counts[rows.state_indices, 0, 0]

    monkeypatch.setattr(predictions, "predict_expected_rewards", get_event_counts)

    def count_events(training_events, rows, recent=None):
        model = longplay.train(training_events, "popularity")
        return model.predict(pl.DataFrame(rows).with_columns(item_id=1), recent=recent).tolist()

    return count_events


def test_row_follows_the_events_strictly_before_its_time(count_preceding_events):
    training_events = TRAINING_EVENTS.with_columns(timestamp=START_TIME + pl.col("position"))
    recent = pl.DataFrame({"user_id": ["a", "new"], "item_id": 2, "timestamp": START_TIME + 40, "reward": 1})
    offsets = [0, 10, 29, 30, 40, 41, None, 40, 41, 41]
    rows = {"user_id": ["a"] * 7 + ["new", "new", "other"], "timestamp": START_TIME + pl.Series(offsets)}
    assert count_preceding_events(training_events, rows, recent) == [0, 10, 29, 30, 30, 31, 31, 0, 1, 0]


def test_positions_order_the_events_of_one_date(count_preceding_events):
    training_events = TRAINING_EVENTS.with_columns(timestamp=pl.lit("2026-01-01"))
    recent = training_events.head(3).with_columns(pl.col("position") + 30, pl.col("item_id") + 10)
    rows = {"user_id": "a", "timestamp": "2026-01-01", "position": [30, 31, 32, 33]}
    assert count_preceding_events(training_events, rows, recent) == [30, 31, 32, 33]


def test_without_timestamps_every_recent_event_precedes_a_row(count_preceding_events):
    events = TRAINING_EVENTS.drop("position")
    assert count_preceding_events(events, {"user_id": ["a"]}, events.head(2)) == [32]
