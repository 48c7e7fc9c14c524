"""Times Longplay's ranking metrics at 10, from the frames that peers/rectools_metrics.py gets to each metric's mean."""

import json
import sys
import timeit
from pathlib import Path

import numpy as np
import polars as pl

from longplay.arrays import Events
from longplay.evaluation.metrics.ranking import TrainingItemStatistics
from longplay.evaluation.metrics.top_k import compute_ranking_metrics
from longplay.logs.ids import CategoricalColumn
from longplay.logs.io.rankings import read_rankings

LIST_LENGTH = 10


def compute_mean_metrics(lists: pl.DataFrame, likes: pl.DataFrame, training_events: pl.DataFrame) -> dict[str, float]:
    """Returns each metric's mean for `lists` against the held-out `likes`. Novelty is relative to `training_events`."""
    rankings = read_rankings(lists, {"item": "item_id"})
    users = rankings.users.vocabulary
    item_ids = pl.concat([likes["item_id"], training_events["item_id"], lists["item_id"]])
    items = CategoricalColumn.from_series(item_ids)
    liked_items, training_items, _ = np.split(items.indices, [len(likes), len(likes) + len(training_events)])

    # Index 0 of a vocabulary is padding.
    user_rows = np.arange(users.size) - 1
    item_indices = np.r_[0, items.vocabulary.encode_exact(rankings.items.vocabulary.names)]
    top_items = rankings.build_top_k_lists(user_rows, item_indices, users.size - 1, LIST_LENGTH)
    like_rows = CategoricalColumn.from_series(likes["user_id"]).reencode_with(users).indices - 1
    metrics = compute_ranking_metrics(top_items, like_rows, liked_items, LIST_LENGTH)

    # Novelty reads only the events' users and items.
    unused = np.zeros(len(training_items), bool)
    events = Events(training_events["user_id"].to_numpy(), training_items, unused, unused, unused, unused, unused)
    item_statistics = TrainingItemStatistics.from_events(events, unused, np.zeros((1, 1), int), items.vocabulary.size)
    metrics["novelty"] = item_statistics.novelty[top_items]
    return {name: float(values.mean()) for name, values in metrics.items()}


def main() -> None:
    """Writes the metrics' values, and the shortest of three timings."""
    directory = Path(sys.argv[1])
    frames = [pl.read_csv(directory / f"{name}.csv") for name in ("lists", "likes", "train")]
    values: dict[str, float] = {}
    durations = timeit.repeat(lambda: values.update(compute_mean_metrics(*frames)), number=1, repeat=3)
    (directory / "result.json").write_text(json.dumps({"values": values, "seconds": min(durations)}))


if __name__ == "__main__":
    main()
