"""IDQN's network (Fu, Liang and Li, 2020, figure 5). Its learner is in `rankers`, and its exploration in `online`."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from longplay.agents.drn.network_types import RESPONSE_OUTCOME_COUNT, DuelingStreams, RankerInputs, RankerInputSizes
from longplay.arrays import Array
from longplay.nets.encoders import LSTM
from longplay.nets.layers import MLP, Dense

IDQN_HIDDEN_SIZE = 32
CONVOLUTION_KERNEL_SIZE = 4
CONVOLUTION_CHANNELS = 8
RECEPTIVE_FIELD_SIZE = CONVOLUTION_KERNEL_SIZE**2  # the input features behind one output of the second convolution


class Tower(eqx.Module):
    """A two-layer LSTM that reads one history from its oldest event, and then each candidate as the next step."""

    request_projection: Dense
    event_projection: Dense
    candidate_projection: Dense
    layers: tuple[LSTM, LSTM]

    @classmethod
    def initialize(cls, rng: np.random.Generator, input_sizes: RankerInputSizes) -> Tower:
        """Returns a tower for `input_sizes` with weights from `rng`. Its hidden size is the embedding size."""
        hidden_size = input_sizes.embedding_size
        return cls(
            request_projection=Dense.initialize(rng, input_sizes.request_size, hidden_size, gain=0.5),
            event_projection=Dense.initialize(rng, hidden_size, hidden_size, gain=3.0),
            candidate_projection=Dense.initialize(rng, input_sizes.action_size + hidden_size, hidden_size),
            layers=(LSTM.initialize(rng, hidden_size, 0), LSTM.initialize(rng, hidden_size, 0)),
        )

    def __call__(
        self, inputs: RankerInputs, history: Float[Array, "events embedding"]
    ) -> tuple[Float[Array, " hidden"], Float[Array, "candidates hidden"]]:
        """Returns the top layer's hidden state after `history`, and after each candidate of `inputs`.

        `history` has the latest event first, and is padded with zeros.
        """
        request_vector = self.request_projection(inputs.request_features)
        chronological_history = history[::-1]
        event_vectors = self.event_projection(chronological_history) + request_vector
        candidate_vectors = self.candidate_projection(inputs.candidate_inputs) + request_vector
        # A rare item has a zero embedding too, so only the leading zeros count as padding.
        is_event = jnp.cumsum((chronological_history != 0).any(1)) > 0
        for layer in self.layers:
            hidden_states, last_cells = layer.encode_sequence(event_vectors[None], is_event[None])
            event_vectors = hidden_states[0]
            last_cell = last_cells[0]
            candidate_vectors, _ = layer.apply_step(event_vectors[-1], last_cell, layer.input_layer(candidate_vectors))
        return event_vectors[-1], candidate_vectors


class StateStream(eqx.Module):
    """The value stream: two convolutions along the user and context features, and then two dense layers."""

    convolutions: tuple[Dense, Dense]  # the stride equals the kernel size, so each is a dense layer after a reshape
    dense_layers: MLP

    @classmethod
    def initialize(cls, rng: np.random.Generator, input_size: int) -> StateStream:
        """Returns a stream for `input_size` request features, with weights from `rng`."""
        convolutions = (
            Dense.initialize(rng, CONVOLUTION_KERNEL_SIZE, CONVOLUTION_CHANNELS, gain=1.4),
            Dense.initialize(rng, CONVOLUTION_KERNEL_SIZE * CONVOLUTION_CHANNELS, CONVOLUTION_CHANNELS, gain=1.4),
        )
        flattened_size = math.ceil(input_size / RECEPTIVE_FIELD_SIZE) * CONVOLUTION_CHANNELS
        return cls(convolutions, MLP.initialize(rng, (flattened_size, IDQN_HIDDEN_SIZE, 1)))

    def __call__(self, request_features: Float[Array, " features"]) -> Float[Array, ""]:
        """Returns the state value V(s) of `request_features`."""
        padding_size = -len(request_features) % RECEPTIVE_FIELD_SIZE
        activations = jnp.pad(request_features, (0, padding_size))
        for convolution in self.convolutions:
            patches = activations.reshape(-1, len(convolution.weight))
            activations = jax.nn.relu(convolution(patches))
        return self.dense_layers(activations.ravel())[0]


class IDQNNetwork(eqx.Module):
    """A dueling network whose advantage stream reads one LSTM tower for likes and one for skips."""

    positive_tower: Tower
    skip_tower: Tower | None
    advantage_stream: MLP
    query_projection: Dense  # not in the paper: A includes a dot product, as in `DuelingNetwork`
    value_stream: StateStream | None
    is_time_ordered: bool = eqx.field(static=True)

    @classmethod
    def initialize(
        cls, rng: np.random.Generator, input_sizes: RankerInputSizes, dueling: bool = True, time_order: bool = True
    ) -> IDQNNetwork:
        """Returns an untrained network.

        Args:
            rng: The source of the initial weights.
            input_sizes: The sizes of the inputs. There is a skip tower only if `input_sizes.has_skip_features`.
            dueling: Whether the network has a value stream.
            time_order: Whether a tower reads its history in order. Otherwise it reads the history's mean.
        """
        tower_count = 2 if input_sizes.has_skip_features else 1
        tower_output_size = tower_count * input_sizes.embedding_size
        return cls(
            positive_tower=Tower.initialize(rng, input_sizes),
            skip_tower=Tower.initialize(rng, input_sizes) if input_sizes.has_skip_features else None,
            advantage_stream=MLP.initialize(rng, (tower_output_size, IDQN_HIDDEN_SIZE, RESPONSE_OUTCOME_COUNT)),
            query_projection=Dense.initialize(rng, tower_output_size, input_sizes.embedding_size, gain=0.0),
            value_stream=StateStream.initialize(rng, input_sizes.request_size) if dueling else None,
            is_time_ordered=time_order,
        )

    def _apply_tower(self, tower: Tower, inputs: RankerInputs, history: Array) -> tuple[Array, Array]:
        if not self.is_time_ordered:
            history = history.mean(0)[None]
        return tower(inputs, history)

    def __call__(self, inputs: RankerInputs) -> DuelingStreams:
        """Returns V for the request of `inputs`, and A for each of its candidates."""
        history_hidden, candidate_hidden = self._apply_tower(self.positive_tower, inputs, inputs.liked_vectors)
        if self.skip_tower is not None:
            skip_history_hidden, skip_candidate_hidden = self._apply_tower(
                self.skip_tower, inputs, inputs.skipped_vectors
            )
            history_hidden = jnp.concatenate([history_hidden, skip_history_hidden], -1)
            candidate_hidden = jnp.concatenate([candidate_hidden, skip_candidate_hidden], -1)

        query = inputs.liked_profile_vector + self.query_projection(history_hidden)
        dot_products = inputs.item_vectors @ query

        value = None
        if self.value_stream is not None:
            value = self.value_stream(inputs.request_features)
        advantages = self.advantage_stream(candidate_hidden) + dot_products[:, None]
        return DuelingStreams(value, advantages)
