"""DeepFM (Guo et al., 2017), predicting a mean and a log-variance as in DORL (Gao et al., 2023)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.arrays import Array
from longplay.nets.layers import MLP, sample_normal_weights, to_device_float32

DEEPFM_EMBEDDING_WIDTH = 8
DEEPFM_HIDDEN_SIZES = (128, 128)
LOG_VARIANCE_BOUNDS = (-10.0, 0.5)


def apply_soft_bounds(values: Array, minimum: float, maximum: float) -> Array:
    """Clips `values` smoothly between `minimum` and `maximum` with softplus, so that the gradient is never zero."""
    bounded_above = maximum - jax.nn.softplus(maximum - values)
    return minimum + jax.nn.softplus(bounded_above - minimum)


def compute_gaussian_loss(mean: Array, log_variance: Array, outcome: Array) -> Array:
    """Returns twice the Gaussian negative log-likelihood of `outcome` for `mean` and `log_variance`, less log(2 pi)."""
    return (mean - outcome) ** 2 * jnp.exp(-log_variance) + log_variance


class DeepFM(eqx.Module):
    """A factorisation machine and an MLP that share the embeddings of categorical codes."""

    embeddings: Float[Array, "codes 1+width"]  # each code's linear weight, then its factors; code 0 means none
    deep_network: MLP
    bias: Float[Array, " 2"]  # of the mean and of the log-variance

    @classmethod
    def initialize(
        cls, rng: np.random.Generator, code_count: int, field_count: int, mean: float, variance: float
    ) -> DeepFM:
        """Returns an untrained network.

        Args:
            rng: The source of the initial weights.
            code_count: The number of distinct codes, over all fields.
            field_count: The number of codes in an input row.
            mean: The initial predicted mean.
            variance: The initial predicted variance, before the soft bounds.
        """
        deep_network = MLP.initialize(rng, (field_count * DEEPFM_EMBEDDING_WIDTH, *DEEPFM_HIDDEN_SIZES, 2))
        bias = to_device_float32(np.array([mean, np.log(variance + 1e-4)]))
        embeddings = sample_normal_weights(rng, (code_count, 1 + DEEPFM_EMBEDDING_WIDTH), 0.02)
        return cls(embeddings, deep_network, bias)

    def embed_codes(self, codes: Int[Array, "n fields"]) -> Float[Array, "n fields 1+width"]:
        """Returns the embeddings of `codes`, with zeros for code 0."""
        return self.embeddings[codes] * (codes > 0)[..., None]

    def __call__(self, codes: Int[Array, "n fields"]) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """Returns the predicted mean and log-variance for each row of `codes`."""
        embeddings = self.embed_codes(codes)
        linear_terms = embeddings[..., 0]
        factors = embeddings[..., 1:]
        # The sum of the dot products of all pairs of fields, in linear time.
        pairwise_term = (factors.sum(1) ** 2 - (factors**2).sum(1)).sum(1) / 2
        deep_outputs = self.deep_network(factors.reshape(len(codes), -1)) + self.bias
        mean = deep_outputs[:, 0] + linear_terms.sum(1) + pairwise_term
        log_variance = apply_soft_bounds(deep_outputs[:, 1], *LOG_VARIANCE_BOUNDS)
        return mean, log_variance
