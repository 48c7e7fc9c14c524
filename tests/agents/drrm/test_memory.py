"""The state representations of DRRM and DRR against values computed by hand."""

import numpy as np
import pytest

from longplay.agents.drrm.memory import MemoryReader, WeightedAverageReader

LN3 = np.log(3)
MEMORY = np.float32([[1, 0], [0, 1], [LN3, 0], [0, 0]])
USER_VECTOR = np.float32([0, LN3])
MEAN_ITEM_VECTOR = np.float32([5, 5])


def test_short_term_long_term_and_global_reads():
    """Neither the latest item nor an empty slot gets attention."""
    reader = MemoryReader.initialize(np.random.default_rng(0), width=2, read_mode="long")
    readout = reader(USER_VECTOR, MEAN_ITEM_VECTOR, MEMORY)
    long_term_weight = np.exp(LN3**2) / (1 + np.exp(LN3**2))
    expected_attention = [
        [0, 1 / 4, 3 / 4, 0],
        [0, 1 - long_term_weight, long_term_weight, 0],
        [0, 3 / 4, 1 / 4, 0],
    ]
    np.testing.assert_allclose(readout.attention, expected_attention, rtol=1e-5)
    np.testing.assert_allclose(readout.states[0], [0, LN3, 0.75 * LN3, 0.25, 1, 0], rtol=1e-5)
    current_preferences = readout.states[1:, 4:]
    assert current_preferences.tolist() == [MEMORY[2].tolist(), [5, 5]]
    assert readout.mode_logits.argmax() == 1


def test_drr_state():
    readout = WeightedAverageReader(np.zeros(4))(USER_VECTOR, MEAN_ITEM_VECTOR, MEMORY)
    memory_mean = [(1 + LN3) / 3, 1 / 3]
    assert readout.states[0] == pytest.approx([0, LN3, 0, LN3 / 3, *memory_mean])
