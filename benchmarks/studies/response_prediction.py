"""The AUC of `auto` on real logs with skips, beside tuned LightGBM and counting baselines."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import numpy as np
import polars as pl

import longplay
from benchmarks.peers import lightgbm_counters
from benchmarks.processes import LONGPLAY_COMMAND, measure_command
from benchmarks.response_logs import ResponseSplit, load_ebnerd_split, load_kuairand_random_split, load_spotify_split
from benchmarks.servers import serve_model
from benchmarks.studies import ResultRow
from longplay.learning.calibration import compute_auc, compute_group_aucs
from longplay.learning.confidence_intervals import compute_mean_interval

PEER_OBJECTIVES = ("binary", "lambdarank")
PEER_LEAF_COUNTS = (15, 63)
PEER_TREE_COUNTS = (50, 100, 200, 300)
PEER_VALIDATION_FRACTION = 0.1
BASELINE_FEATURES = {
    "likes in 24 hours": "item 24h positives",
    "likes in all": "item positives",
    "like rate": "item rate",
}
USER_FOLD_COUNT = 20  # for the interval of a pooled AUC
HTTP_PAGE_COUNT = 1500


def predict_with_lightgbm(split: ResponseSplit, features: pl.DataFrame, is_pooled: bool = False) -> np.ndarray:
    """Tunes LightGBM on the latest training rows of `split`, refits it on all of them, and scores the test rows.

    The objective of tuning is the AUC within groups or, if `is_pooled`, over all rows.
    """
    rows = split.peer_rows
    is_training = rows["is_training"]
    is_validation = is_training & (
        rows["time"] > rows.filter(is_training)["time"].quantile(1 - PEER_VALIDATION_FRACTION)
    )
    labels, groups = rows.filter(is_validation).select("label", "group").cast(pl.Int64).to_numpy().T
    if is_pooled:
        groups = np.zeros_like(groups)
    trials = []
    for objective, leaf_count in itertools.product(PEER_OBJECTIVES, PEER_LEAF_COUNTS):
        parameters = {"objective": objective, "num_leaves": leaf_count}
        booster = lightgbm_counters.fit_booster(
            features, rows, is_training & ~is_validation, parameters, PEER_TREE_COUNTS[-1]
        )
        for tree_count in PEER_TREE_COUNTS:
            scores = lightgbm_counters.predict_scores(booster, features.filter(is_validation), tree_count)
            trials.append((compute_auc(scores, labels > 0, groups), parameters, tree_count))
    _, parameters, tree_count = max(trials, key=lambda trial: trial[0])
    booster = lightgbm_counters.fit_booster(features, rows, is_training, parameters, tree_count)
    return lightgbm_counters.predict_scores(booster, features.filter(~is_training), tree_count)


def compare_scores(test_rows: pl.DataFrame, scores_by_system: dict[str, np.ndarray]) -> Iterator[ResultRow]:
    """Yields each system's AUC within the groups of `test_rows`, and the first's lead with an interval over users."""
    labels, groups, users = test_rows.select("label", "group", "user").cast(pl.Int64).to_numpy().T
    first_aucs = None
    first_pooled_aucs = None
    _, user_indices = np.unique(users, return_inverse=True)
    user_folds = np.random.default_rng(0).permutation(user_indices.max() + 1)[user_indices] % USER_FOLD_COUNT
    for system, scores in scores_by_system.items():
        aucs, group_rows = compute_group_aucs(scores, labels > 0, groups)
        pooled_aucs, fold_rows = compute_group_aucs(scores, labels > 0, user_folds)
        if first_aucs is None:
            first_aucs = aucs
            first_pooled_aucs = pooled_aucs
        yield {
            "system": system,
            "AUC": round(float(aucs.mean()), 4),
            "lead of the first": _format_mean(first_aucs - aucs, users[group_rows]),
            "pooled AUC": round(compute_auc(scores, labels > 0), 4),
            "pooled lead": _format_mean(first_pooled_aucs - pooled_aucs, user_folds[fold_rows]),
        }


def _format_mean(values: np.ndarray, sampling_units: np.ndarray) -> str:
    mean, low, high = compute_mean_interval(values, sampling_units)
    return f"{mean:+.4f} ({low:+.4f}, {high:+.4f})"


def train_model(split: ResponseSplit, directory: Path) -> ResultRow:
    """Runs `longplay train` on `split` with an empty compilation cache, into `directory`. Returns its cost."""
    split.train.write_parquet(directory / "events.parquet")
    arguments = [directory / "events.parquet", "--items", split.items_path, "--out", directory / "model"]
    usage = measure_command([*LONGPLAY_COMMAND, "train", *arguments], directory / "compiled")
    return {"seconds": round(usage.seconds), "MB": usage.megabytes}


def _run_study(split: ResponseSplit, is_pooled: bool = False) -> Iterator[ResultRow]:
    with TemporaryDirectory() as directory:
        costs = {"auto": train_model(split, Path(directory))}
        model = longplay.load(Path(directory, "model"))
    scores = {"auto": model.predict(split.queries, recent=split.recent)}
    start_time = time.monotonic()
    features = lightgbm_counters.compute_features(split.peer_rows, has_pages=split.has_pages)
    scores["LightGBM"] = predict_with_lightgbm(split, features, is_pooled)
    costs["LightGBM"] = {"seconds": round(time.monotonic() - start_time)}
    is_test = ~split.peer_rows["is_training"]
    for system, column in BASELINE_FEATURES.items():
        scores[system] = features[column].filter(is_test).to_numpy()
    for row in compare_scores(split.peer_rows.filter(is_test), scores):
        yield row | costs.get(row["system"], {})


def run_ebnerd_study() -> Iterator[ResultRow]:
    """Yields each system's row on EB-NeRD's validation week."""
    yield from _run_study(load_ebnerd_split())


def run_random_exposure_study() -> Iterator[ResultRow]:
    """Yields each system's row on KuaiRand's random exposures."""
    yield from _run_study(load_kuairand_random_split())


def run_spotify_study() -> Iterator[ResultRow]:
    """Yields each system's row on the second halves of Spotify's sessions.

    LightGBM is tuned on the pooled AUC. Within ten plays that are each predicted from the earlier ones, the AUC rewards
    predicting the opposite of the user's history.
    """
    yield from _run_study(load_spotify_split(), is_pooled=True)


def replay_pages(port: int, rows: pl.DataFrame) -> np.ndarray:
    """Ranks each page of `rows`, in time order, on the server at `port`, and then posts its outcomes.

    Returns:
        The negated rank of each row.
    """
    scores = np.zeros(len(rows))
    with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
        for _, page in rows.with_row_index().group_by("group", maintain_order=True):
            item_ids = page["item"].cast(str).to_list()
            request = {"user": str(page["user"][0]), "time": page["time"][0]}
            request["context"] = {"device_type": page["static_device"][0]}
            slots = client.post("/rank", json=request | {"candidates": item_ids}).raise_for_status().json()["items"]
            rank_by_item = {slot["item"]: rank for rank, slot in enumerate(slots)}
            scores[page["index"]] = [-rank_by_item[item_id] for item_id in item_ids]
            events = [
                request | {"item": item, "reward": label} for item, label in zip(item_ids, page["label"], strict=True)
            ]
            client.post("/feedback", json=events).raise_for_status()
    return scores


def run_ebnerd_http_study() -> Iterator[ResultRow]:
    """Yields the rows of `predict` and of `/rank` on the first `HTTP_PAGE_COUNT` pages of the validation week."""
    split = load_ebnerd_split()
    with TemporaryDirectory() as directory:
        train_model(split, Path(directory))
        yield from compare_with_server(split, Path(directory, "model"))


def compare_with_server(split: ResponseSplit, model_directory: Path) -> Iterator[ResultRow]:
    """Yields the rows of `run_ebnerd_http_study` for `split` and the model in `model_directory`."""
    rows = split.peer_rows.filter(~pl.col("is_training")).with_row_index("query").sort("time", "group")
    rows = rows.filter(pl.col("group").rle_id() < HTTP_PAGE_COUNT)
    recent = split.recent.filter(pl.col("impression_id").is_in(rows["group"].implode()))
    scores = {"predict": longplay.load(model_directory).predict(split.queries[rows["query"]], recent=recent)}
    with serve_model(model_directory, "--set", "learn=false", "--set", "explore=0", "--set", "holdout=0") as (port, _):
        scores["HTTP"] = replay_pages(port, rows)
    yield from compare_scores(rows, scores)
