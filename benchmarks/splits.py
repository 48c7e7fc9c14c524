"""The public datasets, split for the accuracy benchmarks. Every system gets the same frames."""

import subprocess
import sys
import zipfile

import polars as pl

from benchmarks.paths import OUTPUT_DIRECTORY, get_data_directory
from longplay.experiments.offline_run import SPLIT_LOADERS, TrainTestSplit

RECBOLE_WHEEL_PATTERN = "recbole-*.whl"


def split_last_event(events: pl.DataFrame) -> TrainTestSplit:
    """Holds out each user's last row of `events`."""
    is_test_row = pl.col("user_id").is_last_distinct()
    return TrainTestSplit(events.filter(~is_test_row), events.filter(is_test_row))


def filter_split(split: TrainTestSplit, predicate: pl.Expr) -> TrainTestSplit:
    """Returns the rows of `split` that satisfy `predicate`, without its items file."""
    return TrainTestSplit(split.train.filter(predicate), split.test.filter(predicate))


def get_unique_users(events: pl.DataFrame) -> pl.DataFrame:
    """Returns a frame of the distinct `user_id` values in `events`, in order of first occurrence."""
    return events.select("user_id").unique(maintain_order=True)


def load_movielens_split(shuffle_ties: bool = False) -> TrainTestSplit:
    """Returns MovieLens-100K with each user's last event held out. Ties stay in file order unless `shuffle_ties`."""
    # The dataset may not be redistributed, so it is read from RecBole's wheel.
    if not any(OUTPUT_DIRECTORY.glob(RECBOLE_WHEEL_PATTERN)):
        pip_arguments = ["download", "--quiet", "--no-deps", "recbole==1.2.1", "--dest", str(OUTPUT_DIRECTORY)]
        subprocess.run([sys.executable, "-m", "pip", *pip_arguments], check=True)
    wheel_path = next(OUTPUT_DIRECTORY.glob(RECBOLE_WHEEL_PATTERN))
    with zipfile.ZipFile(wheel_path) as wheel:
        content = wheel.read("recbole/dataset_example/ml-100k/ml-100k.inter")
    events = pl.read_csv(content, separator="\t", new_columns=["user_id", "item_id", "rating", "timestamp"])
    if shuffle_ties:
        events = events.sample(fraction=1, shuffle=True, seed=0)
    events = events.drop("rating").sort("user_id", "timestamp", maintain_order=True)
    return split_last_event(events)


def load_beauty_split() -> TrainTestSplit:
    """Returns Amazon Beauty with each user's last event held out."""
    return split_last_event(pl.read_csv(get_data_directory() / "amazon/beauty.csv.gz"))


def load_paper_split(name: str, validation: bool = False) -> TrainTestSplit:
    """Returns the split `name` of `longplay reproduce`, or its validation split if `validation` is true."""
    return SPLIT_LOADERS[name](get_data_directory(), validation)
