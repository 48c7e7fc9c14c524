"""Compares `auto` with counting baselines on the latest tenth of each public log."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

import longplay
from benchmarks.paths import get_data_directory
from benchmarks.studies import ResultRow
from benchmarks.studies.public_logs import ITEMS_FILE_BY_LOG_FILE
from longplay.arrays import Events, mark_group_starts
from longplay.evaluation.pair_keys import pack_pairs
from longplay.inference.predictions import predict_logged_rewards
from longplay.learning.calibration import compute_group_aucs
from longplay.learning.confidence_intervals import compute_mean_interval
from longplay.logs.incremental.append import replace_events
from longplay.logs.splits import split_by_time
from longplay.model.model import Model
from longplay.runtime.resources import limit_blas_threads
from longplay.training.trainer import Trainer

TEST_FRACTION = 0.1
MAX_RANKED_USERS = 2000
USER_FOLD_COUNT = 20
PRIOR_EVENT_COUNT = 10
REPEAT_WEIGHT = 1e9  # ranks a user's own likes above every other item
LIST_LENGTH = 10

type MetricValues = dict[str, Float[np.ndarray, " units"]]  # by system, for each independent unit


def _count_likes(model: Model, events: Events) -> Int[np.ndarray, " items"]:
    return np.bincount(events.item[events.reward > model.rules.like_threshold], minlength=model.log.items.size)


def _compute_item_scores(model: Model) -> dict[str, np.ndarray]:
    """Returns each item's likes in the training log, and in its latest tenth."""
    log = model.log
    latest_events = log.events.take(split_by_time(log.events, TEST_FRACTION, has_timestamps=log.has_timestamps))
    return {"most liked": _count_likes(model, log.events), "trending": _count_likes(model, latest_events)}


def _compute_ndcgs(model: Model, test_events: Events) -> MetricValues:
    """Returns the NDCG of the first held-out like, for a sample of the users who have one."""
    log = model.log
    likes = test_events.take(test_events.reward > model.rules.like_threshold)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(mark_group_starts(likes.user)))[:MAX_RANKED_USERS]
    users = likes.user[rows]
    lists = {"auto": np.asarray(model.recommend_at_log_end(log.users.decode(users), LIST_LENGTH).items)}

    histories = log.events.select_users(users)
    histories = histories.take(histories.reward > model.rules.like_threshold)
    own_like_counts = np.zeros((len(users), log.items.size), np.float32)
    np.add.at(own_like_counts, (histories.user, histories.item), 1)
    item_scores = _compute_item_scores(model)
    for name, scores in item_scores.items():
        is_excluded = (own_like_counts > 0) & (not model.rules.allows_repeats)
        lists[name] = _select_top_items(np.where(is_excluded, -1, scores))
    lists["own repeats"] = _select_top_items(REPEAT_WEIGHT * own_like_counts + item_scores["most liked"])
    discounts = 1 / np.log2(np.arange(LIST_LENGTH) + 2)
    return {name: (items == likes.item[rows, None]) @ discounts for name, items in lists.items()}


def _select_top_items(scores: Float[np.ndarray, "users items"]) -> Int[np.ndarray, "users k"]:
    return np.argsort(-scores[:, 1:], kind="stable")[:, :LIST_LENGTH] + 1


def _compute_aucs(model: Model, test_events: Events) -> MetricValues:
    """Returns the AUC of the held-out responses in each of `USER_FOLD_COUNT` random groups of users."""
    events = model.log.events
    scores = {"auto": predict_logged_rewards(model.predictor, test_events, np.arange(test_events.row_count))}
    item_scores = _compute_item_scores(model)
    prior_like_count = PRIOR_EVENT_COUNT * item_scores["most liked"].sum() / events.row_count
    event_counts = np.bincount(events.item, minlength=model.log.items.size)
    item_scores["like rate"] = (item_scores["most liked"] + prior_like_count) / (event_counts + PRIOR_EVENT_COUNT)
    scores |= {name: values[test_events.item] for name, values in item_scores.items()}
    likes = events.take(events.reward > model.rules.like_threshold)
    scores["own repeats"] = 1.0 * np.isin(
        pack_pairs(test_events.user, test_events.item), pack_pairs(likes.user, likes.item)
    )

    folds = np.random.default_rng(0).integers(USER_FOLD_COUNT, size=model.log.users.size)[test_events.user]
    is_liked = test_events.reward > model.rules.like_threshold
    return {name: compute_group_aucs(values, is_liked, folds)[0] for name, values in scores.items()}


def evaluate_log(log_file: str) -> ResultRow:
    """Returns the metric of `auto` and of the best baseline on `log_file`, and their difference with an interval."""
    items_file = ITEMS_FILE_BY_LOG_FILE[log_file]
    directory = get_data_directory()
    log = longplay.read_log(directory / log_file, items=directory / items_file if items_file else None)
    is_test = split_by_time(log.events, TEST_FRACTION, has_timestamps=log.has_timestamps)
    with limit_blas_threads():
        model = Trainer(replace_events(log, log.events.take(~is_test), None), seed=0).train("auto")
    is_implicit = model.agent.head.feedback_type == "choice"
    compute_values = _compute_ndcgs if is_implicit else _compute_aucs
    values = compute_values(model, log.events.take(is_test))
    auto_values = values.pop("auto")
    best_name = max(values, key=lambda name: values[name].mean())
    lead = compute_mean_interval(auto_values - values[best_name], np.arange(len(auto_values)))
    return {
        "log": log_file,
        "metric": "NDCG@10" if is_implicit else "AUC",
        "head": model.report["response_head"]["name"],
        "auto": round(float(auto_values.mean()), 4),
        "best baseline": f"{best_name} {values[best_name].mean():.4f}",
        "lead": "{:+.4f} ({:+.4f}, {:+.4f})".format(*lead),
    }


def run_trivial_baseline_study() -> Iterator[ResultRow]:
    """Yields a row for each public log."""
    yield from map(evaluate_log, ITEMS_FILE_BY_LOG_FILE)
