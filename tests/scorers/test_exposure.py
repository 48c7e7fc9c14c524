"""The penalty on items that the logging policy seldom showed."""

import numpy as np
import polars as pl
import pytest

import longplay
from longplay.runtime.budget import TimeBudget
from longplay.scorers.exposure import build_exposure_scorer, correct_for_exposure
from longplay.scorers.fitters import build_scorer_fitters
from longplay.scorers.selection import select_model
from longplay.training.data import prepare_training_data


def prepare_data(item_ids, items):
    row_count = len(item_ids)
    columns = {"user_id": np.arange(row_count) % 7, "item_id": item_ids, "reward": np.arange(row_count) % 2}
    events = pl.DataFrame(columns).with_columns(timestamp=1_767_225_600 + pl.int_range(row_count) * 61)
    log = longplay.read_log(events, items=items)
    return log, prepare_training_data(log)


def test_penalty_matches_worked_example():
    """ "a" has 99 events, "b" has 1 and "c" has none. and "d" is later than the log, and "e" has no start."""
    items = pl.DataFrame({"item_id": list("abcde"), "available_from": ["2025-01-01"] * 3 + ["2027-01-01", None]})
    log, data = prepare_data(["b"] + ["a"] * 99, items)
    log_ratios = np.asarray(build_exposure_scorer(data, 0.25).log_ratios)[log.items.encode(list("abcde"))]
    assert log_ratios == pytest.approx([0, np.log(4 / 100), np.log(1 / 100), 0, 0])


def test_uniformly_random_logging_causes_almost_no_penalty():
    item_ids = np.random.default_rng(0).integers(100, size=3000)
    _, data = prepare_data(item_ids, None)
    assert np.asarray(build_exposure_scorer(data, 0.25).log_ratios).mean() > -0.01


@pytest.mark.parametrize(("gain", "expects_penalty"), [(0.1, True), (1e-6, False)])
def test_penalty_may_cost_only_a_fraction_of_the_gain_over_popularity(gain, expects_penalty):
    """Item 1 is rare and always liked, so its penalty has a cost. That cost is within `MAX_METRIC_LOSS`."""
    item_ids = np.where(np.arange(2000) % 100 == 1, 1, 0)
    log, data = prepare_data(item_ids, None)
    fitters = build_scorer_fitters(["popularity"], log.settings)
    selection = select_model(data, np.arange(2000) >= 1000, "popularity", 0, TimeBudget(), fitters)
    metric = selection.candidate_metrics["popularity"]
    selection = selection._replace(name="blend", candidate_metrics={"blend": metric, "popularity": metric + gain})
    assert ("exposure" in correct_for_exposure(selection, 0.05).head.members) == expects_penalty
