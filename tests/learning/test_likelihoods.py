import jax.numpy as jnp
import numpy as np
import pytest

from longplay.learning.likelihoods import apply_inverse_link, apply_link, compute_negative_log_likelihood


@pytest.mark.parametrize("create_array", [np.array, jnp.array])
@pytest.mark.parametrize(
    ("family", "linear_predictor", "outcome", "expected_mean", "expected_loss"),
    [("binary", np.log(3), 1, 0.75, 0.28768), ("real", 0.5, 2, 0.5, 1.125), ("count", np.log(2), 1, 2, 1.30685)],
)
def test_link_and_loss_match_known_values(
    create_array, family, linear_predictor, outcome, expected_mean, expected_loss
):
    mean = apply_inverse_link(family, create_array(linear_predictor))
    loss = compute_negative_log_likelihood(family, create_array(linear_predictor), outcome)
    assert mean == pytest.approx(expected_mean, rel=1e-4)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert apply_link(family, np.array(expected_mean)) == pytest.approx(linear_predictor)
