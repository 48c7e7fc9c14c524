"""Measures `train` and `recommend` on generated logs of up to 20 million events and a million items."""

import dataclasses
import json
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import psutil

import longplay
from benchmarks.processes import LONGPLAY_COMMAND, ResourceUsage, measure_command
from benchmarks.servers import PEAK_CONNECTION_COUNT, serve_model, start_wrk, wait_for_wrk
from benchmarks.studies import ResultRow
from benchmarks.synthetic_site import SyntheticSite
from longplay.model.model import Model
from longplay.training.indexing import compute_index_recall, get_recommended_pairs
from longplay.training.memory_estimate import estimate_training_bytes

EVALUATED_USER_COUNT = 2000
RECALL_USER_COUNT = 200
WARMUP_USER_COUNT = 20
LATENCY_USER_COUNT = 500
THROUGHPUT_USER_COUNT = 20_000
BYTES_PER_MEGABYTE = 2**20


def _write_site(directory: Path, event_count: int, *, likes_only: bool = False) -> SyntheticSite:
    """Writes events.csv and items.csv to `directory`, with one user and one item per 20 events."""
    site = SyntheticSite(event_count // 20, event_count // 20, seed=event_count)
    events = site.generate_log(event_count)
    if likes_only:
        events = events.filter(reward=1).drop("reward")
    events.write_csv(directory / "events.csv")
    site.build_items_frame().write_csv(directory / "items.csv")
    return site


def _run_train_command(directory: Path, model_name: str, *options: str) -> ResourceUsage:
    inputs = [directory / "events.csv", "--items", directory / "items.csv"]
    command = [*LONGPLAY_COMMAND, "train", *inputs, "--out", directory / model_name, *options]
    return measure_command(command, directory / f"{model_name} compiled")


def _format_true_value(site: SyntheticSite, model: Model, user_ids: list[str]) -> str:
    """Returns the expected likes per visit and the mean like probability of `model`'s top-10 lists for `user_ids`."""
    users, items = model.recommend(user_ids).select("user", "item").cast(pl.Int64).to_numpy().T
    expected_likes = site.compute_expected_likes(users[::10], items.reshape(-1, 10)).mean()
    like_probability = site.compute_like_probabilities(users, items).mean()
    return f"{expected_likes:.2f}, {like_probability:.3f}"


def _measure_training(directory: Path, site: SyntheticSite) -> tuple[ResultRow, Model, list[str]]:
    """Trains `auto` on the files in `directory`. Returns its row, the model and the ids of the evaluated users."""
    usage = _run_train_command(directory, "model")
    model = longplay.load(directory / "model")
    user_ids = model.users.sample(EVALUATED_USER_COUNT, seed=1).to_list()
    _run_train_command(directory, "popularity", "--agent", "popularity", "--budget", "1")
    models = {
        "auto": model,
        "myopic": dataclasses.replace(model, agent=model.predictor.myopic_agent),
        "popularity": longplay.load(directory / "popularity"),
        "most liked": dataclasses.replace(model, agent=model.predictor.fallback_agent, index=None),
    }
    report = json.loads((directory / "model/report.json").read_text())
    row: ResultRow = {
        "events": model.log.events.row_count,
        "seconds": round(usage.seconds),
        "MB": usage.megabytes,
        "foreseen MB": round(estimate_training_bytes(model.log, "auto") / BYTES_PER_MEGABYTE),
        "chosen": model.report["chosen"],
    }
    for name in ("blend", "popularity"):
        row[f"{name}, held out"] = round(report["validation"]["models"][name], 4)
    for name, evaluated_model in models.items():
        row[name] = _format_true_value(site, evaluated_model, user_ids)
    return row, model, user_ids


def _measure_python_inference(model: Model, user_ids: list[str]) -> ResultRow:
    recall_user_ids = user_ids[:RECALL_USER_COUNT]
    exact_pairs = get_recommended_pairs(dataclasses.replace(model, index=None), recall_user_ids)
    row: ResultRow = {"of the exact list": compute_index_recall(model, recall_user_ids, exact_pairs)}

    durations = []
    for user_id in user_ids[-LATENCY_USER_COUNT - WARMUP_USER_COUNT :]:
        start_time = time.perf_counter()
        model.recommend([user_id])
        durations.append(time.perf_counter() - start_time)
    for percentile in (50, 95):
        seconds = float(np.percentile(durations[WARMUP_USER_COUNT:], percentile))
        row[f"one list, p{percentile}, ms"] = round(1000 * seconds, 2)

    start_time = time.perf_counter()
    model.recommend(model.users[:THROUGHPUT_USER_COUNT])
    row["lists a second"] = round(THROUGHPUT_USER_COUNT / (time.perf_counter() - start_time))
    return row


def _measure_http_inference(model_directory: Path, user_count: int) -> ResultRow:
    row: ResultRow = {}
    with serve_model(model_directory, "--set", "learn=false") as (port, server):
        wait_for_wrk(start_wrk(port, "recommend", PEAK_CONNECTION_COUNT, 5, user_count=user_count))  # warm-up
        for connection_count in (1, PEAK_CONNECTION_COUNT):
            statistics = wait_for_wrk(start_wrk(port, "recommend", connection_count, 5, user_count=user_count))
            row[f"HTTP, {connection_count} at once"] = round(statistics["rate"])
        row["worker, MB"] = psutil.Process(server.pid).memory_info().rss // BYTES_PER_MEGABYTE
    return row


def _measure_inference(directory: Path, model: Model, user_ids: list[str]) -> ResultRow:
    model_directory = directory / "model"
    row = _measure_python_inference(model, user_ids)
    command = [*LONGPLAY_COMMAND, "recommend", model_directory, "--user", user_ids[0]]
    usage = measure_command(command, directory / "model compiled")
    row |= _measure_http_inference(model_directory, len(model.users))
    row["command, s"] = usage.seconds
    row["command, MB"] = usage.megabytes
    row["file, MB"] = (model_directory / "model.safetensors").stat().st_size // BYTES_PER_MEGABYTE
    return row


def run_million_items_study(likes_only: bool = False) -> Iterator[ResultRow]:
    """Yields the cost of training and inference with 20 million events, or with their likes if `likes_only`."""
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        site = _write_site(directory, 20_000_000, likes_only=likes_only)
        row, model, user_ids = _measure_training(directory, site)
        if likes_only:
            users = np.arange(EVALUATED_USER_COUNT)
            row["true next item"] = round(site.compute_expected_likes(users, site.rank_next_likes(users)).mean(), 2)
        yield row | _measure_inference(directory, model, user_ids)


def run_million_likes_study() -> Iterator[ResultRow]:
    """Yields the row of `run_million_items_study` for a log without skips."""
    yield from run_million_items_study(likes_only=True)


def run_growth_study() -> Iterator[ResultRow]:
    """Yields the cost and quality of training on two smaller logs."""
    for event_count in (500_000, 5_000_000):
        with TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            site = _write_site(directory, event_count)
            yield _measure_training(directory, site)[0]


def run_budget_study() -> Iterator[ResultRow]:
    """Yields the whole command's time under each `--budget`, with an empty compilation cache."""
    for event_count, budgets in ((200_000, (10, 40)), (5_000_000, (20, 60))):
        with TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            _write_site(directory, event_count)
            for budget in budgets:
                usage = _run_train_command(directory, str(budget), "--budget", str(budget))
                report = json.loads((directory / f"{budget}/report.json").read_text())
                yield {
                    "events": event_count,
                    "budget": budget,
                    "seconds": usage.seconds,
                    "chosen": report["chosen"],
                    "log loss": round(min(report["validation"]["models"].values()), 4),
                }
