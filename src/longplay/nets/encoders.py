"""Causal sequence encoders: each position's output depends only on the events up to that position.

Sequences are ordered oldest first, and a row may pack the sequences of several users. All encoders have one interface:

- `initialize(rng, width, length)` takes the source of the weights, the size of an input or output vector, and the
  maximum number of positions in a row.
- `encoder(inputs, segments, key)` takes the input vectors, the id of the sequence that each position belongs to, and
  the random key for dropout, which is None at inference.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from longplay.arrays import Array
from longplay.nets.layers import MLP, Dense, apply_dropout, apply_rms_norm

ATTENTION_HEAD_COUNT = 2
RUM_MEMORY_SLOT_COUNT = 4
ENCODER_DROPOUT_RATE = 0.2
SequenceBatch = Float[Array, "rows length width"]
SegmentIds = Int[Array, "rows length"]


def _scan_segments(
    apply_step: Callable[[Any, Array], tuple],
    initial_carry: Any,
    inputs: Float[Array, "length rows ..."],
    segments: SegmentIds,
) -> tuple[Any, Float[Array, "rows length ..."]]:
    """Scans `apply_step` over `inputs`, zeroing the carry at each segment start. Returns the last carry and outputs."""

    def reset_and_step(carry: Any, step_inputs: tuple[Array, Array]) -> tuple:
        step_input, is_same_segment = step_inputs
        carry = jax.tree.map(lambda leaf: leaf * is_same_segment, carry)
        return apply_step(carry, step_input)

    same_segment_mask = (segments == jnp.roll(segments, 1, axis=1)).T[..., None]
    outputs: Array
    final_carry, outputs = jax.lax.scan(reset_and_step, initial_carry, (inputs, same_segment_mask))
    return final_carry, outputs.swapaxes(0, 1)


class GRU(eqx.Module):
    """A gated recurrent unit (Cho et al., 2014), with the reset gate applied after the recurrent product."""

    input_layer: Dense
    recurrent_layer: Dense
    output_layer: Dense

    @classmethod
    def initialize(cls, rng: np.random.Generator, width: int, length: int) -> GRU:
        """Returns an encoder of `width` units with weights from `rng`. `length` is unused."""
        return cls(
            input_layer=Dense.initialize(rng, width, 3 * width),
            recurrent_layer=Dense.initialize(rng, width, 3 * width),
            output_layer=Dense.initialize(rng, width, width),
        )

    def __call__(self, inputs: SequenceBatch, segments: SegmentIds, key: PRNGKeyArray | None = None) -> SequenceBatch:
        """Encodes `inputs` within each of `segments`. `key` enables dropout."""

        def apply_step(hidden: Array, projected_input: Array) -> tuple[Array, Array]:
            input_reset, input_update, input_candidate = jnp.split(projected_input, 3, axis=-1)
            hidden_reset, hidden_update, hidden_candidate = jnp.split(self.recurrent_layer(hidden), 3, axis=-1)
            update_gate = jax.nn.sigmoid(input_update + hidden_update + 1)
            reset_gate = jax.nn.sigmoid(input_reset + hidden_reset)
            candidate = jnp.tanh(input_candidate + reset_gate * hidden_candidate)
            hidden = update_gate * hidden + (1 - update_gate) * candidate
            return hidden, hidden

        initial_hidden = jnp.zeros_like(inputs[:, 0])
        projected_inputs = self.input_layer(inputs.swapaxes(0, 1))
        _, hidden_states = _scan_segments(apply_step, initial_hidden, projected_inputs, segments)
        hidden_states = apply_dropout(apply_rms_norm(hidden_states), ENCODER_DROPOUT_RATE, key)
        return self.output_layer(hidden_states) + inputs / 4


class LSTM(eqx.Module):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997), with a forget gate."""

    input_layer: Dense
    recurrent_layer: Dense

    @classmethod
    def initialize(cls, rng: np.random.Generator, width: int, length: int) -> LSTM:
        """Returns an encoder of `width` units with weights from `rng`. `length` is unused."""
        return cls(
            input_layer=Dense.initialize(rng, width, 4 * width),
            recurrent_layer=Dense.initialize(rng, width, 4 * width),
        )

    def apply_step(
        self, hidden: Array, cell: Array, projected_input: Float[Array, "... 4*width"]
    ) -> tuple[Array, Array]:
        """Returns `hidden` and `cell` after one step. `projected_input` is `input_layer` of the step's input."""
        # sigmoid(x) = (1 + tanh(x / 2)) / 2. One tanh over all four gates takes half the time of four activations.
        width = cell.shape[-1]
        scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), width)
        shift = np.repeat(np.array([0, 0.5, 0, 0], np.float32), width)
        activations = jnp.tanh((projected_input + self.recurrent_layer(hidden)) * scale + shift)
        input_gate, forget_gate, candidate, output_gate = jnp.split(activations, 4, axis=-1)
        cell = ((1 + forget_gate) * cell + (1 + input_gate) * candidate) / 2
        hidden = (1 + output_gate) / 2 * jnp.tanh(cell)
        return hidden, cell

    def encode_sequence(
        self, inputs: SequenceBatch, segments: SegmentIds
    ) -> tuple[SequenceBatch, Float[Array, "rows width"]]:
        """Returns the hidden state at each position of `inputs`, within each of `segments`, and the last cell state."""

        def apply_step(carry: tuple, projected_input: Array) -> tuple[tuple, Array]:
            hidden, cell = carry
            hidden, cell = self.apply_step(hidden, cell, projected_input)
            return (hidden, cell), hidden

        zeros = jnp.zeros_like(inputs[:, 0])
        projected_inputs = self.input_layer(inputs.swapaxes(0, 1))
        (_, final_cell), hidden_states = _scan_segments(apply_step, (zeros, zeros), projected_inputs, segments)
        return hidden_states, final_cell

    def __call__(self, inputs: SequenceBatch, segments: SegmentIds, key: PRNGKeyArray | None = None) -> SequenceBatch:
        """Encodes `inputs` within each of `segments`. `key` is unused."""
        hidden_states, _ = self.encode_sequence(inputs, segments)
        return hidden_states


class MemoryEncoder(eqx.Module):
    """A memory network as in RUM (Chen et al., 2018): an event erases from and adds to the slots that it matches."""

    key_layer: Dense
    write_layer: Dense
    output_layer: Dense

    @classmethod
    def initialize(cls, rng: np.random.Generator, width: int, length: int) -> MemoryEncoder:
        """Returns an encoder with slots of `width` units and weights from `rng`. `length` is unused."""
        return cls(
            key_layer=Dense.initialize(rng, width, RUM_MEMORY_SLOT_COUNT),
            write_layer=Dense.initialize(rng, width, 2 * width),
            output_layer=Dense.initialize(rng, RUM_MEMORY_SLOT_COUNT * width, width),
        )

    def __call__(self, inputs: SequenceBatch, segments: SegmentIds, key: PRNGKeyArray | None = None) -> SequenceBatch:
        """Encodes `inputs` within each of `segments`. `key` is unused."""
        row_count, _, width = inputs.shape

        def write_memory(memory: Array, step_input: Array) -> tuple[Array, Array]:
            slot_weights = jax.nn.softmax(self.key_layer(step_input))[..., None]
            erase_logits, add_vector = jnp.split(self.write_layer(step_input)[:, None], 2, axis=-1)
            slots = memory.reshape(row_count, RUM_MEMORY_SLOT_COUNT, -1)
            slots = slots * (1 - slot_weights * jax.nn.sigmoid(erase_logits))
            slots = slots + slot_weights * jnp.tanh(add_vector)
            memory = slots.reshape(row_count, -1)
            return memory, memory

        initial_memory = jnp.zeros((row_count, RUM_MEMORY_SLOT_COUNT * width))
        _, memories = _scan_segments(write_memory, initial_memory, inputs.swapaxes(0, 1), segments)
        return self.output_layer(memories)


class SelfAttentionEncoder(eqx.Module):
    """One causal self-attention block, as in SASRec (Kang and McAuley, 2018).

    Positions are encoded by a learned bias on their distance, so the output does not depend on a sequence's offset in
    its row.
    """

    projection_layer: Dense
    distance_bias: Float[Array, "heads length"]
    output_layer: Dense
    feed_forward: MLP

    @classmethod
    def initialize(cls, rng: np.random.Generator, width: int, length: int) -> SelfAttentionEncoder:
        """Returns an encoder of `width` units, for rows of up to `length` positions, with weights from `rng`."""
        slopes = np.linspace(0.5, 1.5, ATTENTION_HEAD_COUNT, dtype=np.float32)[:, None]
        log_distances = np.log1p(np.arange(length, dtype=np.float32))
        return cls(
            projection_layer=Dense.initialize(rng, width, 3 * width, gain=0.5),
            distance_bias=jax.device_put(-slopes * log_distances),
            output_layer=Dense.initialize(rng, width, width),
            feed_forward=MLP.initialize(rng, (width, width, width)),
        )

    def __call__(self, inputs: SequenceBatch, segments: SegmentIds, key: PRNGKeyArray | None = None) -> SequenceBatch:
        """Encodes `inputs` within each of `segments`. `key` enables dropout."""
        return self.encode_suffix(inputs, segments, 0, key)

    def encode_suffix(
        self, inputs: SequenceBatch, segments: SegmentIds, start: int, key: PRNGKeyArray | None = None
    ) -> Float[Array, "rows length-start width"]:
        """Returns the output of `__call__` from the position `start` on, without computing the earlier positions."""
        row_count, length, width = inputs.shape
        projections = self.projection_layer(inputs).reshape(row_count, length, 3, ATTENTION_HEAD_COUNT, -1)
        queries, keys, values = projections.transpose(2, 0, 3, 1, 4)
        distances = np.subtract.outer(np.arange(start, length), np.arange(length))
        attention_mask = (distances >= 0) & (segments[:, None, start:, None] == segments[:, None, None, :])
        logits = queries[:, :, start:] @ keys.swapaxes(-1, -2) / (width / ATTENTION_HEAD_COUNT) ** 0.5
        logits = logits + self.distance_bias[:, abs(distances)]
        attention_weights = jax.nn.softmax(jnp.where(attention_mask, logits, -1e9))
        attended_values = (attention_weights @ values).swapaxes(1, 2).reshape(row_count, -1, width)
        hidden = inputs[:, start:] / 4 + apply_dropout(self.output_layer(attended_values), ENCODER_DROPOUT_RATE, key)
        return hidden + self.feed_forward(apply_rms_norm(hidden))


SequenceEncoder = GRU | LSTM | SelfAttentionEncoder | MemoryEncoder
SEQUENCE_ENCODERS: dict[str, type[SequenceEncoder]] = {
    "gru": GRU,
    "lstm": LSTM,
    "attention": SelfAttentionEncoder,
    "memory": MemoryEncoder,
}
