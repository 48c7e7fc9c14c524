"""Splits of public logs, and the metrics on their test events."""

import polars as pl
import pytest

from longplay.experiments.offline_run import OfflineRun, TrainTestSplit, split_last_fifth


def test_validation_split_excludes_test_events():
    events = pl.DataFrame({"user_id": [1] * 10 + [2] * 5, "item_id": range(15)})
    assert split_last_fifth(events).test["item_id"].to_list() == [8, 9, 14]
    assert split_last_fifth(events, validation=True).test["item_id"].to_list() == [6, 7, 13]


def test_unknown_test_item_counts_as_a_miss():
    training_events = pl.DataFrame({"user_id": [1, 1, 2, 2, 2, 2], "item_id": [1, 2, 1, 2, 3, 4]})
    test_events = pl.DataFrame({"user_id": [1, 1, 1, 2], "item_id": [3, 8, 9, 8]})
    run = OfflineRun(TrainTestSplit(training_events, test_events), seed=0, settings={})
    metrics = run.evaluate_agent("popularity")
    assert metrics["hit_ratio@5"] == pytest.approx(1 / 2)
    assert metrics["precision@5"] == pytest.approx(1 / 10)
    assert metrics["recall@5"] == pytest.approx(1 / 6)
    assert metrics["f1@5"] == pytest.approx(1 / 8)
