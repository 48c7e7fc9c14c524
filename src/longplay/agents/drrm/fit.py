"""Fits DRRM or DRR in three stages: matrix factorisation, an optional supervised warm start, and DDPG."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from longplay.agents.drrm.actor import EMBEDDING_NORM, Actor, ActorScorer
from longplay.agents.drrm.ddpg import (
    DDPGLossConstants,
    DDPGNetworks,
    DDPGTransitions,
    WarmStartExamples,
    WarmStartNetwork,
    compute_ddpg_loss,
    compute_mode_loss,
    compute_warm_start_loss,
)
from longplay.agents.drrm.memory import MemoryReader, Reader, WeightedAverageReader
from longplay.agents.drrm.transitions import build_ddpg_transitions
from longplay.arrays import Array
from longplay.learning.optimizer import (
    STEPS_PER_ROUND,
    SparseEmbeddingSpec,
    TrainingSchedule,
    fit_by_gradient_descent,
    initialize_optimizer_state,
    is_finite,
    polyak_update,
    run_optimizer_steps,
)
from longplay.nets.layers import to_device_float32
from longplay.runtime.progress import track_progress
from longplay.scorers.als import MatrixFactorisationScorer, fit_als
from longplay.scorers.base import FitContext, FitResult, TrainingData
from longplay.scorers.popularity import compute_popularity_scores
from longplay.settings.algorithms import DDPGConfig, DRRMConfig, EmbeddingConfig
from longplay.state.replay import take_rows

DDPG_NEGATIVE_COUNT = 2048
INITIAL_NOISE_SCALE = 0.5
FINAL_NOISE_SCALE = 0.05
DDPG_POLYAK_RATE = 0.15  # of the target networks' soft update after each round
DDPG_VALIDATION_COUNT = 4
MODE_SCHEDULE = TrainingSchedule(step_count=128, batch_size=256, learning_rate=1e-2, weight_decay=5, validation_count=1)
MODE_LOGIT_SCALE = 100  # multiplies a trained mode network's logits, so that sampling nearly always selects the argmax


def _get_embedding_tables(network: WarmStartNetwork) -> tuple[Array]:
    return (network.item_vectors,)


def _get_embedding_rows(
    network: WarmStartNetwork, constants: None, examples: WarmStartExamples, key: PRNGKeyArray
) -> tuple[Array]:
    return (jnp.append(examples.memory.items, examples.target_item),)


_SPARSE_EMBEDDINGS = SparseEmbeddingSpec(_get_embedding_tables, _get_embedding_rows)


def create_drr_reader(config: DDPGConfig, rng: np.random.Generator) -> WeightedAverageReader:
    """Returns DRR's reader, with equal weights on `config.history` slots. `rng` is unused."""
    return WeightedAverageReader(to_device_float32(np.zeros(config.history)))


def create_drrm_reader(config: DRRMConfig, rng: np.random.Generator) -> MemoryReader:
    """Returns DRRM's reader for the mode `config.read`, with an untrained mode network drawn from `rng`."""
    return MemoryReader.initialize(rng, config.width, config.read)


def compute_noise_scale(training_fraction: float) -> float:
    """Returns the scale of the exploration noise, which decays exponentially as `training_fraction` goes to 1."""
    return INITIAL_NOISE_SCALE * (FINAL_NOISE_SCALE / INITIAL_NOISE_SCALE) ** training_fraction


def _scale_item_factors(factor_scorer: MatrixFactorisationScorer, likes: TrainingData) -> Array:
    """Returns the item factors, scaled so that their mean norm over the events of `likes` is `EMBEDDING_NORM`."""
    item_factors = np.asarray(factor_scorer.item_factors)
    mean_norm = np.linalg.norm(item_factors[likes.events.item], axis=1).mean()
    return to_device_float32(item_factors * EMBEDDING_NORM / (mean_norm + 1e-9))


def _run_warm_start(
    scorer: ActorScorer, config: DDPGConfig, transitions: DDPGTransitions, max_step_count: int, context: FitContext
) -> tuple[ActorScorer, int]:
    """Trains the actor and the item vectors to predict the next item. Returns the best scorer and its step count."""

    def build_scorer(network: WarmStartNetwork) -> ActorScorer:
        return dataclasses.replace(scorer, actor=network.actor, item_vectors=network.item_vectors)

    learning_rate = 4 * config.learning_rate
    network, step_count = fit_by_gradient_descent(
        compute_warm_start_loss,
        WarmStartNetwork(scorer.actor, scorer.item_vectors),
        WarmStartExamples(transitions.memory, transitions.target_item),
        TrainingSchedule(max_step_count, config.batch, learning_rate, config.weight_decay, validation_count=8),
        context.rng,
        compute_validation_loss=context.build_validation_loss(build_scorer),
        sparse_embeddings=_SPARSE_EMBEDDINGS,
        budget=context.budget.allocate_fraction(0.6),
        label="Pretraining the actor",
    )
    return build_scorer(network), step_count


def _fit_mode_network(
    scorer: ActorScorer, config: DDPGConfig, full_data: TrainingData, validation_mask: np.ndarray, context: FitContext
) -> ActorScorer:
    """Returns `scorer` with its mode network, if it has a learned one, trained on the validation likes.

    On training events the user vector already encodes the target item, so the global mode would always win there.
    """
    reader = scorer.actor.reader
    if not isinstance(reader, MemoryReader):
        return scorer
    is_mode_fixed = np.asarray(reader.mode_logit_offsets).any()
    is_validation_like = validation_mask[full_data.is_liked]
    if is_mode_fixed or not is_validation_like.any():
        return scorer

    likes = full_data.select_likes()
    transitions = build_ddpg_transitions(likes, config, scorer.factor_scorer, context.rng, is_validation_like)
    mode_network, _ = fit_by_gradient_descent(
        compute_mode_loss,
        reader.mode_network,
        transitions,
        MODE_SCHEDULE,
        context.rng,
        constants=WarmStartNetwork(scorer.actor, scorer.item_vectors),
        budget=context.budget,
        label="Fitting the mode network",
    )

    def scale_weights(weights: Array) -> Array:
        return to_device_float32(MODE_LOGIT_SCALE * np.asarray(weights))

    output_layer = jax.tree.map(scale_weights, mode_network.layers[-1])
    mode_network = eqx.tree_at(lambda network: network.layers[-1], mode_network, output_layer)
    return eqx.tree_at(lambda scorer: scorer.actor.reader.mode_network, scorer, mode_network)


def _run_ddpg(
    initial_scorer: ActorScorer,
    likes: TrainingData,
    config: DDPGConfig,
    transitions: DDPGTransitions,
    round_count: int,
    context: FitContext,
) -> tuple[ActorScorer, int]:
    """Returns the checkpoint with the best validation score, or else the latest, and its number of rounds.

    A warm-started `initial_scorer` is a checkpoint with 0 rounds.
    """
    rng = context.rng
    compute_validation_score = context.compute_validation_score
    like_counts = np.bincount(likes.events.item, minlength=likes.catalogue.n_items)
    negatives = np.argsort(-like_counts, kind="stable")[:DDPG_NEGATIVE_COUNT].astype(np.int32)
    is_negative = np.isin(np.arange(len(like_counts)), negatives)
    negatives, is_negative = jax.device_put((negatives, is_negative))

    networks = DDPGNetworks.initialize(rng, initial_scorer.actor, initial_scorer.item_vectors.shape[1])
    target_networks = networks
    optimizer_state = initialize_optimizer_state(networks)
    learning_rate = config.learning_rate / 4 if config.warm_start else config.learning_rate
    learning_rates = np.full(STEPS_PER_ROUND, learning_rate)
    rounds_per_validation = math.ceil(round_count / DDPG_VALIDATION_COUNT)

    best_scorer = initial_scorer
    best_round_count = 0
    best_score = -np.inf
    if compute_validation_score is not None and config.warm_start:
        best_score = compute_validation_score(initial_scorer)

    for round_index in track_progress(range(round_count), "Learning the policy"):
        constants = DDPGLossConstants(
            target_networks=target_networks,
            item_vectors=initial_scorer.item_vectors,
            item_biases=initial_scorer.item_biases,
            negatives=negatives,
            is_negative=is_negative,
            noise_scale=to_device_float32(compute_noise_scale(round_index / round_count)),
            discount=to_device_float32(config.discount),
            is_warm_started=config.warm_start,
        )
        batch_rows = rng.integers(len(transitions.target_item), size=(STEPS_PER_ROUND, config.batch))
        batches = take_rows(transitions, batch_rows)
        networks, optimizer_state = run_optimizer_steps(
            compute_ddpg_loss, networks, optimizer_state, constants, batches, learning_rates, config.weight_decay, rng
        )
        if not is_finite(networks):
            break
        target_networks = polyak_update(target_networks, networks, np.float32(DDPG_POLYAK_RATE))

        is_budget_exhausted = context.budget.remaining_seconds <= 0
        remaining_round_count = round_count - 1 - round_index
        if is_budget_exhausted or remaining_round_count % rounds_per_validation == 0:
            scorer = dataclasses.replace(initial_scorer, actor=networks.actor)
            score = round_index if compute_validation_score is None else compute_validation_score(scorer)
            if score > best_score:
                best_scorer = scorer
                best_round_count = round_index + 1
                best_score = score
        if is_budget_exhausted:
            break
    return best_scorer, best_round_count


def _compute_ddpg_round_count(likes: TrainingData, config: DDPGConfig) -> int:
    if config.warm_start:
        step_count = likes.compute_step_count(2 / config.batch, 256, 600)
    else:
        step_count = likes.compute_step_count(8 / config.batch, 256, 8000)
    return step_count // STEPS_PER_ROUND + 1


def fit_actor[Config: DDPGConfig](
    data: TrainingData,
    context: FitContext,
    config: Config,
    create_reader: Callable[[Config, np.random.Generator], Reader],
    full_data: TrainingData,
    validation_mask: Bool[np.ndarray, " events"],
    runs_ddpg: bool = True,
) -> FitResult:
    """Fits an `ActorScorer`.

    A refit continues from the previous fit's factors, so that their axes stay valid for the mode network.

    Args:
        data: `full_data` without the events of `validation_mask`, or all of it in a refit.
        context: The validation score, the random generator, the budget and, in a refit, the previous result.
        config: The hyperparameters.
        create_reader: `create_drrm_reader` or `create_drr_reader`.
        full_data: The training and validation events.
        validation_mask: The events of `full_data` on which a warm-started mode network is trained.
        runs_ddpg: If false, fitting ends after the warm start.

    Returns:
        The scorer, and the hyperparameters for a refit: those of the factorisation, the warm start's "steps", and
        DDPG's "rounds".
    """
    rng = context.rng
    likes = data.select_likes()
    previous_scorer = None
    previous_factorisation = None
    previous_hyperparameters: dict[str, Any] = {}
    if context.previous_result is not None:
        previous_scorer = context.get_previous_scorer(ActorScorer)
        previous_hyperparameters = dict(context.previous_result.hyperparameters)
        previous_factorisation = FitResult(previous_scorer.factor_scorer, previous_hyperparameters)

    factor_context = context._replace(
        budget=context.budget.allocate_fraction(0.3), previous_result=previous_factorisation
    )
    factorisation = fit_als(likes, factor_context, EmbeddingConfig.model_construct(width=config.width))
    factor_scorer = factorisation.scorer
    assert isinstance(factor_scorer, MatrixFactorisationScorer)

    if previous_scorer is not None and config.warm_start:
        reader = previous_scorer.actor.reader
    else:
        reader = create_reader(config, rng)
    transitions = build_ddpg_transitions(likes, config, factor_scorer, rng)
    scorer = ActorScorer(
        factor_scorer=factor_scorer,
        item_vectors=_scale_item_factors(factor_scorer, likes),
        item_biases=to_device_float32(compute_popularity_scores(likes) * config.warm_start),  # the paper has none
        actor=Actor.initialize(rng, reader, config.width, has_skip_connection=config.warm_start),
        memory_size=config.history,
    )

    step_count = previous_hyperparameters.get("steps", likes.compute_step_count(8 / config.batch, 128, 3000))
    if config.warm_start and step_count > 0:
        scorer, step_count = _run_warm_start(scorer, config, transitions, step_count, context)
    if config.warm_start and previous_scorer is None:
        scorer = _fit_mode_network(scorer, config, full_data, validation_mask, context)

    default_round_count = _compute_ddpg_round_count(likes, config) if runs_ddpg else 0
    round_count = previous_hyperparameters.get("rounds", default_round_count)
    scorer, round_count = _run_ddpg(scorer, likes, config, transitions, round_count, context)
    return FitResult(scorer, {**factorisation.hyperparameters, "steps": step_count, "rounds": round_count})
