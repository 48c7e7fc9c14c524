"""The rows of training on implicit feedback, each against the peers' models of the same kind."""

import json
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.coordinate_search import SearchGrid
from benchmarks.processes import LONGPLAY_COMMAND, TRAINING_SCRIPT, build_script_command, run_script
from benchmarks.speed.logs import LARGE_LOG, NDCG_METRIC, SMALL_LOG, compute_ndcg, limit_test_users, load_log_split
from benchmarks.speed.rows import (
    LONGPLAY_SYSTEM,
    Measurement,
    SpeedRow,
    SpeedRun,
    build_fit_measurement,
    measure_process,
)
from benchmarks.splits import get_unique_users, split_last_event
from benchmarks.studies.ranking import (
    PEER_GRIDS,
    RECTOOLS_SCRIPT,
    SASREC_GRID,
    evaluate_ranking_script,
    tune_ranking_script,
)

RECOMMEND_SCRIPT = "scripts/recommend.py"
IMPLICIT_SCRIPT = "peers/implicit_lists.py"
ALS_SYSTEM = "implicit ALS"
SASREC_SYSTEM = "RecTools SASRec"
FPMC_SYSTEM = "RecBole FPMC"


class PeerModel(NamedTuple):
    """A peer's script, the model's name in it, and the settings that are tried on validation events."""

    script: str
    model_name: str
    grid: SearchGrid


PEER_MODELS = {
    "implicit kNN": PeerModel(IMPLICIT_SCRIPT, "kNN", {"weighting": ("cosine", "BM25"), "K": (100, 20, 400)}),
    ALS_SYSTEM: PeerModel(IMPLICIT_SCRIPT, "ALS", PEER_GRIDS["ALS"]),
    "implicit BPR": PeerModel(
        IMPLICIT_SCRIPT, "BPR", {"factors": (64, 128), "learning_rate": (0.01, 0.05), "regularization": (0.01, 0.05)}
    ),
    "RecTools EASE": PeerModel(RECTOOLS_SCRIPT, "EASE", PEER_GRIDS["EASE"]),
    SASREC_SYSTEM: PeerModel(RECTOOLS_SCRIPT, "SASRec", SASREC_GRID | {"epochs": (20,)}),
    FPMC_SYSTEM: PeerModel("peers/recbole_lists.py", "FPMC", {"learning_rate": (0.003,), "epochs": (20,)}),
}


class TrainedModel(NamedTuple):
    """The result of training one system."""

    measurement: Measurement
    model_directory: Path  # exists only for Longplay and for implicit's ALS
    cache_directory: Path | None = None  # Longplay's compilation cache


@cache
def train_longplay(run: SpeedRun, agent: str, log_name: str) -> TrainedModel:
    """Trains `agent` on the log `log_name`, once for `run`."""
    directory = run.create_directory()
    model_directory = directory / "model"
    cache_directory = directory / "compiled"
    metrics = evaluate_ranking_script(
        TRAINING_SCRIPT,
        load_log_split(run, log_name),
        10,
        cache_directory=cache_directory,
        model_directory=model_directory,
        **run.get_training_options(agent),
    )
    return TrainedModel(build_fit_measurement(LONGPLAY_SYSTEM, metrics, NDCG_METRIC), model_directory, cache_directory)


@cache
def _tune_peer(run: SpeedRun, system: str, log_name: str) -> dict[str, Any]:
    """Returns the options of `system`'s script, with its best settings."""
    script, model_name, grid = PEER_MODELS[system]
    if run.is_quick:
        grid = {name: values[:1] for name, values in grid.items()}
        if "epochs" in grid:
            grid["epochs"] = (1,)
    validation_split = limit_test_users(split_last_event(load_log_split(run, log_name).train))
    return tune_ranking_script(script, model_name, grid, validation_split, 10) | {"model": model_name}


@cache
def train_peer(run: SpeedRun, system: str, log_name: str) -> TrainedModel:
    """Tunes and trains `system`, a key of `PEER_MODELS`, on the log `log_name`, once for `run`."""
    model_directory = run.create_directory() / "model"
    options = dict(_tune_peer(run, system, log_name))
    if system == ALS_SYSTEM:
        options["model_directory"] = model_directory
    metrics = evaluate_ranking_script(PEER_MODELS[system].script, load_log_split(run, log_name), 10, **options)
    return TrainedModel(build_fit_measurement(system, metrics, NDCG_METRIC), model_directory)


def _measure_python_training(
    run: SpeedRun, agent: str, log_name: str, peer_systems: tuple[str, ...], with_warm_cache: bool
) -> list[Measurement]:
    measurement, _, cache_directory = train_longplay(run, agent, log_name)
    if with_warm_cache and not run.is_quick:
        split = load_log_split(run, log_name)
        metrics = evaluate_ranking_script(TRAINING_SCRIPT, split, 10, cache_directory=cache_directory, agent=agent)
        measurement = measurement._replace(cached=metrics["fit seconds"])
    peer_measurements = [train_peer(run, system, log_name).measurement for system in peer_systems]
    return [measurement, *peer_measurements]


def _measure_command_training(run: SpeedRun, log_name: str) -> list[Measurement]:
    """Each process reads the file, fits and saves. implicit's script also computes one list."""
    split = load_log_split(run, log_name)
    test_users = get_unique_users(split.test)
    directory = run.create_directory()
    model_directory = directory / "longplay"
    cache_directory = directory / "compiled"
    split.train.write_csv(directory / "train.csv")
    test_users.head(1).write_csv(directory / "queries.csv")

    arguments = ["train", directory / "train.csv", "--agent", "mf", "--out", model_directory]
    command = [*LONGPLAY_COMMAND, *arguments, *run.get_effort_arguments()]
    measurement = measure_process(LONGPLAY_SYSTEM, command, cache_directory)
    peer_options = _tune_peer(run, ALS_SYSTEM, log_name) | {"model_directory": str(directory / "als")}
    peer_command = [*build_script_command(IMPLICIT_SCRIPT), directory, json.dumps(peer_options)]
    peer_measurement = measure_process(ALS_SYSTEM, peer_command, cache_directory)

    lists = run_script(RECOMMEND_SCRIPT, {"queries": test_users}, model_directory=model_directory, task="all").frame
    return [
        measurement._replace(quality=compute_ndcg(run, log_name, lists)),
        peer_measurement._replace(quality=train_peer(run, ALS_SYSTEM, log_name).measurement.quality),
    ]


def _build_training_row(
    run: SpeedRun, agent: str, log_name: str, *peer_systems: str, with_warm_cache: bool = False
) -> SpeedRow:
    measure_systems = partial(_measure_python_training, run, agent, log_name, peer_systems, with_warm_cache)
    return SpeedRow(f"Train `{agent}`", "Python", log_name, NDCG_METRIC, measure_systems)


def generate_myopic_rows(run: SpeedRun) -> Iterator[SpeedRow]:
    """Yields `run`'s rows for `knn`, `mf`, `ease` and `bpr`."""
    for agent, peer_system in (("knn", "implicit kNN"), ("mf", ALS_SYSTEM)):
        yield _build_training_row(run, agent, SMALL_LOG, peer_system, with_warm_cache=True)
        yield _build_training_row(run, agent, LARGE_LOG, peer_system)
    yield SpeedRow("Train `mf`", "command", SMALL_LOG, NDCG_METRIC, partial(_measure_command_training, run, SMALL_LOG))
    yield _build_training_row(run, "ease", SMALL_LOG, "RecTools EASE", with_warm_cache=True)
    yield _build_training_row(run, "bpr", SMALL_LOG, "implicit BPR")


def generate_sequence_rows(run: SpeedRun) -> Iterator[SpeedRow]:
    """Yields `run`'s rows for the sequential models, and for `auto` against the two most accurate peers."""
    yield _build_training_row(run, "attention", SMALL_LOG, SASREC_SYSTEM)
    yield _build_training_row(run, "fpmc", SMALL_LOG, FPMC_SYSTEM)
    yield _build_training_row(run, "drrm", SMALL_LOG)
    yield _build_training_row(run, "auto", SMALL_LOG, SASREC_SYSTEM, FPMC_SYSTEM)
