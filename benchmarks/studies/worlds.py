"""Compares `auto` with `myopic` and the oracle planner, among simulated users with KuaiRec's likes."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np

import longplay
from benchmarks.paths import get_data_directory
from benchmarks.processes import LONGPLAY_COMMAND, measure_command
from benchmarks.studies import ResultRow
from longplay.agents.base import Agent
from longplay.experiments.datasets.reward_matrices import load_kuairec_preferences
from longplay.experiments.world_registry import build_world_items_frame
from longplay.experiments.world_runner import (
    UserReturns,
    build_world_events_frame,
    compute_user_returns,
    serve_in_world,
)
from longplay.learning.confidence_intervals import compute_relative_gain
from longplay.worlds.behaviours import BEHAVIOUR_NAMES, PreferenceMatrix, build_behaviour_world
from longplay.worlds.logging_policy import generate_sized_log

SEED = 1  # the agents were developed in the worlds of seed 100
ORACLE_HORIZONS = (0.25, 0.5, 1, 2, 4, 8, 16)
TUNING_USER_COUNT = 64
EVALUATED_USER_COUNT = 256
INTERVAL_FORMAT = "{mean:+.0%} ({low:+.0%} to {high:+.0%})"


def _compute_reward_per_visit(returns: UserReturns) -> float:
    return float(returns.total_reward.sum() / returns.visit_count.sum())


def _evaluate_world(behaviour: str, preferences: PreferenceMatrix) -> Iterator[ResultRow]:
    world = build_behaviour_world(behaviour, preferences, SEED)
    events = build_world_events_frame(*generate_sized_log(world, 150_000, SEED))
    model = longplay.train(longplay.read_log(events, items=build_world_items_frame(world)))
    simulated_lift = model.report["verdict"].get("lift")
    shuffled_users = np.random.default_rng(SEED).permutation(len(preferences.likes))
    tuning_users = shuffled_users[:TUNING_USER_COUNT]
    evaluated_users = shuffled_users[TUNING_USER_COUNT : TUNING_USER_COUNT + EVALUATED_USER_COUNT]

    def simulate_returns(agent: Agent, users: np.ndarray, k: int, horizon: float | None = None) -> UserReturns:
        return compute_user_returns(users, *serve_in_world(world, model, agent, users, k, SEED + 1, horizon))

    def evaluate_oracle(users: np.ndarray, k: int, horizon: float) -> float:
        return _compute_reward_per_visit(simulate_returns(model.agent, users, k, horizon))

    for k in (1, 10):
        best_horizon = max(ORACLE_HORIZONS, key=lambda horizon: evaluate_oracle(tuning_users, k, horizon))
        myopic_returns = simulate_returns(model.predictor.myopic_agent, evaluated_users, k)
        auto_returns = simulate_returns(model.agent, evaluated_users, k)
        myopic_reward = _compute_reward_per_visit(myopic_returns)
        auto_reward = _compute_reward_per_visit(auto_returns)
        oracle_reward = evaluate_oracle(evaluated_users, k, best_horizon)
        lift_share = None
        if oracle_reward > 1.1 * myopic_reward:
            lift_share = round((auto_reward - myopic_reward) / (oracle_reward - myopic_reward), 2)
        user_gain = compute_relative_gain(auto_returns.total_reward, myopic_returns.total_reward)
        yield {
            "world": behaviour,
            "rows": len(events),
            "k": k,
            "chosen": model.report["chosen"],
            "simulated": INTERVAL_FORMAT.format(**simulated_lift) if simulated_lift else None,
            "myopic": round(myopic_reward, 2),
            "informed": round(oracle_reward, 2),
            "horizon": float(best_horizon),
            "auto": round(auto_reward, 2),
            "share of lift": lift_share,
            "auto / informed": round(auto_reward / oracle_reward, 3),
            "per user": INTERVAL_FORMAT.format(**user_gain._asdict()),
        }


def run_worlds_study() -> Iterator[ResultRow]:
    """Yields a row for each behaviour, with lists of 1 and of 10 items."""
    preferences = load_kuairec_preferences(get_data_directory())
    for behaviour in BEHAVIOUR_NAMES:
        yield from _evaluate_world(behaviour, preferences)
        jax.clear_caches()


def run_demo_study() -> Iterator[ResultRow]:
    """Yields the time of `longplay demo` with an empty and with a warm compilation cache."""
    command = [*LONGPLAY_COMMAND, "demo"]
    with TemporaryDirectory() as cache_directory:
        cold_usage = measure_command(command, Path(cache_directory))
        warm_usage = measure_command(command, Path(cache_directory))
    yield {"first run, s": cold_usage.seconds, "again, s": warm_usage.seconds, "MB": cold_usage.megabytes}
