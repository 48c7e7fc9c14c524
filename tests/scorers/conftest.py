"""Synthetic logs whose optimal recommendations are known."""

import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def two_cluster_events():
    """Users prefer the items whose id has the parity of theirs, which no feature reveals. Clicks are rarer on "tv"."""
    rng = np.random.default_rng(0)
    users = np.arange(400).repeat(40)
    items = np.concatenate([rng.permutation(60)[:40] for _ in range(400)])
    devices = rng.choice(["phone", "tv"], len(users))
    click_probabilities = np.where(users % 2 == items % 2, 0.9, 0.1) * np.where(devices == "tv", 0.3, 1)
    is_clicked = rng.random(len(users)) < click_probabilities
    return pl.DataFrame({"user_id": users, "item_id": items, "device": devices, "reward": is_clicked.astype(int)})
