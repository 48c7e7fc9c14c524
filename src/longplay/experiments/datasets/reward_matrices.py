"""Public datasets as reward matrices.

A user's or an item's id is its index in the matrix. Those that are not in the matrix get larger ids.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Bool, Float

from longplay.experiments.datasets.files import (
    COAT_COMPLETED_SOURCE,
    COAT_SOURCE,
    KUAIRAND_SOURCE,
    KUAIREC_SOURCE,
    find_dataset_file,
    read_csv_columns,
    read_matrix,
)
from longplay.logs.reader import read_log
from longplay.training.train import train
from longplay.worlds.behaviours import PreferenceMatrix

TRAINING_CELL_FRACTION = 0.05  # the fraction of cells used for training, in a dataset without a training file
KUAIRAND_USER_COUNT = 1000
MAX_WATCH_RATIO = 5


class RewardDataset(NamedTuple):
    """The data from which a world is built."""

    rewards: Float[np.ndarray, "users items"]
    tags: Bool[np.ndarray, "items tags"]
    load_training_events: Callable[[int], pl.DataFrame]  # maps a seed to the training events of `rule-given`
    items: pl.DataFrame | None = None  # item_id, tags and features; None means only the tags
    users: pl.DataFrame | None = None  # user_id and features


def load_coat(data_directory: Path | None) -> RewardDataset:
    """Loads Coat's completed rating matrix from `data_directory`. An item's tag is its jacket type."""
    rewards = read_matrix(find_dataset_file(data_directory, "coat/coat_pseudoGT_ratingM.ascii", COAT_COMPLETED_SOURCE))
    training_ratings = read_matrix(find_dataset_file(data_directory, "coat/train.ascii", COAT_SOURCE))
    items = _read_coat_features(data_directory, "item").rename({"jackettype": "tags"})
    users = _read_coat_features(data_directory, "user")
    tags = items["tags"].to_dummies().to_numpy() > 0

    def load_training_events(seed: int) -> pl.DataFrame:
        return _convert_cells_to_events(training_ratings, training_ratings > 0, seed)

    return RewardDataset(rewards, tags, load_training_events, items, users)


def load_kuairec_preferences(data_directory: Path | None) -> PreferenceMatrix:
    """Loads the binary likes of KuaiRec's small matrix, and its videos' tags, from `data_directory`."""
    path = find_dataset_file(data_directory, "kuairec/small_matrix_like.npz", f"the small matrix of {KUAIREC_SOURCE}")
    with np.load(path) as arrays:
        likes = arrays["like"].astype(bool)
        video_ids = pl.Series(arrays["video_id"].astype(np.int64))
    items = _read_kuairec_items(data_directory, video_ids)
    return PreferenceMatrix(likes, _build_tag_matrix(items, len(video_ids)))


def load_kuairec_likes(data_directory: Path | None) -> RewardDataset:
    """Loads KuaiRec's binary likes from `data_directory`. The training events are a random sample of the cells."""
    likes, tags = load_kuairec_preferences(data_directory)

    def load_training_events(seed: int) -> pl.DataFrame:
        rng = np.random.default_rng([seed, 4])
        cell_mask = rng.random(likes.shape) < TRAINING_CELL_FRACTION
        return _convert_cells_to_events(likes.astype(np.int8), cell_mask, seed)

    return RewardDataset(likes, tags, load_training_events)


def load_kuairec(data_directory: Path | None) -> RewardDataset:
    """Loads KuaiRec's small matrix from `data_directory`. The training events are its big matrix.

    The reward is the watch ratio, clipped to `MAX_WATCH_RATIO`. The few missing cells get the video's mean.
    """
    schema = {"user_id": pl.Int64, "video_id": pl.Int64, "watch_ratio": pl.Float32}
    reward_column = pl.col("watch_ratio").clip(0, MAX_WATCH_RATIO).alias("reward")
    small_matrix_path = find_dataset_file(data_directory, "kuairec/small_matrix.csv", KUAIREC_SOURCE)
    cells = read_csv_columns(small_matrix_path, schema | {"video_duration": pl.Float32})
    user_ids = cells["user_id"].unique().sort()
    video_ids = cells["video_id"].unique().sort()
    cells = _reindex_ids(cells, user_ids, video_ids)

    rewards = np.full((len(user_ids), len(video_ids)), np.nan, np.float32)
    rewards[cells["user_id"], cells["item_id"]] = cells.select(reward_column).to_series()
    rewards = np.where(np.isnan(rewards), np.nanmean(rewards, axis=0), rewards)

    durations = cells.group_by("item_id").agg(pl.col("video_duration").median())
    items = _read_kuairec_items(data_directory, video_ids)
    items = items.join(durations, on="item_id", how="left", maintain_order="left")

    def load_training_events(seed: int) -> pl.DataFrame:
        big_matrix_path = find_dataset_file(data_directory, "kuairec/big_matrix.csv", KUAIREC_SOURCE)
        events = read_csv_columns(big_matrix_path, schema | {"timestamp": pl.Float64})
        events = _reindex_ids(events.drop_nulls(), user_ids, video_ids)
        return events.select("user_id", "item_id", "timestamp", reward_column)

    return RewardDataset(rewards, _build_tag_matrix(items, len(video_ids)), load_training_events, items)


def load_kuairand(data_directory: Path | None) -> RewardDataset:
    """Loads KuaiRand-Pure from `data_directory`. The training events are its standard log.

    The reward is the click probability under a `features` model of the random-exposure log. The users are the
    `KUAIRAND_USER_COUNT` most active ones in that log.
    """
    log_schema = dict.fromkeys(("user_id", "video_id", "time_ms", "is_click"), pl.Int64)
    random_log_path = find_dataset_file(data_directory, "kuairand/log_random_4_22_to_5_08_pure.csv", KUAIRAND_SOURCE)
    random_log = read_csv_columns(random_log_path, log_schema)
    event_counts = random_log["user_id"].value_counts().sort("count", "user_id", descending=True)
    user_ids = event_counts["user_id"].head(KUAIRAND_USER_COUNT).sort()
    video_ids = random_log["video_id"].unique().sort()

    items_path = find_dataset_file(data_directory, "kuairand/video_features_basic_pure.csv", KUAIRAND_SOURCE)
    items = read_csv_columns(items_path, {"video_id": pl.Int64, "tag": pl.String, "video_duration": pl.Float32})
    items = _reindex_ids(items.rename({"tag": "tags"}), user_ids, video_ids)

    def convert_to_events(log: pl.DataFrame) -> pl.DataFrame:
        return _reindex_ids(log, user_ids, video_ids).rename({"is_click": "reward"})

    def load_training_events(seed: int) -> pl.DataFrame:
        path = find_dataset_file(data_directory, "kuairand/log_standard_4_08_to_4_21_pure.csv", KUAIRAND_SOURCE)
        return convert_to_events(read_csv_columns(path, log_schema))

    click_model = train(read_log(convert_to_events(random_log), items=items), "features")
    user_indices, item_indices = np.indices((len(user_ids), len(video_ids)))
    cells = pl.DataFrame({"user_id": user_indices.ravel(), "item_id": item_indices.ravel()})
    click_probabilities = click_model.predict(cells).reshape(len(user_ids), -1)
    return RewardDataset(click_probabilities, _build_tag_matrix(items, len(video_ids)), load_training_events, items)


def _read_coat_features(data_directory: Path | None, entity: str) -> pl.DataFrame:
    """Returns the one-hot features of `entity` ("user" or "item") as one categorical column per feature."""
    prefix = f"coat/user_item_features/{entity}_features"
    one_hot_features = read_matrix(find_dataset_file(data_directory, f"{prefix}.ascii", COAT_SOURCE))
    labels_path = find_dataset_file(data_directory, f"{prefix}_map.txt", COAT_SOURCE)
    column_labels = labels_path.read_text().splitlines()  # each is FEATURE:VALUE

    id_column = f"{entity}_id"
    row_indices, column_indices = np.nonzero(one_hot_features)
    features = pl.DataFrame({id_column: row_indices, "label": np.take(column_labels, column_indices)})
    features = features.with_columns(pl.col("label").str.split_exact(":", 1)).unnest("label")
    return features.pivot("field_0", index=id_column, values="field_1", aggregate_function="first")


def _read_kuairec_items(data_directory: Path | None, video_ids: pl.Series) -> pl.DataFrame:
    path = find_dataset_file(data_directory, "kuairec/item_categories.csv", KUAIREC_SOURCE)
    items = read_csv_columns(path, {"video_id": pl.Int64, "feat": pl.String})
    items = items.rename({"feat": "tags", "video_id": "item_id"})
    return _reindex_column(items, "item_id", video_ids)


def _convert_cells_to_events(rewards: np.ndarray, cell_mask: np.ndarray, seed: int) -> pl.DataFrame:
    """Returns one event for each cell of `rewards` in `cell_mask`, shuffled by `seed`."""
    users, items = np.nonzero(cell_mask)
    events = pl.DataFrame({"user_id": users, "item_id": items, "reward": rewards[users, items]})
    return events[np.random.default_rng(seed).permutation(len(events))]


def _reindex_ids(frame: pl.DataFrame, user_ids: pl.Series, video_ids: pl.Series) -> pl.DataFrame:
    """Returns `frame` with `video_id` renamed to `item_id`, and ids as indices in `user_ids` and `video_ids`."""
    if "user_id" in frame:
        frame = _reindex_column(frame, "user_id", user_ids)
    return _reindex_column(frame.rename({"video_id": "item_id"}), "item_id", video_ids)


def _reindex_column(frame: pl.DataFrame, column: str, known_ids: pl.Series) -> pl.DataFrame:
    """Replaces each id in `column` by its index in `known_ids`. Other ids are offset past those indices."""
    offset_ids = pl.col(column) + len(known_ids)
    return frame.with_columns(pl.col(column).replace_strict(known_ids, range(len(known_ids)), default=offset_ids))


def _build_tag_matrix(items: pl.DataFrame, item_count: int) -> Bool[np.ndarray, "items tags"]:
    """Returns the multi-hot tags of the first `item_count` ids, from the integers in the `tags` strings of `items`."""
    tag_lists = pl.col("tags").str.extract_all(r"\d+").cast(pl.List(pl.Int64))
    item_tag_pairs = items.select("item_id", tag_lists).explode("tags").drop_nulls()
    item_indices, tag_indices = item_tag_pairs.filter(pl.col("item_id") < item_count).to_numpy().T
    tags = np.zeros((item_count, tag_indices.max(initial=0) + 1), bool)
    tags[item_indices, tag_indices] = True
    return tags
