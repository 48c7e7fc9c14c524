import jax
import numpy as np
import pytest

from longplay.nets.encoders import SEQUENCE_ENCODERS


@pytest.mark.parametrize("encoder_name", SEQUENCE_ENCODERS)
def test_output_depends_only_on_the_same_segment_up_to_its_position(encoder_name):
    rng = np.random.default_rng(0)
    encoder = SEQUENCE_ENCODERS[encoder_name].initialize(rng, width=8, length=6)
    encode_inputs = jax.jit(encoder.__call__)
    inputs = rng.normal(size=(1, 6, 8)).astype(np.float32)
    segments = np.array([[1, 1, 2, 2, 2, 2]])
    outputs = encode_inputs(inputs, segments)

    def find_affected_positions(perturbed_position):
        perturbed_inputs = inputs.copy()
        perturbed_inputs[0, perturbed_position] += 1
        differences = np.abs(encode_inputs(perturbed_inputs, segments) - outputs)
        return (differences[0].max(1) > 1e-6).tolist()

    assert find_affected_positions(0) == [True, True, False, False, False, False]
    assert find_affected_positions(3) == [False, False, False, True, True, True]
    # Training packs a sequence at any offset in a row, whereas scoring puts it at the end.
    shifted_outputs = encode_inputs(np.roll(inputs, -2, axis=1), np.roll(segments, -2, axis=1))
    np.testing.assert_allclose(shifted_outputs[0, :4], outputs[0, 2:], atol=1e-5)
