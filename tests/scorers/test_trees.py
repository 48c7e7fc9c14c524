"""The ranking stage, and predictions from the events before each row, on a catalogue that turns over."""

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from news_logs import PAGE_SECONDS, PAGE_SIZE, START_TIME, generate_news_log

import longplay
from longplay.learning.calibration import compute_auc
from longplay.nets.forest import Forest
from longplay.scorers import fitters
from longplay.scorers.ranking_features import compute_page_standing
from longplay.scorers.trees import compute_boosting_gradients
from longplay.training.data import prepare_training_data

EVENTS, ITEMS = generate_news_log(page_count=1400)
TRAINING_PAGE_COUNT = 1000
TRAINING_EVENTS = EVENTS.filter(pl.col("request_id") < TRAINING_PAGE_COUNT)
LATER_EVENTS = EVENTS.filter(pl.col("request_id") >= TRAINING_PAGE_COUNT)
LATER_ROWS = LATER_EVENTS.drop("reward")
PAGE_SETTINGS = {"surface": "page", "list_order": "shuffled", "effort": 0.2, "repeats": "allow", "rest_days": 0}


@pytest.fixture(scope="module")
def model():
    return longplay.train(longplay.read_log(TRAINING_EVENTS, items=ITEMS, settings=PAGE_SETTINGS), "trees")


@pytest.fixture(scope="module")
def predictions(model):
    return model.predict(LATER_ROWS, recent=LATER_EVENTS)


def compute_page_auc(scores, events=LATER_EVENTS):
    return compute_auc(scores, events["reward"].to_numpy() > 0, events["request_id"].to_numpy())


def test_models_of_item_ids_are_not_candidates_if_the_latest_items_are_new(monkeypatch):
    monkeypatch.setattr(fitters, "MIN_TURNOVER_EVENTS", 0)
    collaborative_names = {"knn", "ease", "mf", "gru", "attention"}

    def get_candidates(events):
        return set(fitters.get_candidate_scorer_names(prepare_training_data(longplay.read_log(events))))

    short_lived_items = pl.format("{} {}", "item_id", pl.col("request_id") // 20)
    assert not get_candidates(EVENTS.with_columns(item_id=short_lived_items)) & collaborative_names
    assert get_candidates(EVENTS.with_columns(item_id=pl.int_range(pl.len()) % 50)) >= collaborative_names


def test_forest_equals_lightgbm():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 5)).round(1).astype(np.float32)
    targets = features[:, 0] * (features[:, 1] > 0) + rng.normal(size=400)
    parameters = {"max_depth": 3, "num_leaves": 5, "use_missing": False, "verbosity": -1, "num_threads": 1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(features, targets), 12)
    forest = Forest.from_lightgbm(booster.dump_model()["tree_info"], depth=3)
    np.testing.assert_allclose(jax.jit(Forest.__call__)(forest, features), booster.predict(features), atol=1e-5)


def test_standing_matches_worked_example_and_ignores_padding():
    standing = jax.jit(compute_page_standing)(jnp.array([[1.0], [3.0], [3.0], [9.0]]), jnp.arange(4) < 3)
    assert standing[:3].tolist() == [[-1, -2], [0.5, 0], [0.5, 0]]


def test_gradients_match_worked_example():
    """The first page's probabilities are 1/2 and 3/4, and its softmax is 1/4 and 3/4. The second page has one row."""
    predictors = np.log([1, 3, 1])
    rewards = np.array([1.0, 0, 1])
    is_page_start = np.array([True, False, True])
    gradients, curvatures = compute_boosting_gradients("binary", predictors, rewards, is_page_start)
    assert gradients == pytest.approx([-1 / 2 - 3 / 4, 3 / 4 + 3 / 4, -1 / 2])
    assert curvatures == pytest.approx([1 / 4 + 3 / 16, 3 / 16 + 3 / 16, 1 / 4])

    gradients, curvatures = compute_boosting_gradients("real", np.array([0.0, 2, 0]), rewards, is_page_start)
    assert gradients == pytest.approx([-1 - 1.5, 2 + 1.5, -1])
    assert curvatures == pytest.approx([1.5, 1.5, 1])


def test_recent_events_rank_the_items_that_appeared_after_training(model, predictions):
    assert compute_page_auc(predictions) > 0.75
    assert compute_page_auc(model.predict(LATER_ROWS)) < 0.6
    assert predictions.mean() == pytest.approx(LATER_EVENTS["reward"].mean(), abs=0.03)
    assert model.report["validation"]["measure"] == "AUC within a page"


@settings(max_examples=8)
@given(st.integers(TRAINING_PAGE_COUNT + 1, 1380), st.integers(0, 2**31))
def test_changing_later_outcomes_never_changes_an_earlier_score(model, predictions, page, seed):
    is_changed = (LATER_EVENTS["request_id"] >= page).to_numpy()
    random_rewards = np.random.default_rng(seed).integers(2, size=len(is_changed))
    changed_events = LATER_EVENTS.with_columns(reward=np.where(is_changed, random_rewards, LATER_EVENTS["reward"]))
    changed_predictions = model.predict(LATER_ROWS, recent=changed_events)
    is_earlier = (LATER_EVENTS["request_id"] <= page).to_numpy()  # a page's own outcomes are not before it
    np.testing.assert_array_equal(changed_predictions[is_earlier], predictions[is_earlier])
    assert not np.array_equal(changed_predictions[~is_earlier], predictions[~is_earlier])


def test_predictions_do_not_depend_on_the_order_of_rows(model, predictions):
    reversed_predictions = model.predict(LATER_ROWS.reverse(), recent=LATER_EVENTS)
    np.testing.assert_allclose(reversed_predictions[::-1], predictions, rtol=1e-5)


def test_items_that_the_model_lacks_have_their_own_counters(model):
    renamed_events = LATER_EVENTS.with_columns(pl.format("unlisted {}", "item_id").alias("item_id"))
    assert compute_page_auc(model.predict(renamed_events, recent=renamed_events)) > 0.7


def test_recommend_scores_a_page_as_predict_does(model, predictions):
    page = LATER_EVENTS.with_columns(prediction=predictions).filter(request_id=1300)
    lists = model.recommend(
        page["user_id"][0],
        PAGE_SIZE,
        recent=LATER_EVENTS.filter(pl.col("request_id") < 1300),
        at=START_TIME + PAGE_SECONDS * 1300,
        candidates=page["item_id"],
    )
    expected_scores = dict(zip(page["item_id"].cast(str), page["prediction"], strict=True))
    assert dict(lists.select("item", "score").iter_rows()) == pytest.approx(expected_scores, rel=1e-4)


def test_items_are_unavailable_before_their_publication(model):
    lists = model.recommend("0", 10, at=START_TIME - 1)
    assert lists["item"].cast(int).max() < 20
