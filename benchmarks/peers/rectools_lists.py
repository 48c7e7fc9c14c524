"""Fits one of RecTools' models, and writes top-10 lists."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd
from implicit.als import AlternatingLeastSquares
from pytorch_lightning import seed_everything
from rectools.dataset import Dataset
from rectools.models import EASEModel, ImplicitALSWrapperModel, PopularModel, SASRecModel


def _create_als(**options: Any) -> ImplicitALSWrapperModel:
    return ImplicitALSWrapperModel(AlternatingLeastSquares(random_state=0, **options))


MODEL_FACTORIES = {"popularity": PopularModel, "EASE": EASEModel, "ALS": _create_als, "SASRec": SASRecModel}


def main() -> None:
    """The options are `model` (a key of `MODEL_FACTORIES`) and that model's keywords."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    events = pd.read_csv(directory / "train.csv")
    queries = pd.read_csv(directory / "queries.csv")
    # Each user's rows are in time order. The row index keeps equal timestamps in that order.
    events = events[["user_id", "item_id"]].assign(weight=1.0, datetime=pd.to_datetime(events.index, unit="s"))
    create_model = MODEL_FACTORIES[options.pop("model")]
    seed_everything(0)

    start_time = time.monotonic()
    dataset = Dataset.construct(events)
    model = create_model(**options).fit(dataset)
    seconds = time.monotonic() - start_time
    (directory / "result.json").write_text(json.dumps({"seconds": seconds}))

    lists = model.recommend(queries["user_id"], dataset, k=10, filter_viewed=True)
    lists.to_csv(directory / "output.csv", index=False)


if __name__ == "__main__":
    main()
