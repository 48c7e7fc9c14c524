"""Logs with known answers, for the tests of DRN, IDQN and their online loop."""

import numpy as np
import polars as pl
from tiny_logs import TAGGED_ITEMS, build_log_and_data

import longplay
from longplay.agents.rankers.training_rows import build_ranker_rows, create_feature_extractor
from longplay.settings.algorithms import RankerConfig
from longplay.training.trainer import Trainer

HOUR = 3600
DAY = 24 * HOUR
MIDNIGHT = 1_767_225_600  # the start of Thursday 1 January 2026, in UTC
NOON = MIDNIGHT + 12 * HOUR
# (user, item, timestamp, reward), with the items of `TAGGED_ITEMS`.
TWO_USER_EVENTS = [
    ("u", "a", NOON - 48 * HOUR, 1),
    ("u", "f", NOON - 5 * HOUR, 1),
    ("u", "d", NOON - 5 * HOUR + 60, 0),
    ("u", "b", NOON, 1),
    ("v", "b", NOON - 30 * HOUR, 1),
    ("v", "e", NOON - 30 * HOUR + 60, 0),
]
CLICK_RATES = {"clickbait": 0.7, "medium_rate": 0.5, "low_rate": 0.1}


def build_rows_and_indices(events, **settings):
    """Returns the ranker rows of the frame `events`, and the row index of each event."""
    _, data = build_log_and_data(events, TAGGED_ITEMS, **settings)
    config = data.settings.build_config(RankerConfig)
    feature_extractor = create_feature_extractor(data, config)
    rows, event_indices = build_ranker_rows(data, config, feature_extractor, np.random.default_rng(0))
    return rows, np.argsort(event_indices)


def create_clickbait_trainer():
    """Returns a trainer on a log of the three items of `CLICK_RATES`.

    The clickbait item always ends the visit. Any other item ends it with probability 0.1.
    """
    rng = np.random.default_rng(0)
    user_count = 400
    events_per_user = 48
    shape = (user_count, events_per_user)
    item_indices = rng.integers(3, size=shape)
    is_visit_end = (item_indices == 0) | (rng.random(shape) < 0.1)
    is_visit_start = np.roll(is_visit_end, 1, axis=1)
    elapsed_seconds = np.where(is_visit_start, rng.integers(HOUR, 2 * DAY, shape), 20)
    is_clicked = rng.random(shape) < np.take(list(CLICK_RATES.values()), item_indices)
    columns = {
        "user_id": np.indices(shape)[0],
        "item_id": np.take(list(CLICK_RATES), item_indices),
        "timestamp": MIDNIGHT + elapsed_seconds.cumsum(1),
        "reward": is_clicked.astype(int),
    }
    events = pl.DataFrame({name: column.ravel() for name, column in columns.items()})
    events = events.filter(pl.col("timestamp") < MIDNIGHT + 10.5 * DAY)
    settings = {"repeats": "allow", "rest_days": 0, "history": 1, "width": 16, "skips": False, "batch": 64}
    return Trainer(longplay.read_log(events, settings=settings), 0)
