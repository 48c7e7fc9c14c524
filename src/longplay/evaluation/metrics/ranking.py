"""Compares several systems' lists, and their predictions, on the same held-out events."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Events
from longplay.evaluation.intervals import IntervalEstimator, estimate_intervals, serialize_interval
from longplay.evaluation.metrics.top_k import compute_ranking_metrics, sum_pairwise_similarities
from longplay.evaluation.metrics.visits import find_dominant_tags
from longplay.evaluation.pair_keys import find_distinct_pairs
from longplay.learning.calibration import compute_auc, compute_group_aucs, compute_prediction_metrics, has_mixed_pages
from longplay.learning.confidence_intervals import ConfidenceInterval, compute_mean_interval, compute_wilson_interval
from longplay.report.types import (
    CalibrationBin,
    Interval,
    ListComparison,
    PredictionMetrics,
    PredictionReport,
    SegmentMetrics,
)

MIN_ESTABLISHED_EVENTS = 5  # training events of a user or an item
MAX_SAMPLED_LISTS = 5000
MAX_SAMPLED_LIKES = 20_000  # for the dominant tags
MAX_DOMINANT_TAG_INDEX = 256
DIVERSITY_LIST_LENGTH = 10
MAX_CALIBRATION_BINS = 10
MIN_CALIBRATION_BIN_ROWS = 50
TopKLists = Int[np.ndarray, "users k"]


class TrainingItemStatistics(NamedTuple):
    """Statistics of each item in the training log."""

    tags: Int[np.ndarray, "items tags"]
    event_counts: Int[np.ndarray, " items"]
    novelty: Float[np.ndarray, " items"]  # self-information in bits: -log2 of the fraction of users with an event
    has_dominant_tag: Bool[np.ndarray, " items"]  # see `find_dominant_tags`
    catalogue_size: int  # items from this index on are known only to other systems

    @classmethod
    def from_events(
        cls, events: Events, is_liked: Bool[np.ndarray, " n"], tags: Int[np.ndarray, "items tags"], item_count: int
    ) -> TrainingItemStatistics:
        """Computes them from `events`, `is_liked` and the catalogue's `tags`, padded to `item_count` items."""
        catalogue_size = len(tags)
        tags = np.pad(tags, ((0, item_count - catalogue_size), (0, 0)))
        event_counts = np.bincount(events.item, minlength=item_count)

        _, distinct_items = find_distinct_pairs(events.user, events.item)
        item_user_counts = np.bincount(distinct_items, minlength=item_count)
        user_count = max(events.get_first_event_mask().sum(), 1)
        novelty = np.log2(user_count / item_user_counts.clip(1))

        stride = is_liked.sum() // MAX_SAMPLED_LIKES + 1
        liked_tags = tags[events.item[is_liked][::stride]]
        tag_indices = np.arange(1, min(tags.max(), MAX_DOMINANT_TAG_INDEX) + 1)
        liked_tag_mask = (liked_tags[:, :, None] == tag_indices).any(axis=1)
        dominant_tags = tag_indices[find_dominant_tags(liked_tag_mask)] if liked_tag_mask.size else []
        has_dominant_tag = np.isin(tags, dominant_tags).any(axis=1)
        return cls(tags, event_counts, novelty, has_dominant_tag, catalogue_size)


def _estimate_nonnegative_mean(values: np.ndarray, users: np.ndarray) -> ConfidenceInterval:
    return compute_mean_interval(values, users).clip(0)


def _estimate_proportion_difference(values: np.ndarray, users: np.ndarray) -> ConfidenceInterval:
    return compute_mean_interval(values, users).clip(-1, 1)


def compute_list_statistics(lists: TopKLists, item_statistics: TrainingItemStatistics) -> dict[str, Interval]:
    """Returns the coverage, novelty, majority category domination (MCD) and diversity of `lists`.

    Coverage grows with the number of lists, so it has no interval. MCD and diversity need tags in `item_statistics`.
    """
    catalogue_size = item_statistics.catalogue_size
    recommendation_counts = np.bincount(lists.ravel(), minlength=1)[1:catalogue_size]
    coverage = np.count_nonzero(recommendation_counts) / max(catalogue_size - 1, 1)
    statistics: dict[str, Interval] = {"coverage": {"mean": coverage, "low": None, "high": None}}

    sampled_lists = lists[:: len(lists) // MAX_SAMPLED_LISTS + 1]
    users, slots = np.nonzero(sampled_lists)
    items = sampled_lists[users, slots]
    statistics |= estimate_intervals(_estimate_nonnegative_mean, {"novelty": item_statistics.novelty[items]}, users)
    if item_statistics.tags.any():
        has_dominant_tag = item_statistics.has_dominant_tag[items]
        statistics |= estimate_intervals(compute_wilson_interval, {"mcd": has_dominant_tag}, users)

    list_tags = item_statistics.tags[sampled_lists[:, :DIVERSITY_LIST_LENGTH]]
    similarity_sums, pair_counts = sum_pairwise_similarities(list_tags)
    has_pairs = pair_counts > 0
    diversities = 1 - similarity_sums[has_pairs] / pair_counts[has_pairs]
    return statistics | estimate_intervals(compute_wilson_interval, {"diversity": diversities})


def _compute_segment_metrics(
    lists: Mapping[str, TopKLists], users: Int[np.ndarray, " n"], items: Int[np.ndarray, " n"], k: int
) -> SegmentMetrics:
    ndcgs = {}
    for name, system_lists in lists.items():
        ndcgs[name] = compute_ranking_metrics(system_lists, users, items, k)["ndcg"]
    return {"users": len(np.unique(users)), "ndcg": estimate_intervals(compute_wilson_interval, ndcgs)}


def compare_lists(
    lists: Mapping[str, TopKLists],
    likes: Events,
    history_lengths: Int[np.ndarray, " users"],
    item_statistics: TrainingItemStatistics,
    k: int,
) -> ListComparison:
    """Returns each system's ranking metrics, and the paired differences between the first system and each other.

    Args:
        lists: Each system's lists, by name.
        likes: The held-out likes. `likes.user` indexes the rows of the lists.
        history_lengths: Each user's number of training events.
        item_statistics: The statistics of the training log.
        k: The cutoff of the metrics.
    """
    system_metrics = {}
    ranking = {}
    list_statistics = {}
    for name, system_lists in lists.items():
        system_metrics[name] = compute_ranking_metrics(system_lists, likes.user, likes.item, k)
        ranking[name] = estimate_intervals(compute_wilson_interval, system_metrics[name])
        list_statistics[name] = compute_list_statistics(system_lists, item_statistics)

    first_system, *baselines = lists
    first_metrics = system_metrics[first_system]
    differences = {}
    for name in baselines:
        user_differences = {metric: first_metrics[metric] - values for metric, values in system_metrics[name].items()}
        differences[name] = estimate_intervals(_estimate_proportion_difference, user_differences)

    is_new_user = history_lengths[likes.user] < MIN_ESTABLISHED_EVENTS
    is_new_item = item_statistics.event_counts[likes.item] < MIN_ESTABLISHED_EVENTS
    segment_masks = {
        "new users": is_new_user,
        "established users": ~is_new_user,
        "new items": is_new_item,
        "established items": ~is_new_item,
    }
    segments = {}
    for segment, mask in segment_masks.items():
        if mask.any():
            segments[segment] = _compute_segment_metrics(lists, likes.user[mask], likes.item[mask], k)
    return {
        "users_with_likes": len(first_metrics["ndcg"]),
        "ranking": ranking,
        "differences": differences,
        "lists": list_statistics,
        "segments": segments,
    }


def choose_auc_groups(is_liked: Bool[np.ndarray, " n"], users: np.ndarray, pages: np.ndarray) -> tuple[str, np.ndarray]:
    """Returns the name and codes of the groups that an AUC is computed within: `pages`, or else `users`.

    A pooled AUC also rewards predicting who clicks, or how long a page is, which ranks no item. Pages are used if
    `has_mixed_pages` holds for `is_liked`.
    """
    if has_mixed_pages(is_liked, pages):
        return "page", pages
    return "user", users


def compute_response_metrics(
    predicted: np.ndarray, outcomes: np.ndarray, users: np.ndarray, pages: np.ndarray, *, binary: bool
) -> PredictionMetrics:
    """Returns the accuracy of `predicted` for `outcomes`. If `binary`, the AUC is within `pages` or `users`."""
    metrics = cast(PredictionMetrics, compute_prediction_metrics(predicted, outcomes, binary=binary))
    if "auc" in metrics:
        group_name, groups = choose_auc_groups(outcomes > 0, users, pages)
        metrics["auc_within"] = group_name
        metrics["pooled_auc"] = metrics["auc"]
        metrics["auc"] = compute_auc(predicted, outcomes > 0, groups)
    return metrics


def _compute_calibration_bins(
    predicted: np.ndarray, outcomes: np.ndarray, users: np.ndarray, estimator: IntervalEstimator
) -> list[CalibrationBin]:
    bin_count = np.clip(len(predicted) // MIN_CALIBRATION_BIN_ROWS, 1, MAX_CALIBRATION_BINS)
    bins: list[CalibrationBin] = []
    for rows in np.array_split(np.argsort(predicted, kind="stable"), bin_count):
        if len(rows):
            observed = serialize_interval(estimator(outcomes[rows], users[rows]))
            bins.append({"predicted": float(predicted[rows].mean()), "observed": observed})
    return bins


def compare_predictions(
    predictions: Mapping[str, np.ndarray], outcomes: np.ndarray, users: np.ndarray, pages: np.ndarray, *, binary: bool
) -> PredictionReport:
    """Returns the accuracy and calibration of the first of `predictions`, and a metric of each against `outcomes`.

    If `outcomes` are `binary`, the metric is the AUC within `pages` or `users`. Otherwise it is the squared error.
    """
    metric_values = {}
    estimate_metric: IntervalEstimator
    estimate_difference: IntervalEstimator
    estimate_outcome: IntervalEstimator
    if binary:
        _, groups = choose_auc_groups(outcomes > 0, users, pages)
        for name, predicted in predictions.items():
            metric_values[name], group_rows = compute_group_aucs(predicted, outcomes > 0, groups)
        # Which groups have an AUC depends only on the outcomes, so they are the same for all models.
        metric_users = users[group_rows]
        estimate_metric = compute_wilson_interval
        estimate_difference = _estimate_proportion_difference
        estimate_outcome = compute_wilson_interval
    else:
        for name, predicted in predictions.items():
            metric_values[name] = (predicted - outcomes) ** 2.0
        metric_users = users
        estimate_metric = _estimate_nonnegative_mean
        estimate_difference = compute_mean_interval
        estimate_outcome = compute_mean_interval

    first_model, *baselines = predictions
    differences = {name: metric_values[first_model] - metric_values[name] for name in baselines}
    return {
        **compute_response_metrics(predictions[first_model], outcomes, users, pages, binary=binary),
        "measure": "auc" if binary else "squared_error",
        "models": estimate_intervals(estimate_metric, metric_values, metric_users),
        "differences": estimate_intervals(estimate_difference, differences, metric_users),
        "calibration": _compute_calibration_bins(predictions[first_model], outcomes, users, estimate_outcome),
    }
