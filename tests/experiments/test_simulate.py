"""`simulate` in single-visit worlds, and its aggregation over seeds."""

import json
from pathlib import Path

import numpy as np
import pytest

import longplay
from longplay import InputError
from longplay.experiments.simulate import summarise_seeds

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
WORLD_PLUGIN = str(EXAMPLES_DIRECTORY / "my_world.py")
AGENT_PLUGIN = str(EXAMPLES_DIRECTORY / "my_agent.py")
WORLD_PLUGIN_ITEM_COUNT = 1500
SMALL_WORLD_SETTINGS = {"log_rows": 4000, "judged_users": 128}


@pytest.mark.heavy
def test_agent_plugin_outperforms_myopic_in_world_plugin():
    plugin_result, myopic_result = longplay.simulate(
        WORLD_PLUGIN, [AGENT_PLUGIN, "myopic"], seeds=1, settings=SMALL_WORLD_SETTINGS
    )
    assert plugin_result["agent"] == AGENT_PLUGIN
    assert plugin_result["protocol"] == "log-only"
    assert plugin_result.keys() == myopic_result.keys()
    assert plugin_result["reward"] > 1.1 * myopic_result["reward"]
    assert plugin_result["diversity"] > myopic_result["diversity"]


@pytest.mark.parametrize(
    ("mode", "expected_length", "expects_ten_distinct_items"), [("no-leaving", 10, True), ("repeats", 2, False)]
)
@pytest.mark.heavy
def test_mode_determines_visit_length(mode, expected_length, expects_ten_distinct_items):
    """If repeats are allowed, `popularity` shows one item twice, and the tag rule then ends the visit."""
    settings = SMALL_WORLD_SETTINGS | {"rule": "tag"}
    (result,) = longplay.simulate(WORLD_PLUGIN, "popularity", mode=mode, seeds=1, settings=settings)
    assert result["length"] == expected_length
    distinct_item_count = result["coverage"] * WORLD_PLUGIN_ITEM_COUNT
    assert (distinct_item_count > 9) == expects_ten_distinct_items


@pytest.mark.usefixtures("no_sequence_models")
def test_planner_with_the_true_leave_rule_retains_every_coat_user(shared_data):
    planner_result, myopic_result = longplay.simulate(
        "coat", ["planner", "myopic"], data=shared_data, protocol="rule-given", seeds=1, settings={"effort": 0.3}
    )
    assert planner_result["length"] == 30
    assert myopic_result["length"] < 30
    assert planner_result["reward"] > 75


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"world": "mars"}, "Unknown world 'mars'.*coat"),
        ({"agents": ["oracle"]}, "Unknown agent 'oracle'.*dorl"),
        ({"agents": []}, "agents must not be empty.*dorl"),
        ({"agents": [WORLD_PLUGIN]}, r"does not define train\(\)"),
        ({"mode": "easy"}, "Unknown mode.*no-repeats"),
        ({"protocol": "told"}, "Unknown protocol.*log-only"),
        ({"seeds": 0}, "seeds must be a positive integer, got 0"),
        ({"settings": {"colour": 1}}, "Unknown setting 'colour'.*window"),
        ({"world": "kuairec", "data": "nowhere"}, r"small_matrix\.csv is missing.*zenodo"),
        ({"world": Path(WORLD_PLUGIN), "settings": {"lookback": 2}}, "has no lookback"),
        ({"settings": ["effort=1"]}, "Give a dict"),
        ({"world": "fatigue"}, "--data DIR"),
        ({"world": "news", "mode": "repeats"}, "no other mode"),
        ({"world": "news", "protocol": "rule-given"}, "no leave rule for protocol 'rule-given'"),
        ({"world": "news", "agents": ["greedy-told"]}, "no leave rule for agent 'greedy-told'"),
    ],
)
def test_invalid_argument_raises_an_error_that_names_the_fix(arguments, expected_message):
    default_arguments = {"world": "coat", "agents": ["random"]}
    with pytest.raises(InputError, match=expected_message):
        longplay.simulate(**(default_arguments | arguments))


def test_intervals_are_over_seeds():
    summary = summarise_seeds([{"reward": reward, "diversity": np.nan} for reward in (1.0, 2.0, 3.0)])
    assert summary["intervals"]["reward"] == pytest.approx({"mean": 2, "low": -0.484, "high": 4.484}, abs=1e-3)
    decoded_summary = json.loads(json.dumps(summary, allow_nan=False))
    assert decoded_summary["diversity"] is None


def test_interval_of_a_proportion_is_within_0_and_1():
    seed_metrics = [{"hit_ratio@5": hit_ratio, "diversity": np.nan} for hit_ratio in (0.01, 0.02, 0.3)]
    intervals = summarise_seeds(seed_metrics)["intervals"]
    assert 0 < intervals["hit_ratio@5"]["low"] < 0.11
    assert 0.11 < intervals["hit_ratio@5"]["high"] < 1
    assert intervals["diversity"] == {"mean": None, "low": None, "high": None}
