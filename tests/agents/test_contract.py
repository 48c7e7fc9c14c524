"""The contract that every registered agent must satisfy."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import longplay
from longplay.settings import AGENT_NAMES

USER_IDS = ["3", "1", "2"]


@pytest.fixture(scope="module", params=AGENT_NAMES)
def model(request, trained):
    return trained.fresh(request.param)


def test_lists_are_full_sorted_and_exclude_seen_items(model, feed):
    events, _ = feed
    lists = model.recommend([3, "1", 2, 3], k=10)
    assert lists.columns == ["user", "item", "rank", "score", "source"]
    assert lists["user"].to_list() == np.repeat(USER_IDS, 10).tolist()
    assert lists["rank"].to_list() == list(range(1, 11)) * 3
    assert lists["score"].is_finite().all()
    scores_by_user = lists["score"].to_numpy().reshape(3, 10)
    assert (np.diff(scores_by_user) <= 0).all()
    assert not lists.select("user", "item").is_duplicated().any()
    seen_pairs = events.select(user=pl.col("user_id").cast(str), item=pl.col("item_id").cast(str))
    assert lists.join(seen_pairs, ["user", "item"]).is_empty()
    assert set(lists["source"]) == {model.report["chosen"]}


def test_unknown_user_gets_labelled_fallback(model):
    lists = model.recommend(["unknown user", *USER_IDS], k=10)
    assert lists["source"].to_list() == ["fallback"] * 10 + [model.report["chosen"]] * 30
    expected_scores = model.recommend(USER_IDS, k=10)["score"]
    np.testing.assert_allclose(lists["score"][10:], expected_scores, rtol=1e-4, atol=1e-5)


def test_filters_are_exact_and_may_shorten_a_list(model, feed):
    _, items = feed
    tag_by_item = dict(items.cast(str).iter_rows())
    candidates = [*range(20), 5, "unknown item"]
    lists = model.recommend(
        list("wxyz"), 10, candidates=candidates, exclude=[0, 1], tags=["t0", "t1", "t2"], exclude_tags="t1"
    )
    expected_items = sorted(str(item) for item in range(2, 20) if tag_by_item[str(item)] in ("t0", "t2"))
    assert 0 < len(expected_items) < 10
    assert sorted(lists.filter(user="x")["item"]) == expected_items


def test_empty_requests_return_empty_results(model):
    empty_lists = model.recommend(USER_IDS).clear()
    assert_frame_equal(model.recommend([]), empty_lists)
    assert_frame_equal(model.recommend(USER_IDS, candidates=[]), empty_lists)
    empty_rows = pl.DataFrame(schema={"user_id": str, "item_id": str})
    assert model.predict(empty_rows).shape == (0,)


def test_predictions_are_probabilities_independent_of_reward_and_row_order(model, feed):
    events, _ = feed
    rows = events.tail(10).cast({"user_id": str, "item_id": str})
    rows[0, "user_id"] = "unknown user"
    rows[1, "item_id"] = "unknown item"
    predictions = model.predict(rows)
    assert predictions.shape == (10,)
    assert ((predictions > 0) & (predictions < 1)).all()
    reversed_predictions = model.predict(rows.drop("reward").reverse())
    np.testing.assert_allclose(reversed_predictions[::-1], predictions, rtol=1e-5)


def test_loaded_model_returns_identical_lists(model, tmp_path):
    model.save(tmp_path)
    loaded_model = longplay.load(tmp_path)
    assert_frame_equal(loaded_model.recommend(USER_IDS), model.recommend(USER_IDS), check_exact=True)
    assert loaded_model.report == model.report
