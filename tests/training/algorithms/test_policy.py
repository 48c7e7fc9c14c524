"""DORL and its baselines, through `train`."""

import numpy as np
import polars as pl
import pytest
from tiny_logs import build_events_frame, build_log_and_data

import longplay
from longplay.agents.policy.offline_data import build_offline_transitions
from longplay.logs.events.outcomes import compute_visit_outcomes
from longplay.training.trainer import Trainer


def compute_tag_repeat_rate(model, feed, window_size):
    """Returns the fraction of list items that share a tag with one of the `window_size` items before them."""
    events, items = feed
    tag_by_item = dict(items.cast(str).iter_rows())
    next_day = events["timestamp"].max() + 86_400
    recommended_items = model.recommend(range(16), at=next_day)["item"]
    tags = np.reshape([tag_by_item[item] for item in recommended_items], (16, -1))
    matches_by_lag = [tags[:, window_size:] == tags[:, window_size - lag : -lag] for lag in range(1, window_size + 1)]
    return np.any(matches_by_lag, axis=0).mean()


def test_dorl_learns_tag_fatigue_from_the_log_alone(feed, trained):
    events, items = feed
    model = longplay.train(longplay.read_log(events, items=items), "dorl", settings={"effort": 0.3})
    assert compute_tag_repeat_rate(model, feed, 2) < 0.05
    assert compute_tag_repeat_rate(trained("myopic"), feed, 2) > 0.2
    assert model.report["user_model"]["response"]["auc"] > 0.65


def test_each_bandit_follows_its_selection_rule(feed, trained):
    assert compute_tag_repeat_rate(trained("greedy-no-repeat"), feed, 4) == 0
    assert compute_tag_repeat_rate(trained("greedy"), feed, 4) > 0

    top_items = {}
    for agent in ("greedy", "epsilon-greedy", "random", "ucb"):
        top_items[agent] = trained(agent).recommend(range(150), k=1)["item"]
    assert (top_items["greedy"] != top_items["epsilon-greedy"]).mean() == pytest.approx(0.1, abs=0.06)
    assert top_items["random"].n_unique() > 80
    first_unshown_item = 190
    assert (top_items["ucb"].cast(int) >= first_unshown_item).mean() > 0.9
    assert (top_items["greedy"].cast(int) >= first_unshown_item).mean() < 0.1


@pytest.mark.heavy
def test_the_uncertainty_penalty_makes_mopo_prefer_the_low_variance_item():
    rng = np.random.default_rng(0)
    items = rng.integers(2, size=4000)
    rewards = np.where(items, 1.0, rng.choice([0, 3.0], 4000))
    events = pl.DataFrame({"user_id": np.arange(4000) // 20, "item_id": items, "reward": rewards})
    trainer = Trainer(longplay.read_log(events, settings={"repeats": "allow", "discount": 0}), 0)
    unpenalised_model = trainer.train("mopo", uncertainty_weight=0, effort=0.03)
    penalised_model = trainer.train("mopo", uncertainty_weight=3, effort=0.03)
    assert unpenalised_model.recommend("new", k=1)["item"][0] == "0"
    assert penalised_model.recommend("new", k=1)["item"][0] == "1"


@pytest.mark.parametrize("agent", ["dorl", "bcq"])
def test_with_implicit_feedback_a_list_can_be_longer_than_the_action_space(feed, agent, tmp_path):
    events, _ = feed
    log = longplay.read_log(events.filter(reward=1).select("user_id", "item_id"))
    longplay.train(log, agent, settings={"effort": 0.03, "actions": 4, "encoder": "lstm"}).save(tmp_path)
    recent_events = pl.DataFrame({"user_id": ["new"], "item_id": [7]})
    lists = longplay.load(tmp_path).recommend("new", recent=recent_events)
    assert lists["score"].is_finite().sum() == 10
    assert lists["item"].n_unique() == 10


def test_offline_transitions_distinguish_leaving_from_the_end_of_the_log(trained):
    rows = [("u", "a", 0, 1), ("u", "b", 9, 0), ("u", "c", 9000, 1), ("u", "d", 9009, 1), ("v", "a", 0, 0)]
    _, data = build_log_and_data(build_events_frame(rows))
    outcomes = compute_visit_outcomes(data.events, end_time=9009, gap_seconds=1800)
    action_space = trained("bcq").agent.action_space
    transitions = build_offline_transitions(data, outcomes, action_space, None, np.random.default_rng(0))
    assert transitions.stay_probability.tolist() == [1, 0, 1, 0]
    assert transitions.reward.tolist() == [1, 0, 1, 0]
    assert transitions.observation.items[:, 0].tolist() == [0, 1, 0, 0]
    assert transitions.next_observation.items[[0, 2], 0].tolist() == [1, 3]


def test_with_implicit_feedback_ucb_still_prefers_popular_items():
    items = np.random.default_rng(0).zipf(1.3, 3000) % 200
    events = pl.DataFrame({"user_id": np.arange(3000), "item_id": items})
    model = longplay.train(events, "ucb", settings={"effort": 0.3})
    assert model.recommend(0, k=1, exclude=[items[0]])["item"][0] in ("1", "2")


def test_expired_items_are_not_actions(feed):
    events, items = feed
    items = items.with_columns(available_until=pl.when(pl.col("item_id") >= 20).then(pl.lit("2020-01-01")))
    model = longplay.train(longplay.read_log(events, items=items), "cql", settings={"effort": 0.03})
    actions = np.asarray(model.agent.action_space.items)
    action_ids = model.log.items.decode(actions[actions > 0])
    assert sorted(action_ids.cast(int)) == list(range(20))
