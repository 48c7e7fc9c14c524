"""Times one task with a saved ALS model of implicit's."""

import json
import statistics
import sys
import time
import timeit
from pathlib import Path

import polars as pl
from implicit_model import ImplicitModel


def main() -> None:
    """The options are `model_directory` and `task`: "load", "one" (the median list) or "all" (every user's list)."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    user_ids = pl.read_csv(directory / "queries.csv")["user_id"].to_numpy()

    start_time = time.perf_counter()
    model = ImplicitModel.load(Path(options["model_directory"]))
    seconds = time.perf_counter() - start_time

    if options["task"] == "one":
        model.recommender.num_threads = 1  # one list is too little work to parallelise
        durations = [timeit.timeit(lambda: model.recommend_for_user(user_id), number=1) for user_id in user_ids]
        seconds = statistics.median(durations)
    elif options["task"] == "all":
        start_time = time.perf_counter()
        lists = pl.DataFrame(model.recommend_for_users(user_ids))
        seconds = time.perf_counter() - start_time
        lists.write_csv(directory / "output.csv")
    (directory / "result.json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
