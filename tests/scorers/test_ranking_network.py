"""The ranking stage for implicit feedback."""

import dataclasses

import numpy as np
import polars as pl
import pytest

import longplay
from longplay.runtime.budget import TimeBudget
from longplay.scorers.ranking_network_fit import MIN_NETWORK_EVENTS, add_ranking_network
from longplay.training.data import prepare_training_data

USER_COUNT = 2000
ITEM_COUNT = 100


@pytest.fixture(scope="module")
def log():
    """A user's second item is one of the 5 most popular, and each later item follows the previous one."""
    rng = np.random.default_rng(0)
    first_items = rng.integers(5, ITEM_COUNT, (USER_COUNT, 1))
    later_items = (rng.integers(5, ITEM_COUNT, (USER_COUNT, 1)) + np.arange(4)) % (ITEM_COUNT - 5) + 5
    items = np.column_stack([first_items, rng.integers(5, size=USER_COUNT), later_items])
    events = pl.DataFrame({"user_id": np.arange(USER_COUNT).repeat(6), "item_id": items.ravel()})
    return longplay.read_log(events, settings={"repeats": "allow", "effort": 0.01})


@pytest.fixture(scope="module")
def knn_model(log):
    return longplay.train(log, "knn")


def add_stage(model, event_count, budget=TimeBudget()):  # noqa: B008
    data = prepare_training_data(model.log)
    event_mask = np.arange(data.events.row_count) < event_count
    return add_ranking_network(model.agent.head, data, event_mask, np.random.default_rng(0), budget)


@pytest.fixture(scope="module")
def reranked_model(knn_model):
    return dataclasses.replace(knn_model, agent=dataclasses.replace(knn_model.agent, head=add_stage(knn_model, 12_000)))


def predict_popular_share(model, history):
    recent = pl.DataFrame({"user_id": "new", "item_id": history})
    return model.predict(pl.DataFrame({"user_id": "new", "item_id": range(5)}), recent=recent).sum()


def test_stage_weighs_the_members_by_the_length_of_the_history(knn_model, reranked_model):
    long_history = [70, 2, 40, 41]
    assert predict_popular_share(knn_model, [41]) < 0.6
    assert predict_popular_share(reranked_model, [41]) > 0.8
    assert predict_popular_share(reranked_model, long_history) < 0.1


def test_saved_stage_recommends_by_its_predictions(reranked_model, tmp_path):
    reranked_model.save(tmp_path)
    model = longplay.load(tmp_path)
    recommendations = model.recommend(np.arange(4), k=3)
    predictions = reranked_model.predict(recommendations.select(user_id="user", item_id="item"))
    np.testing.assert_allclose(recommendations["score"], predictions, rtol=1e-3)


def test_stage_needs_enough_events_and_time(knn_model):
    assert add_stage(knn_model, MIN_NETWORK_EVENTS - 1) is None
    assert add_stage(knn_model, 12_000, TimeBudget.from_seconds(1)) is None
