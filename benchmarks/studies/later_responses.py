"""Compares `auto` with `myopic` where items change later responses: in SARDINE, and in Longplay's own worlds."""

import dataclasses
import time
from collections.abc import Iterator
from functools import partial

import gymnasium
import jax
import numpy as np

from benchmarks.informed_policy import evaluate_informed_policy
from benchmarks.studies import ResultRow
from benchmarks.studies.worlds import INTERVAL_FORMAT
from longplay.experiments.environment_run import EnvironmentRun, serve_episodes
from longplay.learning.confidence_intervals import compute_relative_gain
from longplay.settings import WorldSettings
from longplay.worlds.response_worlds import RESPONSE_WORLD_NAMES, ResponseEnvironment, build_response_world
from longplay.worlds.slate_environment import EpisodeBatch, SlateEnvironment

SEED_COUNT = 5  # the planner was developed on seed 100 of the first two environments
NEW_USER_COUNT = 100
# 2,000 logged users for single items and 500 for slates. An episode has 101 steps, or 11 when reranking.
LOG_ROWS_BY_ENVIRONMENT = {
    "SingleItem-BoredInf": 202_000,
    "SlateTopK-Bored": 505_000,
    "SingleItem-Static": 202_000,
    "SingleItem-Uncertain": 202_000,
    "SlateTopK-BoredInf": 505_000,
    "SlateTopK-Uncertain": 505_000,
    "SlateRerank-Static": 55_000,
    "SlateRerank-Bored": 55_000,
}
GREEDY_ORACLE_ACTION = -1


def compare_with_myopic(run: EnvironmentRun) -> ResultRow:
    """Trains `auto` in `run`, and returns its verdict and its true reward beside that of its myopic agent."""
    start_time = time.monotonic()
    model = run.trainer.train("auto")
    verdict = model.report["verdict"]
    row: ResultRow = {"seconds": round(time.monotonic() - start_time), "verdict": verdict["long_term"]}
    row["response model"] = model.report["user_model"]["response"].get("response_model")
    lift = verdict.get("responses", {}).get("lift")
    row["simulated lift"] = lift and INTERVAL_FORMAT.format(**lift)
    auto_rewards = myopic_rewards = serve_episodes(model, EpisodeBatch(run.adapter, run.evaluation_seeds))[0]
    if not model.agent.is_myopic:
        myopic_model = dataclasses.replace(model, agent=model.agent.build_myopic_agent())
        myopic_rewards, _ = serve_episodes(myopic_model, EpisodeBatch(run.adapter, run.evaluation_seeds))
        row["true lift"] = INTERVAL_FORMAT.format(**compute_relative_gain(auto_rewards, myopic_rewards)._asdict())
    row["auto"] = round(auto_rewards.mean(), 1)
    row["myopic"] = round(myopic_rewards.mean(), 1)
    jax.clear_caches()
    return row


def evaluate_sardine_seed(environment_name: str, seed: int) -> ResultRow:
    """Returns the row of one SARDINE environment, whose items have their main topic as a tag."""
    make_environment = partial(gymnasium.make, f"sardine:sardine/{environment_name}-v0", disable_env_checker=True)
    adapter = SlateEnvironment(make_environment, make_environment().unwrapped.item_comp)
    settings = WorldSettings(log_rows=LOG_ROWS_BY_ENVIRONMENT[environment_name], judged_users=NEW_USER_COUNT)
    run = EnvironmentRun(adapter, settings, seed)
    episodes = EpisodeBatch(adapter, run.evaluation_seeds)
    oracle_reward = 0.0
    while len(episodes.active_users):
        slates = np.full((len(episodes.active_users), episodes.slot_count), GREEDY_ORACLE_ACTION)
        oracle_reward += float(episodes.show_slates(slates).sum()) / NEW_USER_COUNT
    return {"world": environment_name, "seed": seed, **compare_with_myopic(run), "oracle": round(oracle_reward, 1)}


def evaluate_own_seed(world_name: str, seed: int) -> ResultRow:
    """Returns the row of one of `RESPONSE_WORLD_NAMES`, with default settings."""
    run = EnvironmentRun(build_response_world(world_name, seed), WorldSettings(), seed)
    informed_reward = evaluate_informed_policy(ResponseEnvironment(world_name, seed), run.evaluation_seeds)
    return {"world": world_name, "seed": seed, **compare_with_myopic(run), "informed": round(informed_reward, 1)}


def run_sardine_study() -> Iterator[ResultRow]:
    """Yields a row for each SARDINE environment and seed."""
    for seed in range(SEED_COUNT):
        for environment_name in LOG_ROWS_BY_ENVIRONMENT:
            yield evaluate_sardine_seed(environment_name, seed)


def run_response_world_study() -> Iterator[ResultRow]:
    """Yields a row for each of Longplay's worlds of later responses, and each seed."""
    for seed in range(SEED_COUNT):
        for world_name in RESPONSE_WORLD_NAMES:
            yield evaluate_own_seed(world_name, seed)
