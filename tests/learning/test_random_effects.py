import numpy as np
import pytest
from scipy.special import expit

from longplay.learning.random_effects import (
    build_indicator_matrix,
    cross_fit_random_effects,
    estimate_prior_variance,
    fit_random_effects,
)

ROW_COUNT = 20_000


def test_indicator_matrix_omits_unknown_codes():
    matrix = build_indicator_matrix(np.array([[1, 2], [0, 2], [0, 0]]), 3)
    assert matrix.toarray().tolist() == [[0, 1, 1], [0, 0, 1], [0, 0, 0]]


def test_prior_variance_is_the_variance_in_excess_of_noise():
    # Each estimate is 1.5 from zero, with a noise variance of 1.25.
    assert estimate_prior_variance(np.full(99, 1.5 * 0.8), np.full(99, 0.8)) == pytest.approx(1, rel=0.2)
    assert estimate_prior_variance(np.full(99, 1.0), np.full(99, 1.0)) == 0


def sample_outcomes(rng, family, linear_predictor):
    if family == "binary":
        return rng.random(len(linear_predictor)) < expit(linear_predictor)
    if family == "real":
        return rng.normal(linear_predictor)
    return rng.poisson(np.exp(linear_predictor))


@pytest.mark.parametrize("family", ["binary", "real", "count"])
def test_fit_recovers_true_effects_and_disables_an_irrelevant_block(family):
    rng = np.random.default_rng(0)
    true_effects = rng.normal(0, 0.7, 51)
    dense_inputs = rng.normal(size=(ROW_COUNT, 1))
    relevant_codes, irrelevant_codes = rng.integers(1, 51, (2, ROW_COUNT))
    linear_predictor = -0.5 + true_effects[relevant_codes] + 0.4 * dense_inputs[:, 0]
    blocks = {
        "irrelevant": build_indicator_matrix(irrelevant_codes, 51),
        "relevant": build_indicator_matrix(relevant_codes, 51),
    }
    fit = fit_random_effects(family, sample_outcomes(rng, family, linear_predictor), blocks, dense_inputs)
    errors = fit.intercept + fit.block_effects["relevant"] + 0.5 - true_effects
    assert np.abs(errors[1:]).mean() < 0.1
    assert fit.dense_weights[0] == pytest.approx(0.4, abs=0.05)
    assert not fit.block_effects["irrelevant"].any()


def test_ard_shrinks_irrelevant_inputs_and_preserves_a_strong_one():
    rng = np.random.default_rng(0)
    dense_inputs = rng.normal(size=(1000, 40))
    outcome = rng.normal(2 * dense_inputs[:, 0])
    ridge_weights = fit_random_effects("real", outcome, {}, dense_inputs, use_ard=False).dense_weights
    ard_weights = fit_random_effects("real", outcome, {}, dense_inputs, use_ard=True).dense_weights
    assert ard_weights[0] == pytest.approx(2, abs=0.1)
    assert np.sum(ard_weights[1:] ** 2) < 0.4 * np.sum(ridge_weights[1:] ** 2)


def test_cross_fit_excludes_each_fold_from_its_effects():
    codes = np.arange(ROW_COUNT) % 20 + 1
    folds = np.arange(ROW_COUNT) // 20 % 2
    noise = np.random.default_rng(0).normal(0, 0.1, ROW_COUNT)
    outcome = np.where(folds == 0, codes % 2, 0.5) + noise
    blocks = {"item": build_indicator_matrix(codes, 21)}
    full_fit = fit_random_effects("real", outcome, blocks)
    fold_fits = cross_fit_random_effects("real", outcome, blocks, folds, 2, full_fit, refit=["item"])
    fit_without_fold_0, fit_without_fold_1 = fold_fits
    assert np.ptp(fit_without_fold_0.block_effects["item"][1:]) < 0.05
    assert np.ptp(fit_without_fold_1.block_effects["item"][1:]) == pytest.approx(1, abs=0.05)
