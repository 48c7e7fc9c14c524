"""Times one task with a saved model, as peers/implicit_recommend.py does."""

import json
import statistics
import sys
import time
import timeit
from pathlib import Path

import polars as pl

from longplay import load


def main() -> None:
    """The options are `model_directory` and `task`: "load", "one" (the median list) or "all" (every user's list)."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    user_ids = pl.read_csv(directory / "queries.csv")["user_id"]

    start_time = time.perf_counter()
    model = load(options["model_directory"])
    seconds = time.perf_counter() - start_time

    if options["task"] == "one":
        durations = [timeit.timeit(lambda: model.recommend([user_id], k=10), number=1) for user_id in user_ids]
        seconds = statistics.median(durations)
    elif options["task"] == "all":
        start_time = time.perf_counter()
        lists = model.recommend(user_ids, k=10)
        seconds = time.perf_counter() - start_time
        lists.select(user_id="user", item_id="item", rank="rank").write_csv(directory / "output.csv")
    (directory / "result.json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
