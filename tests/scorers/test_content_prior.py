"""An item's prior from its tags and features."""

import numpy as np
import polars as pl
import pytest
from tiny_logs import build_log_and_data

from longplay.scorers.content_prior import compute_content_priors


def compute_priors(like_probabilities):
    """Items 0 to 199 have 90 events each, and items 200 and 201 have none."""
    rng = np.random.default_rng(0)
    items = np.tile(np.arange(200), 90)
    rewards = rng.random(len(items)) < like_probabilities[items]
    events = pl.DataFrame({"user_id": np.arange(90).repeat(200), "item_id": items, "reward": rewards.astype(int)})
    item_ids = np.arange(202)
    item_table = pl.DataFrame({"item_id": item_ids, "tags": np.where(item_ids % 2, "odd", "even")})
    log, data = build_log_and_data(events, item_table)
    return compute_content_priors(data)[log.items.encode_exact(item_ids)]


def test_item_without_events_gets_the_shrunk_excess_of_its_tag():
    priors = compute_priors(np.where(np.arange(200) % 2, 0.5, 0.3))
    assert priors[200:] == pytest.approx([-0.09, 0.09], abs=0.015)


def test_prior_does_not_depend_on_the_rewards_of_its_own_item():
    like_probabilities = np.where(np.arange(200) % 2, 0.5, 0.3)
    like_probabilities[0] = 1
    priors = compute_priors(like_probabilities)
    assert priors[0] == pytest.approx(-0.09, abs=0.015)
