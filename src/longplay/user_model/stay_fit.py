"""Fits the three stages of the stay head, and tests whether the items shown affect leaving."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from longplay.arrays import Array
from longplay.learning.calibration import compute_prediction_metrics
from longplay.learning.likelihoods import compute_negative_log_likelihood
from longplay.learning.optimizer import TrainingSchedule, fit_by_gradient_descent
from longplay.learning.random_effects import fit_random_effects
from longplay.nets.layers import MLP, Dense, Standardiser, sample_normal_weights, stack_networks, to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.scorers.base import TrainingData
from longplay.state.replay import map_batches, take_rows
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT, ItemEffectEvidence
from longplay.user_model.features import MAX_STEP_INDEX, USER_TOPIC_FEATURE_COUNT, EngagementRows
from longplay.user_model.item_effects import fit_item_leave_effects
from longplay.user_model.leave_baseline import LeaveDesign, build_step_block
from longplay.user_model.permutation import permute_items
from longplay.user_model.stay import StayHead, StayLinearModel, StayResidualNetwork, compute_member_logits

STAY_HIDDEN_SIZE = 32
CALIBRATION_HIDDEN_SIZE = 16
_TRAINING_BATCH_SIZE = 512
_PREDICTION_BATCH_SIZE = 4096
_LEARNING_RATE = 1e-2


class StayFit(NamedTuple):
    """The result of `fit_stay_head`."""

    head: StayHead
    evidence: ItemEffectEvidence
    validation_metrics: dict[str, Any]


class _StayExamples(NamedTuple):
    """The training examples of stages 2 and 3. The inputs are standardised."""

    step: Int[np.ndarray, " rows"]
    history_inputs: Float[np.ndarray, "rows history"]
    pair_inputs: Float[np.ndarray, "rows pair"]
    is_liked: Bool[np.ndarray, " rows"]
    has_left: Float[np.ndarray, " rows"]
    fold: Int[np.ndarray, " rows"]


@eqx.filter_jit
def _predict_logits(
    linear_models: StayLinearModel, networks: StayResidualNetwork, examples: _StayExamples
) -> Float[Array, "rows members"]:
    """Returns each member's leave logit after the logged response of each of `examples`."""
    compute_ensemble_logits = jax.vmap(compute_member_logits, (0, 0, None, None, None))
    logits = compute_ensemble_logits(
        linear_models, networks, examples.step, examples.history_inputs, examples.pair_inputs
    )
    return jnp.where(examples.is_liked, logits[..., 1], logits[..., 0]).T


def _predict_out_of_fold(
    linear_models: StayLinearModel, networks: StayResidualNetwork, examples: _StayExamples
) -> Float[np.ndarray, " rows"]:
    """Returns the leave logit of each of `examples`, from the member that was fitted without its fold."""

    def predict_batch(row_indices: np.ndarray) -> Array:
        return _predict_logits(linear_models, networks, take_rows(examples, row_indices))

    logits = map_batches(predict_batch, len(examples.fold), (_PREDICTION_BATCH_SIZE,))
    return logits[np.arange(len(logits)), examples.fold]


def _compute_training_loss(
    networks: StayResidualNetwork, constants: tuple[StayLinearModel, Array], examples: _StayExamples, key: PRNGKeyArray
) -> Array:
    """Returns the binary cross-entropy of `examples`, in which each member's held-out fold is masked.

    `constants` has the linear models, and a gate that enables (1) or disables (0) the interaction networks.
    """
    linear_models, interaction_gate = constants
    gated_interactions = jax.tree.map(lambda weights: interaction_gate * weights, networks.interaction_network)
    networks = eqx.tree_at(lambda network: network.interaction_network, networks, gated_interactions)
    logits = _predict_logits(linear_models, networks, examples)
    losses = compute_negative_log_likelihood("binary", logits, examples.has_left[:, None])
    is_training_row = examples.fold[:, None] != jnp.arange(ENGAGEMENT_MEMBER_COUNT)
    return jnp.mean(losses * is_training_row)


def _fit_linear_models(examples: _StayExamples) -> StayLinearModel:
    """Fits stage 2 on `examples`, and returns the stacked members."""
    blocks = {"step": build_step_block(examples.step)}
    inputs = np.column_stack([examples.is_liked, examples.history_inputs, examples.pair_inputs])
    split_indices = [1, 1 + examples.history_inputs.shape[1]]
    fit_regression = partial(fit_random_effects, "binary", examples.has_left, blocks, inputs, use_ard=True)
    full_fit = fit_regression()
    # Steps beyond the log's largest step have no data, so they take that step's effect.
    step_columns = np.minimum(np.arange(MAX_STEP_INDEX + 1), examples.step.max()) + 1

    members = []
    for fold in range(ENGAGEMENT_MEMBER_COUNT):
        fit = fit_regression(
            row_mask=examples.fold != fold, variances=full_fit.prior_variances, initial_fit=full_fit, sweeps=3
        )
        like_weights, history_weights, pair_weights = np.split(fit.dense_weights, split_indices)
        member = StayLinearModel(
            step_intercepts=to_device_float32(fit.intercept + fit.block_effects["step"][step_columns]),
            like_weight=to_device_float32(like_weights[0]),
            history_weights=to_device_float32(history_weights),
            pair_weights=to_device_float32(pair_weights),
        )
        members.append(member)
    return stack_networks(members)


def _initialize_residual_network(examples: _StayExamples, rng: np.random.Generator) -> StayResidualNetwork:
    """Returns one member's untrained network for the inputs of `examples`, with weights drawn from `rng`."""
    history_layer = Dense.initialize(rng, examples.history_inputs.shape[1], STAY_HIDDEN_SIZE, 0.3)
    pair_layer = Dense.initialize(rng, examples.pair_inputs.shape[1], STAY_HIDDEN_SIZE, 0.3)
    # Random biases spread the knots of the piecewise-linear calibration function over the range of its inputs.
    calibration_weights = sample_normal_weights(rng, (3, CALIBRATION_HIDDEN_SIZE), 0.7)
    calibration_biases = sample_normal_weights(rng, (CALIBRATION_HIDDEN_SIZE,), 1.0)
    calibration_output_layer = Dense.initialize(rng, CALIBRATION_HIDDEN_SIZE, 2, 0.0)
    return StayResidualNetwork(
        calibration_network=MLP((Dense(calibration_weights, calibration_biases), calibration_output_layer)),
        history_layer=history_layer,
        pair_layer=pair_layer,
        interaction_network=MLP.initialize(rng, (STAY_HIDDEN_SIZE, 2)),
    )


def _fit_residual_networks(
    linear_models: StayLinearModel, examples: _StayExamples, effort: float, rng: np.random.Generator, budget: TimeBudget
) -> StayResidualNetwork:
    """Fits stage 3 on `examples`, and returns the stacked members. `effort` scales the number of gradient steps."""

    def compute_validation_loss(networks: StayResidualNetwork) -> float:
        logits = _predict_out_of_fold(linear_models, networks, examples)
        return compute_negative_log_likelihood("binary", logits, examples.has_left).mean()

    def train_networks(
        networks: StayResidualNetwork, schedule: TrainingSchedule, interaction_gate: float
    ) -> StayResidualNetwork:
        trained_networks, _ = fit_by_gradient_descent(
            _compute_training_loss,
            networks,
            examples,
            schedule,
            rng,
            constants=(linear_models, to_device_float32(interaction_gate)),
            compute_validation_loss=compute_validation_loss,
            budget=budget,
            label="Learning why users leave",
        )
        return trained_networks

    networks = stack_networks([_initialize_residual_network(examples, rng) for _ in range(ENGAGEMENT_MEMBER_COUNT)])

    # The calibration network is trained alone first, so that it is retained if the larger network only overfits.
    calibration_step_count = int(512 * effort) + 1
    calibration_schedule = TrainingSchedule(
        calibration_step_count, _TRAINING_BATCH_SIZE, _LEARNING_RATE, weight_decay=0.0, validation_count=1
    )
    networks = train_networks(networks, calibration_schedule, interaction_gate=0.0)

    joint_step_count = int(effort * np.clip(len(examples.has_left) / 80, 64, 4000)) + 1
    joint_schedule = TrainingSchedule(
        joint_step_count, _TRAINING_BATCH_SIZE, _LEARNING_RATE, weight_decay=0.2, validation_count=2
    )
    return train_networks(networks, joint_schedule, interaction_gate=1.0)


def _select_uncensored_rows(rows: EngagementRows) -> EngagementRows:
    """Returns those of `rows` whose outcome is known, or all of them if every outcome is censored."""
    mask = rows.outcomes.is_known
    if not mask.any():
        mask = np.ones_like(mask)
    return take_rows(rows, mask)


def _append_columns(features: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.column_stack([features, columns]).astype(np.float32)


def _compute_validation_metrics(leave_logits: np.ndarray, rows: EngagementRows) -> dict[str, Any]:
    """Evaluates the `leave_logits` of `rows`. A page has one outcome, so it counts once, with its rows' mean logit."""
    _, page_indices = np.unique(np.cumsum(~rows.is_same_page), return_inverse=True)
    page_lengths = np.bincount(page_indices)
    page_logits = np.bincount(page_indices, leave_logits) / page_lengths
    has_left = np.bincount(page_indices, rows.outcomes.has_left) > 0
    return compute_prediction_metrics(scipy.special.expit(page_logits), has_left, binary=True)


def fit_stay_head(
    data: TrainingData,
    all_rows: EngagementRows,
    rng: np.random.Generator,
    budget: TimeBudget,
    *,
    run_permutation_test: bool = True,
) -> StayFit:
    """Fits the stay head, and enables its item terms if they improve the out-of-fold likelihood.

    Args:
        data: The training data that `all_rows` were built from.
        all_rows: The training examples, with one fold for each ensemble member. Censored rows are not fitted.
        rng: Draws the initial weights, the minibatches and the permutation.
        budget: Limits the training of the residual networks.
        run_permutation_test: Whether the gain of the item terms must also exceed their gain with the items permuted.
    """
    catalogue = data.catalogue
    rows = _select_uncensored_rows(all_rows)
    design = LeaveDesign(catalogue, rows)

    # Stage 1 also controls for the pair features of repeats.
    repeat_features = rows.pair_features[:, :-USER_TOPIC_FEATURE_COUNT]
    item_control_features = np.column_stack([design.controls.dense_features, repeat_features])
    item_controls = design.controls._replace(dense_features=item_control_features)
    item_leave_effects = fit_item_leave_effects(catalogue, rows, item_controls)
    item_estimates = item_leave_effects.predict_out_of_fold(catalogue, rows)
    baseline = design.fit_baseline(item_estimates[:, 0])

    # Stages 2 and 3.
    history_inputs = _append_columns(rows.history_features, baseline.row_logits)
    pair_inputs = _append_columns(rows.pair_features, item_estimates)
    history_scaler = Standardiser.from_rows(history_inputs)
    pair_scaler = Standardiser.from_rows(pair_inputs)
    examples = _StayExamples(
        step=rows.step,
        history_inputs=history_scaler.transform_on_host(history_inputs),
        pair_inputs=pair_scaler.transform_on_host(pair_inputs),
        is_liked=rows.is_liked,
        has_left=design.controls.outcome,
        fold=rows.fold,
    )
    linear_models = _fit_linear_models(examples)
    networks = _fit_residual_networks(linear_models, examples, data.settings.effort, rng, budget)

    def predict_with_pair_inputs(standardised_inputs: np.ndarray) -> np.ndarray:
        return _predict_out_of_fold(linear_models, networks, examples._replace(pair_inputs=standardised_inputs))

    # The item terms are the difference from the null logits, for which every item is average.
    full_logits = predict_with_pair_inputs(examples.pair_inputs)
    null_logits = predict_with_pair_inputs(0 * examples.pair_inputs)
    # Conditional on the user's effect, their history is noise. It is a control here, so that the item terms gain
    # nothing by cancelling some of that noise.
    centred_null_logits = null_logits - null_logits.mean()
    control_features = np.column_stack([rows.is_liked, examples.history_inputs, centred_null_logits])
    controls = design.controls._replace(dense_features=control_features)
    null_fit = controls.fit_baseline(null_logits)

    def measure_permuted_gains() -> np.ndarray:
        permuted_rows = _select_uncensored_rows(permute_items(catalogue, all_rows, rng.spawn(1)[0]))
        permuted_estimates = item_leave_effects.predict_out_of_fold(catalogue, permuted_rows)
        permuted_inputs = _append_columns(permuted_rows.pair_features, permuted_estimates)
        permuted_logits = predict_with_pair_inputs(pair_scaler.transform_on_host(permuted_inputs))
        return controls.measure_gains(null_fit, null_logits, permuted_logits - null_logits)

    gains = controls.measure_gains(null_fit, null_logits, full_logits - null_logits)
    evidence = controls.assess_gains(gains, measure_permuted_gains if run_permutation_test else None)
    head = StayHead(
        item_leave_effects=item_leave_effects,
        history_scaler=history_scaler,
        pair_scaler=pair_scaler,
        user_effects=to_device_float32(baseline.user_effects),
        context_effects=tuple(to_device_float32(effects) for effects in baseline.context_effects),
        linear_models=linear_models,
        residual_networks=networks,
        item_effect_gate=to_device_float32(evidence.has_item_effects),
    )
    head_logits = full_logits if evidence.has_item_effects else null_logits
    return StayFit(head, evidence, _compute_validation_metrics(head_logits, rows))
