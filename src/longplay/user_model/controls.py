"""Control variables, which prevent effects of the user, step, time or context from being attributed to items."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from longplay.learning.confidence_intervals import ConfidenceInterval, compute_mean_interval
from longplay.learning.likelihoods import LikelihoodFamily, compute_negative_log_likelihood
from longplay.learning.random_effects import DesignBlocks, RandomEffects, fit_random_effects, subtract_group_means

ENGAGEMENT_MEMBER_COUNT = 4  # the ensemble size; each member is fitted without one fold of the users
EVIDENCE_CONFIDENCE_LEVEL = 0.99
USER_VARIANCE_MULTIPLIER = 20
MAX_USER_VARIANCE = 4.0


class ItemEffectEvidence(NamedTuple):
    """The evidence that items affect a head's outcome.

    A gain is a mean increase in held-out log-likelihood, in nats per row, at `EVIDENCE_CONFIDENCE_LEVEL`.
    """

    gain: ConfidenceInterval  # from the item terms
    permuted_gain: ConfidenceInterval | None = None  # with the items permuted; None without a permutation test
    excess_gain: ConfidenceInterval | None = None  # `gain` minus `permuted_gain`, paired by user

    @property
    def has_item_effects(self) -> bool:
        """Whether `gain` is significantly positive, and so is `excess_gain` if it was measured."""
        passes_permutation_test = self.excess_gain is None or self.excess_gain.low > 0
        return self.gain.low > 0 and passes_permutation_test

    def as_dict(self) -> dict[str, Any]:
        """Returns the head's entries in report.json."""
        permutation = None
        if self.permuted_gain is not None and self.excess_gain is not None:
            permutation = {
                "item_gain_nats": self.permuted_gain.as_dict(),
                "excess_nats": self.excess_gain.as_dict(),
                "passed": self.excess_gain.low > 0,
            }
        return {
            "items_matter": self.has_item_effects,
            "item_gain_nats": self.gain.as_dict(),
            "permutation": permutation,
        }


class ControlVariables(NamedTuple):
    """An outcome, and the variables that explain it under the null hypothesis that items have no effect."""

    family: LikelihoodFamily
    outcome: np.ndarray
    users: np.ndarray  # the user index of each row, which is the most important control
    blocks: DesignBlocks  # must include a block named "user"
    dense_features: np.ndarray
    groups: Sequence[np.ndarray]  # item terms count only by their variation within these groupings and within users

    def fit_baseline(self, offset: np.ndarray | float = 0.0) -> RandomEffects:
        """Fits the controls without items, with `offset` as a fixed term of the linear predictor.

        User effects get almost no shrinkage, so that items are compared only within each user. Otherwise, the residual
        effect of a user who leaves often would be attributed to the items that such users are shown.
        """
        initial_fit = self._fit_blocks(self.blocks, offset=offset, sweeps=4)
        user_variance = min(USER_VARIANCE_MULTIPLIER * initial_fit.prior_variances["user"], MAX_USER_VARIANCE)
        return self._fit_blocks(
            self.blocks, offset=offset, variances={"user": user_variance}, initial_fit=initial_fit, sweeps=3
        )

    def fit_with_items(
        self, baseline_fit: RandomEffects, item_blocks: DesignBlocks, offset: np.ndarray | float = 0.0
    ) -> RandomEffects:
        """Fits the controls together with `item_blocks`, warm-started from `baseline_fit`, and with its `offset`."""
        blocks = {**self.blocks, **item_blocks}
        fixed_variances = {"user": baseline_fit.prior_variances["user"]}
        return self._fit_blocks(blocks, offset=offset, variances=fixed_variances, initial_fit=baseline_fit)

    def measure_gains(
        self, baseline_fit: RandomEffects, offset: np.ndarray | float, item_terms: np.ndarray
    ) -> np.ndarray:
        """Returns the increase in each row's log-likelihood, in nats, from `item_terms`.

        The controls are refitted with and without the variation of `item_terms` within users and `groups`. The
        remaining variation does not count, because it may only reflect which items were shown to whom, and when.

        Args:
            baseline_fit: The result of `fit_baseline`, from which both fits start.
            offset: The fixed term of the linear predictor, without the items.
            item_terms: Each row's out-of-fold item term.
        """
        within_group_terms = subtract_group_means(item_terms, self.users, *self.groups)
        offset_with_items = offset + item_terms
        null_losses = self._compute_refitted_losses(baseline_fit, offset_with_items - within_group_terms)
        item_losses = self._compute_refitted_losses(baseline_fit, offset_with_items)
        return null_losses - item_losses

    def assess_gains(
        self, gains: np.ndarray, measure_permuted_gains: Callable[[], np.ndarray] | None
    ) -> ItemEffectEvidence:
        """Returns the confidence intervals of the mean gain, clustered by user.

        Args:
            gains: The result of `measure_gains`.
            measure_permuted_gains: Returns the gains with the items permuted. It is called only if the mean of `gains`
                is significantly positive. None skips the permutation test.
        """
        gain = compute_mean_interval(gains, self.users, EVIDENCE_CONFIDENCE_LEVEL)
        if measure_permuted_gains is None or gain.low <= 0:
            return ItemEffectEvidence(gain)
        permuted_gains = measure_permuted_gains()
        return ItemEffectEvidence(
            gain=gain,
            permuted_gain=compute_mean_interval(permuted_gains, self.users, EVIDENCE_CONFIDENCE_LEVEL),
            excess_gain=compute_mean_interval(gains - permuted_gains, self.users, EVIDENCE_CONFIDENCE_LEVEL),
        )

    def _fit_blocks(self, blocks: DesignBlocks, **options: Any) -> RandomEffects:
        """Regresses the outcome on `blocks` and the dense features. `options` are passed to `fit_random_effects`."""
        return fit_random_effects(self.family, self.outcome, blocks, self.dense_features, **options)

    def _compute_refitted_losses(self, baseline_fit: RandomEffects, offset: np.ndarray) -> np.ndarray:
        """Returns each row's negative log-likelihood, after refitting `baseline_fit` with `offset`."""
        fit = self._fit_blocks(
            self.blocks, offset=offset, variances=baseline_fit.prior_variances, initial_fit=baseline_fit, sweeps=4
        )
        linear_predictor = offset + fit.compute_linear_predictor(self.blocks, self.dense_features)
        return compute_negative_log_likelihood(self.family, linear_predictor, self.outcome)
