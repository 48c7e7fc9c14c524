"""`train_from`: updating a model with later events, or retraining it where that is not possible."""

import dataclasses
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import longplay
from longplay import InputError
from longplay.logs.incremental.catalogue_growth import merge_new_data
from longplay.training.incremental import get_full_retrain_reason

FORMATS = Path(__file__).parents[1] / "model/formats"


@pytest.fixture
def later_events(feed):
    """81 events: forty new users like the new item "good" and skip the new item "bad", and user 3 likes "good"."""
    events, _ = feed
    rows = []
    for user in range(40):
        rows.append((f"n{user}", "good", 1))
        rows.append((f"n{user}", "bad", 0))
    rows.append(("3", "good", 1))
    frame = pl.DataFrame(rows, ["user_id", "item_id", "reward"], orient="row")
    return frame.with_columns(timestamp=events["timestamp"].max() + 5000 + pl.int_range(pl.len()))


def test_a_model_is_updated_with_new_events_users_and_items(trained, feed, later_events, fit_recorder, tmp_path):
    old_model = trained("auto")
    new_items = pl.DataFrame({"item_id": ["good", "bad", "unseen"], "tags": ["t1", "t1", "t2|fresh"]})
    old_events = feed[0][:400]
    old_predictions = old_model.predict(old_events)
    fit_recorder.fits.clear()

    longplay.train_from(old_model, later_events, items=new_items).save(tmp_path)
    model = longplay.load(tmp_path)
    assert fit_recorder.fits
    assert all(is_refit for _, is_refit in fit_recorder.fits)
    assert model.report["chosen"] == "planner"
    assert model.report["carried_on"]["events"] == 81
    assert "last full run" in model.report.render_html()

    good_reward, bad_reward = model.predict(pl.DataFrame({"user_id": ["5", "5"], "item_id": ["good", "bad"]}))
    assert good_reward > bad_reward + 0.3
    assert np.corrcoef(old_predictions, model.predict(old_events))[0, 1] > 0.97
    assert (old_model.predict(old_events) == old_predictions).all()
    lists = model.recommend(["3", "n7"], k=3, candidates=["good", "unseen"])
    assert lists.select("user", "item", "source").rows() == [("3", "unseen", "planner"), ("n7", "unseen", "planner")]
    assert model.recommend("5", k=3, tags="fresh")["item"].to_list() == ["unseen"]


@pytest.mark.parametrize("agent", ["knn", "ease", "mf", "gru", "content", "recent"])
def test_each_implicit_scorer_is_updated_from_a_log_that_overlaps_its_own(feed, agent):
    feed_events, items = feed
    events = feed_events.filter(reward=1).drop("reward").with_columns(pl.col("item_id").cast(str))
    is_new_item = pl.int_range(pl.len()) % 999 > 990
    events = events.with_columns(item_id=pl.when(is_new_item).then(pl.lit("new")).otherwise("item_id"))
    early_events = events[: len(events) * 9 // 10].filter(pl.col("item_id") != "new")
    old_model = longplay.train(longplay.read_log(early_events, items=items, settings={"effort": 0.1}), agent)

    model = longplay.train_from(old_model, events)
    assert model.log.events.row_count == len(events)
    new_event_count = len(events) - len(early_events)
    assert model.report["carried_on"] == {"full_run_events": len(early_events), "events": new_event_count}
    assert len(model.recommend("nobody", candidates=["new"])) == 1
    with pytest.raises(InputError, match="trained on every event"):
        longplay.train_from(model, events)


def remove_hyperparameters(model, events):
    return dataclasses.replace(model, recipes=None), events


def triple_rewards(model, events):
    return model, events.with_columns(pl.col("reward") * 3)


@pytest.mark.parametrize(
    ("change_inputs", "expected_reason"),
    [
        (remove_hyperparameters, "does not store its hyperparameters"),
        (triple_rewards, "different feedback type or scale"),
    ],
)
def test_a_model_that_cannot_be_updated_is_retrained_with_a_note(
    trained, feed, later_events, change_inputs, expected_reason
):
    old_model, events = change_inputs(trained("popularity"), later_events)
    model = longplay.train_from(old_model, events)
    assert expected_reason in model.report["log"]["notes"][-1]
    assert "carried_on" not in model.report
    assert model.log.events.row_count == len(feed[0]) + 81


@pytest.mark.parametrize(
    ("directory", "expected_reason"),
    [
        ("4/planner", "The model's item effects were found without the permutation check"),
        ("4/indexed", None),
        ("5/planner", None),
    ],
)
def test_a_stored_model_with_unchecked_item_effects_is_retrained(directory, expected_reason):
    model = longplay.load(FORMATS / directory)
    new_row = pl.DataFrame(
        {"user_id": 1, "item_id": 2, "timestamp": [model.log.end_time + 60], "reward": 1, "event": "click"}
    )
    merged = merge_new_data(model.log, new_row)
    assert merged.log.events.row_count == model.log.events.row_count + 1
    assert get_full_retrain_reason(model, merged) == expected_reason
