"""Generalised linear mixed models, with the shrinkage of each block of effects estimated by empirical Bayes.

An item with 40 events gives a noisy estimate of its effect. Each block (items, tags, steps) therefore gets the prior
variance that maximises its marginal likelihood, and a block without evidence of an effect is disabled.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from longplay.arrays import SparseMatrix
from longplay.learning.likelihoods import (
    LikelihoodFamily,
    apply_inverse_link,
    apply_link,
    compute_gradient_and_curvature,
)

PRIOR_VARIANCE_GRID = np.geomspace(1e-4, 16, 27)
MIN_LOG_EVIDENCE = 3.0  # the gain in log marginal likelihood, in nats, that enables a block
MAX_NEWTON_STEP = 1.5  # Newton's method overshoots where a rare outcome's curvature is small
INTERCEPT_PRIOR_PRECISION = 1e-3
DENSE_PRIOR_PRECISION = 4.0
# With this offset, `estimate_ard_precisions` prunes an input whose weight is under 1.7 standard errors.
ARD_SPARSITY_OFFSET = 0.25
# Sparse design matrices of shape [rows, effects], by block name.
DesignBlocks = Mapping[str, SparseMatrix]


class RandomEffects(NamedTuple):
    """A fitted model. Its dictionaries are keyed by block name."""

    intercept: float
    dense_weights: Float[np.ndarray, " inputs"]
    block_effects: dict[str, np.ndarray]
    prior_variances: dict[str, float]  # 0 for a disabled block
    posterior_variances: dict[str, np.ndarray]  # one for each effect

    def compute_linear_predictor(self, blocks: DesignBlocks, dense_inputs: np.ndarray | None = None) -> np.ndarray:
        """Returns each row's total effect from `blocks`. With `dense_inputs`, adds their terms and the intercept."""
        fixed_terms = 0.0 if dense_inputs is None else self.intercept + dense_inputs @ self.dense_weights
        block_terms = (block @ self.block_effects[name] for name, block in blocks.items())
        return sum(block_terms, start=np.asarray(fixed_terms))


def build_indicator_matrix(codes: Int[np.ndarray, "rows ..."], column_count: int) -> SparseMatrix:
    """Returns a block of `column_count` columns with a 1 for each of a row's `codes`, except code 0 (unknown)."""
    codes = codes.reshape(len(codes), -1)
    is_known = codes > 0
    index_pointer = np.r_[np.int32(0), is_known.sum(1).cumsum(dtype=np.int32)]
    column_indices = codes[is_known].astype(np.int32)
    ones = np.ones(len(column_indices), np.float32)
    return scipy.sparse.csr_array((ones, column_indices, index_pointer), shape=(len(codes), column_count))


def subtract_group_means(values: np.ndarray, *groupings: Int[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """Returns `values` demeaned within each of `groupings`, which assign a group index to each row.

    Several groupings are demeaned approximately, by alternating projections.
    """
    residuals = values.astype(float)
    sizes_by_grouping = [np.bincount(groups).clip(1) for groups in groupings]
    sweep_count = 1 if len(groupings) == 1 else 6
    for _ in range(sweep_count):
        for groups, group_sizes in zip(groupings, sizes_by_grouping, strict=True):
            group_means = np.bincount(groups, residuals) / group_sizes
            residuals -= group_means[groups]
    return residuals


def estimate_prior_variance(weighted_estimates: np.ndarray, precisions: np.ndarray) -> float:
    """Returns the prior variance that maximises a block's marginal likelihood, or 0 if the evidence is too weak.

    Args:
        weighted_estimates: Each effect's unregularised estimate, multiplied by its precision.
        precisions: The inverse variance of each estimate, which is 0 for an effect without rows.
    """
    is_observed = precisions > 0
    weighted_estimates = weighted_estimates[is_observed]
    variance_ratios = 1 + PRIOR_VARIANCE_GRID[:, None].astype(np.float32) * precisions[is_observed]
    fit_terms = PRIOR_VARIANCE_GRID * (weighted_estimates**2 / variance_ratios).sum(1)
    complexity_terms = np.log(variance_ratios).sum(1)
    log_evidence = (fit_terms - complexity_terms) / 2
    if log_evidence.max() > MIN_LOG_EVIDENCE:
        return float(PRIOR_VARIANCE_GRID[log_evidence.argmax()])
    return 0.0


def _create_default_precisions(input_count: int) -> np.ndarray:
    """Returns the prior precisions of the intercept and of `input_count` dense weights."""
    return np.array([INTERCEPT_PRIOR_PRECISION] + [DENSE_PRIOR_PRECISION] * input_count)


def estimate_ard_precisions(hessian: np.ndarray, weighted_estimates: np.ndarray) -> np.ndarray:
    """Returns each weight's prior precision by automatic relevance determination, ARD (MacKay, 1992).

    The unregularised weights are `inverse(hessian) @ weighted_estimates`. The first is the intercept, whose prior stays
    almost flat.
    """
    precisions = _create_default_precisions(len(weighted_estimates) - 1)
    for _ in range(25):
        covariance = np.linalg.inv(hessian + np.diag(precisions))
        effective_parameter_counts = 1 - precisions * np.diag(covariance)
        weights = covariance @ weighted_estimates
        updated_precisions = (effective_parameter_counts + ARD_SPARSITY_OFFSET) / (weights**2 + 1e-8)
        precisions[1:] = updated_precisions[1:].clip(0.25)
    return precisions


def _solve_block_newton_step(
    block: SparseMatrix,
    row_curvatures: np.ndarray,
    gradient: np.ndarray,
    hessian_diagonal: np.ndarray,
    prior_precision: float,
) -> np.ndarray:
    """Returns the Newton step for a block: exact if its Hessian is diagonal, and otherwise by conjugate gradients."""
    max_entries_per_row = np.diff(block.indptr).max(initial=0)
    if max_entries_per_row <= 1:
        return gradient / (hessian_diagonal + prior_precision)
    transposed_block = block.T

    def multiply_by_hessian(vector: np.ndarray) -> np.ndarray:
        return transposed_block @ (row_curvatures * (block @ vector)) + prior_precision * vector

    effect_count = len(gradient)
    hessian = scipy.sparse.linalg.LinearOperator(
        (effect_count, effect_count), multiply_by_hessian, dtype=gradient.dtype
    )
    preconditioner = scipy.sparse.diags_array(1 / (hessian_diagonal + prior_precision))
    step, _ = scipy.sparse.linalg.cg(hessian, gradient, maxiter=3, M=preconditioner)
    return step


def _estimate_intercept(
    family: LikelihoodFamily, outcome: np.ndarray, offset: np.ndarray | float, row_weights: np.ndarray
) -> np.ndarray:
    """Returns the difference, on the link scale, between the mean of `outcome` and the mean that `offset` predicts."""
    total_weight = max(row_weights.sum(), 1)
    offset_predictions = apply_inverse_link(family, offset + 0 * outcome)  # the sum broadcasts a scalar offset
    observed_mean = np.sum(row_weights * outcome) / total_weight
    predicted_mean = np.sum(row_weights * offset_predictions) / total_weight
    return apply_link(family, observed_mean) - apply_link(family, predicted_mean)


def _square_entries(block: SparseMatrix) -> SparseMatrix:
    is_indicator_matrix = (block.data == 1).all()
    return block if is_indicator_matrix else block.power(2)


def fit_random_effects(
    family: LikelihoodFamily,
    outcome: np.ndarray,
    blocks: DesignBlocks,
    dense_inputs: Float[np.ndarray, "rows inputs"] | None = None,
    *,
    offset: np.ndarray | float = 0.0,
    row_mask: np.ndarray | None = None,
    variances: Mapping[str, float] | None = None,
    initial_fit: RandomEffects | None = None,
    sweeps: int = 8,
    use_ard: bool = False,
) -> RandomEffects:
    """Fits the model by backfitting: each sweep takes a Newton step for the dense weights, and then for each block.

    Args:
        family: The likelihood of `outcome`.
        outcome: The target of each row.
        blocks: The sparse design matrices. If two blocks explain the same variation, the earlier one takes it.
        dense_inputs: Numeric inputs, which get one weight each.
        offset: A fixed term of the linear predictor.
        row_mask: A mask of the rows to fit. By default all rows are fitted.
        variances: Fixed prior variances, by block name. Those of the other blocks are estimated.
        initial_fit: An earlier fit to warm-start from.
        sweeps: The number of backfitting sweeps.
        use_ard: Whether to estimate the shrinkage of each dense weight too, by ARD. That suits a forecast, but not a
            control variable.
    """
    outcome = outcome.astype(np.float32)
    row_weights = np.ones_like(outcome) if row_mask is None else row_mask.astype(np.float32)
    if dense_inputs is None:
        dense_inputs = np.zeros((len(outcome), 0), np.float32)
    input_count = dense_inputs.shape[1]
    # The first column of `design`, and the first of `weights`, belong to the intercept.
    design = np.column_stack([np.ones_like(outcome), dense_inputs]).astype(np.float32)
    effects = {name: np.zeros(block.shape[1], np.float32) for name, block in blocks.items()}
    if initial_fit is None:
        weights = np.zeros(1 + input_count, np.float32)
        weights[0] = _estimate_intercept(family, outcome, offset, row_weights)
    else:
        weights = np.array([initial_fit.intercept, *initial_fit.dense_weights], np.float32)
        effects |= {name: block_effects.copy() for name, block_effects in initial_fit.block_effects.items()}
    block_terms = sum(block @ effects[name] for name, block in blocks.items())
    linear_predictor = (offset + design @ weights + block_terms).astype(np.float32)

    fixed_variances = variances or {}
    prior_variances = dict(fixed_variances)
    posterior_variances = {}
    weight_precisions = _create_default_precisions(input_count).astype(np.float32)
    transposed_squares = {name: _square_entries(block).T for name, block in blocks.items()}
    max_step = np.inf if family == "real" else MAX_NEWTON_STEP

    def compute_row_derivatives(linear_predictor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradients, curvatures = compute_gradient_and_curvature(family, linear_predictor, outcome)
        return row_weights * gradients, row_weights * curvatures

    for _ in range(sweeps):
        row_gradients, row_curvatures = compute_row_derivatives(linear_predictor)
        hessian = (design.T @ (design * row_curvatures[:, None])).astype(float)
        gradient = design.T @ row_gradients
        if use_ard:
            weight_precisions = estimate_ard_precisions(hessian, gradient + hessian @ weights)
        regularised_hessian = hessian + np.diag(weight_precisions)
        step = np.linalg.solve(regularised_hessian, gradient - weight_precisions * weights).astype(np.float32)
        predictor_change = design @ step
        # The quantile of every seventh row is accurate enough for damping, and is faster.
        damping = 1 / max(1, np.quantile(np.abs(predictor_change[::7]), 0.99) / max_step)
        weights += damping * step
        linear_predictor += damping * predictor_change

        row_gradients, row_curvatures = compute_row_derivatives(linear_predictor)
        for name, block in blocks.items():
            block_effects = effects[name]
            gradient = block.T @ row_gradients
            hessian_diagonal = transposed_squares[name] @ row_curvatures
            if name not in fixed_variances:
                weighted_estimates = gradient + hessian_diagonal * block_effects
                prior_variances[name] = estimate_prior_variance(weighted_estimates, hessian_diagonal)
            prior_variance = prior_variances[name]
            posterior_variances[name] = prior_variance / (1 + prior_variance * hessian_diagonal)
            if prior_variance > 0:
                prior_precision = 1 / prior_variance
                gradient = gradient - prior_precision * block_effects
                step = _solve_block_newton_step(block, row_curvatures, gradient, hessian_diagonal, prior_precision)
                step = step.clip(-max_step, max_step).astype(np.float32)
            elif block_effects.any():  # the block has just been disabled
                step = -block_effects
            else:
                continue
            block_effects += step
            linear_predictor += block @ step
            row_gradients, row_curvatures = compute_row_derivatives(linear_predictor)
    return RandomEffects(float(weights[0]), weights[1:], effects, prior_variances, posterior_variances)


def cross_fit_random_effects(
    family: LikelihoodFamily,
    outcome: np.ndarray,
    blocks: DesignBlocks,
    folds: Int[np.ndarray, " rows"],
    fold_count: int,
    full_fit: RandomEffects,
    *,
    refit: Collection[str],
    offset: np.ndarray | float = 0.0,
) -> list[RandomEffects]:
    """Returns one copy of `full_fit` for each fold, with some blocks re-estimated from the other folds.

    Args:
        family: The likelihood of `outcome`.
        outcome: The target of each row.
        blocks: The sparse design matrices of `full_fit`.
        folds: The fold index of each row.
        fold_count: The number of folds.
        full_fit: The model fitted on all rows, whose prior variances are reused.
        refit: The names of the blocks to re-estimate.
        offset: All terms of `full_fit`'s linear predictor, other than its blocks and its intercept.
    """
    refit_blocks = {name: blocks[name] for name in refit if full_fit.prior_variances[name] > 0}
    fixed_blocks = {name: block for name, block in blocks.items() if name not in refit_blocks}
    fixed_terms = offset + full_fit.intercept + full_fit.compute_linear_predictor(fixed_blocks)
    fold_fits = []
    for fold in range(fold_count):
        partial_fit = fit_random_effects(
            family,
            outcome,
            refit_blocks,
            offset=fixed_terms,
            row_mask=folds != fold,
            variances=full_fit.prior_variances,
            sweeps=4,
        )
        fold_fit = full_fit._replace(
            block_effects=full_fit.block_effects | partial_fit.block_effects,
            posterior_variances=full_fit.posterior_variances | partial_fit.posterior_variances,
        )
        fold_fits.append(fold_fit)
    return fold_fits
