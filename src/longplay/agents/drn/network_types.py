"""The inputs and outputs of DRN's network. The networks of IDQN and of the baselines have the same interface."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from longplay.arrays import Array

RESPONSE_OUTCOME_COUNT = 2  # a candidate has one advantage after a skip (index 0), and one after a like (index 1)


class RankerInputs(NamedTuple):
    """A network's inputs for one request.

    Attributes:
        request_features: DRN's state: the standardised user and context features.
        liked_vectors: The embeddings of the user's liked items, latest first and padded with zeros.
        skipped_vectors: The same for skipped items.
        action_features: DRN's action: each candidate's standardised item and user-item features.
        item_vectors: Each candidate's embedding.
    """

    request_features: Float[Array, " request"]
    liked_vectors: Float[Array, "history embedding"]
    skipped_vectors: Float[Array, "history embedding"]
    action_features: Float[Array, "candidates action"]
    item_vectors: Float[Array, "candidates embedding"]

    @property
    def liked_profile_vector(self) -> Float[Array, " embedding"]:
        """The sum of `liked_vectors`, divided by the square root of the number that are not zero."""
        vector_sum = self.liked_vectors.sum(0)
        vector_count = (self.liked_vectors != 0).any(1).sum()
        return vector_sum / jnp.sqrt(vector_count.clip(1))

    @property
    def candidate_inputs(self) -> Float[Array, "candidates action+embedding"]:
        """Each candidate's `action_features`, followed by its embedding."""
        return jnp.column_stack([self.action_features, self.item_vectors])


class RankerInputSizes(NamedTuple):
    """The sizes of the last axes of `RankerInputs`, and whether it has skipped items."""

    request_size: int
    action_size: int
    embedding_size: int
    has_skip_features: bool


class DuelingStreams(NamedTuple):
    """A network's outputs for one request: the state value V(s), and each candidate's advantage A(s, a)."""

    value: Float[Array, ""] | None  # None if the network is not dueling
    advantages: Float[Array, "candidates responses"]
