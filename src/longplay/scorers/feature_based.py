"""The feature-based scorer, for explicit feedback.

An additive model sums random effects of the item, its tags and features, the context and the user. An ensemble of small
two-tower networks then corrects that sum from the user's state. The towers are trained on cross-fitted effects, which
exclude the event's visit, so they learn how reliable the effects are. Users and items interact only through dot
products, so scoring a whole catalogue is one matrix product.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from longplay.arrays import Array, Events
from longplay.learning import likelihoods
from longplay.learning.likelihoods import LikelihoodFamily
from longplay.learning.optimizer import TrainingSchedule, fit_by_gradient_descent
from longplay.learning.random_effects import DesignBlocks, RandomEffects, cross_fit_random_effects, fit_random_effects
from longplay.logs.splits import sample_rows_by_user
from longplay.nets.layers import MLP, Standardiser, stack_networks, to_device_float32
from longplay.scorers.base import (
    FitContext,
    FitResult,
    ItemSelection,
    Scorer,
    TrainingData,
    scatter_add,
    select_item_rows,
)
from longplay.scorers.design_blocks import build_context_blocks, build_item_blocks, build_user_blocks, select_block_rows
from longplay.settings.algorithms import ScorerConfig
from longplay.state.features import (
    compute_topic_affinity,
    compute_user_features,
    encode_context_features,
    get_response_signs,
)
from longplay.state.replay import collect_observations, map_batches, take_rows
from longplay.state.types import Catalogue, State

FEATURE_TOWER_MEMBER_COUNT = 3
FEATURE_TOWER_RANK = 8
FEATURE_TOWER_HIDDEN_SIZE = 48
FEATURE_TOWER_BATCH_SIZE = 512
FEATURE_TOWER_VALIDATION_FRACTION = 0.1  # of the visits, for early stopping
FEATURE_EFFECT_FOLD_COUNT = 5
MAX_FEATURE_TOWER_ROWS = 500_000  # the effects are fitted on all rows


def _scale_numeric_features(catalogue: Catalogue, items: Array) -> Array:
    """Returns the binned numeric features of `items`, scaled to [-1, 1], with 0 for a missing value."""
    field_indices = [index for index, field in enumerate(catalogue.item_fields) if field.is_ordered]
    cardinalities = np.array([catalogue.item_fields[index].cardinality for index in field_indices], np.float32)
    codes = catalogue.item_codes[items][..., np.array(field_indices, int)]
    return (codes > 0) * (2 * codes / cardinalities - 1)


def _compute_request_features(catalogue: Catalogue, state: State, context: Array) -> Array:
    """Returns the inputs of the user tower that depend on `state` and `context`."""
    event_count, like_count, _ = state.condition_counts[:, 0]
    like_residuals = state.liked - like_count / (event_count + 1e-6)
    like_residuals = like_residuals / (jnp.minimum(event_count, catalogue.window_size) + 4)
    timing_features = [jnp.log1p(state.ages[0] / 60), jnp.log1p(state.step), state.step == 0]
    context_features = encode_context_features(catalogue, context)
    numeric_preferences = (4 * like_residuals) @ _scale_numeric_features(catalogue, state.items)
    return jnp.concatenate(
        [
            compute_user_features(state),
            get_response_signs(state, 4),
            jnp.stack(timing_features),
            numeric_preferences,
            *context_features,
        ]
    )


def _get_like_and_skip_indicators(state: State) -> Float[Array, "2 window"]:
    is_known_item = state.items > 0
    return jnp.stack([state.liked * is_known_item, (1 - state.liked) * is_known_item])


def _observe_features(_: None, catalogue: Catalogue, state: State, item: Array, context: Array) -> tuple[Array, Array]:
    """A `StateObserver` that returns the request features, and the features of the pair of the user and `item`."""
    topic_features = compute_topic_affinity(catalogue, state) @ catalogue.topics[item]
    repeat_counts = _get_like_and_skip_indicators(state) @ (state.items == item)
    pair_features = jnp.concatenate([topic_features, repeat_counts])
    return _compute_request_features(catalogue, state, context), pair_features


class FeatureBasedScorer(Scorer):
    """The sum of the additive effects and the mean correction of the towers.

    Attributes:
        user_towers: The members' stacked user towers. Each outputs a bias, a query, and a weight for each pair feature.
        standardiser: Standardises the inputs of the user towers.
        item_vectors: The concatenated outputs of the members' item towers.
        item_effects: The total effect of each item's tags, features and id.
        user_effects: The effect of each user's features, the effect of their id, and its posterior variance.
        context_effects: For each context field, the effect of each code.
        intercept: The intercept of the additive model.
    """

    is_contextual: ClassVar[bool] = True

    user_towers: MLP
    standardiser: Standardiser
    item_vectors: Float[Array, "items members*rank"]
    item_effects: Float[Array, " items"]
    user_effects: Float[Array, "users 3"]
    context_effects: tuple[Float[Array, " codes"], ...]
    intercept: Float[Array, ""]

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        context_effect = self.intercept
        for field_effects, code in zip(self.context_effects, context, strict=True):
            context_effect = context_effect + field_effects[code]
        effects = jnp.append(self.user_effects[state.user], context_effect)
        tower_inputs = jnp.concatenate([_compute_request_features(catalogue, state, context), effects])
        tower_inputs = self.standardiser(tower_inputs)
        tower_outputs = jax.vmap(lambda tower: tower(tower_inputs))(self.user_towers) / FEATURE_TOWER_MEMBER_COUNT
        pair_weights = tower_outputs[:, 1 + FEATURE_TOWER_RANK :].sum(0)

        request_bias = effects[0] + effects[1] + context_effect + tower_outputs[:, 0].sum()
        scores = request_bias + select_item_rows(self.item_effects, items)

        item_vectors = select_item_rows(self.item_vectors, items)
        query = tower_outputs[:, 1 : 1 + FEATURE_TOWER_RANK].ravel()
        scores = scores + item_vectors @ query

        item_topics = select_item_rows(catalogue.topics, items)
        topic_weights = pair_weights[:-2] @ compute_topic_affinity(catalogue, state)
        scores = scores + item_topics @ topic_weights

        repeat_weights = pair_weights[-2:] @ _get_like_and_skip_indicators(state)
        return scores + scatter_add(catalogue, state.items, repeat_weights, items)


class _Towers(eqx.Module):
    user_tower: MLP
    item_tower: MLP


class _TowerBatch(NamedTuple):
    user_inputs: Float[np.ndarray, "n user_inputs"]
    item_inputs: Float[np.ndarray, "n item_inputs"]
    pair_features: Float[np.ndarray, "n pair_features"]
    additive_predictor: Float[np.ndarray, " n"]
    reward: Float[np.ndarray, " n"]


@eqx.filter_jit
def _compute_member_predictors(members: _Towers, batch: _TowerBatch) -> Float[Array, "members n"]:
    def compute_predictors(towers: _Towers) -> Array:
        coefficients = towers.user_tower(batch.user_inputs)
        bias_column = jnp.ones_like(batch.additive_predictor)
        features = jnp.column_stack([bias_column, towers.item_tower(batch.item_inputs), batch.pair_features])
        return batch.additive_predictor + (coefficients * features).sum(1)

    return jax.vmap(compute_predictors)(members)


def _compute_loss(members: _Towers, family: LikelihoodFamily, batch: _TowerBatch, key: PRNGKeyArray) -> Array:
    predictors = _compute_member_predictors(members, batch)
    return likelihoods.compute_negative_log_likelihood(family, predictors, batch.reward).mean()


class _AdditiveModel(NamedTuple):
    """The design matrices of the additive model, and its fit on all events."""

    family: LikelihoodFamily
    item_blocks: DesignBlocks  # with a row for each item
    user_blocks: DesignBlocks  # with a row for each user
    context_blocks: DesignBlocks  # with a row for each event
    event_blocks: DesignBlocks  # all of the above, with a row for each event
    effects: RandomEffects

    def build_effect_tables(
        self, effects: RandomEffects
    ) -> tuple[Float[np.ndarray, "items 2"], Float[np.ndarray, "users 3"]]:
        """Returns each item's total effect and posterior variance, and `FeatureBasedScorer.user_effects`."""
        item_effects = effects.compute_linear_predictor(self.item_blocks)
        item_table = np.column_stack([item_effects, effects.posterior_variances["item"]])
        user_id_effects = effects.block_effects["user"]
        user_feature_effects = effects.compute_linear_predictor(self.user_blocks) - user_id_effects
        user_table = np.column_stack([user_feature_effects, user_id_effects, effects.posterior_variances["user"]])
        return item_table, user_table


def _fit_additive_model(data: TrainingData, family: LikelihoodFamily) -> _AdditiveModel:
    item_blocks = build_item_blocks(data.catalogue)
    user_blocks = build_user_blocks(data.catalogue)
    context_blocks = build_context_blocks(data.catalogue, data.events.context)
    event_blocks = select_block_rows(item_blocks, data.events.item)
    event_blocks |= context_blocks
    event_blocks |= select_block_rows(user_blocks, data.events.user)
    effects = fit_random_effects(family, data.scaled_rewards, event_blocks)
    return _AdditiveModel(family, item_blocks, user_blocks, context_blocks, event_blocks, effects)


@jax.jit
def _compute_item_features(catalogue: Catalogue, items: Array) -> Array:
    return jnp.column_stack([_scale_numeric_features(catalogue, items), catalogue.topics[items]])


@eqx.filter_jit
def _compute_item_vectors(item_towers: MLP, catalogue: Catalogue, item_table: Float[Array, "items 2"]) -> Array:
    inputs = jnp.column_stack([item_table, _compute_item_features(catalogue, jnp.arange(catalogue.n_items))])
    member_vectors = jax.vmap(lambda tower: tower(inputs), out_axes=1)(item_towers)
    return member_vectors.reshape(len(inputs), -1)


def _get_split_groups(events: Events) -> Int[np.ndarray, " events"]:
    """Returns each event's group, which no split divides: its visit or, in a log without visits, the event itself."""
    # A log without visits has one visit for each user.
    user_count = events.get_first_event_mask().sum()
    if events.is_visit_start.sum() > 1.2 * user_count:
        return np.cumsum(events.is_visit_start)
    return np.arange(events.row_count)


def _cross_fit_effects(
    data: TrainingData, model: _AdditiveModel, folds: Int[np.ndarray, " events"], rows: Int[np.ndarray, " n"]
) -> tuple[Float[np.ndarray, "n 2"], Float[np.ndarray, "n 3"]]:
    """Returns the item's and the user's effects for each of `rows`, estimated without that row's fold."""
    events = data.events
    large_block_names = [name for name, block in model.event_blocks.items() if block.shape[1] > events.row_count / 2000]
    effects_by_fold = cross_fit_random_effects(
        model.family,
        data.scaled_rewards,
        model.event_blocks,
        folds,
        FEATURE_EFFECT_FOLD_COUNT,
        model.effects,
        refit=large_block_names,
    )
    item_effects = np.zeros((len(rows), 2), np.float32)
    user_effects = np.zeros((len(rows), 3), np.float32)
    for fold, effects in enumerate(effects_by_fold):
        item_table, user_table = model.build_effect_tables(effects)
        is_in_fold = folds[rows] == fold
        fold_rows = rows[is_in_fold]
        item_effects[is_in_fold] = item_table[events.item[fold_rows]]
        user_effects[is_in_fold] = user_table[events.user[fold_rows]]
    return item_effects, user_effects


def _build_tower_examples(
    data: TrainingData, model: _AdditiveModel, folds: Int[np.ndarray, " events"], rows: Int[np.ndarray, " n"]
) -> tuple[_TowerBatch, Standardiser]:
    """Returns a training example for each of `rows`, and the standardiser that was applied to the user inputs."""
    item_effects, user_effects = _cross_fit_effects(data, model, folds, rows)
    context_predictor = model.effects.compute_linear_predictor(select_block_rows(model.context_blocks, rows))
    # The zeros broadcast the sum, which is a scalar if there are no context fields.
    context_effects = model.effects.intercept + context_predictor + np.zeros(len(rows))
    additive_predictor = item_effects[:, 0] + user_effects[:, 0] + user_effects[:, 1] + context_effects

    user_inputs, pair_features = collect_observations(data.catalogue, data.events, _observe_features, rows=rows)
    user_inputs = np.column_stack([user_inputs, user_effects, context_effects]).astype(np.float32)
    standardiser = Standardiser.from_rows(user_inputs)
    item_inputs = np.column_stack([item_effects, _compute_item_features(data.catalogue, data.events.item[rows])])
    examples = _TowerBatch(
        user_inputs=standardiser.transform_on_host(user_inputs),
        item_inputs=item_inputs,
        pair_features=pair_features,
        additive_predictor=additive_predictor,
        reward=data.scaled_rewards[rows],
    )
    return jax.tree.map(lambda column: column.astype(np.float32, copy=False), examples), standardiser


def _initialize_towers(examples: _TowerBatch, rng: np.random.Generator) -> _Towers:
    user_output_size = 1 + FEATURE_TOWER_RANK + examples.pair_features.shape[1]
    user_layer_sizes = (examples.user_inputs.shape[1], FEATURE_TOWER_HIDDEN_SIZE, user_output_size)
    item_layer_sizes = (examples.item_inputs.shape[1], FEATURE_TOWER_RANK)
    members = []
    for _ in range(FEATURE_TOWER_MEMBER_COUNT):
        user_tower = MLP.initialize(rng, user_layer_sizes)
        item_tower = MLP.initialize(rng, item_layer_sizes, 1.0)
        members.append(_Towers(user_tower, item_tower))
    return stack_networks(members)


def _fit_towers(data: TrainingData, model: _AdditiveModel, fit_context: FitContext) -> tuple[_Towers, Standardiser]:
    """Trains the towers with early stopping. They stay at their initial weights if data or time is insufficient."""
    rng = fit_context.rng
    groups = _get_split_groups(data.events)
    group_count = groups.max() + 1
    folds = rng.integers(FEATURE_EFFECT_FOLD_COUNT, size=group_count, dtype=np.int8)[groups]
    rows = sample_rows_by_user(data.events, MAX_FEATURE_TOWER_ROWS, int(rng.integers(2**31)))
    examples, standardiser = _build_tower_examples(data, model, folds, rows)
    initial_members = _initialize_towers(examples, rng)

    validation_mask = rng.random(group_count)[groups[rows]] < FEATURE_TOWER_VALIDATION_FRACTION
    validation_count = int(validation_mask.sum())
    has_enough_rows = 100 < validation_count < len(rows)
    if not has_enough_rows or fit_context.budget.remaining_seconds <= 2:
        return initial_members, standardiser
    validation_examples = take_rows(examples, validation_mask)

    def compute_validation_loss(members: _Towers) -> float:
        def predict_batch(indices: np.ndarray) -> Array:
            return _compute_member_predictors(members, take_rows(validation_examples, indices)).T

        predictors = map_batches(predict_batch, validation_count, (4096,)).mean(1)
        return likelihoods.compute_negative_log_likelihood(model.family, predictors, validation_examples.reward).mean()

    step_count = data.compute_step_count(4 / FEATURE_TOWER_BATCH_SIZE, min_steps=64, max_steps=4000)
    members, _ = fit_by_gradient_descent(
        _compute_loss,
        initial_members,
        take_rows(examples, ~validation_mask),
        TrainingSchedule(step_count, FEATURE_TOWER_BATCH_SIZE, learning_rate=2e-3, weight_decay=0.5),
        rng,
        constants=model.family,
        compute_validation_loss=compute_validation_loss,
        budget=fit_context.budget,
        label="Fitting features",
    )
    return members, standardiser


def fit_feature_based(data: TrainingData, fit_context: FitContext, config: ScorerConfig) -> FitResult:
    """Fits a `FeatureBasedScorer` to `data`.

    A refit always fits the effects again. It reuses the towers of `fit_context.previous_result` if it is incremental,
    or if the log is so large that they were already trained on the maximum number of rows.

    Raises:
        InputError: If `data` has implicit feedback.
    """
    family = data.require_explicit_feedback("features")
    model = _fit_additive_model(data, family)
    is_incremental = fit_context.is_new_event is not None
    is_large_log = data.events.row_count > 2 * MAX_FEATURE_TOWER_ROWS
    if fit_context.previous_result is not None and (is_incremental or is_large_log):
        previous_scorer = fit_context.get_previous_scorer(FeatureBasedScorer)
        towers = _Towers(previous_scorer.user_towers, fit_context.previous_result.hyperparameters["item_towers"])
        standardiser = previous_scorer.standardiser
    else:
        towers, standardiser = _fit_towers(data, model, fit_context)

    item_table, user_table = model.build_effect_tables(model.effects)
    scorer = FeatureBasedScorer(
        user_towers=towers.user_tower,
        standardiser=standardiser,
        item_vectors=_compute_item_vectors(towers.item_tower, data.catalogue, to_device_float32(item_table)),
        item_effects=to_device_float32(item_table[:, 0]),
        user_effects=to_device_float32(user_table),
        context_effects=tuple(to_device_float32(model.effects.block_effects[name]) for name in model.context_blocks),
        intercept=to_device_float32(model.effects.intercept),
    )
    return FitResult(scorer, {"item_towers": towers.item_tower})
