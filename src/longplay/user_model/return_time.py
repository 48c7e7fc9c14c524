"""The return head, which predicts the absence between a visit and the next.

It is a Weibull proportional hazards model, right-censored at the end of the log. The probability that the user is
still absent after t days is exp(-t^shape * exp(linear predictor)). The visit's items add to the linear predictor by
their mean, by their sum, by the last item or by the sum of the liked ones, whichever is best on held-out users (see
`return_effects`).
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy.special import gamma
from jaxtyping import Float

from longplay.arrays import SECONDS_PER_DAY, Array
from longplay.learning.calibration import compute_prediction_metrics
from longplay.learning.confidence_intervals import ConfidenceInterval
from longplay.learning.random_effects import fit_random_effects
from longplay.nets.layers import Standardiser, to_device_float32
from longplay.scorers.base import TrainingData
from longplay.settings import MIN_RETURN_VISIT_COUNT
from longplay.state.transition import count_similarity_channels
from longplay.user_model.confounders import measure_span_days
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT, ItemEffectEvidence
from longplay.user_model.features import EngagementRows
from longplay.user_model.permutation import permute_items
from longplay.user_model.return_effects import ReturnRegression

_MIN_ABSENCE_SECONDS = 60
_POOLING_WEIGHT_METHODS = np.array(["mean", "sum", "last"])


class ReturnHead(eqx.Module):
    """A Weibull model of the absence after a visit.

    The item, repeat and like terms are divided by the shape, so each is the log of the factor by which the absence
    shortens, as in an accelerated failure time model. The first two include what carries over to the next absence.
    """

    item_return_effects: Float[Array, "members items"]
    repeat_weights: Float[Array, "members channels"]
    like_weight: Float[Array, ""]
    pooling_weights: Float[Array, " poolings"]  # one-hot over the mean, the sum and the last item
    history_scaler: Standardiser
    history_weights: Float[Array, " history"]
    intercept: Float[Array, ""]
    weibull_shape: Float[Array, ""]
    item_effect_gate: Float[Array, ""]  # 0 without evidence of item effects, and otherwise 1
    is_conditional_on_like: bool = eqx.field(static=True, default=False)  # a skipped item then has no effect

    def compute_return_effects(
        self, items: Array, pair_features: Array, like_probability: Array
    ) -> Float[Array, "members candidates"]:
        """Returns the term of each of `items` before pooling, from its `pair_features` and `like_probability`."""
        channel_count = self.repeat_weights.shape[1]
        repeat_terms = self.repeat_weights @ pair_features[:, :channel_count].T
        effects = self.item_return_effects[:, items] + repeat_terms
        if self.is_conditional_on_like:
            effects = effects * like_probability
        return self.item_effect_gate * (effects + self.like_weight * like_probability)

    def compute_pooling_weight(self, visit_length: Array, leave_probability: Array) -> Array:
        """Returns the expected weight of an item's term in the pooled term of its visit.

        Args:
            visit_length: The number of items in the visit.
            leave_probability: The probability that the item is the last of the visit.
        """
        mean_weight = self.pooling_weights[0] / visit_length
        sum_weight = self.pooling_weights[1]
        return mean_weight + sum_weight + self.pooling_weights[2] * leave_probability

    def _compute_one_day_hazard(self, history_features: Array) -> Array:
        """Returns the cumulative hazard at one day, after a visit of average items."""
        return jnp.exp(self.intercept + self.history_weights @ self.history_scaler(history_features))

    def compute_return_probability(self, history_features: Array, days: Array) -> Array:
        """Returns the probability that a user with `history_features` returns within `days`, after average items."""
        return 1 - jnp.exp(-(days**self.weibull_shape) * self._compute_one_day_hazard(history_features))

    def compute_expected_visits(self, history_features: Array, days: Array) -> Array:
        """Returns `days` divided by the mean absence, in days, of a user with `history_features`."""
        inverse_scale = self._compute_one_day_hazard(history_features) ** (1 / self.weibull_shape)
        return days * inverse_scale / gamma(1 + 1 / self.weibull_shape)


class ReturnFit(NamedTuple):
    """The result of `fit_return_head`."""

    head: ReturnHead
    evidence: ItemEffectEvidence
    validation_metrics: dict[str, Any]


def fit_weibull_shape(absence_days: np.ndarray, has_returned: np.ndarray) -> float:
    """Returns the maximum-likelihood Weibull shape of `absence_days`, which are censored unless `has_returned`."""

    def compute_profile_loss(shape: float) -> float:
        """Returns the negative profile log-likelihood per return, up to a constant."""
        total_exposure = np.sum(absence_days**shape)
        mean_log_absence = np.log(absence_days[has_returned]).mean()
        return np.log(total_exposure) - np.log(shape) - shape * mean_log_absence

    solution = scipy.optimize.minimize_scalar(compute_profile_loss, bounds=(0.3, 3), method="bounded")
    return float(solution.x)


def create_default_return_fit(data: TrainingData, rows: EngagementRows) -> ReturnFit:
    """Returns a head without effects, for a log with too few returns. It is sized for `data` and `rows`."""
    channel_count = count_similarity_channels(data.catalogue)
    head = ReturnHead(
        item_return_effects=to_device_float32(np.zeros((ENGAGEMENT_MEMBER_COUNT, data.catalogue.n_items))),
        repeat_weights=to_device_float32(np.zeros((ENGAGEMENT_MEMBER_COUNT, channel_count))),
        like_weight=to_device_float32(0.0),
        pooling_weights=to_device_float32(np.zeros(len(_POOLING_WEIGHT_METHODS))),
        history_scaler=Standardiser.from_rows(rows.history_features),
        history_weights=to_device_float32(np.zeros(rows.history_features.shape[1])),
        intercept=to_device_float32(0.0),
        weibull_shape=to_device_float32(1.0),
        item_effect_gate=to_device_float32(0.0),
    )
    evidence = ItemEffectEvidence(ConfidenceInterval(0.0, -np.inf, np.inf))
    return ReturnFit(head, evidence, validation_metrics={})


def fit_return_head(
    data: TrainingData, rows: EngagementRows, rng: np.random.Generator, *, run_permutation_test: bool = True
) -> ReturnFit:
    """Fits the return head, and enables its item terms if they improve the out-of-fold likelihood.

    Args:
        data: The training data that `rows` were built from.
        rows: The training examples, with one fold for each ensemble member. Only finished visits are fitted.
        rng: Draws the permutation.
        run_permutation_test: Whether the gain of the item terms must also exceed their gain with the items permuted.
    """
    is_visit_end = np.roll(rows.is_visit_start, -1)
    last_row_indices = np.flatnonzero(is_visit_end & rows.outcomes.has_left)
    absence_seconds = rows.outcomes.absence_seconds[last_row_indices]
    # An absence that exceeds the log's span follows an outlying timestamp, and is censored.
    max_absence_seconds = max(measure_span_days(rows.time), 1) * SECONDS_PER_DAY
    has_returned = rows.outcomes.has_returned[last_row_indices] & (absence_seconds <= max_absence_seconds)
    if not data.has_timestamps or has_returned.sum() < MIN_RETURN_VISIT_COUNT:
        return create_default_return_fit(data, rows)
    absence_days = absence_seconds.clip(_MIN_ABSENCE_SECONDS, max_absence_seconds) / SECONDS_PER_DAY
    shape = fit_weibull_shape(absence_days, has_returned)
    log_exposure = shape * np.log(absence_days)

    regression = ReturnRegression(data.catalogue, rows, last_row_indices, has_returned, log_exposure)
    pooling_fit = regression.fit_best_pooling()

    def measure_permuted_gains() -> np.ndarray:
        permuted_rows = permute_items(data.catalogue, rows, rng.spawn(1)[0])
        return regression.measure_permuted_gains(pooling_fit, permuted_rows)

    evidence = pooling_fit.controls.assess_gains(
        pooling_fit.gains, measure_permuted_gains if run_permutation_test else None
    )
    item_terms = pooling_fit.item_terms
    carry_over = 0.0
    if evidence.has_item_effects:
        carry_over = regression.estimate_carry_over(pooling_fit)
    else:
        item_terms = np.zeros_like(item_terms)

    # The user's base rate is regressed on the history features, with the item terms fixed.
    history_features = rows.history_features[last_row_indices]
    history_scaler = Standardiser.from_rows(history_features)
    history_inputs = history_scaler.transform_on_host(history_features)
    folds = rows.fold[last_row_indices]
    offset = log_exposure + item_terms
    history_fits = [
        fit_random_effects(
            "count", has_returned, {}, history_inputs, offset=offset, row_mask=folds != fold, use_ard=True
        )
        for fold in range(ENGAGEMENT_MEMBER_COUNT)
    ]
    repeat_weights = np.stack([fit.block_effects["repeats"] for fit in pooling_fit.member_fits])
    is_conditional_on_like = pooling_fit.method == "likes"
    is_selected_method = np.equal(_POOLING_WEIGHT_METHODS, "sum" if is_conditional_on_like else pooling_fit.method)
    item_effects, like_weight = regression.compute_item_effects(pooling_fit)
    effect_scale = (1 + carry_over) / shape
    head = ReturnHead(
        item_return_effects=to_device_float32(effect_scale * item_effects),
        repeat_weights=to_device_float32(effect_scale * repeat_weights),
        like_weight=to_device_float32(like_weight / shape),
        pooling_weights=to_device_float32(is_selected_method),
        history_scaler=history_scaler,
        history_weights=to_device_float32(np.mean([fit.dense_weights for fit in history_fits], 0)),
        intercept=to_device_float32(np.mean([fit.intercept for fit in history_fits])),
        weibull_shape=to_device_float32(shape),
        item_effect_gate=to_device_float32(evidence.has_item_effects),
        is_conditional_on_like=is_conditional_on_like,
    )

    # The head is evaluated as a classifier of a return within the median absence. That label is defined only for
    # visits that the log follows for at least as long.
    median_absence_days = float(np.median(absence_days[has_returned]))
    follow_up_seconds = data.events.time.max() - rows.time[last_row_indices]
    has_label = follow_up_seconds >= median_absence_days * SECONDS_PER_DAY
    labels = has_returned & (absence_days <= median_absence_days)
    history_terms = np.stack([fit.compute_linear_predictor({}, history_inputs) for fit in history_fits])
    log_rates = history_terms[folds, np.arange(len(folds))] + item_terms
    return_probabilities = 1 - np.exp(-(median_absence_days**shape) * np.exp(log_rates.clip(max=20)))
    validation_metrics = {"within_days": median_absence_days, "pooling": pooling_fit.method, "carry_over": carry_over}
    validation_metrics |= compute_prediction_metrics(return_probabilities[has_label], labels[has_label], binary=True)
    return ReturnFit(head, evidence, validation_metrics)
