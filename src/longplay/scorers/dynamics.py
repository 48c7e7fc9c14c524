"""The dynamics scorer: an ensemble of networks on features of what a user was shown, and when."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from longplay.arrays import Array
from longplay.learning.likelihoods import LikelihoodFamily, apply_inverse_link, apply_link
from longplay.nets.layers import MLP, Dense, Standardiser
from longplay.scorers.base import ItemSelection
from longplay.scorers.history_features import SKIP_FEATURE_COUNT
from longplay.scorers.response_model import ResponseModel, take_half
from longplay.state.types import Catalogue, State

DYNAMICS_MEMBER = "dynamics"


class ResponseInputs(NamedTuple):
    """The standardised features of requests and their items, and the unstandardised counts of skips."""

    request: Float[Array, "#n request"]
    pair: Float[Array, "n pair"]
    skip_counts: Float[Array, "n skips"]


class ResponseNetwork(eqx.Module):
    """Predicts the reward of an item that the user examines, and the probability of examining each position.

    A skip can only lower the prediction for the same item and for close embeddings. An old recommender repeats what it
    knows to suit a user, so an unconstrained model learns that repeats help, and then repeats a rejected list forever.
    """

    request_layer: Dense
    pair_layer: Dense
    output_network: MLP
    linear_layer: Dense
    skip_weight_layer: Dense
    examination_logits: Float[Array, " positions"]

    def __call__(self, inputs: ResponseInputs) -> Float[Array, " n"]:
        """Returns the linear predictor of each examined item of `inputs`."""
        hidden = jax.nn.relu(self.request_layer(inputs.request) + self.pair_layer(inputs.pair))
        skip_penalties = (jax.nn.softplus(self.skip_weight_layer(hidden)) * inputs.skip_counts).sum(-1)
        return (self.output_network(hidden) + self.linear_layer(inputs.pair))[..., 0] - skip_penalties


def apply_examination(family: LikelihoodFamily, predictors: Array, examination_logits: Array) -> Array:
    """Returns the linear predictors of the position-based click model, from those of an examined item."""
    return apply_link(family, apply_inverse_link(family, predictors) * jax.nn.sigmoid(examination_logits))


class DynamicsScorer(ResponseModel):
    """Two networks for each half of the users. For a whole catalogue it returns a linear approximation.

    Attributes:
        request_standardiser: Standardises `features.compute_request_features`.
        pair_standardiser: Standardises `features.compute_pair_features`.
        networks: The members, stacked on two leading axes [halves, members of a half].
        approximation_weights: The coefficients of `features.compute_retrieval_features`, and the intercept.
    """

    request_standardiser: Standardiser
    pair_standardiser: Standardiser
    networks: ResponseNetwork
    approximation_weights: Float[Array, " retrieval+1"]

    def select_half(self, half: int) -> DynamicsScorer:
        return dataclasses.replace(self, networks=take_half(self.networks, half))

    def build_inputs(self, request_features: Array, pair_features: Array) -> ResponseInputs:
        """Converts `request_features` and `pair_features`, of any precision, to the inputs of a member."""
        pair_features = pair_features.astype(jnp.float32)
        return ResponseInputs(
            request=self.request_standardiser(request_features.astype(jnp.float32)),
            pair=self.pair_standardiser(pair_features[:, SKIP_FEATURE_COUNT:]),
            skip_counts=pair_features[:, :SKIP_FEATURE_COUNT],
        )

    def predict_members(self, catalogue: Catalogue, state: State, context: Array, items: Array) -> Array:
        request_features = self.features.compute_request_features(catalogue, state, context)
        inputs = self.build_inputs(request_features, self.features.compute_pair_features(catalogue, state, items))
        predictors = jax.vmap(jax.vmap(lambda network: network(inputs)))(self.networks)
        return predictors.reshape(-1, len(items))

    def _get_examination_logits(self) -> Float[Array, " positions"]:
        """Returns the logit of examining each position of a page, counted from 1."""
        return self.networks.examination_logits.mean((0, 1))

    def compute_examination(self, slot_count: int) -> Array:
        if not self.features.is_page:
            return super().compute_examination(slot_count)
        logits = self._get_examination_logits()
        return jax.nn.sigmoid(logits[np.minimum(np.arange(1, slot_count + 1), len(logits) - 1)])

    def approximate_scores(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        features = self.features.compute_retrieval_features(catalogue, state, items)
        return features @ self.approximation_weights[:-1] + self.approximation_weights[-1]

    def score_page(self, catalogue: Catalogue, state: State, contexts: Array, items: Array) -> Array:
        predictors = super().score_page(catalogue, state, contexts, items)
        if not self.features.is_page:
            return predictors
        return apply_examination(self.family, predictors, self._get_examination_logits()[contexts[:, -1]])
