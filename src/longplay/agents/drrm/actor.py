"""The actor, which maps a state to a preference vector, and the scorer that ranks items by that vector."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.agents.drrm.memory import MemoryReader, MemoryReadout, Reader
from longplay.arrays import Array
from longplay.nets.layers import MLP, to_device_float32
from longplay.scorers.als import MatrixFactorisationScorer
from longplay.scorers.base import ItemSelection, Scorer, select_item_rows
from longplay.state.features import get_latest_items
from longplay.state.types import Catalogue, State

ACTOR_HIDDEN_SIZE = 64
EMBEDDING_NORM = 2.0  # of a user vector, and the mean of item vectors' norms. It sets the sharpness of attention
INITIAL_SKIP_CONNECTION_WEIGHT = 0.2


class UserMemory(NamedTuple):
    """The inputs of a memory read."""

    user_vector: Float[Array, " width"]
    mean_item_vector: Float[Array, " width"]  # of the liked items in the state's history
    items: Int[Array, " slots"]  # the latest liked items, latest first, padded with item 0


def _normalise_embedding(vector: Float[Array, " width"]) -> Float[Array, " width"]:
    return EMBEDDING_NORM * vector / (jnp.linalg.norm(vector) + 1e-9)


def build_user_memory(factor_scorer: MatrixFactorisationScorer, memory_size: int, state: State) -> UserMemory:
    """Returns the latest `memory_size` likes of `state`, with vectors from `factor_scorer` of norm `EMBEDDING_NORM`."""
    user_factors = factor_scorer.compute_user_factors(state)
    like_weights = state.liked * (state.items > 0)
    liked_factor_sum = like_weights @ factor_scorer.item_factors[state.items]
    return UserMemory(
        user_vector=_normalise_embedding(user_factors),
        mean_item_vector=_normalise_embedding(liked_factor_sum),
        items=get_latest_items(state, state.liked > 0.5, memory_size),
    )


class Actor(eqx.Module):
    """DDPG's deterministic policy, whose action is a preference vector."""

    reader: Reader
    layers: MLP
    # Not in the paper: an elementwise path from each third of the state to the preference vector.
    skip_connection_weights: Float[Array, "3 width"] | None

    @classmethod
    def initialize(cls, rng: np.random.Generator, reader: Reader, width: int, has_skip_connection: bool) -> Actor:
        """Returns an untrained actor that reads its state with `reader`, and outputs vectors of size `width`.

        If it `has_skip_connection`, its initial output is the skip connection's alone.
        """
        layer_sizes = (3 * width, ACTOR_HIDDEN_SIZE, width)
        if not has_skip_connection:
            return cls(reader, MLP.initialize(rng, layer_sizes, 0.1), None)
        skip_connection_weights = to_device_float32(np.full((3, width), INITIAL_SKIP_CONNECTION_WEIGHT))
        return cls(reader, MLP.initialize(rng, layer_sizes, 0.0), skip_connection_weights)

    def read_memory(self, item_vectors: Float[Array, "items width"], user_memory: UserMemory) -> MemoryReadout:
        """Looks up the items of `user_memory` in `item_vectors`, and returns the state of each mode."""
        memory_slots = item_vectors[user_memory.items] * (user_memory.items > 0)[:, None]
        return self.reader(user_memory.user_vector, user_memory.mean_item_vector, memory_slots)

    def __call__(self, state: Float[Array, " 3*width"]) -> Float[Array, " width"]:
        """Returns the preference vector for `state`."""
        if self.skip_connection_weights is None:
            return jnp.tanh(self.layers(state))
        return self.layers(state) + (self.skip_connection_weights * state.reshape(3, -1)).sum(0)


class MemoryExplanation(NamedTuple):
    """The memory read that produced a list."""

    mode: Int[Array, ""]  # an index into `READ_MODES`
    items: Int[Array, " slots"]
    attention: Float[Array, "modes slots"]


class ActorScorer(Scorer):
    """DRRM's ranking score, `sigmoid(preference vector . item vector)`, plus an item bias.

    The sigmoid is monotonic, so it is left to the head's link function.
    """

    factor_scorer: MatrixFactorisationScorer
    item_vectors: Float[Array, "items width"]
    item_biases: Float[Array, " items"]
    actor: Actor
    memory_size: int

    @property
    def has_memory_explanation(self) -> bool:
        return isinstance(self.actor.reader, MemoryReader)

    def explain_memory_read(self, state: State) -> MemoryExplanation:
        """Returns the selected mode, the items in memory and their attention weights for `state`."""
        user_memory = build_user_memory(self.factor_scorer, self.memory_size, state)
        readout = self.actor.read_memory(self.item_vectors, user_memory)
        return MemoryExplanation(readout.mode_logits.argmax(), user_memory.items, readout.attention)

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        user_memory = build_user_memory(self.factor_scorer, self.memory_size, state)
        readout = self.actor.read_memory(self.item_vectors, user_memory)
        preference = self.actor(readout.states[readout.mode_logits.argmax()])
        has_likes = user_memory.items[0] > 0
        preference = preference * has_likes
        return select_item_rows(self.item_biases, items) + select_item_rows(self.item_vectors, items) @ preference
