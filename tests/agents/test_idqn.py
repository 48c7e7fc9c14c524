"""IDQN's two towers, and its training on a log without skips."""

import jax
import numpy as np
import pytest

import longplay
from longplay.agents.drn.network_types import RankerInputs, RankerInputSizes
from longplay.agents.idqn import IDQNNetwork


@pytest.mark.parametrize(("has_skip_features", "time_order"), [(True, True), (False, True), (True, False)])
def test_towers_use_skips_and_order_only_if_enabled(has_skip_features, time_order):
    rng = np.random.default_rng(0)
    input_sizes = RankerInputSizes(request_size=5, action_size=3, embedding_size=4, has_skip_features=has_skip_features)
    network = IDQNNetwork.initialize(rng, input_sizes, dueling=True, time_order=time_order)
    network = jax.tree.map(lambda weights: rng.normal(0, 0.5, weights.shape).astype(np.float32), network)
    inputs = RankerInputs(
        request_features=rng.normal(size=5).astype(np.float32),
        liked_vectors=rng.normal(size=(3, 4)).astype(np.float32),
        skipped_vectors=rng.normal(size=(3, 4)).astype(np.float32),
        action_features=rng.normal(size=(2, 3)).astype(np.float32),
        item_vectors=rng.normal(size=(2, 4)).astype(np.float32),
    )
    apply_network = jax.jit(network.__call__)
    original_streams = apply_network(inputs)

    def changes_advantages(**changed_inputs):
        streams = apply_network(inputs._replace(**changed_inputs))
        assert streams.value == original_streams.value  # V reads only the user and context features
        return np.abs(streams.advantages - original_streams.advantages).max() > 1e-4

    assert changes_advantages(skipped_vectors=-inputs.skipped_vectors) == has_skip_features
    assert changes_advantages(liked_vectors=inputs.liked_vectors[::-1]) == time_order
    assert changes_advantages(liked_vectors=-inputs.liked_vectors)


def test_idqn_trains_and_reports_note_on_log_without_skips(feed):
    likes = feed[0].filter(reward=1).select("user_id", "item_id")
    model = longplay.train(likes, "idqn", settings={"effort": 0.03, "history": 1, "width": 8})
    assert "no skips" in model.report["method"]["notes"][0]

    recommendations = model.recommend([1], k=200)
    expected_items = set(likes["item_id"]) - set(likes.filter(user_id=1)["item_id"])
    assert sorted(recommendations["item"].cast(int)) == sorted(expected_items)
