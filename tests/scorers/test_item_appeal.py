"""Topic affinity, net of the appeal of the items that were shown."""

import dataclasses

import jax
import numpy as np
import polars as pl
import pytest
from tiny_logs import build_events_frame, build_log_and_data

from longplay.scorers.item_appeal import add_item_appeals
from longplay.state.features import compute_topic_affinity
from longplay.state.replay import get_states, take_rows


def test_likes_of_items_that_everyone_likes_are_not_a_taste():
    """Everyone likes items 0 to 3, which have the tag `a`, and skips items 4 to 7."""
    rows = [(f"user {user}", item, 60 * item, int(item < 4)) for user in range(60) for item in range(8)]
    items = pl.DataFrame({"item_id": range(8), "tags": list("aaaabbbb")})
    log, data = build_log_and_data(build_events_frame(rows), items)
    catalogue = add_item_appeals(data, np.ones(len(rows), bool)).catalogue
    appeals = np.asarray(catalogue.item_appeals)[log.items.encode_exact(np.arange(8))]
    assert appeals == pytest.approx([0.5] * 4 + [-0.5] * 4, abs=0.02)

    state = jax.device_put(take_rows(get_states(catalogue, data.events, np.array([1])), 0))
    raw_affinities = compute_topic_affinity(dataclasses.replace(catalogue, item_appeals=None), state)
    assert abs(raw_affinities[0]).tolist() == pytest.approx([4 * (4 - 2) / (4 + 8)] * 2, abs=1e-4)
    assert abs(compute_topic_affinity(catalogue, state)[np.array([0, 5])]).max() < 0.1
