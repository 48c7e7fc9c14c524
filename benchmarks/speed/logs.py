"""The small and the large log of implicit feedback that the speed table's ranking models are trained on."""

from functools import cache

import numpy as np
import polars as pl

from benchmarks.metrics import compute_list_metrics
from benchmarks.speed.rows import SpeedRun
from benchmarks.splits import filter_split, load_movielens_split, split_last_event
from benchmarks.synthetic_site import START_TIMESTAMP
from longplay.experiments.offline_run import TrainTestSplit

SMALL_LOG = "MovieLens-100K"
LARGE_LOG = "1M generated events"
NDCG_METRIC = "NDCG@10"
MAX_TEST_USER_ID = 2000
EVENTS_PER_USER = 50
TOPIC_COUNT = 50
TOPICS_PER_USER = 3


def _generate_events(user_count: int, item_count: int) -> pl.DataFrame:
    """Each user samples from three topics, in each of which popularity is skewed. There is no sequential signal."""
    rng = np.random.default_rng(0)
    users = np.arange(user_count).repeat(2 * EVENTS_PER_USER)  # oversampled, since duplicates are dropped
    user_topics = (TOPIC_COUNT * rng.random((user_count, TOPICS_PER_USER)) ** 1.5).astype(int)
    topics = user_topics[users, rng.integers(TOPICS_PER_USER, size=len(users))]
    items_per_topic = item_count // TOPIC_COUNT
    popularity_ranks = (items_per_topic * rng.random(len(users)) ** 2).astype(int)
    items = popularity_ranks * TOPIC_COUNT + topics

    events = pl.DataFrame({"user_id": users + 1, "item_id": items}).unique(maintain_order=True)
    events = events.group_by("user_id", maintain_order=True).head(EVENTS_PER_USER)
    events = events.sample(fraction=1, shuffle=True, seed=0)
    events = events.with_columns(timestamp=START_TIMESTAMP + pl.int_range(pl.len()))
    return events.sort("user_id", "timestamp")


def limit_test_users(split: TrainTestSplit) -> TrainTestSplit:
    """Returns `split` with every user's training events, and the test events of ids up to `MAX_TEST_USER_ID`."""
    return split._replace(test=split.test.filter(pl.col("user_id") <= MAX_TEST_USER_ID))


@cache
def load_log_split(run: SpeedRun, log_name: str) -> TrainTestSplit:
    """Returns the log `log_name` at `run`'s size, with each user's last event held out.

    User ids are consecutive from 1, which is the range that wrk samples.
    """
    if log_name == LARGE_LOG:
        user_count, item_count = run.select_size((20_000, 5000), (100, 2000))
        return limit_test_users(split_last_event(_generate_events(user_count, item_count)))
    max_user_id = run.select_size(MAX_TEST_USER_ID, 40)
    return filter_split(load_movielens_split(), pl.col("user_id") <= max_user_id)


def compute_ndcg(run: SpeedRun, log_name: str, lists: pl.DataFrame) -> float:
    """Returns the NDCG@10 of `lists` on `run`'s log `log_name`. Its first columns are the user, item and rank."""
    lists = lists.select(user_id=pl.nth(0), item_id=pl.nth(1), rank=pl.nth(2))
    return compute_list_metrics(lists, load_log_split(run, log_name), 10)[NDCG_METRIC]
