"""The myopic agent on a feed, and the planner's estimate of how fast items are replaced."""

import dataclasses

import numpy as np
import polars as pl
import pytest
from tiny_logs import build_log_and_data

import longplay
from longplay.agents.base import Myopic
from longplay.agents.planner.myopic import create_myopic_agent
from longplay.agents.planner.policy_iteration import estimate_item_lifetime_days
from longplay.arrays import SECONDS_PER_DAY

START_TIMESTAMP = 1_767_225_600


@pytest.mark.heavy
def test_each_slot_of_a_feed_is_scored_after_the_slots_before_it():
    """Users like tag 0 best, but like an item far less right after another of its tag."""
    rng = np.random.default_rng(0)
    items = rng.integers(120, size=(3000, 8))
    tags = items % 4
    is_repeat = np.diff(tags, prepend=-1) == 0
    rewards = rng.random(items.shape) < np.where(is_repeat, 0.05, np.where(tags == 0, 0.7, 0.5))
    events = pl.DataFrame(
        {"user_id": np.arange(3000).repeat(8), "item_id": items.ravel(), "reward": rewards.ravel().astype(int)}
    )
    item_table = pl.DataFrame({"item_id": range(120)}).with_columns(tags=pl.format("t{}", pl.col("item_id") % 4))
    model = longplay.train(longplay.read_log(events, items=item_table, settings={"effort": 3}), "features")

    def compute_repeat_rate(agent):
        recommendations = dataclasses.replace(model, agent=agent).recommend(np.arange(16), k=6)
        list_tags = recommendations["item"].cast(int).to_numpy().reshape(16, 6) % 4
        return np.mean(np.diff(list_tags) == 0)

    head = model.agent.head
    assert type(create_myopic_agent(head, np.zeros(()), 96, is_page=True)) is Myopic
    assert compute_repeat_rate(Myopic(head)) > 0.8
    assert compute_repeat_rate(create_myopic_agent(head, np.zeros((), np.float32), 96, is_page=False)) < 0.1


@pytest.mark.parametrize(("has_publication_times", "expected_days"), [(True, 3), (False, np.inf)])
def test_item_lifetime_is_twice_the_median_age_at_a_like(has_publication_times, expected_days):
    days = np.arange(40)
    publication_times = START_TIMESTAMP + days * int(SECONDS_PER_DAY)
    events = pl.DataFrame({"user_id": days % 4, "item_id": days, "timestamp": publication_times + 36 * 3600})
    items = pl.DataFrame({"item_id": days, "published_time": publication_times})
    _, data = build_log_and_data(events, items if has_publication_times else None)
    assert estimate_item_lifetime_days(data) == expected_days
