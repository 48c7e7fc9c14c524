"""Times those of RecTools' ranking metrics at 10 whose definitions equal Longplay's."""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from rectools import metrics

LIST_LENGTH = 10
METRICS = {
    "hit_ratio": metrics.HitRate(LIST_LENGTH),
    "precision": metrics.Precision(LIST_LENGTH),
    "recall": metrics.Recall(LIST_LENGTH),
    "map": metrics.MAP(LIST_LENGTH),  # equal to Longplay's only if no user has more than 10 likes
    "ndcg": metrics.NDCG(LIST_LENGTH, divide_by_achievable=True),
    "novelty": metrics.MeanInvUserFreq(LIST_LENGTH),
}


def main() -> None:
    """Writes the metrics' values, and the shortest of three timings."""
    directory = Path(sys.argv[1])
    lists = pd.read_csv(directory / "lists.csv")
    likes = pd.read_csv(directory / "likes.csv")
    training_events = pd.read_csv(directory / "train.csv")
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        means = metrics.calc_metrics(METRICS, lists, likes, training_events)
        durations.append(time.perf_counter() - start_time)
    values = {name: float(mean) for name, mean in means.items()}
    (directory / "result.json").write_text(json.dumps({"values": values, "seconds": min(durations)}))


if __name__ == "__main__":
    main()
