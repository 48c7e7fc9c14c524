"""The rows of ranking metrics against RecTools, off-policy estimates against obp, and the `evaluate` command."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from benchmarks.processes import LONGPLAY_COMMAND, run_script
from benchmarks.speed.logs import LARGE_LOG, SMALL_LOG, load_log_split
from benchmarks.speed.rows import LONGPLAY_SYSTEM, Measurement, SpeedRow, SpeedRun, measure_process
from benchmarks.speed.training import train_longplay
from benchmarks.studies.off_policy import LONGPLAY_ESTIMATES_SCRIPT, OBP_ESTIMATES_SCRIPT, load_open_bandit_arrays

EQUALITY_METRIC = "same values"
TOLERANCE = 1e-9
LIST_LENGTH = 10
ITEM_COUNT = 5000


def _measure_equivalent_scripts(scripts: dict[str, str], inputs: dict[str, Any]) -> list[Measurement]:
    """Runs Longplay's and one peer's script, and raises `ValueError` if their values differ."""
    results = {system: run_script(script, inputs) for system, script in scripts.items()}
    longplay_values, peer_values = (result.payload["values"] for result in results.values())
    if not all(abs(longplay_values[name] - value) < TOLERANCE for name, value in peer_values.items()):
        raise ValueError(f"The values must agree within {TOLERANCE}, got {longplay_values} and {peer_values}.")
    return [Measurement(system, result.payload["seconds"], result.megabytes) for system, result in results.items()]


def _generate_pairs(rng: np.random.Generator, user_count: int, mean_per_user: int, max_per_user: int) -> pl.DataFrame:
    """Returns distinct user-item pairs, without the users that have more than `max_per_user`."""
    row_count = mean_per_user * user_count
    users = rng.integers(user_count, size=row_count)
    items = (ITEM_COUNT * rng.random(row_count) ** 4).astype(int)
    pairs = pl.DataFrame({"user_id": users, "item_id": items}).unique(maintain_order=True)
    return pairs.filter(pl.len().over("user_id") <= max_per_user).sort("user_id")


def _measure_ranking_metrics(user_count: int) -> list[Measurement]:
    rng = np.random.default_rng(0)
    # Positive increments keep each list's items distinct.
    offsets = rng.integers(40, size=(user_count, 1))
    increments = rng.integers(1, 9, (user_count, LIST_LENGTH))
    list_columns = {
        "user_id": np.arange(user_count).repeat(LIST_LENGTH),
        "item_id": (offsets + np.cumsum(increments, 1)).ravel(),
        "rank": np.tile(np.arange(LIST_LENGTH) + 1, user_count),
    }
    inputs = {
        "lists": pl.DataFrame(list_columns),
        "likes": _generate_pairs(rng, user_count, mean_per_user=3, max_per_user=LIST_LENGTH),
        "train": _generate_pairs(rng, user_count, mean_per_user=10, max_per_user=99),
    }
    scripts = {LONGPLAY_SYSTEM: "scripts/ranking_metrics.py", "RecTools": "peers/rectools_metrics.py"}
    return _measure_equivalent_scripts(scripts, inputs)


def _measure_off_policy_estimates(copy_count: int) -> list[Measurement]:
    arrays = load_open_bandit_arrays("random", "bts")
    for name in ("item", "position", "propensity", "reward"):
        arrays[name] = np.tile(arrays[name], copy_count)
    scripts = {LONGPLAY_SYSTEM: LONGPLAY_ESTIMATES_SCRIPT, "obp": OBP_ESTIMATES_SCRIPT}
    return _measure_equivalent_scripts(scripts, arrays)


def _measure_evaluate_command(run: SpeedRun, log_name: str) -> list[Measurement]:
    test_path = run.create_directory() / "test.csv"
    load_log_split(run, log_name).test.write_csv(test_path)
    model_directory = train_longplay(run, "mf", log_name).model_directory
    command = [*LONGPLAY_COMMAND, "evaluate", model_directory, test_path]
    return [measure_process(LONGPLAY_SYSTEM, command, run.create_directory())]


def generate_evaluation_rows(run: SpeedRun) -> Iterator[SpeedRow]:
    """Yields `run`'s rows for the metrics, the estimates and the command, each with a small and a large input."""
    for user_count in (1000, 300_000):
        measure_systems = partial(_measure_ranking_metrics, run.select_size(user_count, 500))
        yield SpeedRow("Six ranking measures", "Python", f"{user_count:,} users", EQUALITY_METRIC, measure_systems)
    for input_name, copy_count in (("Open Bandit, 10,000 rows", 1), ("Open Bandit, 20 times over", 20)):
        measure_systems = partial(_measure_off_policy_estimates, run.select_size(copy_count, 1))
        yield SpeedRow("Four off-policy estimates", "Python", input_name, EQUALITY_METRIC, measure_systems)
    for log_name in (SMALL_LOG, LARGE_LOG):
        measure_systems = partial(_measure_evaluate_command, run, log_name)
        yield SpeedRow("Judge `mf`: `evaluate`", "command", log_name, "", measure_systems)
