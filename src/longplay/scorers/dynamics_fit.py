"""Trains the dynamics scorer."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from longplay.arrays import Array, get_positions_in_group, mark_group_starts
from longplay.learning.likelihoods import LikelihoodFamily, apply_link, compute_negative_log_likelihood
from longplay.learning.optimizer import TrainingSchedule, fit_by_gradient_descent
from longplay.logs.splits import sample_rows_by_user
from longplay.nets.layers import MLP, Dense, Standardiser, stack_networks, to_device_float32
from longplay.scorers.base import FitContext, FitResult, TrainingData, fit_linear_approximation, map_logged_rows
from longplay.scorers.content_prior import compute_content_priors
from longplay.scorers.dynamics import DYNAMICS_MEMBER, DynamicsScorer, ResponseNetwork, apply_examination
from longplay.scorers.history_features import SKIP_FEATURE_COUNT, HistoryFeatures, has_topic_groups
from longplay.scorers.item_profiles import ItemProfiles, cluster_items, compute_item_profiles
from longplay.scorers.response_model import pair_halves
from longplay.settings.algorithms import ScorerConfig
from longplay.state.replay import map_batches, take_rows
from longplay.state.types import Catalogue, State

MAX_DYNAMICS_ROWS = 250_000
MAX_PAGE_ROWS = 500_000  # the rows of a page share one history, so they say less about its effects
MAX_PROFILE_EVENTS = 1_000_000
PROFILE_FOLD_COUNT = 4  # a row's features use the item profiles of the other folds of users
MEMBERS_PER_HALF = 2
DYNAMICS_HIDDEN_SIZES = (64, 32)
DYNAMICS_BATCH_SIZE = 128  # for each half
# Each stage is a whole learning-rate schedule. The next runs if the held-out loss fell by `MIN_STAGE_GAIN` of itself.
STAGE_EPOCH_COUNTS = (1, 2, 4)
MIN_STAGE_GAIN = 0.002
DYNAMICS_LEARNING_RATE = 2e-3
DYNAMICS_WEIGHT_DECAY = 0.3
STATISTICS_ROW_COUNT = 16_384  # the sample for early stopping, standardisation and the approximation
INITIAL_EXAMINATION_LOGIT = 1.0
INITIAL_SKIP_WEIGHT_LOGITS = {"binary": -3.5, "real": -5.0}  # a logit varies more than a scaled reward


class _Examples(NamedTuple):
    """Training rows. The features are in half precision, to save memory."""

    request_features: Float[np.ndarray, "... request"]
    pair_features: Float[np.ndarray, "... pair"]
    retrieval_features: Float[np.ndarray, "... retrieval"]
    positions: Int[np.ndarray, "..."]
    rewards: Float[np.ndarray, "..."]


def _compute_features(
    features: HistoryFeatures, catalogue: Catalogue, state: State, contexts: Array, items: Array
) -> tuple[Array, ...]:
    request_features = features.compute_request_features(catalogue, state, jnp.atleast_2d(contexts)[0])
    blocks = (
        jnp.tile(request_features, (len(items), 1)),
        features.compute_pair_features(catalogue, state, items),
        features.compute_retrieval_features(catalogue, state, items),
    )
    return tuple(block.astype(jnp.float16) for block in blocks)


def mark_forgotten_likes(data: TrainingData, rows: Int[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """Marks those of `rows`, which are whole histories, whose item the user last liked before the state's window.

    The old recommender may have remembered that like. Without this control, showing an item often would seem to make
    the user like it.
    """
    order = np.lexsort((data.events.item[rows], data.events.user[rows]))
    sorted_rows = rows[order]
    is_pair_start = mark_group_starts(data.events.item[sorted_rows]) | mark_group_starts(data.events.user[sorted_rows])
    indices = np.arange(len(rows))
    last_like_indices = np.r_[-1, np.maximum.accumulate(np.where(data.is_liked[sorted_rows], indices, -1))[:-1]]
    has_earlier_like = last_like_indices >= indices - get_positions_in_group(is_pair_start)
    like_lags = data.get_request_start_rows()[sorted_rows] - sorted_rows[last_like_indices]
    is_forgotten = np.empty(len(rows), bool)
    is_forgotten[order] = has_earlier_like & (like_lags > data.catalogue.window_size)
    return is_forgotten


def _fit_profiles(data: TrainingData, rows: np.ndarray, content_priors: np.ndarray, seed: int) -> ItemProfiles:
    return compute_item_profiles(data.events.take(rows), data.scaled_rewards[rows], content_priors, seed)


def _build_examples(
    data: TrainingData, features: HistoryFeatures, profile_rows: np.ndarray, content_priors: np.ndarray, seed: int
) -> _Examples:
    """Returns rows of shape [n, halves]. The rows of the smaller half repeat."""
    data = data._replace(item_timeline=None)  # the features do not read it
    events = data.events
    rows = sample_rows_by_user(events, MAX_PAGE_ROWS if features.is_page else MAX_DYNAMICS_ROWS, seed)
    folds = events.user // 2 % PROFILE_FOLD_COUNT
    paired_rows = rows[pair_halves(events.user[rows])]

    blocks = None
    for fold in np.unique(folds[rows]):
        is_other_fold = folds[profile_rows] != fold
        other_rows = profile_rows[is_other_fold] if is_other_fold.any() else profile_rows
        fold_features = dataclasses.replace(features, profiles=_fit_profiles(data, other_rows, content_priors, seed))
        fold_rows = rows[folds[rows] == fold]
        fold_blocks = map_logged_rows(_compute_features, fold_features, data, fold_rows, is_page=features.is_page)
        if blocks is None:
            blocks = [np.empty((len(paired_rows), 2, block.shape[1]), np.float16) for block in fold_blocks]
        is_in_fold = folds[paired_rows] == fold
        for block, fold_block in zip(blocks, fold_blocks, strict=True):
            block[is_in_fold] = fold_block[np.searchsorted(fold_rows, paired_rows[is_in_fold])]
    assert blocks is not None
    blocks[1][..., -1] = mark_forgotten_likes(data, rows)[np.searchsorted(rows, paired_rows)]
    positions = events.context[paired_rows, -1] if features.is_page else np.zeros_like(paired_rows)
    return _Examples(blocks[0], blocks[1], blocks[2], positions.astype(np.int32), data.scaled_rewards[paired_rows])


def _initialize_networks(
    data: TrainingData, family: LikelihoodFamily, examples: _Examples, is_page: bool, rng: np.random.Generator
) -> ResponseNetwork:
    request_size = examples.request_features.shape[-1]
    pair_size = examples.pair_features.shape[-1] - SKIP_FEATURE_COUNT
    position_count = data.catalogue.context_fields[-1].cardinality if is_page else 1
    intercept = to_device_float32([apply_link(family, data.scaled_rewards.mean())])
    skip_weight_logit = INITIAL_SKIP_WEIGHT_LOGITS[family]

    def initialize_member() -> ResponseNetwork:
        return ResponseNetwork(
            request_layer=Dense.initialize(rng, request_size, DYNAMICS_HIDDEN_SIZES[0], gain=0.3),
            pair_layer=Dense.initialize(rng, pair_size, DYNAMICS_HIDDEN_SIZES[0], gain=0.3),
            output_network=MLP.initialize(rng, (*DYNAMICS_HIDDEN_SIZES, 1)),
            linear_layer=Dense(to_device_float32(np.zeros((pair_size, 1))), intercept),
            skip_weight_layer=Dense(
                to_device_float32(np.zeros((DYNAMICS_HIDDEN_SIZES[0], SKIP_FEATURE_COUNT))),
                to_device_float32(np.full(SKIP_FEATURE_COUNT, skip_weight_logit)),
            ),
            examination_logits=to_device_float32(np.full(position_count, INITIAL_EXAMINATION_LOGIT)),
        )

    return stack_networks([stack_networks([initialize_member() for _ in range(MEMBERS_PER_HALF)]) for _ in range(2)])


@eqx.filter_jit
def _predict_examples(
    networks: ResponseNetwork, scorer: DynamicsScorer, batch: _Examples
) -> Float[Array, "n halves members"]:
    """Returns the linear predictors of each half's `networks` for its column of `batch`."""

    def predict_half(half_networks: ResponseNetwork, rows: _Examples) -> Array:
        inputs = scorer.build_inputs(rows.request_features, rows.pair_features)

        def predict_member(network: ResponseNetwork) -> Array:
            predictors = network(inputs)
            if not scorer.features.is_page:
                return predictors
            return apply_examination(scorer.family, predictors, network.examination_logits[rows.positions])

        return jax.vmap(predict_member, out_axes=1)(half_networks)

    return jax.vmap(predict_half, in_axes=(0, 1), out_axes=1)(networks, batch)


def _compute_loss(networks: ResponseNetwork, scorer: DynamicsScorer, batch: _Examples, key: PRNGKeyArray) -> Array:
    predictors = _predict_examples(networks, scorer, batch)
    return compute_negative_log_likelihood(scorer.family, predictors, batch.rewards[..., None]).mean()


def _train_scorer(
    data: TrainingData, features: HistoryFeatures, examples: _Examples, fit_context: FitContext
) -> DynamicsScorer:
    rng = fit_context.rng
    family = data.require_explicit_feedback(DYNAMICS_MEMBER)
    row_count = len(examples.rewards)
    # With the columns exchanged, each half of the members predicts the users of the other.
    held_out = take_rows(examples, np.s_[rng.permutation(row_count)[: STATISTICS_ROW_COUNT // 2], ::-1])
    request_features, pair_features, retrieval_features = (np.vstack(block, dtype=np.float32) for block in held_out[:3])
    scorer = DynamicsScorer(
        features=features,
        request_standardiser=Standardiser.from_rows(request_features),
        pair_standardiser=Standardiser.from_rows(pair_features[:, SKIP_FEATURE_COUNT:]),
        networks=_initialize_networks(data, family, examples, features.is_page, rng),
        approximation_weights=to_device_float32(0),
        family=family,
    )

    def predict_held_out(networks: ResponseNetwork) -> Float[np.ndarray, "n halves"]:
        def predict_batch(indices: np.ndarray) -> Array:
            return _predict_examples(networks, scorer, take_rows(held_out, indices))

        return map_batches(predict_batch, len(held_out.rewards), (2048,)).mean(2)

    def compute_validation_loss(networks: ResponseNetwork) -> float:
        return compute_negative_log_likelihood(family, predict_held_out(networks), held_out.rewards).mean()

    networks = scorer.networks
    loss = compute_validation_loss(networks)
    for epoch_count in STAGE_EPOCH_COUNTS:
        step_count = int(data.settings.effort * epoch_count * row_count / DYNAMICS_BATCH_SIZE) + 1
        networks, _ = fit_by_gradient_descent(
            _compute_loss,
            networks,
            examples,
            TrainingSchedule(
                step_count, DYNAMICS_BATCH_SIZE, DYNAMICS_LEARNING_RATE, DYNAMICS_WEIGHT_DECAY, validation_count=1
            ),
            rng,
            constants=scorer,
            compute_validation_loss=compute_validation_loss,
            budget=fit_context.budget,
            label="Fitting dynamics",
        )
        previous_loss = loss
        loss = compute_validation_loss(networks)
        if loss > (1 - MIN_STAGE_GAIN) * previous_loss or fit_context.budget.remaining_seconds <= 0:
            break
    held_out.pair_features[..., -1] = 0
    # The request's features absorb what all of its candidates share.
    regressors = np.column_stack([retrieval_features, scorer.request_standardiser.transform_on_host(request_features)])
    coefficients = np.asarray(fit_linear_approximation(regressors, predict_held_out(networks).ravel()))
    approximation_weights = to_device_float32(np.append(coefficients[: retrieval_features.shape[1]], coefficients[-1]))
    return dataclasses.replace(scorer, networks=networks, approximation_weights=approximation_weights)


def fit_dynamics(data: TrainingData, fit_context: FitContext, config: ScorerConfig) -> FitResult:
    """Trains a `DynamicsScorer` on `data`. A refit updates the item profiles, and keeps the networks and clusters.

    Raises:
        InputError: If `data` has implicit feedback.
    """
    data.require_explicit_feedback(DYNAMICS_MEMBER)
    seed = int(fit_context.rng.integers(2**31))
    profile_rows = sample_rows_by_user(data.events, MAX_PROFILE_EVENTS, seed)
    content_priors = compute_content_priors(data)
    profiles = _fit_profiles(data, profile_rows, content_priors, seed)
    if fit_context.previous_result is not None:
        scorer = fit_context.get_previous_scorer(DynamicsScorer)
        return FitResult(eqx.tree_at(lambda tree: tree.features.profiles, scorer, jax.device_put(profiles)))

    clusters = None if has_topic_groups(data.catalogue) else cluster_items(profiles.embeddings, seed)
    features = jax.device_put(HistoryFeatures(profiles, clusters, is_page=data.settings.surface == "page"))
    examples = _build_examples(data, features, profile_rows, content_priors, seed)
    return FitResult(_train_scorer(data, features, examples, fit_context))
