"""Trains DRRM and its baselines end to end."""

import numpy as np
import polars as pl
import pytest

import longplay
from longplay.training.trainer import Trainer

USER_COUNT = 200
ITEM_COUNT = 60
SEQUENCE_LENGTH = 12


@pytest.fixture(scope="module")
def first_items():
    return np.random.default_rng(0).integers(ITEM_COUNT, size=USER_COUNT)


@pytest.fixture(scope="module")
def trainer(first_items):
    """Each user consumes `SEQUENCE_LENGTH` consecutive items of a cycle of `ITEM_COUNT`, from their first item."""
    sequences = (first_items[:, None] + np.arange(SEQUENCE_LENGTH)) % ITEM_COUNT
    events = pl.DataFrame({"user_id": np.arange(USER_COUNT).repeat(SEQUENCE_LENGTH), "item_id": sequences.ravel()})
    return Trainer(longplay.read_log(events, settings={"width": 16}), 0)


@pytest.mark.parametrize(
    ("agent_name", "overrides", "k"),
    [
        ("drrm", {}, 1),
        ("drrm", {"recipe": "paper", "batch": 256, "effort": 4}, 10),
        ("fpmc", {}, 1),
        ("dream", {"history": 2}, 1),
        ("bpr", {}, 5),
    ],
)
def test_next_item_is_in_top_k(trainer, first_items, agent_name, overrides, k):
    """A random list has a hit rate of k / 48. `recipe="paper"` has no warm start, so it tests DDPG alone."""
    next_items = (first_items + SEQUENCE_LENGTH) % ITEM_COUNT
    lists = trainer.train(agent_name, **overrides).recommend(np.arange(USER_COUNT), k)
    recommended_items = lists["item"].cast(int).to_numpy().reshape(USER_COUNT, k)
    hit_rate = (recommended_items == next_items[:, None]).any(1).mean()
    assert hit_rate > 0.8


def test_explanation_lists_latest_likes_and_attention_weights(trained, feed):
    events, _ = feed
    model = trained("drrm")
    lists = model.recommend(["1", "unknown user", "2"], explain=True)
    latest_likes = events.filter(user_id=1, reward=1)["item_id"].cast(str).reverse().head(5)
    mode, memory_items, attention = lists.select("mode", "remembered", "attention").row(0)
    assert mode in ("short", "long", "global")
    assert memory_items == latest_likes.to_list()
    assert attention[0] == pytest.approx(0)
    assert sum(attention) == pytest.approx(1)
    assert lists.filter(user="unknown user")["mode"].is_null().all()
    assert model.recommend([], explain=True).columns == lists.columns
