"""LinUCB (Li et al., 2010), with one ridge regression for all items, so that it generalises to a new item.

The embeddings stay at their random initial values. An item's vector is therefore a random projection of its one-hot
tags, feature values and id.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Float

from longplay.agents.drn.network_types import RESPONSE_OUTCOME_COUNT, DuelingStreams, RankerInputs
from longplay.agents.rankers.baselines import LinearNetwork
from longplay.agents.rankers.inputs import CandidateFeatures, InputEncoder, RequestFeatures
from longplay.agents.rankers.ranker import RankerNetwork
from longplay.agents.rankers.supervised import RANKER_BATCH_SIZES, ResponseExamples
from longplay.arrays import Array, FeedbackType
from longplay.nets.layers import Dense, to_device_float32
from longplay.state.replay import iterate_padded_batches, take_rows

RIDGE_PENALTY_SCALE = 1000  # the ridge penalty for each unit of the setting `weight_decay`
MIN_RIDGE_PENALTY = 1e-3  # keeps the Gram matrix invertible; it is the intercept's only penalty


class ConfidenceWidth(eqx.Module):
    """LinUCB's confidence width sqrt(x' A^-1 x), over the features x that differ among a request's candidates."""

    covariance_cholesky: Float[Array, "features features"]

    def __call__(self, inputs: RankerInputs) -> DuelingStreams:
        """Returns the width of each candidate of `inputs`, as its advantage after either response."""
        widths = jnp.linalg.norm(inputs.candidate_inputs @ self.covariance_cholesky, axis=1)
        return DuelingStreams(None, widths[:, None] * jnp.ones(RESPONSE_OUTCOME_COUNT))


@eqx.filter_jit
def _build_design_matrices(
    embeddings: Array, input_encoder: InputEncoder, requests: RequestFeatures, candidates: CandidateFeatures
) -> Float[Array, "rows candidates features"]:
    """Returns each candidate's regressors: 1, the request's features, and the candidate's inputs."""

    def build_design_matrix(request: RequestFeatures, request_candidates: CandidateFeatures) -> Array:
        inputs = input_encoder(embeddings, request, request_candidates)
        shared_features = jnp.append(1, inputs.request_features)
        shared_columns = jnp.tile(shared_features, (len(request_candidates.items), 1))
        return jnp.column_stack([shared_columns, inputs.candidate_inputs])

    return jax.vmap(build_design_matrix)(requests, candidates)


def _create_linear_layer(coefficients: Float[np.ndarray, " features"]) -> Dense:
    return Dense(to_device_float32(coefficients[:, None]), to_device_float32(np.zeros(1)))


class RidgeRegression:
    """LinUCB's sufficient statistics A (`gram_matrix`) and b (`moment_vector`), which accept examples at any time.

    Args:
        embeddings: The fixed embedding table.
        input_encoder: Converts features to regressors.
        feedback_type: The type of the examples' rewards.
        weight_decay: The ridge penalty, in units of `RIDGE_PENALTY_SCALE`.
    """

    def __init__(
        self, embeddings: Array, input_encoder: InputEncoder, feedback_type: FeedbackType, weight_decay: float
    ) -> None:
        self.embeddings = embeddings
        self.input_encoder = input_encoder
        self.feedback_type = feedback_type
        input_sizes = input_encoder.get_input_sizes(embeddings.shape[1], has_skip_features=False)
        self.shared_feature_count = 1 + input_sizes.request_size  # the intercept and the request's features
        feature_count = self.shared_feature_count + input_sizes.action_size + input_sizes.embedding_size
        penalties = np.full(feature_count, RIDGE_PENALTY_SCALE * weight_decay + MIN_RIDGE_PENALTY)
        penalties[0] = MIN_RIDGE_PENALTY
        self.gram_matrix = np.diag(penalties)
        self.moment_vector = np.zeros(feature_count)

    def add_examples(self, examples: ResponseExamples) -> RidgeRegression:
        """Adds `examples` to A and b, and returns self. With implicit feedback, one negative counts as a skip."""
        candidates = take_rows(examples.candidates, np.s_[:, :2])
        for row_indices, valid_count in iterate_padded_batches(len(examples.reward), RANKER_BATCH_SIZES):
            batch_requests = take_rows(examples.request, row_indices)
            batch_candidates = take_rows(candidates, row_indices)
            padded_designs = _build_design_matrices(
                self.embeddings, self.input_encoder, batch_requests, batch_candidates
            )
            designs = np.asarray(padded_designs, float)[:valid_count]
            self.moment_vector += examples.reward[row_indices[:valid_count]] @ designs[:, 0]
            design_matrix = designs.reshape(-1, designs.shape[-1])
            self.gram_matrix += design_matrix.T @ design_matrix
        return self

    def solve_networks(self) -> tuple[RankerNetwork, RankerNetwork]:
        """Returns the network of the mean reward, whose coefficients are A^-1 b, and that of the confidence width."""
        covariance = scipy.linalg.inv(self.gram_matrix, check_finite=False)
        coefficients = covariance @ self.moment_vector
        if self.feedback_type == "binary":
            # A head expects a logit, so the probability p becomes 4p - 2, the tangent of the logit at p = 1/2.
            coefficients = 4 * coefficients
            coefficients[0] -= 2
        candidate_offset = self.shared_feature_count
        mean_body = LinearNetwork(
            request_layer=_create_linear_layer(coefficients[1:candidate_offset]),
            action_layer=_create_linear_layer(coefficients[candidate_offset:]),
        )
        mean_network = RankerNetwork(self.embeddings, mean_body, to_device_float32(coefficients[0]))

        covariance_cholesky = scipy.linalg.cholesky(covariance[candidate_offset:, candidate_offset:], lower=True)
        width_body = ConfidenceWidth(to_device_float32(covariance_cholesky))
        width_network = RankerNetwork(self.embeddings, width_body, to_device_float32(0.0))
        return mean_network, width_network
