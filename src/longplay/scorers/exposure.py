"""The exposure correction: a penalty on the items that the logging policy seldom showed.

A response model learns from the impressions that the old recommender chose. That recommender showed a rare item only to
the few users whom it suited, so the item's logged rate overstates its rate among all other users. The log cannot
measure that bias. It can only show how much pessimism is harmless, so the strongest harmless correction is used.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array
from longplay.learning.likelihoods import apply_inverse_link, apply_link
from longplay.nets.layers import to_device_float32
from longplay.scorers.base import FitContext, FitResult, ItemSelection, Scorer, TrainingData, select_item_rows
from longplay.scorers.selection import SelectionResult, evaluate_predictors, get_selection_metric
from longplay.settings.algorithms import ScorerConfig
from longplay.state.types import Catalogue, State

EXPOSURE_MEMBER = "exposure"
# The fractions of the logged impressions that the penalty may apply to, starting with the strongest correction.
PENALISED_FRACTIONS = (0.25, 0.2, 0.15, 0.1, 0.05, 0.02)
MAX_METRIC_LOSS = 0.002  # the fraction of the validation metric that the correction may cost
MAX_GAIN_LOSS = 0.05  # and the fraction of the head's gain over popularity, which is small on a noisy log


class ExposureScorer(Scorer):
    """Gives every user the same `log_ratios`, which are 0 for an item that was shown often enough or is new."""

    log_ratios: Float[Array, " items"]

    def reset_new_items(
        self, is_new: Bool[np.ndarray, " items"], release_minutes: Int[np.ndarray, " items"]
    ) -> ExposureScorer:
        """Returns a copy without a penalty on the items with `is_new`. `release_minutes` is unused."""
        return dataclasses.replace(self, log_ratios=to_device_float32(np.where(is_new, 0, self.log_ratios)))

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        return select_item_rows(self.log_ratios, items)


def _count_opportunities(data: TrainingData) -> Float[np.ndarray, " items"]:
    """Returns the number of events during each item's availability, or since its first event if that has no start.

    An item with neither a start nor an event counts as new.
    """
    events = data.events
    if not data.has_timestamps:
        return float(events.row_count) * (np.bincount(events.item, minlength=data.catalogue.n_items) > 0)
    start_times, end_times = data.eligibility_rules.availability_periods.T
    first_event_times = np.full(len(start_times), np.inf)
    np.minimum.at(first_event_times, events.item, events.time)
    start_times = np.where(np.isinf(start_times), first_event_times, start_times)
    sorted_times = np.sort(events.time)
    return np.searchsorted(sorted_times, end_times) - np.searchsorted(sorted_times, start_times).astype(float)


def build_exposure_scorer(data: TrainingData, penalised_fraction: float) -> ExposureScorer:
    """Returns the log of each item's exposure relative to a threshold, capped at 0.

    An item's exposure is its share of the events of `data` while it was available. The threshold is the exposure below
    which `penalised_fraction` of the events lie. An item with no chance to be shown yet has no penalty.
    """
    event_counts = np.bincount(data.events.item, minlength=data.catalogue.n_items)
    opportunity_counts = _count_opportunities(data).clip(0)
    exposures = event_counts / np.maximum(opportunity_counts, 1)
    threshold = np.quantile(exposures, penalised_fraction, method="inverted_cdf", weights=event_counts)
    expected_counts = threshold * opportunity_counts
    # Two standard errors of a Poisson count, so that uniformly random logging causes almost no penalty.
    upper_counts = event_counts + 2 * np.sqrt(event_counts)
    log_ratios = np.minimum(np.log1p(upper_counts) - np.log1p(expected_counts), 0)
    log_ratios[0] = 0
    return ExposureScorer(to_device_float32(log_ratios))


def fit_exposure(data: TrainingData, fit_context: FitContext, config: ScorerConfig) -> FitResult:
    """Rebuilds the penalty for `data`, with the fraction that model selection chose."""
    assert fit_context.previous_result is not None
    hyperparameters = fit_context.previous_result.hyperparameters
    return FitResult(build_exposure_scorer(data, hyperparameters["fraction"]), hyperparameters)


def correct_for_exposure(selection: SelectionResult, conservatism: float) -> SelectionResult:
    """Adds the strongest penalty within `MAX_METRIC_LOSS` and `MAX_GAIN_LOSS` on validation to `selection`'s head.

    `conservatism` is the penalty for each nat of missing exposure: in logits, or for real rewards in half standard
    deviations. With implicit feedback, exposure is not observed, and `selection` is returned unchanged.
    """
    validation = selection.validation
    data = validation.data
    if data.feedback_type == "choice" or not conservatism:
        return selection
    weight = conservatism if data.feedback_type == "binary" else conservatism * float(data.scaled_rewards.std()) / 2
    training_data = data.select_events(~selection.validation_mask)
    predictors = apply_link(data.feedback_type, selection.validation_outputs)
    metric = selection.candidate_metrics[selection.name]
    metric_sign = get_selection_metric(validation).sign
    gain = metric_sign * (metric - selection.candidate_metrics["popularity"])
    max_metric_loss = min(MAX_METRIC_LOSS * metric, MAX_GAIN_LOSS * abs(gain))
    for fraction in PENALISED_FRACTIONS:
        scorer = build_exposure_scorer(training_data, fraction)
        corrected_predictors = predictors + weight * np.asarray(scorer.log_ratios)[validation.items]
        metric_loss = metric_sign * (metric - evaluate_predictors(validation, corrected_predictors))
        if metric_loss <= max_metric_loss:
            return selection._replace(
                head=selection.head.add_member(EXPOSURE_MEMBER, build_exposure_scorer(data, fraction), weight),
                validation_head=selection.validation_head.add_member(EXPOSURE_MEMBER, scorer, weight),
                validation_outputs=apply_inverse_link(data.feedback_type, corrected_predictors),
                hyperparameters=selection.hyperparameters | {EXPOSURE_MEMBER: {"fraction": fraction}},
            )
    return selection
