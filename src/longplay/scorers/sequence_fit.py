"""Trains the sequence models.

With implicit feedback they predict the next item, by sampled softmax. With explicit feedback they predict a reward.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from longplay.arrays import Array, FeedbackType
from longplay.learning import likelihoods
from longplay.learning.optimizer import SparseEmbeddingSpec, TrainingSchedule, fit_by_gradient_descent
from longplay.nets.encoders import SEQUENCE_ENCODERS
from longplay.nets.layers import sample_normal_weights, to_device_float32
from longplay.scorers.base import FitContext, FitResult, TrainingData
from longplay.scorers.content import build_item_content_codes
from longplay.scorers.popularity import compute_popularity_scores
from longplay.scorers.sequence import (
    GAP_BUCKET_COUNT,
    SHORT_HISTORY_LENGTH,
    EventSequences,
    SequenceQueryEncoder,
    SequenceScorer,
    compute_gap_buckets,
)
from longplay.settings.algorithms import EmbeddingConfig

EVENTS_PER_BATCH = 1024
MIN_NEGATIVE_COUNT = 256
MAX_NEGATIVE_COUNT = 1024
ITEMS_PER_NEGATIVE = 8
LONG_HISTORY_STEP_COUNT = 2500
MAX_ITEM_ID_EMBEDDINGS = 200_000  # less frequent items have only the embeddings of their tags and features


class _SequenceNetwork(eqx.Module):
    """The trainable parameters."""

    id_embeddings: Float[Array, "id_rows width"]
    content_embeddings: Float[Array, "codes width"]  # of tags and feature values
    query_encoder: SequenceQueryEncoder


class _SequenceBatch(NamedTuple):
    """Training sequences. Each is a run of consecutive rows of the log, and can span several users."""

    users: Int[Array, "n length+1"]
    items: Int[Array, "n length+1"]
    rewards: Float[Array, "n length+1"]
    liked: Float[Array, "n length+1"]
    gap_buckets: Int[Array, "n length+1"]
    times: Float[Array, "n length+1"]  # in seconds relative to the log's last event


class _LazyWindows:
    """A field of `_SequenceBatch` that is sliced from a column of the log when a batch is drawn.

    The log is not an argument of a compiled function, so a refit on more events requires no recompilation.
    """

    def __init__(self, column: np.ndarray, start_rows: Int[np.ndarray, " n"], length: int) -> None:
        self.column = column
        self.start_rows = start_rows
        self.length = length

    def __len__(self) -> int:
        return len(self.start_rows)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        rows = self.start_rows[indices, None] + np.arange(self.length)
        return self.column.take(rows, mode="wrap")


class _Constants(NamedTuple):
    """The data that is not trained."""

    availability_periods: Float[Array, "items 2"]  # the start and the end, in the units of `_SequenceBatch.times`
    id_rows: Int[Array, " items"]  # each item's row of `_SequenceNetwork.id_embeddings`, or 0 if it has none
    content_codes: Int[Array, "items codes"]
    base_embeddings: Float[Array, "items width"]  # the previous fit's, or zeros; the network learns a residual
    biases: Float[Array, " items"]
    sampling_cdf: Float[Array, " items"]  # the cumulative probabilities of negative sampling
    log_sampling_probabilities: Float[Array, " items"]
    feedback_type: FeedbackType
    allows_repeats: bool
    history_length: int


def _embed_items(network: _SequenceNetwork, constants: _Constants, items: Array) -> Array:
    id_rows = constants.id_rows[items]
    codes = constants.content_codes[items]
    code_weights = (codes > 0) / jnp.sqrt(jnp.maximum((codes > 0).sum(-1, keepdims=True), 1))
    id_embeddings = network.id_embeddings[id_rows] * (id_rows > 0)[..., None]
    content_embeddings = (network.content_embeddings[codes] * code_weights[..., None]).sum(-2)
    residuals = id_embeddings + content_embeddings
    return constants.base_embeddings[items] + residuals


@eqx.filter_jit
def _build_scorer(network: _SequenceNetwork, constants: _Constants) -> SequenceScorer:
    return SequenceScorer(
        item_embeddings=_embed_items(network, constants, jnp.arange(len(constants.id_rows))),
        item_biases=constants.biases,
        query_encoder=network.query_encoder,
        is_likes_only=constants.feedback_type == "choice",
        history_length=constants.history_length,
    )


def _sample_negatives(constants: _Constants, key: PRNGKeyArray) -> tuple[Int[Array, " negatives"], PRNGKeyArray]:
    """Returns the negatives that a batch shares, of which explicit feedback has none, and a key for dropout."""
    dropout_key, sampling_key = jax.random.split(key)
    negative_count = 0
    if constants.feedback_type == "choice":
        negative_count = np.clip(len(constants.biases) // ITEMS_PER_NEGATIVE, MIN_NEGATIVE_COUNT, MAX_NEGATIVE_COUNT)
    quantiles = jax.random.uniform(sampling_key, (negative_count,))
    return jnp.searchsorted(constants.sampling_cdf, quantiles), dropout_key


def _get_embedding_tables(network: _SequenceNetwork) -> tuple[Array]:
    return (network.id_embeddings,)


def _get_embedding_rows(
    network: _SequenceNetwork, constants: _Constants, batch: _SequenceBatch, key: PRNGKeyArray
) -> tuple[Array]:
    negatives, _ = _sample_negatives(constants, key)
    return (constants.id_rows[jnp.append(batch.items, negatives)],)


_SPARSE_EMBEDDINGS = SparseEmbeddingSpec(_get_embedding_tables, _get_embedding_rows)


def _mark_valid_negatives(
    constants: _Constants, batch: _SequenceBatch, negatives: Array
) -> Bool[Array, "n length negatives"]:
    """Marks the `negatives` that the user could have chosen instead, after each event of `batch`."""
    times = batch.times[:, 1:, None]
    start_times, end_times = constants.availability_periods[negatives].T
    is_occurrence = batch.items[..., None] == negatives
    is_valid = ~is_occurrence[:, 1:] & (start_times <= times) & (times < end_times)
    if constants.allows_repeats:
        return is_valid
    users = batch.users[:, :-1]
    is_in_history = np.tri(constants.history_length, dtype=bool) & (users[:, :, None] == users[:, None])
    occurrence_counts = is_in_history.astype(jnp.float32) @ is_occurrence[:, :-1].astype(jnp.float32)
    return is_valid & (occurrence_counts == 0)


def _compute_loss(network: _SequenceNetwork, constants: _Constants, batch: _SequenceBatch, key: PRNGKeyArray) -> Array:
    """Returns the mean loss of predicting each event of `batch` from the same user's earlier events."""
    negatives, dropout_key = _sample_negatives(constants, key)
    embeddings = _embed_items(network, constants, batch.items)
    history = EventSequences(embeddings[:, :-1], batch.liked[:, :-1], batch.gap_buckets[:, :-1], batch.users[:, :-1])
    queries = network.query_encoder(history, dropout_key)
    target_scores = (queries * embeddings[:, 1:]).sum(-1) + constants.biases[batch.items[:, 1:]]
    if constants.feedback_type == "choice":
        # Sampled softmax with the logQ correction (Bengio and Senecal, 2008).
        negative_scores = queries.reshape(-1, queries.shape[-1]) @ _embed_items(network, constants, negatives).T
        corrected_biases = constants.biases[negatives] - constants.log_sampling_probabilities[negatives]
        negative_scores = negative_scores + (corrected_biases - np.log(len(negatives)))
        is_valid_negative = _mark_valid_negatives(constants, batch, negatives).reshape(negative_scores.shape)
        negative_scores = jnp.where(is_valid_negative, negative_scores, -1e9)
        log_negative_sums = jax.nn.logsumexp(negative_scores, -1).reshape(target_scores.shape)
        losses = jax.nn.softplus(log_negative_sums - target_scores)
    else:
        target_rewards = batch.rewards[:, 1:]
        losses = likelihoods.compute_negative_log_likelihood(constants.feedback_type, target_scores, target_rewards)
    is_same_user = batch.users[:, 1:] == batch.users[:, :-1]
    return jnp.mean(losses * is_same_user)


def _build_training_sequences(
    data: TrainingData, start_rows: Int[np.ndarray, " n"], history_length: int
) -> _SequenceBatch:
    events = data.events
    gap_buckets = compute_gap_buckets(np.diff(events.time, prepend=0), ~events.get_first_event_mask())
    columns = _SequenceBatch(
        users=events.user,
        items=events.item,
        rewards=data.scaled_rewards.astype(np.float32),
        liked=data.is_liked.astype(np.float32),
        gap_buckets=gap_buckets.astype(np.int8),
        times=(events.time - events.time.max()).astype(np.float32),
    )
    return _SequenceBatch(*(_LazyWindows(column, start_rows, history_length + 1) for column in columns))


def _build_constants(
    data: TrainingData, content_codes: np.ndarray, base_embeddings: Array, history_length: int
) -> _Constants:
    event_counts = np.bincount(data.events.item, minlength=data.catalogue.n_items)
    frequent_items = np.argsort(-event_counts[1:], kind="stable")[:MAX_ITEM_ID_EMBEDDINGS] + 1
    id_rows = np.zeros(len(event_counts), np.int32)
    id_rows[frequent_items] = np.arange(len(frequent_items)) + 1
    sampling_probabilities = np.sqrt(event_counts) / np.sqrt(event_counts).sum()
    return _Constants(
        availability_periods=to_device_float32(data.eligibility_rules.availability_periods - data.events.time.max()),
        id_rows=jax.device_put(id_rows),
        content_codes=jax.device_put(content_codes[:, content_codes.any(0)]),
        base_embeddings=base_embeddings,
        biases=to_device_float32(compute_popularity_scores(data)),
        sampling_cdf=to_device_float32(sampling_probabilities.cumsum() + 1e-7),
        log_sampling_probabilities=to_device_float32(np.log(sampling_probabilities + 1e-12)),
        feedback_type=data.feedback_type,
        allows_repeats=data.eligibility_rules.allows_repeats,
        history_length=history_length,
    )


def _initialize_query_encoder(
    encoder_name: str, data: TrainingData, width: int, history_length: int, rng: np.random.Generator
) -> SequenceQueryEncoder:
    return SequenceQueryEncoder(
        response_embeddings=to_device_float32(np.outer([-0.5, 1, 0], np.ones(width))),
        encoder=SEQUENCE_ENCODERS[encoder_name].initialize(rng, width, history_length),
        output_gain=to_device_float32(np.full(width, 1 if data.feedback_type == "choice" else 0.1)),
        gap_embeddings=to_device_float32(np.zeros((GAP_BUCKET_COUNT, width))) if data.has_timestamps else None,
    )


def _compute_first_fit_step_count(data: TrainingData, history_length: int) -> int:
    steps_per_epoch = data.events.row_count / EVENTS_PER_BATCH
    step_count = (10 if data.feedback_type == "choice" else 2) * steps_per_epoch
    if data.feedback_type == "choice" and history_length > SHORT_HISTORY_LENGTH:
        # Long histories take longer to learn from. A large log has enough steps without more epochs.
        step_count = np.clip(LONG_HISTORY_STEP_COUNT, step_count, 2.5 * step_count)
    max_steps = int(np.clip(steps_per_epoch, 6000, 20_000))
    return data.compute_step_count(step_count / data.events.row_count, max_steps=max_steps)


def _fit_sequence_model(
    encoder_name: str, history_length: int, data: TrainingData, fit_context: FitContext, config: EmbeddingConfig
) -> FitResult:
    """Trains a `SequenceScorer` on `history_length` events. A refit continues for a third of the steps."""
    rng = fit_context.rng
    is_implicit = data.feedback_type == "choice"
    item_count = data.catalogue.n_items
    width = config.width if is_implicit else config.width // 2
    start_rows = fit_context.sample_refit_rows(data.events.row_count)

    if fit_context.previous_result is None:
        query_encoder = _initialize_query_encoder(encoder_name, data, width, history_length, rng)
        base_embeddings = to_device_float32(np.zeros((item_count, width), np.float32))
        initial_scale = 0.02
        step_count = _compute_first_fit_step_count(data, history_length)
        learning_rate = 5e-3
    else:
        previous_scorer = fit_context.get_previous_scorer(SequenceScorer)
        query_encoder = previous_scorer.query_encoder
        history_length = previous_scorer.history_length
        base_embeddings = previous_scorer.item_embeddings
        initial_scale = 0.0
        first_fit_step_count = fit_context.previous_result.hyperparameters["steps"]
        step_count = first_fit_step_count * len(start_rows) // data.events.row_count // 3 + 1
        learning_rate = 2.5e-3
        if fit_context.is_new_event is not None:
            # Each sampled event is in the second half of its sequence, so that its history precedes it.
            start_rows = start_rows - rng.integers(history_length // 2, history_length, len(start_rows))

    content_codes, code_count = build_item_content_codes(data.catalogue)
    constants = _build_constants(data, content_codes, base_embeddings, history_length)
    id_row_count = min(item_count, MAX_ITEM_ID_EMBEDDINGS + 1)
    initial_network = _SequenceNetwork(
        id_embeddings=sample_normal_weights(rng, (id_row_count, width), initial_scale),
        content_embeddings=sample_normal_weights(rng, (code_count, width), initial_scale),
        query_encoder=query_encoder,
    )
    network, best_step_count = fit_by_gradient_descent(
        _compute_loss,
        initial_network,
        _build_training_sequences(data, start_rows, history_length),
        TrainingSchedule(step_count, EVENTS_PER_BATCH // history_length, learning_rate, weight_decay=0.1),
        rng,
        constants=constants,
        compute_validation_loss=fit_context.build_validation_loss(lambda network: _build_scorer(network, constants)),
        sparse_embeddings=_SPARSE_EMBEDDINGS,
        budget=fit_context.budget,
        label=f"Fitting {encoder_name}",
    )
    if fit_context.previous_result is None:
        first_fit_step_count = best_step_count
    return FitResult(_build_scorer(network, constants), {"steps": first_fit_step_count})


def fit_gru(data: TrainingData, fit_context: FitContext, config: EmbeddingConfig) -> FitResult:
    """Trains a GRU on `data`. Its width is `config.width`, or half of that with explicit feedback."""
    return _fit_sequence_model("gru", SHORT_HISTORY_LENGTH, data, fit_context, config)


def fit_attention(data: TrainingData, fit_context: FitContext, config: EmbeddingConfig) -> FitResult:
    """Trains self-attention on `data`. Its width is `config.width`, or half of that with explicit feedback."""
    return _fit_sequence_model("attention", data.catalogue.window_size, data, fit_context, config)
