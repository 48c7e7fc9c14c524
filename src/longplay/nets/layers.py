"""Basic network layers. Weights are sampled with NumPy, so that initialising a network compiles nothing."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from longplay.arrays import Array


def to_device_float32(values: ArrayLike) -> Array:
    """Returns `values` as a float32 JAX array. NumPy converts them, so that no conversion is compiled."""
    return jax.device_put(np.asarray(values, np.float32))


def sample_normal_weights(rng: np.random.Generator, shape: tuple[int, ...], scale: float) -> Array:
    """Samples from `rng` a normal array of `shape`, with mean 0 and standard deviation `scale`."""
    return to_device_float32(rng.standard_normal(shape, np.float32) * scale)


class Dense(eqx.Module):
    """A fully connected layer without an activation."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    @classmethod
    def initialize(cls, rng: np.random.Generator, input_size: int, output_size: int, gain: float = 1.0) -> Dense:
        """Returns a layer of `output_size` units, with weights from `rng` of scale `gain / sqrt(input_size)`."""
        weight = sample_normal_weights(rng, (input_size, output_size), gain / max(input_size, 1) ** 0.5)
        bias = sample_normal_weights(rng, (output_size,), 0)
        return cls(weight, bias)

    def __call__(self, inputs: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        """Applies the layer to the last axis of `inputs`."""
        return inputs @ self.weight + self.bias


class MLP(eqx.Module):
    """A multilayer perceptron with ReLU activations and a linear output."""

    layers: tuple[Dense, ...]

    @classmethod
    def initialize(cls, rng: np.random.Generator, sizes: tuple[int, ...], last_gain: float = 0.0) -> MLP:
        """Returns an untrained network.

        Args:
            rng: The source of the initial weights.
            sizes: The input size, each hidden size, and the output size.
            last_gain: The output layer's gain. With 0 the initial output is zero, which suits a residual correction
                to a simpler model.
        """
        *hidden_shapes, output_shape = itertools.pairwise(sizes)
        hidden_layers = [Dense.initialize(rng, *shape) for shape in hidden_shapes]
        output_layer = Dense.initialize(rng, *output_shape, gain=last_gain)
        return cls((*hidden_layers, output_layer))

    def __call__(self, inputs: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        """Applies the network to the last axis of `inputs`."""
        hidden = inputs
        for layer in self.layers[:-1]:
            hidden = jax.nn.relu(layer(hidden))
        return self.layers[-1](hidden)


class Standardiser(eqx.Module):
    """Clips inputs to the range of the training rows, and standardises them with those rows' statistics."""

    mean: Float[Array, " inputs"]
    scale: Float[Array, " inputs"]  # the inverse of the standard deviation
    minimum: Float[Array, " inputs"]
    maximum: Float[Array, " inputs"]

    @classmethod
    def from_rows(cls, rows: Float[np.ndarray, "rows inputs"]) -> Standardiser:
        """Computes the statistics of each column of `rows`."""
        # The lower bound avoids amplifying an input that is nearly constant, and therefore mainly noise.
        standard_deviation = np.maximum(rows.std(0, dtype=np.float64), 0.1)
        return cls(
            mean=to_device_float32(rows.mean(0, dtype=np.float64)),
            scale=to_device_float32(1 / standard_deviation),
            minimum=to_device_float32(rows.min(0)),
            maximum=to_device_float32(rows.max(0)),
        )

    def __call__(self, inputs: Float[Array, "... inputs"]) -> Float[Array, "... inputs"]:
        """Clips and standardises the last axis of `inputs`."""
        return (inputs.clip(self.minimum, self.maximum) - self.mean) * self.scale

    def transform_on_host(self, rows: np.ndarray) -> np.ndarray:
        """Clips and standardises `rows` with NumPy, outside compiled code."""
        return jax.device_get(self)(rows)


def apply_rms_norm(inputs: Float[Array, "... width"]) -> Float[Array, "... width"]:
    """Divides `inputs` by their root mean square along the last axis (RMSNorm, without a learned gain)."""
    mean_square = jnp.mean(inputs * inputs, axis=-1, keepdims=True)
    return inputs * jax.lax.rsqrt(mean_square + 1e-6)


def apply_dropout(inputs: Float[Array, "... width"], rate: float, key: PRNGKeyArray | None) -> Array:
    """Zeroes each element of `inputs` with probability `rate` and rescales the rest. Does nothing if `key` is None.

    It samples one byte for each element, a quarter of the usual cost, so the width must be a multiple of 4.
    """
    if key is None:
        return inputs
    random_words = jax.random.bits(key, (*inputs.shape[:-1], inputs.shape[-1] // 4))
    random_bytes = jax.lax.bitcast_convert_type(random_words, jnp.uint8).reshape(inputs.shape)
    keep_mask = random_bytes >= round(256 * rate)
    return jnp.where(keep_mask, inputs / (1 - rate), 0)


def stack_networks[T](members: list[T]) -> T:
    """Stacks `members`, which have equal shapes, into one network whose arrays have a leading member axis."""
    return jax.tree.map(lambda *leaves: jax.device_put(np.stack(leaves)), *members)
