"""DeepFM's equations against values computed by hand."""

from itertools import combinations

import jax
import numpy as np
import pytest

from longplay.nets.deepfm import DeepFM, apply_soft_bounds, compute_gaussian_loss


def test_untrained_deepfm_is_a_factorisation_machine():
    network = DeepFM.initialize(np.random.default_rng(0), 4, 4, mean=0.5, variance=0.1)
    embeddings = np.asarray(network.embeddings)
    mean, log_variance = jax.device_get(network(np.array([[1, 2, 0, 3]])))
    linear_term = embeddings[1:, 0].sum()
    pairwise_term = sum(left @ right for left, right in combinations(embeddings[[1, 2, 3], 1:], 2))
    assert mean[0] == pytest.approx(0.5 + linear_term + pairwise_term, rel=1e-6)
    assert log_variance[0] == pytest.approx(np.log(0.1), abs=0.07)


def test_gaussian_loss():
    assert compute_gaussian_loss(3.0, np.log(4), 1.0) == pytest.approx(1 + np.log(4))


def test_soft_bounds_clip_only_extreme_values():
    bounded_values = apply_soft_bounds(np.array([-99.0, -5, 99]), -10, 0.5)
    np.testing.assert_allclose(bounded_values, [-10, -5, 0.5], atol=0.01)
