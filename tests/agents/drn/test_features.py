"""DRN's features, compared with values calculated by hand."""

import numpy as np
import pytest
from ranker_logs import TWO_USER_EVENTS
from tiny_logs import TAGGED_ITEMS, build_events_frame, build_log_and_data

from longplay.agents.drn.features import (
    build_window_masks,
    compute_drn_context_features,
    compute_item_freshness,
    compute_user_item_features,
)
from longplay.agents.rankers.training_rows import create_feature_extractor
from longplay.settings.algorithms import RankerConfig
from longplay.state.replay import collect_observations, observe_full_state, take_rows

LOG, DATA = build_log_and_data(build_events_frame(TWO_USER_EVENTS), TAGGED_ITEMS)


@pytest.fixture(scope="module")
def noon_state():
    """The state of user u at the request at noon."""
    states = collect_observations(DATA.catalogue, DATA.events, observe_full_state)
    return take_rows(states, 3)


def test_user_item_features_count_similar_events_in_five_windows(noon_state):
    """Item b shares a tag with both of u's clicks, which are 5 and 48 hours old. Item e shares one with the skip."""
    window_masks = build_window_masks(noon_state, has_timestamps=True, include_skips=True)
    items = LOG.items.encode_exact(["b", "e", "f"])
    features = compute_user_item_features(DATA.catalogue, noon_state, window_masks, items)

    counts = np.round(np.expm1(features)).reshape(3, 2, 10)
    tag_counts = counts[:, 0].tolist()
    same_item_counts = counts[:, 1].tolist()
    assert tag_counts[:2] == [[0, 1, 1, 2, 2, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 1, 1, 1, 1]]
    assert same_item_counts == [[0] * 10, [0] * 10, [0, 1, 1, 1, 1, 0, 0, 0, 0, 0]]


def test_context_features_encode_time_of_day_and_weekday(noon_state):
    features = compute_drn_context_features(DATA.catalogue, noon_state, np.zeros(0, int))
    assert features == pytest.approx([0, 0, -1, 1, 0, 0, 0, 1, 0, 0, 0], abs=1e-5)


def test_item_age_counts_hours_since_first_event(noon_state):
    """Item c has no events."""
    feature_extractor = create_feature_extractor(DATA, RankerConfig())
    release_minutes = feature_extractor.item_release_minutes[LOG.items.encode_exact(["b", "c"])]
    age_hours = np.expm1(compute_item_freshness(noon_state, release_minutes))
    assert age_hours == pytest.approx([30, 0])
