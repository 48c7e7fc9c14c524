"""The state representations of DRRM (Chen, Jiang and Du, 2022) and of DRR (Liu et al., 2018).

A user memory is a first-in-first-out list of the vectors of the user's latest liked items, latest first, padded with
zeros. DRRM reads it in one of three modes:

    Mode        Query                                                   Current preference
    short-term  the latest item                                         the latest item
    long-term   the slot with the most attention under the short query  that slot
    global      the user vector                                         the mean of the history
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from longplay.arrays import Array
from longplay.nets.layers import MLP, to_device_float32

READ_MODES = ("short", "long", "global")
MODE_HIDDEN_SIZE = 32
MASKED_LOGIT = -1e9
MemorySlots = Float[Array, "slots width"]
EmbeddingVector = Float[Array, " width"]


class MemoryReadout(NamedTuple):
    """The result of reading a memory, with one row for each mode."""

    states: Float[Array, "modes 3*width"]
    mode_logits: Float[Array, " modes"]
    attention: Float[Array, "modes slots"]


def _get_occupied_slot_mask(memory: MemorySlots) -> Bool[Array, " slots"]:
    return (memory != 0).any(1)


def compute_memory_attention(query: EmbeddingVector, memory: MemorySlots) -> Float[Array, " slots"]:
    """Returns the attention weights of DRRM's memory read, `softmax(memory @ query)`.

    Empty slots get no weight, and neither does the latest item, which would match itself as the short-term query.
    """
    is_readable = _get_occupied_slot_mask(memory) & (jnp.arange(len(memory)) > 0)
    return jax.nn.softmax(jnp.where(is_readable, memory @ query, MASKED_LOGIT)) * is_readable


class MemoryReader(eqx.Module):
    """DRRM's state representation, [user vector, memory read, current preference], and its mode network."""

    mode_network: MLP  # maps [user vector, mean of the history] to the logits of `READ_MODES`
    mode_logit_offsets: Float[Array, " modes"]  # `MASKED_LOGIT` for each disabled mode, and otherwise 0

    @classmethod
    def initialize(cls, rng: np.random.Generator, width: int, read_mode: str) -> MemoryReader:
        """Returns a reader of `width`-dimensional vectors. `read_mode` is one of `READ_MODES`, or "learned"."""
        offsets = np.array([0 if read_mode in (mode, "learned") else MASKED_LOGIT for mode in READ_MODES])
        mode_network = MLP.initialize(rng, (2 * width, MODE_HIDDEN_SIZE, len(READ_MODES)))
        return cls(mode_network, to_device_float32(offsets))

    def __call__(
        self, user_vector: EmbeddingVector, mean_item_vector: EmbeddingVector, memory: MemorySlots
    ) -> MemoryReadout:
        """Reads `memory` in all three modes, and scores the modes from `user_vector` and `mean_item_vector`."""
        short_term_attention = compute_memory_attention(memory[0], memory)
        long_term_query = memory[short_term_attention.argmax()]  # the latest item, if the memory has no other
        long_term_attention = compute_memory_attention(long_term_query, memory)
        global_attention = compute_memory_attention(user_vector, memory)
        attention = jnp.stack([short_term_attention, long_term_attention, global_attention])

        user_vectors = jnp.tile(user_vector, (len(READ_MODES), 1))
        memory_reads = attention @ memory
        current_preferences = jnp.stack([memory[0], long_term_query, mean_item_vector])
        states = jnp.column_stack([user_vectors, memory_reads, current_preferences])

        mode_logits = self.mode_network(jnp.append(user_vector, mean_item_vector))
        return MemoryReadout(states, mode_logits + jax.lax.stop_gradient(self.mode_logit_offsets), attention)


class WeightedAverageReader(eqx.Module):
    """DRR-ave's state representation, [user vector, user vector * g, g], where g is a weighted mean of the memory."""

    slot_logits: Float[Array, " slots"]

    def __call__(
        self, user_vector: EmbeddingVector, mean_item_vector: EmbeddingVector, memory: MemorySlots
    ) -> MemoryReadout:
        """Returns the state of `user_vector` and `memory` as a single mode. `mean_item_vector` is unused."""
        slot_weights = jax.nn.softmax(jnp.where(_get_occupied_slot_mask(memory), self.slot_logits, MASKED_LOGIT))
        weighted_mean = slot_weights @ memory
        state = jnp.concatenate([user_vector, user_vector * weighted_mean, weighted_mean])
        return MemoryReadout(state[None], jnp.zeros(1), slot_weights[None])


Reader = MemoryReader | WeightedAverageReader
