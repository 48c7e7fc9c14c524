"""DORL's reward model: an ensemble of Gaussian DeepFMs over the user, the item, and their tags and features."""

from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from longplay.arrays import Array
from longplay.learning.optimizer import (
    GatheredEmbeddingTable,
    SparseEmbeddingSpec,
    TrainingSchedule,
    fit_by_gradient_descent,
)
from longplay.nets.deepfm import DeepFM, compute_gaussian_loss
from longplay.nets.layers import stack_networks, to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.runtime.cluster import map_tasks
from longplay.scorers.base import FitContext, FitResult, ItemSelection, Scorer, TrainingData, score_in_chunks
from longplay.settings.algorithms import DeepFMConfig
from longplay.state.features import compute_smoothed_logit
from longplay.state.replay import take_rows
from longplay.state.types import Catalogue, State

DEEPFM_MEMBER_COUNT = 5
MAX_DEEPFM_FIELDS = 4  # applies separately to tags, item features and user features
EMBEDDING_PRIOR_SCALE = 0.1  # an embedding's prior standard deviation, relative to that of the rewards
MAX_INVERSE_FREQUENCY_WEIGHT = 10.0


class DeepFMFeatureCodes(NamedTuple):
    """The embedding rows of each user's and item's id (column 0), tags and features. Code 0 means missing."""

    user_codes: Int[Array, "users user_fields"]
    item_codes: Int[Array, "items item_fields"]

    def get_pair_codes(self, users: Array, items: Array) -> Int[Array, "n fields"]:
        """Returns the network's input for each pair of `users` and `items`."""
        return jnp.column_stack([self.user_codes[users], self.item_codes[items]])


class DeepFMScorer(Scorer):
    """An ensemble of DeepFMs, each of which predicts the mean and the log variance of the scaled reward."""

    members: DeepFM  # stacked: the first axis of each array is the member
    codes: DeepFMFeatureCodes
    feedback_type: str = eqx.field(static=True)

    def predict_mean_and_variance(
        self, user: Array, items: Int[Array, " n"]
    ) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """Returns the members' mean prediction (DORL's R) and maximum variance (its U), for `user` and `items`."""

        def predict_chunk(chunk_items: Array) -> tuple[Array, Array]:
            codes = self.codes.get_pair_codes(jnp.full_like(chunk_items, user), chunk_items)
            means, log_variances = jax.lax.map(lambda member: member(codes), self.members)
            return means.mean(0), jnp.exp(log_variances.max(0))

        return score_in_chunks(predict_chunk, items)

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        if items is None:
            items = jnp.arange(catalogue.n_items)
        means, _ = self.predict_mean_and_variance(state.user, items)
        if self.feedback_type == "real":
            return means
        # A Gaussian mean can be outside [0, 1]. The second term preserves the order of the clipped items.
        return compute_smoothed_logit(means.clip(0.01, 0.99)) + means

    def delete_users(self, users: Int[np.ndarray, " n"]) -> DeepFMScorer:
        """Returns the scorer with the embeddings of `users` reset to that of code 0.

        They share one table with all other codes, so no `users` axis covers them.
        """
        embeddings = np.array(self.members.embeddings)
        user_id_codes = np.asarray(self.codes.user_codes)[users, 0]
        embeddings[:, user_id_codes] = embeddings[:, :1]
        return eqx.tree_at(lambda scorer: scorer.members.embeddings, self, jax.device_put(embeddings))


class DeepFMBatch(NamedTuple):
    """Training examples: user-item pairs, their scaled rewards, and their weights in the loss."""

    user: Int[np.ndarray, " n"]
    item: Int[np.ndarray, " n"]
    reward: Float[np.ndarray, " n"]
    weight: Float[np.ndarray, " n"]


# The feature codes, and the result of `_compute_ridge_penalties`.
DeepFMLossConstants = tuple[DeepFMFeatureCodes, tuple[Array, Array]]


def _get_feature_columns(feature_codes: Array) -> list[Int[np.ndarray, "rows 1"]]:
    return [column[:, None] for column in np.asarray(feature_codes).T[:MAX_DEEPFM_FIELDS]]


def _offset_codes(fields: list[Int[np.ndarray, "rows _"]], first_code: int) -> tuple[Int[Array, "rows columns"], int]:
    """Renumbers `fields` into consecutive ranges from `first_code`. Returns their columns and the next unused code."""
    next_code = first_code
    offset_fields = []
    for field_codes in fields:
        offset_fields.append(np.where(field_codes > 0, field_codes + next_code - 1, 0))
        next_code += int(field_codes.max())
    return jax.device_put(np.column_stack(offset_fields).astype(np.int32)), next_code


def build_deepfm_codes(catalogue: Catalogue) -> tuple[DeepFMFeatureCodes, int]:
    """Returns the feature codes of `catalogue`, and the number of embedding rows that they require."""
    user_fields = [np.arange(catalogue.n_users)[:, None], *_get_feature_columns(catalogue.user_codes)]
    item_fields = [np.arange(len(catalogue.item_codes))[:, None]]
    tags = np.asarray(catalogue.tags)[:, :MAX_DEEPFM_FIELDS]
    if tags.any():
        item_fields.append(tags)
    item_fields += _get_feature_columns(catalogue.item_codes)

    user_codes, first_item_code = _offset_codes(user_fields, 1)
    item_codes, code_count = _offset_codes(item_fields, first_item_code)
    return DeepFMFeatureCodes(user_codes, item_codes), code_count


def compute_deepfm_loss(
    network: DeepFM, constants: DeepFMLossConstants, batch: DeepFMBatch, key: PRNGKeyArray
) -> Array:
    """Returns the weighted Gaussian loss of `network` on `batch`, plus a ridge penalty on the embeddings.

    `constants` holds the feature codes and the penalty coefficients. `key` is unused.
    """
    codes, (dense_penalty, sparse_penalties) = constants
    means, log_variances = network(codes.get_pair_codes(batch.user, batch.item))
    losses = compute_gaussian_loss(means, log_variances, batch.reward)
    embeddings = network.embeddings
    if isinstance(embeddings, GatheredEmbeddingTable):
        penalties = sparse_penalties[embeddings.row_indices] @ embeddings.values**2
    else:
        penalties = dense_penalty * embeddings**2
    return jnp.mean(batch.weight * losses) + jnp.sum(penalties)


def _get_embedding_tables(network: DeepFM) -> tuple[Array]:
    return (network.embeddings,)


def _get_embedding_rows(
    network: DeepFM, constants: DeepFMLossConstants, batch: DeepFMBatch, key: PRNGKeyArray
) -> tuple[Array]:
    codes, _ = constants
    return (codes.get_pair_codes(batch.user, batch.item),)


_SPARSE_EMBEDDINGS = SparseEmbeddingSpec(_get_embedding_tables, _get_embedding_rows)


def _compute_ridge_penalties(
    codes: DeepFMFeatureCodes, code_count: int, rows: DeepFMBatch, batch_size: int
) -> tuple[Float[Array, ""], Float[Array, " codes"]]:
    """Returns the ridge coefficient for dense updates, and each code's coefficient for sparse updates.

    A sparse update penalises only the codes in its batch. Dividing by the probability that a batch has a code gives
    the same expected penalty.
    """
    row_count = len(rows.user)
    dense_penalty = 1 / (EMBEDDING_PRIOR_SCALE**2 * (rows.reward.var() + 1e-6) * row_count)
    occurrence_counts = np.zeros(code_count)
    for code_table, indices in ((codes.user_codes, rows.user), (codes.item_codes, rows.item)):
        index_counts = np.bincount(indices, minlength=len(code_table))
        np.add.at(occurrence_counts, np.asarray(code_table), index_counts[:, None])
    batch_probabilities = -np.expm1(-batch_size * occurrence_counts.clip(1) / row_count)
    return to_device_float32(dense_penalty), to_device_float32(dense_penalty / batch_probabilities)


def compute_inverse_frequencies(items: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Returns IPS weights: the inverse frequency of each of `items`, normalised to a mean of 1 and then capped."""
    weights = 1 / np.bincount(items)[items]
    return np.minimum(weights / weights.mean(), MAX_INVERSE_FREQUENCY_WEIGHT)


def _build_training_rows(
    data: TrainingData, config: DeepFMConfig, is_weighted: bool, rng: np.random.Generator
) -> DeepFMBatch:
    """Returns the events of `data`, followed by uniformly sampled negatives with a reward of 0 and a weight of 1."""
    events = data.events
    negatives_per_event = config.negatives
    if data.feedback_type == "choice":
        negatives_per_event = max(negatives_per_event, 1)
    negative_count = negatives_per_event * events.row_count
    negative_items = rng.integers(1, data.catalogue.n_items, negative_count, np.int32)
    weights = compute_inverse_frequencies(events.item) if is_weighted else np.ones(events.row_count)
    return DeepFMBatch(
        user=np.tile(events.user, 1 + negatives_per_event),
        item=np.append(events.item, negative_items),
        reward=np.pad(data.scaled_rewards, (0, negative_count)).astype(np.float32),
        weight=np.pad(weights, (0, negative_count), constant_values=1).astype(np.float32),
    )


def _remap_embeddings(
    members: DeepFM, old_codes: DeepFMFeatureCodes, new_codes: DeepFMFeatureCodes, code_count: int
) -> DeepFM:
    """Returns `members` with `code_count` embeddings, reindexed from `old_codes` to `new_codes`.

    Both have a row for each user and item. `old_codes` has 0 where there was no code, which gives a zero embedding.
    """
    # Each pair is packed into one integer, with the new code in the high 32 bits.
    packed_tables = []
    for new_table, old_table in zip(new_codes, old_codes, strict=True):
        packed_table = (np.asarray(new_table, int) << 32) | np.asarray(old_table)
        packed_tables.append(packed_table.ravel())
    pairs = np.concatenate(packed_tables)
    has_old_code = pairs % 2**32 > 0
    pairs, pair_counts = np.unique(pairs[has_old_code], return_counts=True)

    # A new code can pair with several old ones, because an item can have new tags or a copy of another item's codes.
    # The most frequent pair is assigned last, and so takes precedence.
    pairs = pairs[np.argsort(pair_counts, kind="stable")]
    old_code_by_new_code = np.zeros(code_count, int)
    old_code_by_new_code[pairs >> 32] = pairs % 2**32
    embeddings = np.asarray(members.embeddings)[:, old_code_by_new_code] * (old_code_by_new_code > 0)[:, None]
    return eqx.tree_at(lambda network: network.embeddings, members, embeddings)


class _MemberTask(NamedTuple):
    initial_network: DeepFM
    rng: np.random.Generator
    budget: TimeBudget


def _fit_member(
    rows: DeepFMBatch, constants: DeepFMLossConstants, schedule: TrainingSchedule, task: _MemberTask
) -> DeepFM:
    network, _ = fit_by_gradient_descent(
        compute_deepfm_loss,
        task.initial_network,
        rows,
        schedule,
        task.rng,
        constants=constants,
        sparse_embeddings=_SPARSE_EMBEDDINGS,
        budget=task.budget,
        label="Fitting DeepFM",
    )
    return network


def fit_weighted_deepfm(data: TrainingData, fit_context: FitContext, config: DeepFMConfig) -> FitResult:
    """Runs `fit_deepfm` with each event weighted by its item's inverse frequency, which gives IPS's reward model."""
    return fit_deepfm(data, fit_context, config, is_weighted=True)


def fit_deepfm(
    data: TrainingData, fit_context: FitContext, config: DeepFMConfig, is_weighted: bool = False
) -> FitResult:
    """Trains a `DeepFMScorer`.

    Args:
        data: The training events.
        fit_context: A first fit trains one member, for validation. A refit trains `DEEPFM_MEMBER_COUNT` members from
            independent initial weights. An incremental refit continues from the previous members.
        config: Gives the number of negatives for each event, which is at least 1 with implicit feedback.
        is_weighted: Whether to weight the events by `compute_inverse_frequencies`.
    """
    event_count = data.events.row_count
    member_count = 1 if fit_context.previous_result is None else DEEPFM_MEMBER_COUNT
    codes, code_count = build_deepfm_codes(data.catalogue)
    rows = _build_training_rows(data, config, is_weighted, fit_context.rng)
    batch_size = 1024 if event_count > 50_000 else 256
    constants = (codes, _compute_ridge_penalties(codes, code_count, rows, batch_size))
    member_rngs = fit_context.rng.spawn(member_count)
    step_count = data.compute_step_count(4 / batch_size, min_steps=256, max_steps=25_000)
    schedule = TrainingSchedule(step_count, batch_size, learning_rate=3e-3, weight_decay=0.1, validation_count=1)

    if fit_context.is_new_event is None:
        field_count = codes.user_codes.shape[1] + codes.item_codes.shape[1]
        reward_mean = rows.reward.mean()
        reward_variance = rows.reward.var() + 1e-6
        initial_networks = [
            DeepFM.initialize(rng, code_count, field_count, reward_mean, reward_variance) for rng in member_rngs
        ]
    else:
        previous_scorer = fit_context.get_previous_scorer(DeepFMScorer)
        refit_rows = fit_context.sample_refit_rows(event_count)
        previous_members = _remap_embeddings(previous_scorer.members, previous_scorer.codes, codes, code_count)
        initial_networks = [
            jax.tree.map(to_device_float32, take_rows(previous_members, member_index))
            for member_index in range(len(previous_members.bias))
        ]
        rows = _build_training_rows(data.select_events(refit_rows), config, is_weighted, fit_context.rng)
        refit_step_count = step_count * len(refit_rows) // event_count // 2 + 1
        schedule = schedule._replace(step_count=refit_step_count, learning_rate=1e-3)

    def iterate_tasks() -> Iterator[_MemberTask]:
        # This is lazy because each member gets an equal fraction of the time that the earlier members have left.
        for member_index, network in enumerate(initial_networks):
            member_budget = fit_context.budget.allocate_fraction(1 / (len(initial_networks) - member_index))
            yield _MemberTask(network, member_rngs[member_index], member_budget)

    members = list(map_tasks(_fit_member, iterate_tasks(), rows, constants, schedule))
    return FitResult(DeepFMScorer(stack_networks(members), codes, data.feedback_type))
