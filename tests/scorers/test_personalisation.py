"""The collaborative and sequence scorers recover the structure of synthetic logs."""

import numpy as np
import polars as pl
import pytest

import longplay

EVALUATED_USER_COUNT = 200
EPISODES_PER_SERIES = 30


@pytest.fixture(scope="module")
def episode_log():
    """Returns a log of 20 series, and the next episode of each evaluated user.

    Each user watches 8 consecutive episodes of one series, from a random start.
    """
    rng = np.random.default_rng(0)
    series = rng.integers(20, size=1500)
    first_episodes = series * EPISODES_PER_SERIES + rng.integers(22, size=1500)
    items = (first_episodes[:, None] + np.arange(8)).ravel()
    log = longplay.read_log(pl.DataFrame({"user_id": np.arange(1500).repeat(8), "item_id": items}))
    return log, first_episodes[:EVALUATED_USER_COUNT] + 8


def recommend_top_items(model):
    recommendations = model.recommend(np.arange(EVALUATED_USER_COUNT), k=1)
    return recommendations["item"].cast(int).to_numpy()


@pytest.mark.parametrize("agent", ["knn", "gru", "attention"])
def test_the_next_episode_ranks_first(episode_log, agent):
    log, next_episodes = episode_log

    top_items = recommend_top_items(longplay.train(log, agent))

    assert np.mean(top_items == next_episodes) > 0.9


@pytest.mark.parametrize(("agent", "settings"), [("mf", {}), ("ease", {}), ("ease", {"ease_memory_mb": 1})])
def test_a_nearby_episode_ranks_first(episode_log, agent, settings):
    """With `ease_memory_mb=1`, the exact solution covers 512 of the 600 items."""
    log, next_episodes = episode_log

    top_items = recommend_top_items(longplay.train(log, agent, settings=settings))

    is_same_series = top_items // EPISODES_PER_SERIES == next_episodes // EPISODES_PER_SERIES
    is_nearby = abs(top_items - next_episodes) <= 10
    assert np.mean(is_same_series & is_nearby) > 0.9


@pytest.mark.parametrize("agent", ["mf", "gru"])
def test_preferences_are_learned_from_explicit_feedback(two_cluster_events, agent):
    model = longplay.train(two_cluster_events, agent, settings={"effort": 6})

    top_items = recommend_top_items(model)

    assert np.mean(top_items % 2 == np.arange(EVALUATED_USER_COUNT) % 2) > 0.9
