"""LightGBM on causal counters: the ranker that a team would build for a log with skips.

Its input is one frame of training and test rows, with these columns:

| Column | Meaning |
|---|---|
| `user`, `item`, `category`, `group` | Integer ids. `group` is the page or user within which rows are ranked |
| `time` | Seconds. Only rows with a strictly earlier time are counted for a row |
| `label` | 1 for a positive |
| `is_training` | Whether the row is for training |
| `is_observed` | Whether the row's outcome may be counted for later rows |
| `static_*` | Features of the row itself |
"""

from typing import Any

import lightgbm
import numpy as np
import polars as pl

ITEM_WINDOW_HOURS = (0.25, 1, 6, 24, 168)
RESPONSE_LAG_COUNT = 6
PRIOR_EVENT_COUNT = 10


def _count_earlier_rows(rows: pl.DataFrame, keys: list[str], offset_seconds: float = 0) -> pl.DataFrame:
    """Returns the observed rows with equal `keys` before each row's clock minus `offset_seconds`, and their times."""
    totals = (
        rows.filter("is_observed")
        .group_by(*keys, "time")
        .agg(events=pl.len(), positives=pl.col("label").sum())
        .sort("time")
        .with_columns(pl.col("events", "positives").cum_sum().over(keys), first_time=pl.col("time").min().over(keys))
    )
    queries = rows.select(*keys, cutoff=pl.col("clock") - offset_seconds).with_row_index().sort("cutoff")
    matches = queries.join_asof(
        totals, left_on="cutoff", right_on="time", by=keys, allow_exact_matches=False, check_sortedness=False
    )
    return matches.sort("index").with_columns(pl.col("events", "positives").fill_null(0).cast(pl.Float64))


def _compute_latest_responses(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the mean label of each of the user's latest observed requests."""
    requests = rows.filter("is_observed").group_by("user", "time").agg(pl.col("label").mean()).sort("time")
    lags = {f"lag {lag}": pl.col("label").shift(lag).over("user") for lag in range(RESPONSE_LAG_COUNT)}
    queries = rows.select("user", "time").with_row_index().sort("time")
    matches = queries.join_asof(
        requests.select("user", "time", **lags), on="time", by="user", allow_exact_matches=False, check_sortedness=False
    )
    return matches.sort("index").select(*lags)


def compute_features(rows: pl.DataFrame, *, has_pages: bool) -> pl.DataFrame:
    """Returns the features of `rows`. With `has_pages`, they include each counter's rank within its group."""
    last_observed_time = rows.filter("is_observed")["time"].max()
    rows = rows.with_columns(clock=pl.min_horizontal("time", last_observed_time + 1))
    prior_positives = PRIOR_EVENT_COUNT * rows.filter("is_training")["label"].mean()
    features = {}

    def add_counters(name: str, events: pl.Series, positives: pl.Series) -> None:
        features[f"{name} events"] = events
        features[f"{name} positives"] = positives
        features[f"{name} rate"] = (positives + prior_positives) / (events + PRIOR_EVENT_COUNT)

    for keys in (["item"], ["user"], ["user", "item"], ["user", "category"]):
        counts = _count_earlier_rows(rows, keys)
        name = " ".join(keys)
        add_counters(name, counts["events"], counts["positives"])
        features[f"{name} first"] = rows["time"] - counts["first_time"]
        features[f"{name} latest"] = rows["time"] - counts["time"]
    for hours in ITEM_WINDOW_HOURS:
        expired = _count_earlier_rows(rows, ["item"], 3600 * hours)
        events = features["item events"] - expired["events"]
        add_counters(f"item {hours}h", events, features["item positives"] - expired["positives"])

    frame = pl.DataFrame(features).hstack(rows.select("^static_.*$"))
    if has_pages:
        ranks = pl.all().rank().over(rows["group"]).name.suffix(" rank")
        frame = frame.with_columns(ranks, page_length=pl.len().over(rows["group"]))
    return frame.hstack(_compute_latest_responses(rows)).with_columns(category=rows["category"])


def _build_dataset(features: pl.DataFrame, rows: pl.DataFrame, mask: pl.Series) -> lightgbm.Dataset:
    order = rows.with_row_index().filter(mask).sort("group")["index"]
    group_sizes = rows["group"][order].rle().struct.field("len")
    matrix = features[order].cast(pl.Float32).to_numpy()
    return lightgbm.Dataset(matrix, rows["label"][order].to_numpy(), group=group_sizes.to_numpy())


def fit_booster(
    features: pl.DataFrame, rows: pl.DataFrame, training_mask: pl.Series, parameters: dict[str, Any], tree_count: int
) -> lightgbm.Booster:
    """Trains `tree_count` trees with `parameters` on the `rows` within `training_mask`."""
    defaults = {"learning_rate": 0.07, "feature_fraction": 0.6, "min_data_in_leaf": 100, "max_bin": 63, "verbosity": -1}
    return lightgbm.train(defaults | parameters, _build_dataset(features, rows, training_mask), tree_count)


def predict_scores(booster: lightgbm.Booster, features: pl.DataFrame, tree_count: int) -> np.ndarray:
    """Returns the scores of `features` by the first `tree_count` trees of `booster`."""
    return np.asarray(booster.predict(features.cast(pl.Float32).to_numpy(), num_iteration=tree_count))
