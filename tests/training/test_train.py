"""`train`: what `auto` chooses, reproducibility, budgets, and invalid input."""

import json

import numpy as np
import polars as pl
import pytest
from tiny_logs import build_events_frame
from user_simulator import UserSimulator

import longplay
from longplay import InputError
from longplay.logs.capabilities import infer_feedback_type
from longplay.training.trainer import Trainer


def test_auto_chooses_the_planner_where_items_affect_leaving(trained):
    report = trained.fresh("auto").report
    assert report["chosen"] == "planner"
    assert report["verdict"]["long_term"] == "better"
    assert report["verdict"]["lift"]["low"] > 0
    losses = report["validation"]["models"]
    head_loss = losses[report["response_head"]["name"]]
    assert head_loss == min(losses.values())
    assert head_loss < losses["popularity"]
    assert set(report["user_model"]) == {"response", "stay", "return"}


def test_the_same_seed_gives_the_same_file(trained, feed, tmp_path):
    events, items = feed
    shuffled_log = longplay.read_log(events.sample(fraction=1, shuffle=True, seed=0), items=items)
    trained.fresh("auto").save(tmp_path / "original")
    Trainer(shuffled_log, 0).train("auto").save(tmp_path / "shuffled")
    expected_bytes = (tmp_path / "original/model.safetensors").read_bytes()
    assert (tmp_path / "shuffled/model.safetensors").read_bytes() == expected_bytes

    other_seed_model = longplay.train(shuffled_log, "features", seed=1)
    other_seed_model.save(tmp_path / "other_seed")
    assert other_seed_model.report["validation"] != trained("features").report["validation"]


@pytest.mark.usefixtures("no_networks")
def test_where_leaving_is_random_auto_is_myopic_and_the_planner_agrees_with_it():
    simulator = UserSimulator(users=100)
    events = simulator.generate_log(lambda request: -1.5, visit_count=8)
    events = events.with_columns(user_id=pl.format("secret-{}", "user_id"))
    log = longplay.read_log(events, items=simulator.build_items_frame())
    auto_model = longplay.train(log, "auto")
    planner_model = longplay.train(log, "planner")

    assert auto_model.report["chosen"] == "myopic"
    assert auto_model.report["verdict"]["long_term"] == "inconclusive"
    user_ids = auto_model.users[:16]
    expected_items = auto_model.recommend(user_ids, k=1)["item"]
    assert planner_model.recommend(user_ids, k=1)["item"].equals(expected_items)
    assert "secret" not in json.dumps(planner_model.report)


@pytest.mark.parametrize(
    ("transform_events", "expected_reason"),
    [
        (lambda events: events.drop("reward"), "positives alone"),
        (lambda events: events.drop("timestamp"), "neither times nor visits"),
        (lambda events: events.filter(pl.col("timestamp").diff().over("user_id") > 1800), "sampled by item"),
        (lambda events: events.filter(pl.col("user_id") < 10), "Log more"),
    ],
)
def test_a_log_without_long_term_evidence_reports_the_reason(feed, transform_events, expected_reason):
    events, _ = feed
    report = longplay.train(transform_events(events), budget=1e-3).report
    assert report["chosen"] == "myopic"
    assert report["verdict"]["long_term"] == "inconclusive"
    assert expected_reason in report["verdict"]["reason"]


def test_an_exhausted_budget_still_gives_a_model(feed):
    events, _ = feed
    model = longplay.train(events, budget=1e-3)
    assert list(model.report["validation"]["models"]) == ["popularity", "blend"]
    assert "budget" in model.report["verdict"]["reason"]
    assert len(model.recommend(1)) == 10


@pytest.mark.parametrize(
    "rows",
    [
        [("u", f"i{index}", index, index % 2) for index in range(20)],
        [(f"u{index}", "only", 0, 1) for index in range(20)],
    ],
    ids=["one user", "one item and one timestamp"],
)
@pytest.mark.reported
def test_a_degenerate_log_gives_a_model(rows, tmp_path):
    model = longplay.train(build_events_frame(rows))
    model.save(tmp_path)
    scores = model.recommend("new")["score"]
    assert np.isfinite(scores[0])


@pytest.mark.parametrize(
    ("rewards", "arguments", "message"),
    [
        ([1, 0], {}, "too few"),
        ([0] * 9, {}, "No event in the log has a positive reward"),
        ([1, 0] * 4, {"settings": {"rows": "chosen"}}, "4 positives"),
        ([1] * 9, {"agent": "features"}, "learns from skips"),
        ([1] * 9, {"agent": "oracle"}, "Unknown agent 'oracle'.*planner"),
        ([1] * 9, {"agent": "deepfm"}, "Unknown agent 'deepfm'"),
        ([1] * 9, {"budget": 0}, "budget cannot be 0"),
        ([1] * 9, {"seed": -1}, "seed cannot be -1"),
        ([1] * 9, {"settings": {"surface": "page"}}, "read_log"),
    ],
)
def test_invalid_input_is_rejected(rewards, arguments, message):
    rows = [("u", f"i{index}", index, reward) for index, reward in enumerate(rewards)]
    log = longplay.read_log(build_events_frame(rows))
    with pytest.raises(InputError, match=message):
        longplay.train(log, **arguments)


@pytest.mark.parametrize(
    ("rewards", "expected_type", "expected_threshold"),
    [
        ([0, 5, 0], "binary", 0),
        ([1, 1], "choice", 0),
        ([1, 3, 5], "choice", 0),
        ([-1, 0, 2], "real", 0),
        (range(1, 100), "real", 50),
    ],
)
def test_the_feedback_type_is_inferred_from_the_rewards(rewards, expected_type, expected_threshold):
    feedback_type, like_threshold, _ = infer_feedback_type(np.array(rewards, np.float32))
    assert feedback_type == expected_type
    assert like_threshold == expected_threshold


@pytest.mark.parametrize(("rewards", "expected_threshold"), [([1, 3, 5], 3), ([4, 5, 5], 4)])
def test_ratings_of_shown_items_are_split_into_likes_and_skips(rewards, expected_threshold):
    feedback_type, like_threshold, _ = infer_feedback_type(np.array(rewards, np.float32), "shown")
    assert feedback_type == "real"
    assert like_threshold == expected_threshold


def test_a_small_validation_split_without_likes_does_not_determine_the_predictions():
    rows = []
    for index in range(200):
        is_liked = index % 9 == 0 and index < 180
        rows.append((f"u{index % 20}", f"i{index % 31}", index, int(is_liked)))
    events = build_events_frame(rows)
    predictions = longplay.train(events, "popularity").predict(events)
    assert predictions.mean() == pytest.approx(0.1, abs=0.03)
