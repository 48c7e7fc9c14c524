"""Logs small enough to work by hand."""

import polars as pl

import longplay
from longplay.training.data import prepare_training_data

TAGGED_ITEMS = pl.DataFrame({"item_id": list("abcdef"), "tags": ["x", "x|y", "y", "z", "z", "x"]})


def build_events_frame(rows):
    return pl.DataFrame(rows, ["user_id", "item_id", "timestamp", "reward"], orient="row")


def build_log_and_data(events, items=None, **settings):
    log = longplay.read_log(events, items=items, settings=settings)
    return log, prepare_training_data(log)
