"""The calibration of the feature-based scorer."""

import numpy as np
import polars as pl
import pytest

import longplay


def test_predictions_are_calibrated_for_each_tag_and_context(two_cluster_events):
    items = pl.DataFrame({"item_id": range(60), "tags": ["even", "odd"] * 30})
    log = longplay.read_log(two_cluster_events, items=items, columns={"context": "device"})
    all_pairs = pl.DataFrame({"user_id": np.arange(200)}).join(items, how="cross")
    unseen_pairs = all_pairs.join(two_cluster_events, ["user_id", "item_id"], "anti")
    is_preferred = (unseen_pairs["user_id"] % 2 == unseen_pairs["item_id"] % 2).to_numpy()

    model = longplay.train(log, "features")

    for device, click_rate_factor in (("phone", 1), ("tv", 0.3)):
        predictions = model.predict(unseen_pairs.with_columns(device=pl.lit(device)))
        assert predictions[is_preferred].mean() == pytest.approx(0.9 * click_rate_factor, abs=0.1)
        assert predictions[~is_preferred].mean() == pytest.approx(0.1 * click_rate_factor, abs=0.1)
    assert model.report["user_model"]["response"]["calibration_error"] < 0.04


def test_real_rewards_are_predicted_in_the_units_of_the_log():
    rng = np.random.default_rng(0)
    items = np.concatenate([rng.permutation(30)[:10] for _ in range(200)])
    rewards = rng.gamma(20, 50 + 10 * items)
    events = pl.DataFrame({"user_id": np.arange(200).repeat(10), "item_id": items, "reward": rewards})

    model = longplay.train(events, "features")

    assert model.report["validation"]["measure"] == "squared error"
    predictions = model.predict(pl.DataFrame({"user_id": ["new", "new"], "item_id": [0, 29]}))
    assert predictions == pytest.approx([1000, 6800], abs=450)
