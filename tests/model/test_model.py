"""The table interface of `Model`."""

import dataclasses
import pickle
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from tiny_logs import TAGGED_ITEMS, build_events_frame
from user_simulator import UserSimulator

import longplay
from longplay import InputError
from longplay.state.replay import build_cached_states
from longplay.training.data import prepare_training_data

TRAINING_ROWS = [
    ("007", "a", 0, 1),
    ("007", "b", 9, 0),
    ("7", "a", 0, 1),
    ("7", "c", 9, 1),
    ("7", "b", 19, 1),
    ("8", "d", 5, 0),
]


@pytest.fixture(scope="module")
def small_model():
    items = TAGGED_ITEMS.with_columns(available_until=pl.Series([None] * 5 + ["1970-01-02"]))
    log = longplay.read_log(build_events_frame(TRAINING_ROWS), items=items)
    return longplay.train(log, "popularity")


def test_myopic_agent_ranks_by_predicted_reward(trained):
    model = trained("myopic")
    predictions = model.predict(pl.DataFrame({"user_id": "7", "item_id": range(200)}))
    lists = model.recommend(7, k=10)
    top_items = lists["item"].cast(int).to_numpy()
    np.testing.assert_allclose(lists["score"], predictions[top_items], rtol=1e-4)
    next_items = model.recommend(7, k=10, exclude=top_items)["item"].cast(int).to_numpy()
    assert predictions[next_items].max() <= predictions[top_items].min()


def test_recent_events_give_same_lists_as_replaying_full_log(feed):
    events, items = feed
    cutoff_time = events["timestamp"].quantile(0.7)
    early_log = longplay.read_log(events.filter(pl.col("timestamp") < cutoff_time), items=items)
    model = longplay.train(early_log, "features")
    full_log = longplay.read_log(events, items=items)
    assert full_log.users == model.log.users
    states = build_cached_states(model.catalogue, prepare_training_data(full_log).events)
    replayed_model = longplay.Model(full_log, model.catalogue, states, model.rules, model.agent, model.report)

    initial_lists = model.recommend(range(16))
    expected = replayed_model.recommend(range(16))
    assert not initial_lists["item"].equals(expected["item"])
    later_events = events.filter(pl.col("timestamp") >= cutoff_time)
    shuffled_events = events.sample(fraction=1, shuffle=True, seed=0)  # includes the training events
    for recent in (later_events, shuffled_events):
        assert_frame_equal(model.recommend(range(16), recent=recent), expected, rel_tol=1e-4)
    assert_frame_equal(model.recommend(range(16)), initial_lists)


@pytest.mark.parametrize("agent", ["features", "content"])
def test_unknown_user_gets_cold_start_items_from_tags_of_recent_events(agent):
    simulator = UserSimulator(users=600)  # with fewer users, validation often cannot detect that preferences help
    events = simulator.generate_log(
        lambda request: np.full(len(request.user), -2.0),
        lambda step: simulator.sample_items(step, simulator.items < 190),
        6,
    )
    items = simulator.build_items_frame().select("item_id", "tags")
    liked_tag = items["tags"][195]
    logged_items = items[:190]
    liked_items = logged_items.filter(pl.col("tags") == liked_tag)["item_id"][:12]
    skipped_items = logged_items.filter(pl.col("tags") != liked_tag)["item_id"][:12]
    recent_rows = []
    for offset, item in enumerate([*skipped_items, *liked_items]):
        recent_rows.append(("new", item, events["timestamp"].max() + offset, int(item in liked_items)))

    model = longplay.train(longplay.read_log(events, items=items), agent)
    recent = build_events_frame(recent_rows).to_pandas()
    lists = model.recommend("new", k=1, recent=recent, candidates=range(190, 200))
    assert items["tags"][int(lists["item"][0])] == liked_tag
    assert lists["source"][0] == agent


def test_skipped_item_ranks_last_during_cooldown(small_model):
    during_cooldown = small_model.recommend("007", at=datetime(1970, 1, 1, 12, tzinfo=UTC))["item"]
    assert sorted(during_cooldown[:-1]) == list("cdef")
    assert during_cooldown[-1] == "b"
    after_cooldown = small_model.recommend("007", at=datetime(1970, 3, 1, tzinfo=UTC))["item"]
    assert sorted(after_cooldown) == list("bcde")  # f has expired
    assert after_cooldown[-1] == "d"


def test_ids_that_differ_in_leading_zeros_are_different_users(small_model):
    assert sorted(small_model.recommend(7, at=19)["item"]) == list("def")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k must be a positive integer, got 0"),
        ({"users": [None]}, "missing"),
        ({"context": {"tab": 1}}, "Unknown context 'tab'"),
    ],
)
def test_invalid_request_is_rejected(small_model, arguments, message):
    with pytest.raises(InputError, match=message):
        small_model.recommend(**{"users": "7"} | arguments)


def test_evaluate_uses_only_new_events_and_counts_unknown_items_as_misses(small_model):
    new_rows = [("007", "c", 99, 1), ("unknown user", "unknown item", 99, 1), ("8", "e", 99, 0)]
    result = small_model.evaluate(build_events_frame(TRAINING_ROWS + new_rows), k=1)
    assert result["events"] == 3
    assert result["users"] == 3
    assert result["prediction"]["rows"] == 3
    assert result["ranking"]["popularity"]["hit_ratio"]["mean"] == 0.5
    with pytest.raises(InputError, match="trained on every event"):
        small_model.evaluate(build_events_frame(TRAINING_ROWS))


def test_predictor_is_cached_per_instance_and_is_not_pickled(small_model):
    predictor = small_model.predictor
    assert small_model.predictor is predictor
    fallback_model = dataclasses.replace(small_model, agent=predictor.fallback_agent)
    assert fallback_model.predictor.agent is predictor.fallback_agent
    assert b"Predictor" not in pickle.dumps(small_model)


def test_repeat_items_are_recommended_unless_forbidden():
    rng = np.random.default_rng(0)
    repeated_items = rng.integers(100, size=(100, 3))
    events = pl.DataFrame({"user_id": np.arange(100).repeat(12), "item_id": np.tile(repeated_items, 4).ravel()})
    model = longplay.train(events, "knn")
    assert model.report["repeats"] == "allow"
    assert int(model.recommend(0, k=1)["item"][0]) in repeated_items[0]
    no_repeat_model = longplay.train(events, "knn", settings={"repeats": "forbid"})
    assert set(no_repeat_model.recommend(0)["item"].cast(int)).isdisjoint(repeated_items[0])


@pytest.mark.reported
def test_low_ratings_do_not_count_towards_popularity():
    rows = []
    for user in range(20):
        rows.append((user, "disliked", 1))
        rows.append((user, f"liked {user % 2}", 5))
    rows += [(20, "liked 0", 5), (20, "liked 1", 2), (21, "other", 4)]
    model = longplay.train(pl.DataFrame(rows, ["user", "item", "rating"], orient="row"), "popularity")
    assert model.recommend("new")["item"][-1] == "disliked"
    assert model.recommend(20, 2)["item"].to_list() == ["other", "disliked"]
