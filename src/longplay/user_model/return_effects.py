"""The effects of a visit's items on the hazard of returning, estimated within users, times, contexts and page lengths.

With a fixed shape, the Weibull likelihood is that of a Poisson regression of the return indicator, whose offset is the
log exposure. The terms of a visit's items are pooled by one of `POOLING_METHODS`.
"""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from longplay.arrays import SparseMatrix, mark_group_starts
from longplay.learning.random_effects import (
    DesignBlocks,
    RandomEffects,
    build_indicator_matrix,
    cross_fit_random_effects,
    fit_random_effects,
)
from longplay.scorers.design_blocks import build_item_blocks
from longplay.state.replay import take_rows
from longplay.state.transition import count_similarity_channels
from longplay.state.types import Catalogue
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT, ControlVariables
from longplay.user_model.features import EngagementRows

POOLING_METHODS = ("mean", "sum", "last", "likes")  # "likes" sums the terms of the liked items alone


class PoolingFit(NamedTuple):
    """The item terms under one of `POOLING_METHODS`."""

    method: str
    controls: ControlVariables
    baseline_fit: RandomEffects  # of the controls without items
    member_fits: list[RandomEffects]
    item_terms: Float[np.ndarray, " visits"]  # out of fold
    gains: Float[np.ndarray, " visits"]  # the increase in log-likelihood from `item_terms`, in nats
    like_weight: float


def _build_length_features(rows: EngagementRows, sum_matrix: SparseMatrix, visit_lengths: np.ndarray) -> list:
    """Returns columns that describe each visit's numbers of items and pages. `sum_matrix` sums `rows` by visit."""
    features = [np.log(visit_lengths), visit_lengths / visit_lengths.mean(), visit_lengths == 1]
    if rows.is_same_page.any():
        page_counts = (sum_matrix @ ~rows.is_same_page).clip(1)
        features += [np.log(page_counts), page_counts == 1, page_counts / visit_lengths]
    return features


class ReturnRegression:
    """A regression of returns on pooled item terms, with one observation for each finished visit.

    Args:
        catalogue: The catalogue of the items and users of `rows`.
        rows: The training examples, with one fold for each ensemble member.
        last_row_indices: The index in `rows` of each finished visit's last event.
        has_returned: Whether the user returned after each visit. Otherwise the absence is censored.
        log_exposure: The Weibull shape times the log of each absence, in days.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        rows: EngagementRows,
        last_row_indices: Int[np.ndarray, " visits"],
        has_returned: Bool[np.ndarray, " visits"],
        log_exposure: Float[np.ndarray, " visits"],
    ) -> None:
        self._catalogue = catalogue
        self._rows = rows
        self._has_returned = has_returned
        self._log_exposure = log_exposure
        self._users = rows.user[last_row_indices]
        self._folds = rows.fold[last_row_indices]

        visit_codes = np.cumsum(rows.is_visit_start)  # from 1
        visit_indicators = build_indicator_matrix(visit_codes, visit_codes[-1] + 1).T.tocsr()
        sum_matrix = visit_indicators[visit_codes[last_row_indices]]
        visit_lengths = sum_matrix.sum(1)
        # Each has the shape [visits, rows].
        self._pooling_matrices = {
            "mean": sum_matrix.multiply(1 / visit_lengths[:, None]).tocsr(),
            "sum": sum_matrix,
            "last": scipy.sparse.eye_array(len(visit_codes), format="csr", dtype="f")[last_row_indices],
            "likes": sum_matrix.multiply(rows.is_liked).tocsr(),
        }

        self._item_blocks = build_item_blocks(catalogue)
        confounders = take_rows(rows.confounders, last_row_indices)
        user_block = build_indicator_matrix(self._users, catalogue.n_users)
        self._control_blocks = confounders.build_blocks() | {"user": user_block}
        self._control_groups = list(confounders.get_groups().values())
        self._length_features = _build_length_features(rows, sum_matrix, visit_lengths)

    def fit_best_pooling(self) -> PoolingFit:
        """Fits each of `POOLING_METHODS`, and returns the fit with the highest mean gain on held-out users."""
        fits = [self._fit_pooling(method) for method in POOLING_METHODS]
        mean_gains = [fit.gains.mean() for fit in fits]
        return fits[int(np.argmax(mean_gains))]

    def measure_permuted_gains(self, fit: PoolingFit, permuted_rows: EngagementRows) -> Float[np.ndarray, " visits"]:
        """Returns each visit's gain, in nats, if the effects of `fit` are applied to the items of `permuted_rows`."""
        blocks = self._build_visit_blocks(fit.method, permuted_rows)
        item_terms = self._predict_out_of_fold(fit.member_fits, blocks)
        return fit.controls.measure_gains(fit.baseline_fit, self._log_exposure, item_terms)

    def estimate_carry_over(self, fit: PoolingFit) -> float:
        """Returns the fraction by which the effect of a visit's items on the next two absences exceeds `fit`."""
        previous_terms = np.roll(fit.item_terms, 1) * ~mark_group_starts(self._users)
        controls = fit.controls
        lagged_fit = fit_random_effects(
            "count",
            self._has_returned,
            controls.blocks,
            np.column_stack([fit.item_terms, previous_terms, controls.dense_features]),
            offset=self._log_exposure + fit.item_terms,
            variances=fit.baseline_fit.prior_variances,
        )
        return float(np.clip(lagged_fit.dense_weights[:2].sum(), -1, 1))

    def compute_item_effects(self, fit: PoolingFit) -> tuple[Float[np.ndarray, "members items"], float]:
        """Returns each member's item effects on the log hazard in `fit`, centred on the log, and a like's effect."""
        effects = np.stack([member.compute_linear_predictor(self._item_blocks) for member in fit.member_fits])
        mean_effects = effects[:, self._rows.item].mean(1, keepdims=True)
        like_weight = fit.like_weight
        if fit.method == "likes":  # every like has the mean effect
            like_weight += mean_effects.mean()
        return effects - mean_effects, like_weight

    def _build_visit_blocks(self, method: str, rows: EngagementRows) -> dict[str, SparseMatrix]:
        """Returns the design blocks of the repeats and items of `rows`, pooled over each visit by `method`."""
        pooling_matrix = self._pooling_matrices[method]
        item_weights = pooling_matrix @ build_indicator_matrix(rows.item, self._catalogue.n_items)
        repeat_indicators = rows.pair_features[:, : count_similarity_channels(self._catalogue)]
        blocks = {"repeats": scipy.sparse.csr_array(pooling_matrix @ repeat_indicators)}
        for name, block in self._item_blocks.items():
            blocks[name] = item_weights @ block
        return blocks

    def _predict_out_of_fold(
        self, member_fits: list[RandomEffects], blocks: DesignBlocks
    ) -> Float[np.ndarray, " visits"]:
        """Returns each visit's centred term from `blocks`, by the one of `member_fits` that excluded its fold."""
        terms = np.stack([member.compute_linear_predictor(blocks) for member in member_fits])
        centred_terms = terms - terms.mean(1, keepdims=True)
        return centred_terms[self._folds, np.arange(len(self._folds))]

    def _fit_pooling(self, method: str) -> PoolingFit:
        pooled_likes = self._pooling_matrices[method] @ self._rows.is_liked
        dense_features = np.column_stack([pooled_likes, *self._length_features])
        controls = ControlVariables(
            family="count",
            outcome=self._has_returned,
            users=self._users,
            blocks=self._control_blocks,
            dense_features=dense_features,
            groups=self._control_groups,
        )
        baseline_fit = controls.fit_baseline(self._log_exposure)
        blocks = self._build_visit_blocks(method, self._rows)
        full_fit = controls.fit_with_items(baseline_fit, blocks, self._log_exposure)
        control_terms = full_fit.compute_linear_predictor(self._control_blocks, dense_features)
        member_fits = cross_fit_random_effects(
            "count",
            self._has_returned,
            blocks,
            self._folds,
            ENGAGEMENT_MEMBER_COUNT,
            full_fit,
            refit=blocks,
            offset=self._log_exposure + control_terms - full_fit.intercept,
        )
        item_terms = self._predict_out_of_fold(member_fits, blocks)
        return PoolingFit(
            method=method,
            controls=controls,
            baseline_fit=baseline_fit,
            member_fits=member_fits,
            item_terms=item_terms,
            gains=controls.measure_gains(baseline_fit, self._log_exposure, item_terms),
            like_weight=full_fit.dense_weights[0],
        )
