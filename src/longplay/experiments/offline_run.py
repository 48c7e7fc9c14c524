"""Offline evaluation on public logs: train on the earlier events, and rank the whole catalogue for the later ones."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from longplay.evaluation.metrics.top_k import compute_intra_list_similarity, compute_ranking_metrics
from longplay.experiments.datasets.files import (
    AMAZON_SOURCE,
    KUAIRAND_SOURCE,
    RETAILROCKET_SOURCE,
    find_dataset_file,
    read_csv_columns,
)
from longplay.learning.calibration import compute_auc
from longplay.logs.reader import read_log
from longplay.model.model import Model
from longplay.runtime.progress import log_progress
from longplay.training.trainer import Trainer

KUAIRAND_LOG_FILE = "kuairand/log_standard_4_25_to_5_08_pure.csv.gz"
KUAIRAND_ITEMS_FILE = "kuairand/video_features_basic_pure.csv"
KUAIRAND_VALIDATION_START_DATE = 20220504
KUAIRAND_TEST_START_DATE = 20220506
MIN_AMAZON_USER_EVENTS = 10
MIN_RETAILROCKET_SESSION_EVENTS = 5  # a fifth of fewer is less than one event
MAX_TEST_USERS = 2000
MOST_LIKED_AGENT = "most liked"  # a baseline that ranks by like count; `popularity` ranks by mean reward
RANK_CUTOFFS = (5, 10, 20)
SIMILARITY_CUTOFF = 10


class TrainTestSplit(NamedTuple):
    """A log's training and test events, and its items file if it has one."""

    train: pl.DataFrame
    test: pl.DataFrame
    items_path: Path | None = None


def split_last_fifth(events: pl.DataFrame, validation: bool = False) -> TrainTestSplit:
    """Holds out the last fifth of each user's `events`. With `validation`, drops it and splits the rest likewise."""
    position = pl.int_range(pl.len()).over("user_id")
    training_event_count = pl.len().over("user_id") * 4 // 5
    is_test = position >= training_event_count
    training_events = events.filter(~is_test)
    if validation:
        return split_last_fifth(training_events)
    return TrainTestSplit(training_events, events.filter(is_test))


def _load_amazon_split(category: str, data_directory: Path | None, validation: bool) -> TrainTestSplit:
    path = find_dataset_file(data_directory, f"amazon/{category}.csv.gz", AMAZON_SOURCE)
    events = read_csv_columns(path, {"user_id": pl.Int64, "item_id": pl.Int64})
    events = events.filter(pl.len().over("user_id") >= MIN_AMAZON_USER_EVENTS)
    return split_last_fifth(events, validation)


def _load_retailrocket_split(data_directory: Path | None, validation: bool) -> TrainTestSplit:
    """Treats each session as a user."""
    path = find_dataset_file(data_directory, "retailrocket/sessions.csv.gz", RETAILROCKET_SOURCE)
    events = read_csv_columns(path, {"session_id": pl.Int64, "item_id": pl.Int64})
    events = events.rename({"session_id": "user_id"})
    events = events.filter(pl.len().over("user_id") >= MIN_RETAILROCKET_SESSION_EVENTS)
    return split_last_fifth(events, validation)


def _load_kuairand_split(data_directory: Path | None, validation: bool) -> TrainTestSplit:
    schema = dict.fromkeys(("user_id", "video_id", "time_ms", "is_click", "tab", "duration_ms", "date"), pl.Int64)
    events = read_csv_columns(find_dataset_file(data_directory, KUAIRAND_LOG_FILE, KUAIRAND_SOURCE), schema)
    items_path = find_dataset_file(data_directory, KUAIRAND_ITEMS_FILE, KUAIRAND_SOURCE)
    is_test = pl.col("date") >= KUAIRAND_TEST_START_DATE
    if validation:
        events = events.filter(~is_test)
        is_test = pl.col("date") >= KUAIRAND_VALIDATION_START_DATE
    return TrainTestSplit(events.filter(~is_test), events.filter(is_test), items_path)


# Each takes the data directory, and whether to return the validation split instead of the test split.
SPLIT_LOADERS: dict[str, Callable[[Path | None, bool], TrainTestSplit]] = {
    "instant-video": partial(_load_amazon_split, "instant_video"),
    "automotive": partial(_load_amazon_split, "automotive"),
    "retailrocket": _load_retailrocket_split,
    "kuairand": _load_kuairand_split,
}


class OfflineRun:
    """Trains and evaluates agents on one split.

    Args:
        split: The events. Without an `is_click` column, every test event is a positive.
        seed: The seed of training. The evaluated users do not depend on it.
        settings: Training settings for all agents.
    """

    def __init__(self, split: TrainTestSplit, seed: int, settings: dict[str, Any]) -> None:
        log = read_log(split.train, items=split.items_path, settings=settings)
        self.trainer = Trainer(log, seed)
        self.test_events = split.test
        self.has_clicks = "is_click" in split.test

        positives = split.test
        if self.has_clicks:
            positives = positives.filter(pl.col("is_click") > 0)
        self.evaluated_users = positives["user_id"].unique().sort().shuffle(seed=0).head(MAX_TEST_USERS)
        positives = positives.filter(pl.col("user_id").is_in(self.evaluated_users.implode()))
        self.positive_users = self._encode_users(positives["user_id"])
        self.positive_items = self._encode_items(positives.get_column(str(log.columns["item"])))

    def evaluate_agent(self, agent: str, **overrides: Any) -> dict[str, float]:
        """Trains `agent` (a name or `MOST_LIKED_AGENT`) with the settings `overrides`, and returns its test metrics."""
        log_progress(f"Seed {self.trainer.seed}: {agent} {overrides or ''}")
        start_time = time.monotonic()
        model = self._train_agent(agent, overrides)
        lists = self._recommend_lists(model)
        metrics = self._compute_list_metrics(lists)
        list_tags = np.asarray(model.catalogue.tags)[lists[:, :SIMILARITY_CUTOFF]]
        metrics["similarity"] = compute_intra_list_similarity(list_tags)
        if self.has_clicks:
            metrics |= self._compute_click_metrics(model.predict(self.test_events))
        return metrics | {"seconds": time.monotonic() - start_time}

    def _train_agent(self, agent: str, overrides: dict[str, Any]) -> Model:
        if agent != MOST_LIKED_AGENT:
            return self.trainer.train(agent, **overrides)
        model = self.trainer.train("popularity", **overrides)
        return dataclasses.replace(model, agent=model.predictor.fallback_agent)

    def _recommend_lists(self, model: Model) -> Int[np.ndarray, "users k"]:
        """Returns the item indices of each evaluated user's list, padded with 0."""
        list_length = max(RANK_CUTOFFS)
        recommendations = model.recommend(self.evaluated_users, list_length)
        user_indices = self._encode_users(recommendations["user"])
        positions = recommendations["rank"].to_numpy() - 1
        lists = np.zeros((len(self.evaluated_users), list_length), int)
        lists[user_indices, positions] = self._encode_items(recommendations["item"])
        return lists

    def _compute_list_metrics(self, lists: Int[np.ndarray, "users k"]) -> dict[str, float]:
        metrics = {}
        for k in RANK_CUTOFFS:
            user_metrics = compute_ranking_metrics(lists, self.positive_users, self.positive_items, k)
            precision = user_metrics["precision"]
            recall = user_metrics["recall"]
            user_metrics["f1"] = 2 * precision * recall / (precision + recall).clip(1e-9)
            for metric, values in user_metrics.items():
                metrics[f"{metric}@{k}"] = float(values.mean())
        return metrics

    def _compute_click_metrics(self, predictions: Float[np.ndarray, " events"]) -> dict[str, float]:
        """Returns the AUC of `predictions`, and the CTR of the top-scored impression of each user who has several."""
        impressions = self.test_events.select("user_id", "is_click", prediction=predictions)
        impressions = impressions.filter(pl.len().over("user_id") > 1)
        top_impressions = impressions.filter(pl.col("prediction") == pl.col("prediction").max().over("user_id"))
        user_click_rates = top_impressions.group_by("user_id").agg(pl.col("is_click").mean())["is_click"]
        auc = compute_auc(predictions, self.test_events["is_click"].to_numpy() > 0)
        return {"auc": auc or np.nan, "ctr": float(user_click_rates.to_numpy().mean())}

    def _encode_users(self, user_ids: pl.Series) -> np.ndarray:
        """Returns the index in `evaluated_users` of each of `user_ids`."""
        indices = range(len(self.evaluated_users))
        return user_ids.cast(pl.Int64).replace_strict(self.evaluated_users, indices).to_numpy()

    def _encode_items(self, item_ids: pl.Series) -> np.ndarray:
        """Returns the catalogue index of each of `item_ids`.

        Items that are not in the training log get distinct indices past the catalogue, so each counts as a miss.
        """
        vocabulary = self.trainer.log.items
        indices = vocabulary.encode_exact(item_ids)
        unknown_indices = vocabulary.size + item_ids.rank("dense").to_numpy()
        return np.where(indices > 0, indices, unknown_indices)
