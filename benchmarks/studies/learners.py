"""The speed of A2C, double DQN and DeepFM, each on one core including compilation, and the Gymnasium worlds."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.paths import get_data_directory
from benchmarks.processes import run_script
from benchmarks.studies import ResultRow
from longplay.experiments.datasets.reward_matrices import load_kuairec_preferences

A2C_STEP_COUNT = 1_500_000  # the default of the agent `a2c`
A2C_LEARNING_RATE = 1e-3
DQN_TRANSITION_COUNT = 2**19
DEEPFM_ROW_COUNT = 12_500_000
ITEM_VECTOR_WIDTH = 41
A2C_SCRIPTS = {"Longplay": "scripts/a2c.py", "Stable-Baselines3": "peers/sb3_a2c.py"}
DQN_SCRIPTS = {"Longplay": "scripts/double_dqn.py", "d3rlpy": "peers/d3rlpy_dqn.py"}


def _run_on_one_core(script: str, arrays: dict[str, np.ndarray], **options: Any) -> dict[str, Any]:
    result = run_script(script, arrays, one_core=True, **options)
    return result.payload | {"MB": result.megabytes}


def measure_a2c(step_count: int) -> dict[str, dict[str, Any]]:
    """Returns each system's `seconds`, `reward` and `MB` for `step_count` steps on KuaiRec's likes.

    The world has the tag rule. It allows repeats, since Stable-Baselines3's A2C takes no action mask.
    """
    likes, tags = load_kuairec_preferences(get_data_directory())
    noise = np.random.default_rng(0).normal(0, 0.5, (len(tags), ITEM_VECTOR_WIDTH - tags.shape[1]))
    item_vectors = np.column_stack([3.0 * tags, noise])
    # Item 0 is padding.
    arrays = {
        "rewards": np.pad(likes.astype(np.float32), ((0, 0), (1, 0))),
        "tags": np.pad(tags, ((1, 0), (0, 0))),
        "item_vectors": np.pad(item_vectors.astype(np.float32), ((1, 0), (0, 0))),
    }
    options = {"step_count": step_count, "learning_rate": A2C_LEARNING_RATE, "seed": 0}
    return {system: _run_on_one_core(script, arrays, **options) for system, script in A2C_SCRIPTS.items()}


def measure_dqn(network: str, batch_size: int, transition_count: int) -> dict[str, dict[str, Any]]:
    """Returns each system's `seconds` and `MB` for `transition_count` transitions in batches of `batch_size`.

    `network` is "plain" or "DRN's". The transitions are random, with the sizes that DRN has in `news`.
    """
    rng = np.random.default_rng(0)
    row_count = 50_000
    item_count = 256
    arrays = {
        "request_features": rng.random((row_count, 90), np.float32),
        "candidate_features": rng.random((row_count, 6, 49), np.float32),
        "liked_items": rng.integers(1, item_count, (row_count, 8), np.int32),
        "candidate_items": rng.integers(1, item_count, (row_count, 6), np.int32),
        "reward": rng.random(row_count, np.float32).round(),
        "is_terminal": np.arange(row_count) % 10 == 9,
        "item_vectors": rng.random((item_count, ITEM_VECTOR_WIDTH), np.float32),
    }
    options = {"network": network, "batch_size": batch_size, "transition_count": transition_count}
    return {system: _run_on_one_core(script, arrays, **options) for system, script in DQN_SCRIPTS.items()}


def run_a2c_study() -> Iterator[ResultRow]:
    """Yields each system's A2C throughput, final reward and peak memory."""
    for system, result in measure_a2c(A2C_STEP_COUNT).items():
        yield {
            "system": system,
            "steps per CPU second": round(A2C_STEP_COUNT / result["seconds"]),
            "reward": round(result["reward"], 2),
            "MB": result["MB"],
        }


def run_dqn_study() -> Iterator[ResultRow]:
    """Yields both systems' transitions per CPU second, for each network and batch size."""
    for network, batch_size in itertools.product(("plain", "DRN's"), (32, 256)):
        results = measure_dqn(network, batch_size, DQN_TRANSITION_COUNT)
        longplay_throughput = DQN_TRANSITION_COUNT / results["Longplay"]["seconds"]
        peer_throughput = DQN_TRANSITION_COUNT / results["d3rlpy"]["seconds"]
        yield {
            "network": network,
            "batch": batch_size,
            "Longplay": round(longplay_throughput),
            "d3rlpy": round(peer_throughput),
            "ratio": round(longplay_throughput / peer_throughput, 1),
        }


def run_deepfm_study() -> Iterator[ResultRow]:
    """Yields DeepFM's training throughput, and the limit that its matrix products set."""
    result = _run_on_one_core("scripts/deepfm.py", {}, row_count=DEEPFM_ROW_COUNT)
    throughput = round(DEEPFM_ROW_COUNT / result["seconds"])
    max_throughput = round(result["max_rows_per_second"])
    yield {
        "rows per CPU second": throughput,
        "limit": max_throughput,
        "share": round(throughput / max_throughput, 2),
        "MB": result["MB"],
    }


def run_gym_study() -> Iterator[ResultRow]:
    """Yields the reward of Stable-Baselines3's PPO in the Coat world, before and after training."""
    yield _run_on_one_core("peers/sb3_gym.py", {}, data=str(get_data_directory()))
