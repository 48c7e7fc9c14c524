"""EASE's closed form against a direct solution."""

import numpy as np

from longplay.scorers.item_neighbours import compute_ease_weights


def test_ease_is_a_ridge_regression_of_each_item_on_the_others():
    interactions = (np.random.default_rng(0).random((40, 5)) < 0.4).astype(float)

    weights = compute_ease_weights(interactions.T @ interactions + 3 * np.eye(5))

    targets = interactions[:, 0]
    predictors = interactions[:, 1:]
    expected_weights = np.linalg.solve(predictors.T @ predictors + 3 * np.eye(4), predictors.T @ targets)
    np.testing.assert_allclose(weights[:, 0], [0, *expected_weights])
