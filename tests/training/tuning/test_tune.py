"""`tune`: its search, its metrics, its default ranges and its command."""

import json
import shlex
import sys

import numpy as np
import polars as pl
import pytest

import longplay
from longplay import InputError
from longplay.cli.app import main
from longplay.settings import AGENT_NAMES, Settings, describe_settings
from longplay.training.tuning import trial
from longplay.training.tuning.ranges import build_search_space
from longplay.training.tuning.search import get_default_values

# Each user repeats one item, so a list that may not repeat items never has a hit.
REPEAT_EVENTS = pl.DataFrame(
    {"user_id": np.arange(240) % 12, "item_id": np.arange(240) % 12, "timestamp": np.arange(240) * 1e5}
)
LEARNING_RATE_RANGE = {"learning_rate": "1e-4..1"}
BEST_LEARNING_RATE = 0.02
MAX_STABLE_LEARNING_RATE = 0.2


@pytest.fixture
def trial_logs(monkeypatch):
    """Replaces training with a function of the learning rate, and returns the list of the logs that trials get."""
    logs = []

    class FakeTrainer:
        def __init__(self, log, seed):
            logs.append(log)
            self.learning_rate = log.settings.learning_rate

        def train(self, agent):
            if self.learning_rate > MAX_STABLE_LEARNING_RATE:
                raise InputError("It diverged.")
            return self.learning_rate

    def compute_fake_metric(split, learning_rate):
        distance = abs(np.log(learning_rate / BEST_LEARNING_RATE))
        return np.full(3, -distance), np.arange(3)

    monkeypatch.setattr(trial, "Trainer", FakeTrainer)
    monkeypatch.setattr(trial.TuningSplit, "compute_metric_values", compute_fake_metric)
    return logs


def test_the_search_converges_despite_diverging_trials(trial_logs):
    result = longplay.tune(REPEAT_EVENTS, "bpr", 48, ranges=LEARNING_RATE_RANGE, settings={"width": 16})
    learning_rates = np.array([entry["settings"]["learning_rate"] for entry in result["trials"]])
    assert len(learning_rates) == 48
    assert learning_rates[0] == 0.01
    expected_failures = ["It diverged." if rate > MAX_STABLE_LEARNING_RATE else None for rate in learning_rates]
    assert [entry["failure"] for entry in result["trials"]] == expected_failures
    assert learning_rates.max() > MAX_STABLE_LEARNING_RATE

    distances = np.abs(np.log(learning_rates / BEST_LEARNING_RATE))
    assert np.median(distances[24:]) < 1.5  # random search gives 2.3
    assert result["settings"] == {"width": 16, "learning_rate": learning_rates[distances.argmin()]}
    assert result["change"]["mean"] == pytest.approx(distances[0] - distances.min())
    assert {log.settings.width for log in trial_logs} == {16}

    assert longplay.tune(REPEAT_EVENTS, "bpr", 48, ranges=LEARNING_RATE_RANGE, settings={"width": 16}) == result
    other_seed_result = longplay.tune(REPEAT_EVENTS, "bpr", 48, seed=1, ranges=LEARNING_RATE_RANGE)
    assert other_seed_result["trials"] != result["trials"]


def test_no_trial_trains_on_the_validation_events_or_trains_twice(trial_logs):
    result = longplay.tune(REPEAT_EVENTS, "bpr", 10, ranges={"learning_rate": [0.02, 0.03]})
    assert len(trial_logs) == 3
    assert result["events"] == 36
    for log in trial_logs:
        assert log.events.row_count == 204
        assert log.events.time.max() == 203e5
        assert log.end_time == 203e5


@pytest.mark.usefixtures("trial_logs")
def test_if_every_trial_fails_the_error_gives_the_reason():
    with pytest.raises(InputError, match=r"Every trial failed.*It diverged"):
        longplay.tune(REPEAT_EVENTS, "bpr", 3, ranges={"width": "8..64"}, settings={"learning_rate": 1})


@pytest.mark.usefixtures("restored_environment")
def test_the_command_prints_the_options_of_the_model_that_it_saves(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    REPEAT_EVENTS.write_csv("events.csv")

    def run_command(options):
        command = f"longplay tune events.csv --agent popularity --range repeats=forbid,allow --trials 6 {options}"
        monkeypatch.setattr(sys, "argv", command.split())
        with pytest.raises(SystemExit, match=r"^0$"):
            main()
        return capsys.readouterr().out

    result = json.loads(run_command("--set rest_days=2 --json --out model"))
    ndcg_by_repeats = {entry["settings"]["repeats"]: entry["value"] for entry in result["trials"]}
    assert result["measure"] == "ndcg@10"
    assert ndcg_by_repeats["forbid"] == 0
    assert ndcg_by_repeats["auto"] > 0.3
    assert result["best"] == 0

    saved_log = longplay.load("model").log
    assert saved_log.events.row_count == 240
    assert saved_log.settings.rest_days == 2
    last_line = run_command("--set rest_days=2").splitlines()[-1]
    assert shlex.split(last_line) == ["--set", "rest_days=2.0", "--set", "repeats=auto"]


@pytest.mark.parametrize(("like_rewards", "metric"), [([1, 1, 1], "log_loss"), ([1, 2, 3], "squared_error")])
def test_with_skips_a_trial_is_evaluated_by_its_predictions(like_rewards, metric):
    rewards = np.resize([0, *like_rewards], 240) * (np.arange(240) % 7 > 0)
    events = REPEAT_EVENTS.with_columns(reward=rewards)
    result = longplay.tune(events, "popularity", 1, ranges={"rest_days": "1..2"})

    predictions = longplay.train(events[:204], "popularity").predict(events[204:], recent=events[204:])
    if metric == "log_loss":
        expected_losses = -np.log(np.where(rewards[204:], predictions, 1 - predictions))
    else:
        expected_losses = (predictions - rewards[204:]) ** 2
    assert result["measure"] == metric
    assert result["trials"][0]["value"] == pytest.approx(expected_losses.mean(), rel=1e-4)


def test_the_default_ranges_contain_the_defaults_of_keys_that_the_agent_reads():
    agents_without_ranges = {"popularity", "recent", "content", "knn", "ease"}
    long_term_keys = {"discount", "pessimism", "horizon_days"}
    for agent in set(AGENT_NAMES) - agents_without_ranges:
        space = build_search_space(agent, Settings(), None)
        listed_keys = {key for key, _, _ in describe_settings(agent)}
        assert set(space) <= listed_keys - long_term_keys
        for key, default in get_default_values(Settings(), agent, space).items():
            assert space[key].has_value(default)


def test_a_key_that_is_set_is_not_searched():
    full_space = build_search_space("gru", Settings(), None)
    reduced_space = build_search_space("gru", Settings(width=64), None)
    assert set(full_space) - set(reduced_space) == {"width"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"agent": "popularity"}, "no setting left.*--range"),
        ({"trials": 0}, "number of trials"),
        ({"ranges": {"pessimism": "0..1"}}, "cannot be tuned for myopic"),
        ({"ranges": {"surface": "feed,page"}}, "cannot be tuned"),
        ({"ranges": {"width": "64..8"}}, "rising numbers"),
        ({"ranges": {"width": "8,9"}}, "width cannot be '9'"),
        ({"ranges": {"width": 8}}, "list of values"),
        ({"ranges": {"width": "8..64"}, "settings": {"width": 8}}, "both a value and a range"),
        ({"log": REPEAT_EVENTS[:12].drop("timestamp")}, "no later events"),
    ],
)
def test_invalid_input_is_rejected_with_a_remedy(arguments, message):
    arguments = {"log": REPEAT_EVENTS} | arguments
    with pytest.raises(InputError, match=message):
        longplay.tune(**arguments)


def test_without_optuna_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(InputError, match=r"longplay\[tune\]"):
        longplay.tune(REPEAT_EVENTS)
