"""`simulate`: trains agents on a world's files and evaluates them in that world, over several seeds."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from longplay.errors import InputError
from longplay.experiments import plugins
from longplay.experiments.environment_run import (
    ENVIRONMENT_PREFIX,
    EnvironmentRun,
    is_environment_world,
    load_slate_environment,
)
from longplay.experiments.live_run import LIVE_WORLDS, LiveSimulationRun
from longplay.experiments.simulation_run import ORACLE_AGENT, SimulationRun
from longplay.experiments.world_registry import load_world_setup
from longplay.learning.confidence_intervals import compute_mean_interval, compute_wilson_interval
from longplay.runtime.cluster import connect_cluster, map_tasks
from longplay.runtime.progress import enable_progress, track_progress
from longplay.runtime.resources import limit_blas_threads
from longplay.settings import AGENT_NAMES, WorldSettings

PROTOCOLS = ("log-only", "rule-given")
# These lie in [0, 1], so they get Wilson intervals, which do too.
PROPORTION_METRICS = {
    "auc",
    "coverage",
    "ctr",
    "diversity",
    "f1",
    "hit_ratio",
    "map",
    "mcd",
    "ndcg",
    "precision",
    "recall",
    "retention",
    "similarity",
}


class SeedResult(NamedTuple):
    """The outcome of `simulate` for one seed."""

    world_fields: dict[str, Any]  # the result fields that describe the world
    agent_metrics: list[dict[str, float]]  # in the order of the agents


def simulate(
    world: str,
    agents: str | Sequence[str],
    *,
    data: str | PathLike[str] | None = None,
    mode: str = "no-repeats",
    protocol: str = "log-only",
    seeds: int = 5,
    settings: Mapping[str, Any] | None = None,
    ray: str | None = None,
    progress: bool = False,
) -> list[dict[str, Any]]:
    """Trains agents on a world's files and evaluates them in that world, once per seed.

    Args:
        world: A world's name, such as `coat`, `fatigue` or `news`, or the path of a `.py` file that defines
            `make_world(data, seed)`. `gym:ID` or `gym:FILE.py` names a Gymnasium environment, which allows repeats.
        agents: One agent or several. Each is an agent's name, the oracle baseline `greedy-told`, or the path of a
            `.py` file that defines `train(log, seed)`. Duplicates are ignored.
        data: The directory of public datasets. `news` and `shop` need none.
        mode: `no-repeats` shows no item twice in a visit. `repeats` allows repeats and rewards each one. `no-leaving`
            has no repeats, and every visit has 10 steps. `news` and `shop` accept only the default.
        protocol: `log-only` trains on a log that the world generates. `rule-given` trains on the dataset's training
            file, if it has one, and gives the agent the true leave rule. `news` and `shop` accept only the default.
        seeds: The number of repetitions, at least 1. They use the seeds 0 to `seeds - 1`.
        settings: Training and world settings by key, such as `{"effort": 0.3, "judged_users": 128}`.
        ray: The address of a Ray cluster, which runs each seed as a task. By default, seeds run in this process.
        progress: Whether to print progress to standard error.

    Returns:
        One dict per agent, with `agent`, `world`, `protocol`, `mode`, `seeds` and the mean of each metric. Its
        `intervals` has each metric's 95% confidence interval over seeds, and `by_seed` its value for each seed.
        Single-visit worlds add `window` and `cells_logged`, the fraction of the reward matrix that is in the log.
    """
    world = str(world)
    agents = _parse_agents(agents)
    if protocol not in PROTOCOLS:
        raise InputError(f"Unknown protocol {protocol!r}. Use one of: {', '.join(PROTOCOLS)}.")
    if not isinstance(seeds, Integral) or seeds < 1:
        raise InputError(f"seeds must be a positive integer, got {seeds!r}.")
    world_settings = WorldSettings().apply_overrides(settings)
    data_directory = None if data is None else Path(data)

    result_fields: dict[str, Any] = {"world": world, "protocol": protocol, "mode": mode}
    if world in LIVE_WORLDS:
        _validate_live_arguments(world, agents, mode, protocol)
        result_fields["protocol"] = "online"
    elif is_environment_world(world):
        _validate_environment_arguments(world, agents, mode, protocol)
        result_fields |= {"protocol": "environment", "mode": "repeats"}

    task_world = world
    task_agents = agents
    if ray:
        # A worker has a different working directory.
        task_world = _make_plugin_path_absolute(world)
        task_agents = [_make_plugin_path_absolute(agent) for agent in agents]
        if data_directory is not None:
            data_directory = data_directory.absolute()

    seed_metrics_by_agent: dict[str, list[dict[str, float]]] = {agent: [] for agent in agents}
    with connect_cluster(ray), enable_progress(progress), limit_blas_threads():
        seed_results = map_tasks(
            _simulate_seed, range(seeds), task_world, task_agents, data_directory, mode, protocol, world_settings
        )
        for _, seed_result in zip(track_progress(range(seeds), "Seeds"), seed_results, strict=True):
            result_fields |= seed_result.world_fields
            for agent, metrics in zip(agents, seed_result.agent_metrics, strict=True):
                seed_metrics_by_agent[agent].append(metrics)
    return [{"agent": agent} | result_fields | summarise_seeds(seed_metrics_by_agent[agent]) for agent in agents]


def summarise_seeds(seed_metrics: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Aggregates `seed_metrics`, which has one mapping from metric to value per seed.

    Returns:
        The mean of each metric, with `seeds`, `intervals` (95%, over seeds) and `by_seed`. With one seed, the bounds
        of an interval are None. NaN becomes None, so that the result is valid JSON.
    """
    seed_count = len(seed_metrics)
    intervals = {}
    values_by_metric = {}
    for metric in seed_metrics[0]:
        values = np.array([metrics[metric] for metrics in seed_metrics])
        is_proportion = metric.partition("@")[0] in PROPORTION_METRICS
        compute_interval = compute_wilson_interval if is_proportion else compute_mean_interval
        intervals[metric] = compute_interval(values, np.arange(seed_count)).as_dict()
        values_by_metric[metric] = [None if np.isnan(value) else float(value) for value in values]
    means = {metric: interval["mean"] for metric, interval in intervals.items()}
    return means | {"seeds": seed_count, "intervals": intervals, "by_seed": values_by_metric}


def _parse_agents(agents: str | Sequence[str]) -> list[str]:
    """Returns the distinct names and plugin paths in `agents`, validated and in order."""
    if isinstance(agents, str | PathLike):
        agents = [agents]
    distinct_agents = list(dict.fromkeys(map(str, agents)))
    valid_names = (*AGENT_NAMES, ORACLE_AGENT)
    advice = f"Use a .py file or one of: {', '.join(valid_names)}."
    if not distinct_agents:
        raise InputError(f"agents must not be empty, got {agents!r}. {advice}")
    for agent in distinct_agents:
        if plugins.is_plugin_path(agent):
            plugins.load_plugin_function(agent, "train")
        elif agent not in valid_names:
            raise InputError(f"Unknown agent {agent!r}. {advice}")
    return distinct_agents


def _validate_live_arguments(world: str, agents: Sequence[str], mode: str, protocol: str) -> None:
    if mode != "no-repeats":
        raise InputError(f"{world} has no other mode than no-repeats, got {mode!r}. Omit --mode.")
    _reject_leave_rule_arguments(world, agents, protocol)


def _validate_environment_arguments(world: str, agents: Sequence[str], mode: str, protocol: str) -> None:
    if mode not in ("no-repeats", "repeats"):
        raise InputError(f"{world} has no other mode than repeats, got {mode!r}. Omit --mode.")
    _reject_leave_rule_arguments(world, agents, protocol)


def _reject_leave_rule_arguments(world: str, agents: Sequence[str], protocol: str) -> None:
    if protocol != "log-only":
        raise InputError(f"{world} has no leave rule for protocol {protocol!r} to give the agent. Omit --protocol.")
    if ORACLE_AGENT in agents:
        raise InputError(f"{world} has no leave rule for agent {ORACLE_AGENT!r} to read. Omit that agent.")


def _make_plugin_path_absolute(name: str) -> str:
    if not plugins.is_plugin_path(name):
        return name
    path = name.removeprefix(ENVIRONMENT_PREFIX)
    return name.removesuffix(path) + str(Path(path).absolute())


def _simulate_seed(
    world: str,
    agents: Sequence[str],
    data_directory: Path | None,
    mode: str,
    protocol: str,
    settings: WorldSettings,
    seed: int,
) -> SeedResult:
    if protocol == "log-only" and seed > 0:
        # This seed's log has different array shapes, so the cached compiled functions would only use memory.
        jax.clear_caches()
    world_fields: dict[str, Any] = {}
    run: EnvironmentRun | LiveSimulationRun | SimulationRun
    if world in LIVE_WORLDS:
        run = LiveSimulationRun(world, settings, seed)
    elif is_environment_world(world):
        run = EnvironmentRun(load_slate_environment(world, seed), settings, seed)
    else:
        setup = load_world_setup(world, data_directory, mode, settings, seed)
        run = SimulationRun(setup, protocol, settings, seed)
        world_fields = {"window": settings.window, "cells_logged": run.logged_cell_fraction}
    return SeedResult(world_fields, [run.evaluate_agent(agent) for agent in agents])
