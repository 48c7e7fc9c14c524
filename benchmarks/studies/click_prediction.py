"""Click AUC on KuaiRand's last three days, predicted in one call from rows without their outcomes."""

from collections.abc import Iterator
from typing import Any

from benchmarks.coordinate_search import SearchGrid, run_coordinate_search
from benchmarks.metrics import compute_auc
from benchmarks.processes import TRAINING_SCRIPT, run_script
from benchmarks.splits import load_paper_split
from benchmarks.studies import ResultRow
from longplay.experiments.offline_run import TrainTestSplit

REQUEST_COLUMNS = ["user_id", "video_id", "time_ms", "tab", "duration_ms"]  # known before the user responds
BOOSTING_SCRIPT = "peers/sklearn_boosting.py"
BOOSTING_GRID: SearchGrid = {"smooth": (10, 3, 30), "learning_rate": (0.05, 0.1), "max_leaf_nodes": (15, 31)}


def evaluate_click_script(script: str, split: TrainTestSplit, **options: Any) -> dict[str, float]:
    """Returns the AUC, fit time and peak memory of `script` with `options` on `split`."""
    inputs = {"train": split.train, "queries": split.test.select(REQUEST_COLUMNS)}
    result = run_script(script, inputs, **options)
    auc = compute_auc(result.frame["predicted"], split.test["is_click"])
    return {"AUC": auc, "fit seconds": round(result.payload["seconds"], 3), "MB": result.megabytes}


def tune_click_script(script: str, grid: SearchGrid, validation_split: TrainTestSplit) -> dict[str, Any]:
    """Returns the settings in `grid` that maximise the AUC of `script` on `validation_split`."""

    def compute_score(settings: dict[str, Any]) -> float:
        return evaluate_click_script(script, validation_split, **settings)["AUC"]

    return run_coordinate_search(compute_score, grid)


def run_click_study() -> Iterator[ResultRow]:
    """Yields a row for each of three Longplay configurations, and one for tuned gradient boosting."""
    split = load_paper_split("kuairand")
    options_by_system: dict[str, dict[str, Any]] = {
        "Longplay auto": {"items": split.items_path},
        "Longplay auto, no items file": {},
        "Longplay features": {"items": split.items_path, "agent": "features"},
    }
    for system, options in options_by_system.items():
        yield {"system": system, **evaluate_click_script(TRAINING_SCRIPT, split, **options)}
    settings = tune_click_script(BOOSTING_SCRIPT, BOOSTING_GRID, load_paper_split("kuairand", validation=True))
    yield {"system": "scikit-learn boosting", **evaluate_click_script(BOOSTING_SCRIPT, split, **settings)}
