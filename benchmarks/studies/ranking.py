"""Next-item accuracy and fit time, with the whole catalogue ranked and seen items excluded."""

from collections.abc import Callable, Iterator
from typing import Any

import polars as pl

from benchmarks.coordinate_search import SearchGrid, run_coordinate_search
from benchmarks.metrics import compute_list_metrics
from benchmarks.processes import TRAINING_SCRIPT, run_script
from benchmarks.splits import (
    get_unique_users,
    load_beauty_split,
    load_movielens_split,
    load_paper_split,
    split_last_event,
)
from benchmarks.studies import ResultRow
from longplay.experiments.offline_run import TrainTestSplit, split_last_fifth

type SplitFunction = Callable[[pl.DataFrame], TrainTestSplit]

RECTOOLS_SCRIPT = "peers/rectools_lists.py"
PEER_GRIDS: dict[str, SearchGrid] = {
    "popularity": {},
    "EASE": {"regularization": (500, 100, 20)},
    "ALS": {"factors": (64, 32, 128), "regularization": (10, 1, 50), "alpha": (3, 1, 10, 30)},
}
SASREC_GRID: SearchGrid = {"n_factors": (64,), "session_max_len": (50,), "epochs": (40,)}


def evaluate_ranking_script(script: str, split: TrainTestSplit, k: int, **options: Any) -> dict[str, float]:
    """Returns the hit ratio and NDCG at `k`, fit time and peak memory of `script` with `options` on `split`."""
    result = run_script(script, {"train": split.train, "queries": get_unique_users(split.test)}, **options)
    metrics = compute_list_metrics(result.frame, split, k)
    return metrics | {"fit seconds": round(result.payload["seconds"], 3), "MB": result.megabytes}


def tune_ranking_script(
    script: str, model_name: str, grid: SearchGrid, validation_split: TrainTestSplit, k: int
) -> dict[str, Any]:
    """Returns the settings in `grid` that maximise NDCG at `k` on `validation_split` for `script`'s `model_name`."""

    def compute_score(settings: dict[str, Any]) -> float:
        return evaluate_ranking_script(script, validation_split, k, model=model_name, **settings)[f"NDCG@{k}"]

    return run_coordinate_search(compute_score, grid)


def _evaluate_rectools_model(
    model_name: str, grid: SearchGrid, split: TrainTestSplit, split_validation: SplitFunction, k: int
) -> ResultRow:
    settings = tune_ranking_script(RECTOOLS_SCRIPT, model_name, grid, split_validation(split.train), k)
    metrics = evaluate_ranking_script(RECTOOLS_SCRIPT, split, k, model=model_name, **settings)
    return {"system": f"RecTools {model_name}", **metrics}


def _evaluate_systems(split: TrainTestSplit, split_validation: SplitFunction, k: int) -> Iterator[ResultRow]:
    for agent in ("auto", "knn", "attention"):
        yield {"system": f"Longplay {agent}", **evaluate_ranking_script(TRAINING_SCRIPT, split, k, agent=agent)}
    for model_name, grid in PEER_GRIDS.items():
        yield _evaluate_rectools_model(model_name, grid, split, split_validation, k)


def run_movielens_study() -> Iterator[ResultRow]:
    """Yields each system's row on MovieLens-100K, then SASRec's, and `auto`'s with a fifth of SASRec's time."""
    split = load_movielens_split()
    yield from _evaluate_systems(split, split_last_event, 10)
    sasrec_row = _evaluate_rectools_model("SASRec", SASREC_GRID, split, split_last_event, 10)
    yield sasrec_row
    budget = round(sasrec_row["fit seconds"] / 5, 1)
    metrics = evaluate_ranking_script(TRAINING_SCRIPT, split, 10, budget=budget)
    yield {"system": f"Longplay auto, budget {budget}", **metrics}


def run_shuffled_ties_study() -> Iterator[ResultRow]:
    """Yields the row of `auto` on MovieLens-100K with each user's simultaneous events in random order."""
    split = load_movielens_split(shuffle_ties=True)
    yield {"system": "Longplay auto", **evaluate_ranking_script(TRAINING_SCRIPT, split, 10)}


def run_beauty_study() -> Iterator[ResultRow]:
    """Yields each system's row on Amazon Beauty."""
    yield from _evaluate_systems(load_beauty_split(), split_last_event, 10)


def run_instant_video_study() -> Iterator[ResultRow]:
    """Yields each system's row on Amazon Instant Video."""
    yield from _evaluate_systems(load_paper_split("instant-video"), split_last_fifth, 5)
