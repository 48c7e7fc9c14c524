"""A training row's features must not leak its own response or a later one."""

import jax
import numpy as np
import polars as pl
import pytest
from ranker_logs import NOON, TWO_USER_EVENTS, build_rows_and_indices
from tiny_logs import build_events_frame


def get_causal_features(rows):
    """Omits the last five candidate features. They depend on the log's mean reward, a constant of the model."""
    return jax.tree.leaves((rows.request, rows.candidates.features[..., :-5]))


@pytest.mark.parametrize(
    ("surface", "third_event_time", "first_flipped_index"), [("feed", NOON - 1, 3), ("page", NOON, 2)]
)
def test_features_are_independent_of_current_and_later_requests(surface, third_event_time, first_flipped_index):
    """On a page, the earlier slots belong to the current request."""
    events = build_events_frame([*TWO_USER_EVENTS[:2], ("u", "c", third_event_time, 0), *TWO_USER_EVENTS[3:]])
    is_flipped = pl.int_range(6).is_between(first_flipped_index, 3)
    flipped_events = events.with_columns(reward=pl.when(is_flipped).then(1 - pl.col("reward")).otherwise("reward"))

    rows, row_indices = build_rows_and_indices(events, surface=surface)
    flipped_rows, _ = build_rows_and_indices(flipped_events, surface=surface)

    first_user_rows = row_indices[:4]
    for features, flipped_features in zip(get_causal_features(rows), get_causal_features(flipped_rows), strict=True):
        np.testing.assert_array_equal(features[first_user_rows], flipped_features[first_user_rows])
    item_event_counts = np.expm1(rows.candidates.features[row_indices[3], 0, -15:-10])
    assert item_event_counts.round().tolist() == [0, 0, 0, 1, 1]
