"""Fits one of implicit's models, and writes top-10 lists."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from implicit.cpu.als import AlternatingLeastSquares
from implicit.cpu.bpr import BayesianPersonalizedRanking
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender
from implicit_model import ImplicitModel
from scipy import sparse
from threadpoolctl import threadpool_limits

KNN_CLASSES = {"cosine": CosineRecommender, "BM25": BM25Recommender}


def _create_knn(weighting: str, **options: Any) -> Any:
    return KNN_CLASSES[weighting](**options)


MODEL_FACTORIES: dict[str, Callable] = {
    "ALS": partial(AlternatingLeastSquares, random_state=0),
    "BPR": partial(BayesianPersonalizedRanking, random_state=0),
    "kNN": _create_knn,
}


def main() -> None:
    """The options are `model` (a key of `MODEL_FACTORIES`), `model_directory` (to save to) and the model's keywords."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    events = pl.read_csv(directory / "train.csv")
    queries = pl.read_csv(directory / "queries.csv")
    model_directory = options.pop("model_directory", None)
    create_recommender = MODEL_FACTORIES[options.pop("model")]

    with threadpool_limits(1, "blas"):  # as implicit advises, since its own threads use every core
        start_time = time.monotonic()
        user_ids, user_indices = np.unique(events["user_id"], return_inverse=True)
        item_ids, item_indices = np.unique(events["item_id"], return_inverse=True)
        interactions = sparse.csr_matrix((np.ones(len(events), np.float32), (user_indices, item_indices)))
        model = ImplicitModel(create_recommender(**options), user_ids, item_ids, interactions)
        model.recommender.fit(interactions, show_progress=False)
        seconds = time.monotonic() - start_time
    (directory / "result.json").write_text(json.dumps({"seconds": seconds}))

    if model_directory:
        model.save(Path(model_directory))
    lists = model.recommend_for_users(queries["user_id"].to_numpy())
    pl.DataFrame(lists).write_csv(directory / "output.csv")


if __name__ == "__main__":
    main()
