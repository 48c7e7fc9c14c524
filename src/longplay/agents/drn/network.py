"""DRN's dueling network (section 4.3)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from longplay.agents.drn.network_types import RESPONSE_OUTCOME_COUNT, DuelingStreams, RankerInputs, RankerInputSizes
from longplay.nets.layers import MLP, Dense

DRN_HIDDEN_SIZE = 64


class DuelingNetwork(eqx.Module):
    """The dueling network Q(s, a) = V(s) + A(s, a) (DRN, section 4.3).

    The value function V reads the state: the user and context features. The advantage function A also reads the action:
    the item and user-item features. `rankers.double_dqn` adds the two streams, and subtracts the mean of
    A after a warm start.
    """

    state_layer: Dense
    value_stream: MLP | None
    state_to_action: Dense
    action_layer: Dense
    advantage_stream: MLP
    query_projection: Dense  # not in the paper: A includes a dot product, which an MLP learns slowly

    @classmethod
    def initialize(
        cls, rng: np.random.Generator, input_sizes: RankerInputSizes, dueling: bool = True
    ) -> DuelingNetwork:
        """Returns a network for `input_sizes` with weights from `rng`. It has a value stream only if `dueling`."""
        embedding_size = input_sizes.embedding_size
        hidden_sizes = (DRN_HIDDEN_SIZE, DRN_HIDDEN_SIZE // 2)
        return cls(
            state_layer=Dense.initialize(rng, input_sizes.request_size + embedding_size, DRN_HIDDEN_SIZE),
            value_stream=MLP.initialize(rng, (*hidden_sizes, 1)) if dueling else None,
            state_to_action=Dense.initialize(rng, DRN_HIDDEN_SIZE, DRN_HIDDEN_SIZE),
            action_layer=Dense.initialize(rng, input_sizes.action_size + embedding_size, DRN_HIDDEN_SIZE),
            advantage_stream=MLP.initialize(rng, (*hidden_sizes, RESPONSE_OUTCOME_COUNT)),
            query_projection=Dense.initialize(rng, DRN_HIDDEN_SIZE + embedding_size, embedding_size, gain=0.0),
        )

    def __call__(self, inputs: RankerInputs) -> DuelingStreams:
        """Returns V for the request of `inputs`, and A for each of its candidates."""
        state_inputs = jnp.append(inputs.request_features, inputs.liked_profile_vector)
        state_hidden = jax.nn.relu(self.state_layer(state_inputs))
        action_hidden = jax.nn.relu(self.state_to_action(state_hidden) + self.action_layer(inputs.candidate_inputs))

        base_query = inputs.liked_profile_vector
        query_inputs = jnp.append(state_hidden, inputs.liked_profile_vector)
        dot_products = inputs.item_vectors @ (base_query + self.query_projection(query_inputs))

        value = None
        if self.value_stream is not None:
            value = self.value_stream(state_hidden)[0]
        advantages = self.advantage_stream(action_hidden) + dot_products[:, None]
        return DuelingStreams(value, advantages)
