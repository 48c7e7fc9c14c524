"""Compares `train --from` on 5% more events with a full run on the same events. Both are evaluated on later ones."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

import longplay
from benchmarks.metrics import compute_auc, compute_list_metrics
from benchmarks.paths import get_data_directory
from benchmarks.processes import LONGPLAY_COMMAND, measure_command
from benchmarks.splits import load_movielens_split, load_paper_split
from benchmarks.studies import ResultRow
from benchmarks.synthetic_site import SyntheticSite
from longplay.experiments.offline_run import KUAIRAND_ITEMS_FILE, TrainTestSplit

NEW_EVENT_FRACTION = 0.05


def _evaluate_model(
    model: longplay.Model, split: TrainTestSplit, reward_column: str | None, recent_events: pl.DataFrame | None
) -> float:
    """Returns the AUC for `reward_column`, or if that is None, the NDCG@10 of lists given `recent_events`."""
    if reward_column:
        predictions = model.predict(split.test.drop(reward_column))
        return compute_auc(pl.Series(predictions), split.test[reward_column])
    lists = model.recommend(split.test["user_id"].unique(), recent=recent_events)
    lists = lists.select(user_id=pl.col("user").cast(int), item_id=pl.col("item").cast(int), rank="rank")
    return compute_list_metrics(lists, split, 10)["NDCG@10"]


def _compare_runs(
    label: str, split: TrainTestSplit, time_column: str, reward_column: str | None, items: pl.DataFrame | None
) -> ResultRow:
    events = split.train.sort(time_column, maintain_order=True)
    old_event_count = round(len(events) / (1 + NEW_EVENT_FRACTION))
    new_events = events[old_event_count:]
    row: ResultRow = {"log": label}
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        events_path = directory / "events.csv"
        command: list[Any] = [*LONGPLAY_COMMAND, "train", events_path]
        if items is not None:
            items.write_csv(directory / "items.csv")
            command += ["--items", directory / "items.csv"]
        runs = {
            "before": (events[:old_event_count], []),
            "full": (events, []),
            "from": (new_events, ["--from", directory / "before"]),
        }
        for run_name, (run_events, options) in runs.items():
            run_events.write_csv(events_path)
            model_directory = directory / run_name
            usage = measure_command([*command, *options, "--out", model_directory], directory / f"{run_name} compiled")
            row[f"{run_name}, s"] = round(usage.seconds, 1)
            recent_events = new_events if run_name == "before" else None
            row[run_name] = _evaluate_model(longplay.load(model_directory), split, reward_column, recent_events)
    row["share of the time"] = round(row["from, s"] / row["full, s"], 3)
    return row


def run_incremental_study() -> Iterator[ResultRow]:
    """Yields the time and accuracy of the initial, full and incremental run on each of three logs."""
    items = pl.read_csv(get_data_directory() / KUAIRAND_ITEMS_FILE, infer_schema=False)
    yield _compare_runs("KuaiRand, AUC", load_paper_split("kuairand"), "time_ms", "is_click", items)
    yield _compare_runs("MovieLens-100K, NDCG@10", load_movielens_split(), "timestamp", None, None)
    site = SyntheticSite(100_000, 100_000, seed=2)
    events = site.generate_log(2_100_000)
    split = TrainTestSplit(events[:-100_000], events[-100_000:])
    yield _compare_runs("2M generated, AUC", split, "timestamp", "reward", site.build_items_frame())
