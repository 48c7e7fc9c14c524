"""Converts a state and its candidates to a network's inputs: DRN's features, two histories, and embeddings."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Float, Int

from longplay.agents.drn.activeness import compute_activeness
from longplay.agents.drn.features import (
    WindowMasks,
    build_window_masks,
    compute_drn_context_features,
    compute_item_freshness,
    compute_user_click_features,
    compute_user_item_features,
    get_pre_request_mask,
)
from longplay.agents.drn.network_types import RankerInputs, RankerInputSizes
from longplay.arrays import Array
from longplay.nets.layers import Standardiser
from longplay.state.features import compute_topic_affinity, compute_user_features, get_latest_items, get_response_signs
from longplay.state.transition import split_conditions
from longplay.state.types import Catalogue, State

RECENT_RESPONSE_COUNT = 4  # the latest responses whose signs are request features


class RequestFeatures(NamedTuple):
    """The features of one request. Each history has the latest item first, and is padded with item 0."""

    features: Float[Array, " features"]
    user: Int[Array, ""]
    liked_items: Int[Array, " history"]
    skipped_items: Int[Array, " history"]
    activeness: Float[Array, ""]


class CandidateFeatures(NamedTuple):
    """The candidates of one request, with their user-item features followed by their counter features."""

    items: Int[Array, " candidates"]
    features: Float[Array, "candidates features"]


class FeatureExtractor(eqx.Module):
    """Computes features from a user's state.

    Attributes:
        item_release_minutes: The minute since 1970 at which each item became available, or was first shown.
        history_length: The number of liked items, and of skipped items, in a request's histories.
        has_timestamps: Whether the windows are durations. Otherwise they are event counts.
        has_explicit_feedback: Whether the log has the response to each shown item, and not only positives.
        has_skip_features: Whether the features include the user's skips.
        is_time_ordered: Whether the features include the order of the latest responses.
        has_lifetime_features: Whether the features include the state's counters. On a page they must not, because
            those counters include the earlier slots of the same request.
    """

    item_release_minutes: Int[Array, " items"]
    history_length: int
    has_timestamps: bool
    has_explicit_feedback: bool
    has_skip_features: bool
    is_time_ordered: bool
    has_lifetime_features: bool

    def _build_window_masks(self, state: State) -> WindowMasks:
        return build_window_masks(state, has_timestamps=self.has_timestamps, include_skips=self.has_skip_features)

    def _compute_lifetime_features(self, state: State) -> list[Array]:
        if not self.has_skip_features:
            like_count = state.condition_counts[1, 0]
            idle_minutes = state.ages[0] / 60
            return [jnp.log1p(jnp.stack([like_count, state.visit_count, idle_minutes]))]
        response_count = RECENT_RESPONSE_COUNT if self.is_time_ordered else 0
        return [
            compute_user_features(state),
            get_response_signs(state, response_count),
            jnp.log1p(state.ages[:1] / 60),
        ]

    def extract_request_features(self, catalogue: Catalogue, state: State, context: Array) -> RequestFeatures:
        """Returns the user features of `state`, the features of `context`, and the user's two histories."""
        activeness = compute_activeness(state)
        feature_groups = [
            compute_user_click_features(catalogue, state, self._build_window_masks(state)),
            compute_drn_context_features(catalogue, state, context),
            jnp.stack([activeness, jnp.log1p(state.step)]),
        ]
        if self.has_lifetime_features:
            feature_groups.extend(self._compute_lifetime_features(state))

        is_before_request = get_pre_request_mask(state)
        skip_history_length = self.history_length if self.has_skip_features else 0
        return RequestFeatures(
            features=jnp.concatenate(feature_groups),
            user=state.user,
            liked_items=get_latest_items(state, is_before_request & (state.liked > 0.5), self.history_length),
            skipped_items=get_latest_items(state, is_before_request & (state.liked <= 0.5), skip_history_length),
            activeness=activeness,
        )

    def _compute_topic_preferences(self, catalogue: Catalogue, state: State) -> Float[Array, "features topics"]:
        if self.has_skip_features:
            return compute_topic_affinity(catalogue, state)[:3]
        topic_counts = split_conditions(catalogue, state.condition_counts)[-1]
        topic_like_counts = topic_counts[1:2]
        like_count = state.condition_counts[1, 0]
        return topic_like_counts / (like_count + 4)

    def extract_pair_features(
        self, catalogue: Catalogue, state: State, items: Int[Array, " candidates"]
    ) -> Float[Array, "candidates features"]:
        """Returns `CandidateFeatures.features` of `items` for the user in `state`, without the counter features."""
        feature_groups = [
            compute_item_freshness(state, self.item_release_minutes[items]),
            compute_user_item_features(catalogue, state, self._build_window_masks(state), items),
        ]
        has_topics = catalogue.topics.shape[1] > 0
        if self.has_lifetime_features and has_topics:
            feature_groups.append(catalogue.topics[items] @ self._compute_topic_preferences(catalogue, state).T)
        return jnp.column_stack(feature_groups)


def _pool_embeddings(embeddings: Float[Array, "codes embedding"], codes: Int[Array, "... fields"]) -> Array:
    """Returns the sum of the `embeddings` of the non-zero `codes`, divided by the square root of their number."""
    has_code = codes > 0
    weights = has_code / jnp.sqrt(has_code.sum(-1, keepdims=True).clip(1))
    return (embeddings[codes] * weights[..., None]).sum(-2)


class InputEncoder(eqx.Module):
    """Standardises features, and looks up the embeddings of items and users.

    A code is the embedding row of a tag, a feature value or an id. Code 0 means none, or one too rare to learn.
    """

    item_codes: Int[Array, "items codes"]
    user_codes: Int[Array, "users codes"]
    request_scaler: Standardiser
    action_scaler: Standardiser

    @property
    def _has_user_codes(self) -> bool:
        return self.user_codes.shape[1] > 0

    def __call__(
        self, embeddings: Float[Array, "codes embedding"], request: RequestFeatures, candidates: CandidateFeatures
    ) -> RankerInputs:
        """Returns the inputs for `request` and its `candidates`, with vectors from the table `embeddings`."""
        # One lookup serves all three groups of items, so that backpropagation scatters one gradient.
        all_items = jnp.concatenate([request.liked_items, request.skipped_items, candidates.items])
        all_vectors = _pool_embeddings(embeddings, self.item_codes[all_items])
        liked_end = len(request.liked_items)
        skipped_end = liked_end + len(request.skipped_items)
        liked_vectors, skipped_vectors, item_vectors = jnp.split(all_vectors, [liked_end, skipped_end])

        request_features = self.request_scaler(request.features.astype(jnp.float32))
        if self._has_user_codes:
            user_vector = _pool_embeddings(embeddings, self.user_codes[request.user])
            request_features = jnp.append(request_features, user_vector)
        action_features = self.action_scaler(candidates.features.astype(jnp.float32))
        return RankerInputs(request_features, liked_vectors, skipped_vectors, action_features, item_vectors)

    def get_input_sizes(self, embedding_size: int, has_skip_features: bool) -> RankerInputSizes:
        """Returns the sizes of this encoder's outputs, together with `embedding_size` and `has_skip_features`."""
        request_size = len(self.request_scaler.mean)
        if self._has_user_codes:
            request_size += embedding_size
        action_size = len(self.action_scaler.mean)
        return RankerInputSizes(request_size, action_size, embedding_size, has_skip_features)
