"""The dynamics scorer's features and controls, against values worked out by hand."""

import jax
import numpy as np
import polars as pl
import pytest
from lookahead_models import add_noise
from tiny_logs import TAGGED_ITEMS, build_events_frame, build_log_and_data

from longplay.nets.layers import MLP, Dense
from longplay.scorers.dynamics import ResponseInputs, ResponseNetwork, apply_examination
from longplay.scorers.dynamics_fit import mark_forgotten_likes
from longplay.scorers.history_features import WINDOW_FILTER, HistoryFeatures, compute_filters, compute_page_lags
from longplay.scorers.item_profiles import (
    ItemProfiles,
    cluster_items,
    compute_item_profiles,
    compute_later_changes,
)
from longplay.state.replay import collect_observations, observe_full_state, take_rows


def test_filters_weigh_an_event_by_its_lag_visit_and_age():
    filters = compute_filters(np.array([0, 1, 3]), np.array([True, True, False]), np.array([0, 0, 12 * 3600]))
    assert filters[:3].tolist() == [[0, 1, 0], [0, 0, 0], [0, 0, 1]]
    expected_smooth_filters = [[0, 1, 0.25], [0, 1, 0.64], [0, 1, 0.9025], [0, 1, 1], [0, 1, 0], [0, 1, 0.25]]
    np.testing.assert_allclose(filters[12:], expected_smooth_filters, atol=1e-6)


def test_page_features_ignore_the_responses_on_the_current_page():
    def observe_last_slot(last_page_reward):
        rewards = [1, 0, 0, 1, 0, 1] * 4 + [last_page_reward, 0]
        rows = [("u", "abcdef"[index % 6], 1e9 + 31 * (index // 2), reward) for index, reward in enumerate(rewards)]
        _, data = build_log_and_data(build_events_frame(rows), TAGGED_ITEMS, surface="page")
        states = collect_observations(data.catalogue, data.events, observe_full_state, rows=np.array([25]))
        state = take_rows(states, 0)
        profiles = ItemProfiles(np.eye(7, 16, dtype=np.float32), np.ones((7, 3), np.float32))
        features = jax.device_put(HistoryFeatures(profiles, None, is_page=True))
        assert compute_page_lags(state)[:5].tolist() == [0, 1, 1, 2, 2]
        totals = features.summarise_earlier_events(data.catalogue, state).totals
        assert totals[:, WINDOW_FILTER].tolist() == [25, 12 + last_page_reward]
        return jax.jit(HistoryFeatures.compute_pair_features)(features, data.catalogue, state, np.arange(7))

    np.testing.assert_allclose(observe_last_slot(0), observe_last_slot(1), atol=1e-6)


def test_later_change_compares_the_steps_on_both_sides_within_a_user():
    rows = [(user, "a", 60 * step, 1) for user in "uvwxy" for step in range(4)]
    _, data = build_log_and_data(build_events_frame(rows))
    changes = compute_later_changes(data.events, np.tile([1.0, 0, 2, 6], 5))
    assert changes.tolist() == [0, 4 - 1, 6 - 0.5, 0] * 5


def test_like_is_forgotten_once_it_leaves_the_window():
    items = ["a", *["b"] * 31, "a", "a", "b"]
    rows = [("u", item, 60 * step, int(step == 0)) for step, item in enumerate(items)]
    rows += [(user, "a", 0, 0) for user in map(str, range(20))]
    log, data = build_log_and_data(build_events_frame(rows), bots="keep")
    assert data.catalogue.window_size == 32
    is_forgotten = mark_forgotten_likes(data, np.arange(data.events.row_count))
    is_first_user = data.events.user == log.users.encode_one("u")
    assert np.flatnonzero(is_forgotten[is_first_user]).tolist() == [33]
    assert not is_forgotten[~is_first_user].any()


def test_embeddings_and_clusters_recover_hidden_tastes(two_cluster_events):
    log, data = build_log_and_data(two_cluster_events.select("user_id", "item_id", "reward"))
    embeddings = compute_item_profiles(data.events, data.scaled_rewards, np.zeros(61), seed=0).embeddings
    parities = log.items.names.cast(pl.Int64).to_numpy() % 2
    has_same_parity = parities[:, None] == parities
    assert ((embeddings[1:] @ embeddings[1:].T > 0) == has_same_parity).all()
    clusters = cluster_items(embeddings, seed=0)
    assert clusters[0] == 0
    assert has_same_parity[clusters[1:, None] == clusters[1:]].all()


def test_skips_cannot_raise_a_prediction_whatever_the_weights():
    rng = np.random.default_rng(0)
    layers = [Dense.initialize(rng, 3, 8), Dense.initialize(rng, 3, 8), MLP.initialize(rng, (8, 1))]
    network = ResponseNetwork(*layers, Dense.initialize(rng, 3, 1), Dense.initialize(rng, 8, 4), np.zeros(1))
    network = add_noise(network, rng, scale=1)
    inputs = ResponseInputs(rng.normal(size=3), rng.normal(size=(100, 3)), rng.random((100, 4)))
    assert (network(inputs._replace(skip_counts=inputs.skip_counts + 1)) < network(inputs)).all()


def test_examination_multiplies_the_probability():
    predictor = apply_examination("binary", jax.numpy.zeros(()), np.float32(0))
    assert float(predictor) == pytest.approx(np.log(0.25 / 0.75))


def test_profile_of_a_rare_item_does_not_reveal_its_users_responses(two_cluster_events):
    item_ids = pl.when(pl.col("user_id") < 3).then(pl.col("item_id") + 100).otherwise("item_id")
    log, data = build_log_and_data(two_cluster_events.select("user_id", "reward", item_id=item_ids))
    profiles = compute_item_profiles(data.events, data.scaled_rewards, np.zeros(log.items.size), seed=0)
    is_common = log.items.names.cast(pl.Int64).to_numpy() < 100
    for table in profiles:
        assert table[1:].any(1).tolist() == is_common.tolist()
