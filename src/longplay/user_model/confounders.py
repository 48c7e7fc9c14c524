"""Confounders: the time, page length and context of a request, which affect both the item and the user's engagement.

An item is correlated with when and where it is shown. Without these controls, its estimated effect would include the
users' daily cycle.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from longplay.arrays import SECONDS_PER_DAY, Events, SparseMatrix
from longplay.learning.random_effects import build_indicator_matrix

SECONDS_PER_HOUR = 3600
TREND_BIN_COUNT = 8
MIN_PERIOD_VISITS = 16
ConfounderCodes = Int[np.ndarray, " rows"]


class Confounders(NamedTuple):
    """The category codes of each event's confounders, which start at 0."""

    hour: ConfounderCodes  # the hour of the day
    weekday: ConfounderCodes
    trend: ConfounderCodes  # a quantile bin of the visits' times, which an outlying timestamp does not distort
    page_length: ConfounderCodes  # the number of items on the event's page
    period: ConfounderCodes  # consecutive clock hours, merged until they have about `MIN_PERIOD_VISITS` visits
    context: Int[np.ndarray, "rows fields"]

    def get_groups(self) -> dict[str, ConfounderCodes]:
        """Returns the codes of each non-constant confounder, by name. Each context field is one confounder."""
        groups = self._asdict()
        del groups["context"]
        for field_index, codes in enumerate(self.context.T):
            groups[f"context {field_index}"] = codes
        return {name: codes for name, codes in groups.items() if (codes != codes[:1]).any()}

    def build_blocks(self) -> dict[str, SparseMatrix]:
        """Returns a one-hot design block for each non-constant confounder, by name."""
        return {name: build_indicator_matrix(codes + 1, codes.max() + 2) for name, codes in self.get_groups().items()}


def encode_confounders(events: Events) -> Confounders:
    """Returns the confounders of each of `events`."""
    # The time confounders are computed once for each distinct hour since 1970.
    epoch_hours, hour_indices = np.unique(events.time // SECONDS_PER_HOUR, return_inverse=True)
    hours_of_day = epoch_hours % 24
    weekdays = epoch_hours * SECONDS_PER_HOUR // SECONDS_PER_DAY % 7
    visit_counts = np.bincount(hour_indices[events.is_visit_start], minlength=len(epoch_hours))
    earlier_visit_counts = np.cumsum(visit_counts) - visit_counts
    _, periods = np.unique(earlier_visit_counts // MIN_PERIOD_VISITS, return_inverse=True)
    trend_bins = earlier_visit_counts * TREND_BIN_COUNT // (visit_counts.sum() + 1)

    page_indices = np.cumsum(~events.is_same_page)
    page_lengths = np.bincount(page_indices)
    return Confounders(
        hour=hours_of_day.astype(np.int32)[hour_indices],
        weekday=weekdays.astype(np.int32)[hour_indices],
        trend=trend_bins.astype(np.int32)[hour_indices],
        page_length=page_lengths.astype(np.int32)[page_indices],
        period=periods.astype(np.int32)[hour_indices],
        context=events.context.astype(np.int32),
    )


def measure_span_days(times: np.ndarray) -> float:
    """Returns the days from the first to the last of `times`, which are in seconds, excluding outliers.

    A time is an outlier if its distance from the central 98% of `times` exceeds the length of that range.
    """
    lower_quantile, upper_quantile = np.quantile(times, [0.01, 0.99])
    margin = upper_quantile - lower_quantile
    is_inlier = (times >= lower_quantile - margin) & (times <= upper_quantile + margin)
    return float(np.ptp(times[is_inlier]) / SECONDS_PER_DAY)
