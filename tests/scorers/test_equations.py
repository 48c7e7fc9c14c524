"""The equations of the papers' baseline scorers against values computed by hand."""

import jax.numpy as jnp
import numpy as np
import pytest

from longplay.scorers.deepfm import compute_inverse_frequencies
from longplay.scorers.pairwise import RUMFeatureMemory, RUMItemMemory, compute_bpr_loss

LN3 = np.log(3)
HISTORY_ITEMS = np.array([1, 2, 0, 0])
HISTORY_VECTORS = np.float32([[1, 0], [0, 1], [LN3, 0], [0, 0]])
CANDIDATE_VECTOR = np.float32([0, LN3])


def test_inverse_frequency_weights():
    np.testing.assert_allclose(compute_inverse_frequencies(np.array([1, 1, 1, 2])), [2 / 3, 2 / 3, 2 / 3, 2])


def test_bpr_loss():
    loss = compute_bpr_loss(np.float32([LN3]), np.float32([[0, LN3]]))
    assert loss == pytest.approx(np.log(4 / 3 * 2) / 2)


def test_rum_item_level_read():
    scores = RUMItemMemory()(HISTORY_ITEMS, HISTORY_VECTORS, None, CANDIDATE_VECTOR[None])
    assert scores == pytest.approx([0.2 * 0.75 * LN3])


def test_rum_feature_level_read():
    """Each of four keys gets a quarter of the attention. An item erases half of that share, and adds its own tanh."""

    def compute_key_logits(vectors):
        return 0 * vectors[..., :1] + np.zeros(4)

    def compute_erase_and_add_inputs(vector):
        return jnp.append(0 * vector, vector)

    memory = RUMFeatureMemory(compute_key_logits, compute_erase_and_add_inputs)
    history_vectors = HISTORY_VECTORS * (HISTORY_ITEMS > 0)[:, None]
    scores = memory(HISTORY_ITEMS, history_vectors, None, CANDIDATE_VECTOR[None])
    expected_slot = np.tanh([0, 1]) / 4 * 7 / 8 + np.tanh([1, 0]) / 4
    assert scores == pytest.approx([0.2 * expected_slot @ CANDIDATE_VECTOR])
