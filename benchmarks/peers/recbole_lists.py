"""Fits RecBole's FPMC, and writes top-10 lists."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from recbole.config import Config
from recbole.data import create_dataset, create_samplers, get_dataloader
from recbole.model.sequential_recommender import FPMC
from recbole.trainer import Trainer
from recbole.utils import init_seed

LIST_LENGTH = 10
SETTINGS = {
    "data_path": ".",
    "load_col": {"inter": ["user_id", "item_id", "timestamp"]},
    "MAX_ITEM_LIST_LENGTH": 1,  # FPMC reads only the last item
    "eval_args": {"split": {"RS": [1, 0, 0]}, "order": "TO", "group_by": "none"},
    "use_gpu": False,
}


def _write_dataset(events: pd.DataFrame) -> None:
    Path("log").mkdir()
    # Each user's rows are in time order. The row index keeps equal timestamps in that order.
    columns = {"user_id:token": events["user_id"], "item_id:token": events["item_id"], "timestamp:float": events.index}
    pd.DataFrame(columns).to_csv("log/log.inter", sep="\t", index=False)


def _encode_ids(dataset: Any, field: str, ids: pd.Series) -> torch.Tensor:
    return torch.tensor(dataset.token2id(field, ids.astype(str).tolist()))


def _recommend_unseen_items(model: FPMC, dataset: Any, events: pd.DataFrame, user_ids: pd.Series) -> pd.DataFrame:
    """RecBole does not exclude seen items from a sequential model's lists, so they are masked here."""
    users = _encode_ids(dataset, "user_id", user_ids)
    last_item_ids = events.groupby("user_id")["item_id"].last()[user_ids]
    last_items = _encode_ids(dataset, "item_id", last_item_ids)
    event_users = _encode_ids(dataset, "user_id", events["user_id"])
    event_items = _encode_ids(dataset, "item_id", events["item_id"])
    is_excluded = torch.zeros(dataset.user_num, dataset.item_num, dtype=bool)
    is_excluded[event_users, event_items] = True
    is_excluded[:, 0] = True  # padding

    request = {"user_id": users, "item_id_list": last_items[:, None], "item_length": torch.ones_like(last_items)}
    with torch.no_grad():
        scores = model.full_sort_predict(request).masked_fill(is_excluded[users], -torch.inf)
        top_items = scores.topk(LIST_LENGTH).indices
    columns = {
        "user_id": user_ids.repeat(LIST_LENGTH),
        "item_id": dataset.id2token("item_id", top_items.ravel()),
        "rank": np.tile(np.arange(LIST_LENGTH) + 1, len(user_ids)),
    }
    return pd.DataFrame(columns)


def main() -> None:
    """The options are `model` ("FPMC") and RecBole's settings."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    os.chdir(directory)  # RecBole writes its logs to the working directory
    del sys.argv[1:]  # RecBole would parse them as its settings
    events = pd.read_csv("train.csv")
    user_ids = pd.read_csv("queries.csv")["user_id"]
    _write_dataset(events)
    model_name = options.pop("model")
    config = Config(model_name, "log", config_dict=SETTINGS | options)
    init_seed(0, False)

    start_time = time.monotonic()
    dataset = create_dataset(config)
    splits = dataset.build()
    training_split = splits[0]
    training_sampler = create_samplers(config, dataset, splits)[0]
    loader_class = get_dataloader(config, "train")
    batches = loader_class(config, training_split, training_sampler, shuffle=True)
    model = FPMC(config, training_split)
    Trainer(config, model).fit(batches, verbose=False, saved=False)
    seconds = time.monotonic() - start_time
    Path("result.json").write_text(json.dumps({"seconds": seconds}))

    _recommend_unseen_items(model, dataset, events, user_ids).to_csv("output.csv", index=False)


if __name__ == "__main__":
    main()
