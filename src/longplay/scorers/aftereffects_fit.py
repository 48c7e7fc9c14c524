"""Trains the aftereffects scorer by variational empirical Bayes.

An item's terms are sums of random effects of its id, tags, features and appeal. The prior scale of each kind is learned
with them. A planner's lists add up the errors of many aftereffects, so a sparsity penalty then removes those with
little evidence.
"""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from longplay.arrays import Array, Events, get_positions_in_group
from longplay.learning.likelihoods import LikelihoodFamily, apply_link
from longplay.learning.optimizer import TrainingSchedule, fit_by_gradient_descent
from longplay.logs.splits import sample_rows_by_user
from longplay.nets.layers import stack_networks, to_device_float32
from longplay.scorers.aftereffects import (
    ITEM_TERM_COUNT,
    KERNEL_DECAYS,
    SCOPE_COUNT,
    AftereffectParameters,
    AftereffectScorer,
    EventWindow,
    attach_item_effects,
    build_kernel_basis,
    get_primary_groups,
)
from longplay.scorers.base import FitContext, FitResult, TrainingData
from longplay.scorers.history_features import HistoryFeatures, has_topic_groups
from longplay.scorers.item_profiles import ItemProfiles, cluster_items, compute_item_profiles
from longplay.scorers.response_model import is_response_model_candidate, pair_halves
from longplay.settings.algorithms import ScorerConfig
from longplay.state.replay import take_rows
from longplay.state.types import Catalogue

AFTEREFFECTS_MEMBER = "aftereffects"
MAX_AFTEREFFECT_EVENTS = 500_000
MAX_FIELD_EFFECTS = 4096  # only this many of the most shown ids, tags or values of a feature have an effect
AFTEREFFECT_BATCH_EVENTS = 2048  # for each member, including padding
STAGE_STEP_COUNT = 191
AFTEREFFECT_LEARNING_RATE = 0.08
SCALE_STEP_FACTOR = 0.3  # slows the parameters that are in units of the linear predictor
PREDICTOR_UNITS = {"binary": 1.0, "real": 0.2}  # a logit varies about five times as much as a scaled reward
APPEAL_BIN_COUNT = 12
SPARSITY_WIDTH = 0.03
INITIAL_EFFECT_SCALE = 0.2
INITIAL_TASTE_VARIANCE = 0.1
INITIAL_KERNEL_WEIGHTS = np.array([0, 0.2, 0.4, 1, 1, 0], np.float32)


class _Stage(NamedTuple):
    """The settings of one learning-rate schedule."""

    trains_kernels: Array
    sparsity_nats: Array  # times log(1 + |x| / `SPARSITY_WIDTH`) is the penalty on a mean or prior scale x


# A kernel without coefficients drifts to a shape that hides its effect, and so does a penalty before there is evidence.
TRAINING_STAGES = (_Stage(False, 0), _Stage(True, 0), _Stage(True, 2))


class _ItemCodes(NamedTuple):
    """The random effects of each item. Effect 0 pads an item with fewer."""

    effect_indices: Int[Array, "items columns"]
    kinds: Int[Array, " effects"]  # the index of each effect's prior scale


class _Posterior(eqx.Module):
    """One member's trained weights. An effect is its kind's scale times a standard normal variable."""

    parameters: AftereffectParameters
    intercepts: Float[Array, " terms"]
    scales: Float[Array, "kinds terms"]
    means: Float[Array, "effects terms"]
    log_deviations: Float[Array, "effects terms"]

    def get_parameters(self, trains_kernels: Array = True) -> AftereffectParameters:
        """Returns `parameters` with kernels of unit norm, so that the size of an aftereffect is its coefficient."""
        weights = self.parameters.kernel_weights
        weights = jnp.where(trains_kernels, weights, jax.lax.stop_gradient(weights))
        basis = build_kernel_basis(np.arange(1, 64))
        norms = jnp.linalg.norm(weights @ basis, axis=-1, keepdims=True)
        return eqx.tree_at(lambda parameters: parameters.kernel_weights, self.parameters, weights / norms)

    def compute_effects(self, codes: _ItemCodes, noise: Array | float) -> Float[Array, "effects terms"]:
        """Returns each effect's contribution to an item's terms, at `noise` posterior standard deviations."""
        effects = self.scales[codes.kinds] * (self.means + noise * jnp.exp(self.log_deviations))
        return SCALE_STEP_FACTOR * effects.at[0].set(0)

    def sum_item_terms(self, effects: Array, effect_indices: Int[Array, "... columns"]) -> Float[Array, "... terms"]:
        """Returns the terms of the items with `effect_indices`, from the `effects` of `compute_effects`."""
        return SCALE_STEP_FACTOR * self.intercepts + effects[effect_indices].sum(-2)

    def compute_penalty(self, family: LikelihoodFamily, sparsity_nats: Array) -> Float[Array, ""]:
        """Returns the effects' KL divergence from their prior plus the sparsity penalty, up to a constant."""
        divergence = jnp.sum((self.means**2 + jnp.exp(2 * self.log_deviations)) / 2 - self.log_deviations)
        sizes = SCALE_STEP_FACTOR * abs(jnp.vstack([self.intercepts, self.scales])[:, 1:])
        return divergence + sparsity_nats * jnp.log1p(sizes / (SPARSITY_WIDTH * PREDICTOR_UNITS[family])).sum()


class _LossConstants(NamedTuple):
    family: LikelihoodFamily
    codes: _ItemCodes
    window_counts: Float[Array, " members"]
    stage: _Stage


def is_aftereffects_candidate(data: TrainingData) -> bool:
    """Returns whether `data` is a feed for which `is_response_model_candidate` holds."""
    return data.settings.surface != "page" and is_response_model_candidate(data)


def _bin_item_appeals(catalogue: Catalogue, events: Events) -> Int[np.ndarray, " items"]:
    """Returns each item's bin of appeal, counted from 1. The bins have about equally many of `events`."""
    if catalogue.item_appeals is None:
        return np.ones(catalogue.n_items, int)
    appeals = np.asarray(catalogue.item_appeals)
    bin_edges = np.quantile(appeals[events.item], np.arange(1, APPEAL_BIN_COUNT) / APPEAL_BIN_COUNT)
    return np.digitize(appeals, bin_edges) + 1


def _build_item_codes(catalogue: Catalogue, events: Events) -> _ItemCodes:
    """The ids of each bin of appeal have their own prior scale, because only some bins may have harmful items."""
    event_counts = np.bincount(events.item, minlength=catalogue.n_items)
    appeal_bins = _bin_item_appeals(catalogue, events)
    fields = [np.arange(catalogue.n_items), appeal_bins, catalogue.tags, *np.asarray(catalogue.similarity_codes).T]
    columns = []
    kinds = [np.zeros(1, int)]
    for field_index, field in enumerate(fields):
        codes = np.reshape(field, (catalogue.n_items, -1))
        code_counts = np.bincount(codes.ravel(), event_counts.repeat(codes.shape[1]), minlength=1)
        code_counts[0] = 0
        effect_count = min(np.count_nonzero(code_counts), MAX_FIELD_EFFECTS)
        frequent_codes = np.argsort(-code_counts, kind="stable")[:effect_count]
        index_by_code = np.zeros(len(code_counts), np.int32)
        index_by_code[frequent_codes] = sum(map(len, kinds)) + np.arange(effect_count)
        columns.append(index_by_code[codes])
        field_kinds = np.full(effect_count, APPEAL_BIN_COUNT + field_index)
        kinds.append(field_kinds if field_index else appeal_bins[frequent_codes])
    return jax.device_put(_ItemCodes(np.hstack(columns), np.concatenate(kinds).astype(np.int32)))


def build_windows(
    events: Events, rewards: np.ndarray, item_groups: np.ndarray, window_size: int
) -> tuple[EventWindow, Int[np.ndarray, " windows"]]:
    """Cuts each user's `events` and their `rewards` into windows of up to `window_size`. Also returns their users."""
    positions = get_positions_in_group(events.get_first_event_mask())
    start_rows = np.flatnonzero(positions % window_size == 0)
    stop_rows = np.append(start_rows[1:], events.row_count)
    rows = stop_rows[:, None] - 1 - np.arange(window_size)
    is_event = rows >= start_rows[:, None]
    rows *= is_event
    items = events.item[rows] * is_event
    return EventWindow(items, item_groups[items], rewards[rows] * is_event, is_event), events.user[start_rows]


def _initialize_posterior(family: LikelihoodFamily, codes: _ItemCodes, rewards: np.ndarray) -> _Posterior:
    unit = PREDICTOR_UNITS[family]
    effect_shape = (len(codes.kinds), ITEM_TERM_COUNT)
    intercepts = np.zeros(ITEM_TERM_COUNT)
    intercepts[0] = apply_link(family, rewards.mean()) / SCALE_STEP_FACTOR
    posterior = _Posterior(
        parameters=AftereffectParameters(
            kernel_weights=np.broadcast_to(INITIAL_KERNEL_WEIGHTS, (SCOPE_COUNT, 2, len(KERNEL_DECAYS))),
            log_taste_variances=np.full(SCOPE_COUNT, np.log(INITIAL_TASTE_VARIANCE * unit**2)),
            log_noise_precision=-np.log(rewards.var() + 1e-6),
        ),
        intercepts=intercepts,
        scales=np.full((codes.kinds.max() + 1, ITEM_TERM_COUNT), INITIAL_EFFECT_SCALE * unit / SCALE_STEP_FACTOR),
        means=np.zeros(effect_shape),
        log_deviations=np.full(effect_shape, -1),
    )
    return jax.tree.map(to_device_float32, posterior)


def _compute_loss(posteriors: _Posterior, constants: _LossConstants, batch: EventWindow, key: PRNGKeyArray) -> Array:
    """Returns the negative evidence lower bound for each window. `batch` has a column of windows for each member."""
    family, codes, window_counts, stage = constants

    def compute_member_loss(posterior: _Posterior, windows: EventWindow, noise: Array, window_count: Array) -> Array:
        terms = posterior.sum_item_terms(posterior.compute_effects(codes, noise), codes.effect_indices[windows.items])
        parameters = posterior.get_parameters(stage.trains_kernels)
        _, losses = jax.vmap(partial(parameters.infer_tastes, family))(windows, terms)
        return losses.mean() + posterior.compute_penalty(family, stage.sparsity_nats) / window_count

    all_noise = jax.random.rademacher(key, posteriors.means.shape, jnp.float32)
    return jax.vmap(compute_member_loss, (0, 1, 0, 0))(posteriors, batch, all_noise, window_counts).sum()


@eqx.filter_jit
def _build_scorer(
    features: HistoryFeatures, family: LikelihoodFamily, posteriors: _Posterior, codes: _ItemCodes
) -> AftereffectScorer:
    def compute_mean_terms(posterior: _Posterior) -> Array:
        return posterior.sum_item_terms(posterior.compute_effects(codes, 0), codes.effect_indices)

    item_terms = jax.vmap(compute_mean_terms)(posteriors)
    parameters = jax.vmap(_Posterior.get_parameters)(posteriors)
    return AftereffectScorer(attach_item_effects(features, item_terms), family, parameters, item_terms)


def _build_features(data: TrainingData, sample: TrainingData, rng: np.random.Generator) -> HistoryFeatures:
    item_count = data.catalogue.n_items
    clusters = None
    if not has_topic_groups(data.catalogue):
        seed = int(rng.integers(2**31))
        profiles = compute_item_profiles(sample.events, sample.scaled_rewards, np.zeros(item_count), seed)
        clusters = cluster_items(profiles.embeddings, seed)
    no_values = np.zeros((item_count, 0), np.float32)
    return jax.device_put(HistoryFeatures(ItemProfiles(no_values, no_values), clusters, is_page=False))


def fit_aftereffects(data: TrainingData, fit_context: FitContext, config: ScorerConfig) -> FitResult:
    """Trains an `AftereffectScorer` on `data`. A refit trains it again with the same groups, if time allows.

    Raises:
        InputError: If `data` has implicit feedback.
    """
    family = data.require_explicit_feedback(AFTEREFFECTS_MEMBER)
    previous_result = fit_context.previous_result
    rng = fit_context.rng
    catalogue = data.catalogue
    sample = data.select_events(sample_rows_by_user(data.events, MAX_AFTEREFFECT_EVENTS, int(rng.integers(2**31))))
    if previous_result is None:
        features = _build_features(data, sample, rng)
    else:
        features = fit_context.get_previous_scorer(AftereffectScorer).features
    item_groups = np.asarray(eqx.filter_jit(get_primary_groups)(features, catalogue, None))
    windows, users = build_windows(sample.events, sample.scaled_rewards, item_groups, catalogue.window_size)
    member_indices = np.column_stack([np.resize(pair_halves(users), (len(users), 2)), np.arange(len(users))])
    member_windows = take_rows(windows, member_indices)
    codes = _build_item_codes(catalogue, sample.events)
    window_counts = to_device_float32([*np.bincount(users % 2, minlength=2).clip(1), len(users)])

    step_count = int(data.settings.effort * STAGE_STEP_COUNT) + 1
    schedule = TrainingSchedule(
        step_count, AFTEREFFECT_BATCH_EVENTS // catalogue.window_size, AFTEREFFECT_LEARNING_RATE
    )
    posteriors = stack_networks([_initialize_posterior(family, codes, sample.scaled_rewards)] * len(window_counts))
    for stage in TRAINING_STAGES:
        posteriors, _ = fit_by_gradient_descent(
            _compute_loss,
            posteriors,
            member_windows,
            schedule,
            rng,
            constants=_LossConstants(family, codes, window_counts, jax.tree.map(to_device_float32, stage)),
            budget=fit_context.budget,
            label="Fitting aftereffects",
        )
    if previous_result is not None and fit_context.budget.remaining_seconds <= 0:  # training was cut short
        return previous_result
    return FitResult(_build_scorer(features, family, posteriors, codes))
