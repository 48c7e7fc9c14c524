"""Trains Longplay through its public API, and writes top-10 lists or a prediction for each row of queries.csv."""

import json
import sys
import time
from pathlib import Path

# Longplay imports Optax and SciPy lazily, and no system's imports are timed.
import optax  # noqa: F401
import polars as pl
import scipy.optimize
import scipy.sparse.linalg  # noqa: F401

from longplay import read_log, train


def main() -> None:
    """The options are `items` (a file), `model_directory` (to save to) and the keywords of `train`."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    events = pl.read_csv(directory / "train.csv")
    queries = pl.read_csv(directory / "queries.csv")
    items_path = options.pop("items", None)
    model_directory = options.pop("model_directory", None)

    start_time = time.monotonic()
    model = train(read_log(events, items=items_path), **options)
    seconds = time.monotonic() - start_time
    (directory / "result.json").write_text(json.dumps({"seconds": seconds}))
    if model_directory:
        model.save(model_directory)

    if queries.columns == ["user_id"]:
        output = model.recommend(queries["user_id"], k=10).select(user_id="user", item_id="item", rank="rank")
    else:
        output = pl.DataFrame({"predicted": model.predict(queries)})
    output.write_csv(directory / "output.csv")


if __name__ == "__main__":
    main()
