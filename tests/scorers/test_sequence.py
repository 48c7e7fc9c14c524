"""The sequence models read long histories and the times between events."""

import jax
import numpy as np
import polars as pl
import pytest

import longplay
from longplay.nets.encoders import SelfAttentionEncoder
from longplay.scorers.sequence import compute_gap_buckets


def test_gap_buckets_match_worked_example():
    gaps = np.array([5, 0, 0.4, 3, 4, 15, 16, 3600, 1e9])
    assert compute_gap_buckets(gaps, np.arange(9) > 0).tolist() == [0, 1, 1, 2, 3, 3, 4, 7, 13]


def test_attention_suffix_equals_the_end_of_the_whole_output():
    rng = np.random.default_rng(0)
    encoder = SelfAttentionEncoder.initialize(rng, width=8, length=6)
    inputs = rng.normal(size=(2, 6, 8)).astype(np.float32)
    segments = np.array([[0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1]])
    outputs, suffix = jax.jit(lambda: (encoder(inputs, segments), encoder.encode_suffix(inputs, segments, 4)))()
    np.testing.assert_allclose(suffix, outputs[:, 4:], atol=1e-5)


def test_next_item_can_depend_on_the_latest_gap():
    """An event that comes a day after the previous one is followed by one of items 4 to 7, and any other by 0 to 3."""
    rng = np.random.default_rng(0)
    is_long_gap = rng.random((1000, 12)) < 0.5
    times = 1_700_000_001 + np.cumsum(np.where(is_long_gap, 86_400, 10), 1)
    items = rng.integers(4, size=times.shape) + 4 * np.roll(is_long_gap, 1, axis=1)
    events = pl.DataFrame({"user_id": np.arange(1000).repeat(12), "item_id": items.ravel(), "timestamp": times.ravel()})
    model = longplay.train(events, "attention", settings={"repeats": "allow", "width": 16})
    top_items = model.recommend(np.arange(200), k=1)["item"].cast(int).to_numpy()
    assert np.mean(top_items // 4 == is_long_gap[:200, -1]) > 0.9


@pytest.mark.heavy
def test_attention_reads_an_event_that_is_more_than_32_events_old():
    """Each user's first 8 events have one of 4 items, which determines the item after 33 random ones."""
    rng = np.random.default_rng(0)
    first_items = rng.integers(4, size=1000)
    items = np.column_stack([*[first_items] * 8, rng.integers(16, 20, (1000, 33)), first_items + 8])
    events = pl.DataFrame({"user_id": np.arange(1000).repeat(42), "item_id": items.ravel()})
    events = events.with_columns(timestamp=1_700_000_001 + pl.int_range(pl.len()))
    is_held_out = (pl.col("user_id") < 100) & pl.col("user_id").is_last_distinct()
    model = longplay.train(events.filter(~is_held_out), "attention", settings={"repeats": "allow", "width": 16})
    top_items = model.recommend(np.arange(100), k=1, candidates=np.arange(8, 12))["item"].cast(int).to_numpy()
    assert np.mean(top_items == first_items[:100] + 8) > 0.9
