"""The baseline networks for DRN and IDQN. They have the same inputs, and learn only the next response."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from longplay.agents.drn.network_types import DuelingStreams, RankerInputs, RankerInputSizes
from longplay.arrays import Array
from longplay.nets.layers import MLP, Dense, sample_normal_weights

WIDE_AND_DEEP_HIDDEN_SIZE = 64
INITIAL_FACTOR_SCALE = 0.005


class LinearNetwork(eqx.Module):
    """Logistic regression. A linear term in an item's embedding equals one weight for each tag and feature value."""

    request_layer: Dense
    action_layer: Dense

    @classmethod
    def initialize(cls, rng: np.random.Generator, input_sizes: RankerInputSizes) -> LinearNetwork:
        """Returns a network for `input_sizes` with weights from `rng`."""
        return cls(
            request_layer=Dense.initialize(rng, input_sizes.request_size, 1, gain=0.0),
            action_layer=Dense.initialize(rng, input_sizes.action_size + input_sizes.embedding_size, 1, gain=0.1),
        )

    def __call__(self, inputs: RankerInputs) -> DuelingStreams:
        """Returns the request's term of `inputs` as the value, and each candidate's term as its advantage."""
        request_term = self.request_layer(inputs.request_features)[0]
        candidate_terms = self.action_layer(inputs.candidate_inputs)
        return DuelingStreams(request_term, candidate_terms)


class FactorisationMachine(eqx.Module):
    """A factorisation machine (Rendle, 2010, equation 1).

    The item's embedding and the embedding of the user's likes are two of its factors.
    """

    linear: LinearNetwork
    request_factors: Float[Array, "request embedding"]
    action_factors: Float[Array, "action embedding"]

    @classmethod
    def initialize(cls, rng: np.random.Generator, input_sizes: RankerInputSizes) -> FactorisationMachine:
        """Returns a network for `input_sizes` with weights from `rng`."""
        factor_count = input_sizes.embedding_size
        return cls(
            linear=LinearNetwork.initialize(rng, input_sizes),
            request_factors=sample_normal_weights(rng, (input_sizes.request_size, factor_count), INITIAL_FACTOR_SCALE),
            action_factors=sample_normal_weights(rng, (input_sizes.action_size, factor_count), INITIAL_FACTOR_SCALE),
        )

    def __call__(self, inputs: RankerInputs) -> DuelingStreams:
        """Returns the linear terms of `inputs`, with the pairwise interactions added to the advantages."""
        factor_sums = (
            inputs.request_features @ self.request_factors
            + inputs.liked_profile_vector
            + inputs.action_features @ self.action_factors
            + inputs.item_vectors
        )
        squared_factor_sums = (
            inputs.request_features**2 @ self.request_factors**2
            + inputs.liked_profile_vector**2
            + inputs.action_features**2 @ self.action_factors**2
            + inputs.item_vectors**2
        )
        request_term, candidate_terms = self.linear(inputs)
        interactions = (factor_sums**2 - squared_factor_sums).sum(1, keepdims=True) / 2
        return DuelingStreams(request_term, candidate_terms + interactions)


class WideAndDeep(eqx.Module):
    """Wide & Deep (Cheng et al., 2016, equation 3). The user-item features are the wide component's feature crosses."""

    wide: LinearNetwork
    request_layer: Dense
    action_layer: Dense
    deep: MLP

    @classmethod
    def initialize(cls, rng: np.random.Generator, input_sizes: RankerInputSizes) -> WideAndDeep:
        """Returns a network for `input_sizes` with weights from `rng`."""
        hidden_size = WIDE_AND_DEEP_HIDDEN_SIZE
        embedding_size = input_sizes.embedding_size
        return cls(
            request_layer=Dense.initialize(rng, input_sizes.request_size + embedding_size, hidden_size, gain=0.7),
            action_layer=Dense.initialize(rng, input_sizes.action_size + embedding_size, hidden_size, gain=0.7),
            wide=LinearNetwork.initialize(rng, input_sizes),
            deep=MLP.initialize(rng, (hidden_size, hidden_size // 2, 1)),
        )

    def __call__(self, inputs: RankerInputs) -> DuelingStreams:
        """Returns the wide component's terms of `inputs`, with the deep component added to the advantages."""
        request_inputs = jnp.append(inputs.request_features, inputs.liked_profile_vector)
        hidden = jax.nn.relu(self.request_layer(request_inputs) + self.action_layer(inputs.candidate_inputs))
        request_term, candidate_terms = self.wide(inputs)
        return DuelingStreams(request_term, candidate_terms + self.deep(hidden))
