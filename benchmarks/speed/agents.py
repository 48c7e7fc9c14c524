"""The rows of the agents that need negative feedback (the planner, DORL and the rankers), and of the worlds."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import longplay
from benchmarks.coordinate_search import SearchGrid
from benchmarks.fatigue_world import FATIGUE_USER_COUNT, build_fatigue_world, generate_fatigue_log
from benchmarks.paths import get_data_directory
from benchmarks.processes import LONGPLAY_COMMAND, TRAINING_SCRIPT, run_script
from benchmarks.speed.rows import (
    LONGPLAY_SYSTEM,
    Measurement,
    SpeedRow,
    SpeedRun,
    build_fit_measurement,
    measure_process,
)
from benchmarks.splits import filter_split, load_paper_split
from benchmarks.studies.click_prediction import evaluate_click_script, tune_click_script
from benchmarks.studies.dorl_baselines import COAT_ARGUMENTS, simulate_agents
from benchmarks.studies.learners import measure_a2c, measure_dqn
from longplay.experiments.offline_run import TrainTestSplit
from longplay.experiments.world_runner import serve_in_world

FATIGUE_ITEM_COUNT = 1682  # as in MovieLens-100K
FATIGUE_INPUT = "`fatigue`: 900 users, 1,682 items"
REWARD_METRIC = "reward a visit"
A2C_STEP_COUNT = 150_000
DQN_TRANSITION_COUNT = 2**18
VOWPAL_WABBIT_SCRIPT = "peers/vw_clicks.py"
VOWPAL_WABBIT_GRID: SearchGrid = {"learning_rate": (0.5, 0.1, 0.03), "interactions": ("", "td", "td ut vt")}


def get_fatigue_user_count(run: SpeedRun) -> int:
    """Returns the number of users in `run`'s `fatigue` world."""
    return run.select_size(FATIGUE_USER_COUNT, 100)


@cache
def train_planner(run: SpeedRun) -> tuple[Measurement, Path]:
    """Trains `planner` by command, once for `run`. Returns the measurement and the model's directory."""
    directory = run.create_directory()
    events_path = directory / "events.parquet"
    items_path = directory / "items.parquet"
    model_directory = directory / "model"
    events, items = generate_fatigue_log(FATIGUE_ITEM_COUNT, get_fatigue_user_count(run))
    events.write_parquet(events_path)
    items.write_parquet(items_path)
    command = [*LONGPLAY_COMMAND, "train", events_path, "--items", items_path, "--out", model_directory]
    command += ["--agent", "planner", *run.get_effort_arguments()]
    return measure_process(LONGPLAY_SYSTEM, command, directory / "compiled"), model_directory


def _measure_planner(run: SpeedRun) -> list[Measurement]:
    """The quality is the mean reward of one visit of each user."""
    measurement, model_directory = train_planner(run)
    model = longplay.load(model_directory)
    user_count = get_fatigue_user_count(run)
    world = build_fatigue_world(FATIGUE_ITEM_COUNT, user_count)
    _, events = serve_in_world(world, model, model.agent, np.arange(user_count), 1, 1, max_visits=1)
    visit_count = (events.step == 0).sum()
    return [measurement._replace(quality=round(float(events.reward.sum() / visit_count), 2))]


def _build_learner_measurements(results: dict[str, dict[str, Any]]) -> list[Measurement]:
    measurements = []
    for system, result in results.items():
        reward = round(result["reward"], 2) if "reward" in result else None
        measurements.append(Measurement(system, result["seconds"], result["MB"], reward))
    return measurements


def _measure_a2c_learner(run: SpeedRun) -> list[Measurement]:
    return _build_learner_measurements(measure_a2c(run.select_size(A2C_STEP_COUNT, 50_000)))


def generate_planning_rows(run: SpeedRun) -> Iterator[SpeedRow]:
    """Yields `run`'s rows for the planner and for A2C."""
    yield SpeedRow("Train `planner`", "command", FATIGUE_INPUT, REWARD_METRIC, partial(_measure_planner, run))
    input_name = f"{A2C_STEP_COUNT:,} steps among 3,327 items"
    measure_systems = partial(_measure_a2c_learner, run)
    yield SpeedRow("`dorl`'s learner, A2C", "Python, one core", input_name, REWARD_METRIC, measure_systems)


@cache
def _load_kuairand_split(run: SpeedRun, validation: bool = False) -> TrainTestSplit:
    user_stride = run.select_size(1, 40)
    return filter_split(load_paper_split("kuairand", validation), pl.col("user_id") % user_stride == 0)


def _measure_ranker(run: SpeedRun, agent: str) -> list[Measurement]:
    metrics = evaluate_click_script(TRAINING_SCRIPT, _load_kuairand_split(run), **run.get_training_options(agent))
    return [build_fit_measurement(LONGPLAY_SYSTEM, metrics, "AUC")]


def _measure_contextual_bandits(run: SpeedRun) -> list[Measurement]:
    measurements = _measure_ranker(run, "linucb")
    settings = tune_click_script(VOWPAL_WABBIT_SCRIPT, VOWPAL_WABBIT_GRID, _load_kuairand_split(run, validation=True))
    metrics = evaluate_click_script(VOWPAL_WABBIT_SCRIPT, _load_kuairand_split(run), **settings)
    return [*measurements, build_fit_measurement("Vowpal Wabbit", metrics, "AUC")]


def _measure_drn_learner(run: SpeedRun) -> list[Measurement]:
    return _build_learner_measurements(measure_dqn("DRN's", 256, run.select_size(DQN_TRANSITION_COUNT, 2**15)))


def generate_ranker_rows(run: SpeedRun) -> Iterator[SpeedRow]:
    """Yields `run`'s rows for LinUCB, DRN and DRN's learner."""
    yield SpeedRow("Train `linucb`", "Python", "KuaiRand", "AUC", partial(_measure_contextual_bandits, run))
    yield SpeedRow("Train `drn`", "Python", "KuaiRand", "AUC", partial(_measure_ranker, run, "drn"))
    input_name = f"{DQN_TRANSITION_COUNT:,} transitions"
    yield SpeedRow("`drn`'s learner", "Python, one core", input_name, "", partial(_measure_drn_learner, run))


def _measure_world_steps(run: SpeedRun, step_count: int, environment_count: int) -> list[Measurement]:
    result = run_script(
        "scripts/world_steps.py",
        {},
        step_count=run.select_size(step_count, 10 * environment_count),
        environment_count=environment_count,
        data_directory=get_data_directory(),
    )
    return [Measurement(LONGPLAY_SYSTEM, result.payload["seconds"], result.megabytes)]


def _measure_coat_simulation(run: SpeedRun) -> list[Measurement]:
    (row,) = simulate_agents([*COAT_ARGUMENTS, "--seeds", "1", *run.get_effort_arguments()], "dorl")
    return [Measurement(LONGPLAY_SYSTEM, row["process, s"], row["process MB"], row["reward"])]


def generate_simulation_rows(run: SpeedRun) -> Iterator[SpeedRow]:
    """Yields `run`'s rows for stepping a world and for `longplay simulate`."""
    for step_count, environment_count in ((100_000, 100), (1_000_000, 1000)):
        input_name = f"{step_count:,} steps, {environment_count:,} at once"
        measure_systems = partial(_measure_world_steps, run, step_count, environment_count)
        yield SpeedRow("Step a world", "Python", input_name, "", measure_systems)
    task = "Train and try `dorl`: `simulate`"
    yield SpeedRow(task, "command", "Coat", REWARD_METRIC, partial(_measure_coat_simulation, run))
