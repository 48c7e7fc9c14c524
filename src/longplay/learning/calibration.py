"""Metrics of the accuracy and calibration of predictions."""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from longplay.arrays import get_positions_in_group, mark_group_starts

MIN_MIXED_PAGES = 20  # with both a like and a skip, for an AUC within pages


def has_mixed_pages(labels: Bool[np.ndarray, " n"], pages: Int[np.ndarray, " n"]) -> bool:
    """Returns whether `labels` has both classes in at least `MIN_MIXED_PAGES` of `pages`, for an AUC within pages."""
    positive_counts = np.bincount(pages, labels)
    return np.count_nonzero((positive_counts > 0) & (positive_counts < np.bincount(pages))) >= MIN_MIXED_PAGES


def compute_group_aucs(
    predictions: np.ndarray, labels: Bool[np.ndarray, " n"], groups: Int[np.ndarray, " n"]
) -> tuple[Float[np.ndarray, " groups"], Int[np.ndarray, " groups"]]:
    """Computes the AUC of `predictions` for `labels` within each of `groups`, by the Mann-Whitney U statistic.

    The AUC is the probability that a random positive ranks above a random negative. A tie counts as a half.

    Returns:
        For each group that has both classes, its AUC and the index of one of its rows.
    """
    order = np.lexsort((predictions, groups))
    sorted_labels = labels[order]
    is_group_start = mark_group_starts(groups[order])
    group_indices = np.cumsum(is_group_start) - 1
    tie_indices = np.cumsum(is_group_start | mark_group_starts(predictions[order])) - 1
    mean_tie_ranks = np.bincount(tie_indices, get_positions_in_group(is_group_start)) / np.bincount(tie_indices)
    ranks = mean_tie_ranks[tie_indices]

    positive_counts = np.bincount(group_indices, sorted_labels)
    pair_counts = positive_counts * (np.bincount(group_indices) - positive_counts)
    positive_rank_sums = np.bincount(group_indices, np.where(sorted_labels, ranks, 0))
    u_statistics = positive_rank_sums - positive_counts * (positive_counts - 1) / 2
    has_both_classes = pair_counts > 0
    aucs = u_statistics[has_both_classes] / pair_counts[has_both_classes]
    return aucs, order[is_group_start][has_both_classes]


def compute_auc(predictions: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None) -> float | None:
    """Returns the AUC of `predictions` for `labels`, averaged over any `groups`. None if no group has both classes."""
    if groups is None:
        groups = np.zeros(len(predictions), int)
    aucs, _ = compute_group_aucs(predictions, labels, groups)
    return float(aucs.mean()) if len(aucs) else None


def compute_log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean binary cross-entropy of `probabilities` for `labels`, in nats."""
    probabilities = np.clip(probabilities, 1e-6, 1 - 1e-6)
    positive_terms = scipy.special.xlogy(labels, probabilities)
    negative_terms = scipy.special.xlogy(1 - labels, 1 - probabilities)
    return float(-np.mean(positive_terms + negative_terms))


def compute_calibration_error(predictions: np.ndarray, outcomes: np.ndarray, bin_count: int = 10) -> float:
    """Returns the expected calibration error of `predictions` for `outcomes`, over `bin_count` bins of equal size."""
    order = np.argsort(predictions, kind="stable")
    errors_by_bin = np.array_split((predictions - outcomes)[order], bin_count)
    return float(sum(abs(errors.sum()) for errors in errors_by_bin) / len(predictions))


def compute_prediction_metrics(
    predictions: np.ndarray, outcomes: np.ndarray, *, binary: bool
) -> dict[str, float | None]:
    """Returns the loss of `predictions` for `outcomes`, the loss of the best constant, and the calibration error.

    With `binary` the loss is the log loss, and the AUC is included. Otherwise it is the squared error. The result is
    empty if there are no rows.
    """
    if not len(outcomes):
        return {}
    predictions = predictions.astype(float)
    outcomes = outcomes.astype(float)
    metrics: dict[str, float | None] = {"rows": len(outcomes)}
    if binary:
        constant_predictions = np.full_like(outcomes, outcomes.mean())
        metrics["log_loss"] = compute_log_loss(predictions, outcomes)
        metrics["constant_log_loss"] = compute_log_loss(constant_predictions, outcomes)
        metrics["auc"] = compute_auc(predictions, outcomes > 0)
    else:
        metrics["squared_error"] = float(np.mean((predictions - outcomes) ** 2))
        metrics["constant_squared_error"] = float(outcomes.var())
    metrics["calibration_error"] = compute_calibration_error(predictions, outcomes)
    return metrics
