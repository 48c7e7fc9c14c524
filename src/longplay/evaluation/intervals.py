"""Confidence intervals as the report holds them."""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from longplay.learning.confidence_intervals import ConfidenceInterval
from longplay.report.types import ComparisonLabel, Interval

type IntervalEstimator = Callable[[np.ndarray, np.ndarray], ConfidenceInterval]  # of values, clustered by user


def serialize_interval(interval: ConfidenceInterval) -> Interval:
    """Returns `interval` as JSON data, with None for an infinite bound."""
    return cast(Interval, interval.as_dict())


def estimate_intervals(
    estimator: IntervalEstimator, samples: Mapping[str, np.ndarray], users: np.ndarray | None = None
) -> dict[str, Interval]:
    """Applies `estimator` to each non-empty array of `samples`. Without `users`, each row is a different user."""
    intervals = {}
    for name, values in samples.items():
        if len(values):
            clusters = np.arange(len(values)) if users is None else users
            intervals[name] = serialize_interval(estimator(values, clusters))
    return intervals


def classify_interval(low: float | None, high: float | None, margin: float = 0.0) -> ComparisonLabel:
    """Classifies a difference by whether its interval from `low` to `high` is further than `margin` from zero."""
    if low is None or high is None:
        return "inconclusive"
    if low > margin:
        return "better"
    if high < -margin:
        return "worse"
    return "inconclusive"
