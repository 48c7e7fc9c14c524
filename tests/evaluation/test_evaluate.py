"""`Model.evaluate` against other models and other systems' lists."""

import json

import numpy as np
import polars as pl
import pytest
from tiny_logs import build_events_frame

import longplay
from longplay import InputError
from longplay.training.trainer import Trainer

TRAINING_ROWS = [("u", "a", 0, 1), ("u", "b", 1, 1), ("v", "a", 2, 1), ("v", "c", 3, 1), ("w", "d", 4, 1)]
NEW_ROWS = [("u", "c", 99, 1), ("v", "new", 99, 1), ("unknown user", "a", 99, 1), ("w", "a", 99, 0)]


def train_popularity_model(events):
    return Trainer(longplay.read_log(events), 0).train("popularity")


@pytest.fixture(scope="module")
def model():
    return train_popularity_model(build_events_frame(TRAINING_ROWS))


@pytest.mark.parametrize(
    "lists",
    [
        pl.DataFrame({"user": list("uuv"), "item": ["c", "x", "new"], "rank": [2, 1, 1]}),
        pl.DataFrame({"User ID": list("uvu"), "SKU": ["c", "new", "x"], "score": [0.1, 0.1, 0.2]}),
        pl.DataFrame({"user": list("uv"), "items": [["x", "c"], ["new"]]}),
    ],
)
def test_external_lists_are_scored_on_items_unknown_to_model(model, lists):
    result = model.evaluate(build_events_frame(TRAINING_ROWS + NEW_ROWS), k=2, against={"today": lists})
    assert result["ranking"]["today"]["map"]["mean"] == pytest.approx((1 / 2 + 1 + 0) / 3)
    model_hit_ratio = result["ranking"]["popularity"]["hit_ratio"]["mean"]
    assert result["differences"]["today"]["hit_ratio"]["mean"] == pytest.approx(model_hit_ratio - 2 / 3)
    assert result["users_with_no_list"] == {"today": 2}
    assert result["comparisons"]["today"]["result"] == "inconclusive"
    assert result["segments"]["new items"]["users"] == 3
    assert "today" in result.render_html()


def test_models_are_compared_on_events_new_to_both(model):
    new_item_rows = [(user, "new", 50, 1) for user in "0123"]
    later_model = train_popularity_model(build_events_frame([*TRAINING_ROWS, NEW_ROWS[0], *new_item_rows]))
    result = model.evaluate(build_events_frame(TRAINING_ROWS + NEW_ROWS), k=1, against=later_model)
    assert result["events"] == 3
    assert result["out_of_order"] == 0
    assert result["ranking"]["popularity"]["hit_ratio"]["mean"] == 0.5
    assert result["ranking"]["other model"]["hit_ratio"]["mean"] == 0.5
    assert result["lists"]["other model"]["novelty"]["mean"] == pytest.approx(np.log2(3))


def test_baselines_load_from_directories_and_get_unique_names(model, tmp_path):
    model_directory = tmp_path / "popularity"
    model.save(model_directory)
    result = model.evaluate(build_events_frame(NEW_ROWS), k=1, against=[model_directory, model, model])
    expected_names = ["popularity", "most liked", "popularity (other)", "other model", "other model (other)"]
    assert list(result["ranking"]) == expected_names
    assert result["ranking"]["popularity (other)"] == result["ranking"]["popularity"]


def test_external_lists_for_no_evaluated_user_are_rejected(model):
    with pytest.raises(InputError, match="use the same user ids"):
        model.evaluate(build_events_frame(NEW_ROWS), against=pl.DataFrame({"user": ["U"], "item": ["a"]}))


def test_off_policy_estimates_cover_true_reward():
    """Items 1 to 4 are shown uniformly at random, and item i has a like probability of i / 10."""
    rng = np.random.default_rng(0)
    items = rng.integers(1, 5, 6000)
    rewards = (rng.random(6000) < items / 10).astype(int)
    times = 10**9 + 60 * np.arange(6000)
    events = pl.DataFrame(
        {"user": np.arange(6000), "item": items, "time": times, "propensity": 0.25, "reward": rewards}
    )
    model = train_popularity_model(events[:2000])

    result = model.evaluate(events, against={"worst": events.select("user", item=1)})
    step_level = result["off_policy"]["step"]
    for policy, true_reward in (("popularity", 0.4), ("worst", 0.1)):
        for interval in step_level["policies"][policy]["estimates"].values():
            assert true_reward - 0.08 < interval["low"] < true_reward < interval["high"]
    assert step_level["logged"]["mean"] == pytest.approx(0.25, abs=0.02)
    assert result["comparisons"]["worst"]["result"] == "better"
    assert "logged propensities" in result["comparisons"]["worst"]["evidence"]
    assert "The propensities were logged" in result.render_html()

    report_json = json.dumps(model.evaluate(events.drop("propensity")), allow_nan=False)
    assert json.loads(report_json)["off_policy"]["propensities"] == "estimated"
