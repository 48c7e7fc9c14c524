"""Compares `auto` with the agent that earned most in each live world's `reproduce` table."""

from collections.abc import Iterator

import jax

from benchmarks.studies import ResultRow
from longplay.experiments.live_run import LiveSimulationRun
from longplay.settings import WorldSettings

RIVAL_BY_WORLD = {"news": "drn", "shop": "wide-deep"}
SEED_COUNT = 5  # the agents were developed in the worlds of seed 100


def evaluate_seed(world_name: str, seed: int) -> ResultRow:
    """Returns the reward per user and the click rate of `auto` and its rival in `world_name` at `seed`."""
    run = LiveSimulationRun(world_name, WorldSettings(), seed)
    row: ResultRow = {"world": world_name, "seed": seed}
    for label, agent in (("auto", "auto"), ("rival", RIVAL_BY_WORLD[world_name])):
        metrics = run.evaluate_agent(agent)
        row |= {label: round(metrics["reward"], 2), f"{label}'s CTR": round(metrics["ctr"], 3)}
    jax.clear_caches()
    return row


def run_live_world_study() -> Iterator[ResultRow]:
    """Yields a row for each world and seed."""
    for seed in range(SEED_COUNT):
        for world_name in RIVAL_BY_WORLD:
            yield evaluate_seed(world_name, seed)
