"""The accuracy metrics that every system is scored with. They share no code with Longplay's evaluation."""

import numpy as np
import polars as pl

from longplay.experiments.offline_run import TrainTestSplit

PAIR_COLUMNS = ["user_id", "item_id"]


def compute_list_metrics(lists: pl.DataFrame, split: TrainTestSplit, k: int) -> dict[str, float]:
    """Returns the hit ratio and NDCG at `k` of `lists`, which has the columns `user_id`, `item_id` and `rank`.

    The means are over every user in `split.test`, so a user without a list counts as a miss.
    """
    if lists.select(PAIR_COLUMNS).is_duplicated().any():
        raise ValueError("lists repeats an item for one user. Each user's items must be distinct.")
    seen_pairs = lists.join(split.train, PAIR_COLUMNS, "semi")
    if not seen_pairs.is_empty():
        raise ValueError(f"lists has {len(seen_pairs)} pairs that are in split.train. Exclude each user's seen items.")

    relevant_pairs = split.test.select(PAIR_COLUMNS).unique()
    ranked_pairs = relevant_pairs.join(lists.filter(pl.col("rank") <= k), PAIR_COLUMNS, "left")
    discount = 1 / (pl.col("rank") + 1).log(2)
    users = ranked_pairs.group_by("user_id").agg(dcg=discount.sum(), relevant_count=pl.len())
    dcg = users["dcg"].to_numpy()
    ideal_dcg_by_length = np.cumsum(1 / np.log2(np.arange(k) + 2))
    ideal_dcg = ideal_dcg_by_length[np.minimum(users["relevant_count"].to_numpy(), k) - 1]
    return {f"HR@{k}": round(float(np.mean(dcg > 0)), 4), f"NDCG@{k}": round(float(np.mean(dcg / ideal_dcg)), 4)}


def compute_auc(predictions: pl.Series, labels: pl.Series) -> float:
    """Returns the AUC of `predictions` for 0/1 `labels`: the Mann-Whitney statistic, with ties counting half."""
    positive_count = int(labels.sum())
    negative_count = len(labels) - positive_count
    rank_sum = float(predictions.rank("average").filter(labels > 0).sum())
    u_statistic = rank_sum - positive_count * (positive_count + 1) / 2
    return round(u_statistic / (positive_count * negative_count), 4)
