"""Sequence models: a GRU or self-attention over the user's latest events and the times between them."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float, Int, PRNGKeyArray

from longplay.arrays import Array
from longplay.nets.encoders import SelfAttentionEncoder, SequenceEncoder
from longplay.nets.layers import apply_dropout, apply_rms_norm
from longplay.scorers.base import ItemSelection, Scorer, select_item_rows
from longplay.state.types import Catalogue, State

SHORT_HISTORY_LENGTH = 32
INPUT_DROPOUT_RATE = 0.3
GAP_BUCKET_COUNT = 14


class EventSequences(NamedTuple):
    """Rows of events, oldest first."""

    item_embeddings: Float[Array, "rows length width"]
    liked: Float[Array, "rows length"]  # 1 for a like and 0 for a skip
    gap_buckets: Int[Array, "rows length"]  # from `compute_gap_buckets`
    segment_ids: Array  # a query depends only on the events of its segment


def compute_gap_buckets(gap_seconds: Array, has_previous_event: Array) -> Array:
    """Returns the bucket of each of `gap_seconds` since the previous event, or 0 where not `has_previous_event`.

    Bucket 1 is for simultaneous events. Each further bucket is four times as long, up to about 50 days.
    """
    xp = gap_seconds.__array_namespace__()
    exponents = xp.ceil(xp.log2(xp.round(gap_seconds.clip(0)) + 1) / 2)
    return (1 + exponents.clip(max=GAP_BUCKET_COUNT - 2).astype("int32")) * has_previous_event


class SequenceQueryEncoder(eqx.Module):
    """Encodes a sequence of items and responses into a query for the next item at each position.

    Attributes:
        response_embeddings: The gain on an item's embedding after a skip, the gain after a like, and a like's offset.
        encoder: The causal sequence network.
        output_gain: The gain of the final RMS normalisation.
        gap_embeddings: The embedding of each gap bucket, or None if times are not read.
    """

    response_embeddings: Float[Array, "3 width"]
    encoder: SequenceEncoder
    output_gain: Float[Array, " width"]
    gap_embeddings: Float[Array, "buckets width"] | None = None

    def _embed_events(self, events: EventSequences, key: PRNGKeyArray | None) -> Float[Array, "rows length width"]:
        skip_gain, like_gain, like_offset = self.response_embeddings
        liked = events.liked[..., None]
        gains = skip_gain + liked * (like_gain - skip_gain)
        inputs = apply_rms_norm(events.item_embeddings) * gains + liked * like_offset
        inputs = apply_dropout(inputs, INPUT_DROPOUT_RATE, key)
        if self.gap_embeddings is None:
            return inputs
        return inputs + self.gap_embeddings[events.gap_buckets]

    def __call__(self, events: EventSequences, key: PRNGKeyArray) -> Float[Array, "rows length width"]:
        """Returns the query after each of `events`, with dropout from `key`."""
        input_key, encoder_key = jax.random.split(key)
        hidden_states = self.encoder(self._embed_events(events, input_key), events.segment_ids, encoder_key)
        return apply_rms_norm(hidden_states) * self.output_gain

    def compute_last_query(self, events: EventSequences) -> Float[Array, "rows width"]:
        """Returns the query after the last of each row's `events`, without dropout."""
        inputs = self._embed_events(events, None)
        if isinstance(self.encoder, SelfAttentionEncoder):
            hidden_states = self.encoder.encode_suffix(inputs, events.segment_ids, inputs.shape[1] - 1)
        else:
            hidden_states = self.encoder(inputs, events.segment_ids)
        return apply_rms_norm(hidden_states[:, -1]) * self.output_gain


class SequenceScorer(Scorer):
    """Scores an item by its bias plus the dot product of its embedding with the query of the user's latest events."""

    item_embeddings: Float[Array, "items width"]
    item_biases: Float[Array, " items"]
    query_encoder: SequenceQueryEncoder
    is_likes_only: bool = eqx.field(static=True, default=False)  # it was trained without skips, so it ignores them
    history_length: int = eqx.field(static=True, default=SHORT_HISTORY_LENGTH)

    def _select_history(self, state: State) -> EventSequences:
        """Returns the latest `history_length` events of `state` that the model reads, as one row."""
        is_read = (state.liked > 0) & (state.items > 0) if self.is_likes_only else state.steps >= 0
        # One more event than is encoded gives the oldest one its gap.
        padded_length = self.history_length + 1
        ranks = jnp.where(is_read, jnp.cumsum(is_read) - 1, padded_length)
        indices = jnp.full(padded_length, -1).at[ranks].set(jnp.arange(len(ranks)), mode="drop")[None, ::-1]
        is_valid = indices >= 0
        ages = state.ages[indices]
        liked = is_valid if self.is_likes_only else state.liked[indices] * is_valid
        return EventSequences(
            item_embeddings=self.item_embeddings[(state.items[indices] * is_valid)[:, 1:]],
            liked=1.0 * liked[:, 1:],
            gap_buckets=compute_gap_buckets(ages[:, :-1] - ages[:, 1:], is_valid[:, :-1]),
            segment_ids=is_valid[:, 1:],
        )

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        history = self._select_history(state)
        query = self.query_encoder.compute_last_query(history)[0] * history.segment_ids[0, -1]
        return select_item_rows(self.item_biases, items) + select_item_rows(self.item_embeddings, items) @ query
