"""Gymnasium environments as worlds, and the planner in one whose best policy is known."""

import dataclasses
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import polars as pl
import pytest

import longplay
from longplay import InputError
from longplay.experiments.environment_run import EnvironmentRun, generate_environment_log, load_slate_environment
from longplay.settings import WorldSettings
from longplay.worlds.response_worlds import ResponseEnvironment
from longplay.worlds.slate_environment import SlateEnvironment

EXAMPLE_WORLD = f"gym:{Path(__file__).parents[2] / 'examples/my_environment.py'}"


class EvenItemEnvironment(gymnasium.Env):
    """Each of four pages has three slots, and exactly the even items are clicked."""

    action_space = gymnasium.spaces.MultiDiscrete([12] * 3)
    observation_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        clicks = action % 2 == 0
        return 0, float(clicks.sum()), self.step_count == 4, False, {"clicks": clicks}


gymnasium.register("EvenItems-v0", EvenItemEnvironment)


@pytest.mark.heavy
@pytest.mark.parametrize("member_name", ["dynamics", "aftereffects"])
def test_planner_gives_up_snacks_which_spoil_the_next_two_steps(monkeypatch, tmp_path, member_name):
    """Meals alone earn 0.6 * 30 = 18. A snack whenever it gets the most clicks earns at most 10."""
    monkeypatch.setattr(
        "longplay.training.algorithms.heads.get_candidate_scorer_names", lambda _: ["popularity", member_name]
    )
    monkeypatch.setattr("longplay.agents.planner.value_iteration.VALUE_ITERATION_ROUNDS", 12)
    run = EnvironmentRun(load_slate_environment(EXAMPLE_WORLD, 0), WorldSettings(log_rows=30_000, judged_users=64), 0)
    model = run.trainer.train_and_evaluate("auto")
    assert model.report["chosen"] == "planner"
    assert model.report["verdict"]["long_term"] == "better"
    tag_shifts = model.report["verdict"]["responses"]["tag_shifts"]
    assert tag_shifts.get("crisps", 0) + tag_shifts.get("sweets", 0) < -0.2
    assert run.evaluate_model(model)["reward"] > 16.5
    assert run.evaluate_model(dataclasses.replace(model, agent=model.agent.build_myopic_agent()))["reward"] < 11

    model.save(tmp_path / "model")
    assert "How items change later responses" in (tmp_path / "model/report.html").read_text()


def test_log_has_whole_pages_of_distinct_items():
    events, items = generate_environment_log(SlateEnvironment(EvenItemEnvironment), 1000, np.random.default_rng(0))
    assert items.columns == ["item_id"]
    assert len(events) == 100 * 4 * 3
    assert (events["reward"] == (events["item_id"] % 2 == 0).cast(pl.Float32)).all()
    pages = events.group_by("request_id").agg(pl.col("item_id").n_unique(), "position")
    assert pages["item_id"].to_list() == [3] * 400
    assert pages["position"].to_list() == [[1, 2, 3]] * 400


def test_simulate_takes_a_registered_id():
    settings = {"log_rows": 1000, "judged_users": 4}
    (result,) = longplay.simulate("gym:EvenItems-v0", "popularity", seeds=1, settings=settings)
    assert (result["reward"], result["length"], result["mode"]) == (12, 4, "repeats")


@pytest.mark.parametrize(
    ("adapter", "expected_message"),
    [
        (SlateEnvironment(partial(gymnasium.make, "Pendulum-v1")), "must be Discrete"),
        (SlateEnvironment(EvenItemEnvironment, item_tags=["a"]), "1 entries for 12 items"),
        (SlateEnvironment(EvenItemEnvironment, read_rewards=lambda _, reward, info: reward), "1 rewards for 3 slots"),
    ],
)
def test_unsuitable_environment_is_rejected(adapter, expected_message):
    with pytest.raises(InputError, match=expected_message):
        generate_environment_log(adapter, 1000, np.random.default_rng(0))


@pytest.mark.parametrize("world", ["gym:Missing-v0", "gym:missing_module:Name-v0", "gym:a:b:c", "gym:"])
def test_unknown_environment_is_rejected(world):
    with pytest.raises(InputError, match="Cannot make the environment"):
        longplay.simulate(world, "popularity", seeds=1)


@pytest.mark.parametrize(
    ("effect", "expected_logits"),
    [("boredom", [-0.7, -1.225]), ("growth", [0.3, 0.579]), ("trust", [0, 0]), ("steady", [0, 0])],
)
def test_showing_a_topic_twice_changes_its_logit(effect, expected_logits):
    environment = ResponseEnvironment(effect, 0)
    environment.reset(seed=0)
    for expected_logit in expected_logits:
        environment.step(0)
        assert environment.effect_logits[0] == pytest.approx(expected_logit)


def test_click_on_bait_lowers_every_logit_after_three_steps():
    environment = ResponseEnvironment("trust", 0)
    environment.reset(seed=0)
    environment.tastes[:] = 50
    logits = []
    for item in [environment.is_bait.argmax(), *[environment.is_bait.argmin()] * 4]:
        environment.step(item)
        logits.append(environment.effect_logits.max())
    assert logits == pytest.approx([0, 0, 0, -0.4, -0.372])
