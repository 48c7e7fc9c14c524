import jax
import numpy as np
import pytest

from longplay.nets.layers import apply_dropout


def test_dropout_zeroes_at_its_rate_and_preserves_the_mean():
    outputs = np.asarray(apply_dropout(np.ones((500, 64), np.float32), 0.25, jax.random.key(0)))
    assert (outputs == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert outputs.mean() == pytest.approx(1, abs=0.02)
