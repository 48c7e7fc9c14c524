"""The supervised loss with which a ranker's network learns the next response."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from longplay.agents.rankers.inputs import CandidateFeatures, InputEncoder, RequestFeatures
from longplay.agents.rankers.ranker import MASKED_LOGIT, RankerNetwork
from longplay.agents.rankers.training_rows import RankerRows
from longplay.arrays import Array, FeedbackType
from longplay.learning.likelihoods import compute_negative_log_likelihood
from longplay.state.replay import map_batches, take_rows

RANKER_BATCH_SIZES = (512,)


class ResponseExamples(NamedTuple):
    """Supervised examples. `reward` is the response to each example's first candidate."""

    request: RequestFeatures
    candidates: CandidateFeatures
    reward: Float[np.ndarray, " rows"]

    @classmethod
    def from_rows(cls, rows: RankerRows, feedback_type: FeedbackType) -> ResponseExamples:
        """Returns `rows` as examples. The other candidates are kept, as negatives, for an implicit `feedback_type`."""
        candidates = rows.candidates
        if feedback_type != "choice":
            candidates = take_rows(candidates, np.s_[:, :1])
        return cls(rows.request, candidates, rows.reward)


@eqx.filter_jit
def _compute_batch_linear_predictors(
    network: RankerNetwork, input_encoder: InputEncoder, requests: RequestFeatures, candidates: CandidateFeatures
) -> Float[Array, "rows candidates"]:
    return jax.vmap(network.compute_linear_predictor, (None, 0, 0))(input_encoder, requests, candidates)


def predict_linear_predictors(
    network: RankerNetwork, input_encoder: InputEncoder, requests: RequestFeatures, candidates: CandidateFeatures
) -> Float[np.ndarray, "rows candidates"]:
    """Returns the linear predictors of `network` for the `candidates` of any number of `requests`."""

    def predict_batch(row_indices: np.ndarray) -> Array:
        batch_requests = take_rows(requests, row_indices)
        batch_candidates = take_rows(candidates, row_indices)
        return _compute_batch_linear_predictors(network, input_encoder, batch_requests, batch_candidates)

    return map_batches(predict_batch, len(requests.user), RANKER_BATCH_SIZES)


@eqx.filter_jit
def _compute_example_losses(
    network: RankerNetwork, input_encoder: InputEncoder, feedback_type: FeedbackType, examples: ResponseExamples
) -> Float[Array, " rows"]:
    scores = _compute_batch_linear_predictors(network, input_encoder, examples.request, examples.candidates)
    if feedback_type != "choice":
        return compute_negative_log_likelihood(feedback_type, scores[:, 0], examples.reward)
    # This is the softmax cross-entropy of the chosen item. A sampled copy of that item is not a negative.
    items = examples.candidates.items
    negative_scores = jnp.where(items == items[:, :1], MASKED_LOGIT, scores)
    return jax.nn.softplus(jax.nn.logsumexp(negative_scores, 1) - scores[:, 0])


def compute_response_loss(
    network: RankerNetwork, constants: tuple[InputEncoder, FeedbackType], examples: ResponseExamples, key: PRNGKeyArray
) -> Float[Array, ""]:
    """Returns the mean negative log-likelihood of `network` on one batch of `examples`.

    This is an `optimizer.LossFunction`. `constants` has the input encoder and the feedback type, and `key` is unused.
    """
    input_encoder, feedback_type = constants
    return _compute_example_losses(network, input_encoder, feedback_type, examples).mean()


def evaluate_response_loss(
    network: RankerNetwork, input_encoder: InputEncoder, feedback_type: FeedbackType, examples: ResponseExamples
) -> float:
    """Returns the mean negative log-likelihood of `network` on any number of `examples` of `feedback_type`."""

    def compute_batch_losses(row_indices: np.ndarray) -> Array:
        return _compute_example_losses(network, input_encoder, feedback_type, take_rows(examples, row_indices))

    return map_batches(compute_batch_losses, len(examples.reward), RANKER_BATCH_SIZES).mean()
