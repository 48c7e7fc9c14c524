"""Content-based filtering on tags, features and text. It can score an item that has no events."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.arrays import Array
from longplay.nets.layers import to_device_float32
from longplay.scorers.base import (
    FitContext,
    FitResult,
    ItemSelection,
    Scorer,
    TrainingData,
    compute_recency_weights,
    select_item_rows,
)
from longplay.scorers.hyperparameter_search import search_hyperparameters
from longplay.settings.algorithms import ScorerConfig
from longplay.state.types import Catalogue, State


class ContentScorer(Scorer):
    """Sums an item's cosine similarities to the user's likes: in tags and features, in words, and in text embeddings.

    Attributes:
        codes: Each item's tags, feature values and words, numbered in one range and padded with 0.
        weights: The normalised inverse document frequency of each of `codes`, which is highest for rare codes.
        empty_profile: A zero for each distinct code.
        recency_decay: The factor by which each later like reduces a like's weight.
        text_embeddings: The embedding of each item's text, if there is any.
    """

    codes: Int[Array, "items codes"]
    weights: Float[Array, "items codes"]
    empty_profile: Float[Array, " values"]
    recency_decay: Float[Array, ""]
    text_embeddings: Float[Array, "items width"] | None = None

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        like_weights = compute_recency_weights(state, self.recency_decay)
        like_weights = like_weights / jnp.maximum(like_weights.sum(), 1)
        history_codes = self.codes[state.items]
        history_weights = self.weights[state.items] * like_weights[:, None]
        user_profile = self.empty_profile.at[history_codes].add(history_weights)
        profile_weights = user_profile[select_item_rows(self.codes, items)]
        scores = (profile_weights * select_item_rows(self.weights, items)).sum(1)
        if self.text_embeddings is None:
            return scores
        item_embeddings = select_item_rows(self.text_embeddings, items)
        user_embedding = like_weights @ self.text_embeddings[state.items]
        return scores + item_embeddings @ user_embedding


def build_item_content_codes(catalogue: Catalogue) -> tuple[Int[np.ndarray, "items codes"], int]:
    """Returns the tags and feature values of the items of `catalogue`, numbered in one range, and that range's size."""
    cardinalities = np.array([catalogue.n_tags, *(field.cardinality for field in catalogue.item_fields)])
    field_offsets = np.cumsum(cardinalities)[:-1]
    feature_codes = np.asarray(catalogue.item_codes)
    offset_feature_codes = np.where(feature_codes > 0, feature_codes + field_offsets, 0)
    codes = np.column_stack([catalogue.tags, offset_feature_codes])
    return codes.astype(np.int32), int(cardinalities.sum())


def has_content(data: TrainingData) -> bool:
    """Returns whether the items of `data` have tags, features or text."""
    return data.catalogue.n_tags > 1 or bool(data.catalogue.item_fields) or data.item_text is not None


def _compute_idf_weights(codes: Int[np.ndarray, "items codes"]) -> Float[np.ndarray, "items codes"]:
    """Returns the inverse document frequency of each of `codes`, with each row scaled to unit length."""
    document_frequencies = np.bincount(codes.ravel(), minlength=1).clip(1)
    weights = np.log1p(len(codes) / document_frequencies)[codes] * (codes > 0)
    return weights / np.linalg.norm(weights, axis=1, keepdims=True).clip(1e-6)


def build_content_scorer(data: TrainingData, recency_decay: float = 0.85) -> ContentScorer:
    """Returns a scorer with `recency_decay` for the items of `data`. It reads no events."""
    codes, code_count = build_item_content_codes(data.catalogue)
    weights = _compute_idf_weights(codes)
    text_embeddings = None
    if data.item_text is not None:
        word_codes = data.item_text.word_codes
        offset_word_codes = (word_codes + code_count) * (word_codes > 0)
        codes = np.column_stack([codes, offset_word_codes])
        weights = np.column_stack([weights, _compute_idf_weights(word_codes)])
        code_count = code_count + word_codes.max(initial=0) + 1
        if data.item_text.embeddings.size:
            text_embeddings = to_device_float32(data.item_text.embeddings)
    return ContentScorer(
        codes=jax.device_put(codes.astype(np.int32)),
        weights=to_device_float32(weights),
        empty_profile=to_device_float32(np.zeros(code_count)),
        recency_decay=to_device_float32(recency_decay),
        text_embeddings=text_embeddings,
    )


def fit_content(data: TrainingData, fit_context: FitContext, config: ScorerConfig) -> FitResult:
    """Builds a `ContentScorer` for `data`, and tunes its recency decay on the validation score of `fit_context`."""
    scorer = build_content_scorer(data)

    def replace_decay(decay: float) -> ContentScorer:
        return dataclasses.replace(scorer, recency_decay=to_device_float32(decay))

    if fit_context.previous_result is not None:
        previous_scorer = fit_context.get_previous_scorer(ContentScorer)
        return FitResult(replace_decay(float(previous_scorer.recency_decay)))
    best_values = search_hyperparameters(fit_context, replace_decay, decay=(0.85, 0.6, 0.98))
    return FitResult(replace_decay(**best_values))
