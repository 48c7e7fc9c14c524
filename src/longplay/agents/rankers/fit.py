"""Offline training of a ranker: first the next response, and then the long-term value."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from longplay.agents.drn.network_types import RankerInputSizes
from longplay.agents.rankers.baselines import LinearNetwork
from longplay.agents.rankers.double_dqn import DoubleQLearner, create_long_term_value
from longplay.agents.rankers.encoder_fit import fit_input_encoder
from longplay.agents.rankers.inputs import FeatureExtractor, InputEncoder
from longplay.agents.rankers.linucb import RidgeRegression
from longplay.agents.rankers.ranker import LongTermValue, Ranker, RankerNetwork, Reranker
from longplay.agents.rankers.replay_learner import build_replay_buffer
from longplay.agents.rankers.supervised import ResponseExamples, compute_response_loss, evaluate_response_loss
from longplay.agents.rankers.training_rows import (
    RankerRows,
    build_counter_timeline,
    build_ranker_rows,
    compute_counter_times,
    create_feature_extractor,
)
from longplay.agents.rankers.transitions import QObjective, build_q_objective, build_ranker_transitions
from longplay.learning.likelihoods import apply_link
from longplay.learning.optimizer import STEPS_PER_ROUND, TrainingSchedule, fit_by_gradient_descent, is_finite
from longplay.nets.layers import sample_normal_weights, to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.runtime.progress import track_progress
from longplay.scorers.base import FitContext, FitResult, Scorer, TrainingData
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.settings.algorithms import QRankerConfig, RankerConfig
from longplay.state.item_states import DRN_WINDOWS, ItemCounterSnapshot
from longplay.state.replay import take_rows

AUTO_ACTIVENESS_WEIGHT_VISITS = 12  # `activeness_weight=auto` is the mean reward of this many visits
MAX_RANKER_VALIDATION_ROWS = 16_384
BodyFactory = Callable[[np.random.Generator, RankerInputSizes], Callable]  # initialises the body of a `RankerNetwork`


class RankerDataset(NamedTuple):
    """A whole log as rows. Their features depend only on earlier events, so the fit and the refit share them."""

    data: TrainingData
    config: RankerConfig
    feature_extractor: FeatureExtractor
    input_encoder: InputEncoder
    rows: RankerRows
    validation_mask: Bool[np.ndarray, " rows"]

    @classmethod
    def from_training_data(
        cls,
        data: TrainingData,
        config: RankerConfig,
        validation_mask: Bool[np.ndarray, " events"],
        rng: np.random.Generator,
    ) -> RankerDataset:
        """Returns the rows of `data` for `config`, with candidates from `rng`. `validation_mask` marks its events."""
        feature_extractor = create_feature_extractor(data, config)
        rows, event_indices = build_ranker_rows(data, config, feature_extractor, rng, validation_mask=validation_mask)
        input_encoder = fit_input_encoder(data, rows)
        return cls(data, config, feature_extractor, input_encoder, rows, validation_mask[event_indices])

    @property
    def embedding_size(self) -> int:
        """The length of an embedding. Predicting a choice needs more than a response, which features mostly explain."""
        if self.data.feedback_type == "choice":
            return self.config.width // 2
        return self.config.width // 4

    def create_network(self, create_body: BodyFactory, rng: np.random.Generator, bias: float = 0.0) -> RankerNetwork:
        """Returns an untrained network with a body from `create_body`, weights from `rng`, and `bias`."""
        input_sizes = self.input_encoder.get_input_sizes(self.embedding_size, self.feature_extractor.has_skip_features)
        body = create_body(rng, input_sizes)
        return RankerNetwork.initialize(rng, self.input_encoder, self.embedding_size, body, bias)

    def build_ridge_regression(self, embeddings: np.ndarray, rows: RankerRows) -> RidgeRegression:
        """Returns LinUCB's regression over `rows`, with the fixed table `embeddings`."""
        feedback_type = self.data.feedback_type
        regression = RidgeRegression(embeddings, self.input_encoder, feedback_type, self.config.weight_decay)
        return regression.add_examples(ResponseExamples.from_rows(rows, feedback_type))

    def compute_activeness_weight(self) -> float:
        """Returns beta of DRN's total reward (equation 6) in units of the reward scale, or 0 without timestamps."""
        data = self.data
        if not data.has_timestamps:
            return 0.0
        if self.config.activeness_weight == "auto":
            mean_visit_reward = float(data.scaled_rewards.sum()) / data.events.is_visit_start.sum()
            return AUTO_ACTIVENESS_WEIGHT_VISITS * abs(mean_visit_reward)
        return self.config.activeness_weight / float(data.catalogue.reward_scale)


def _compute_q_step_count(data: TrainingData, objective: QObjective, batch_size: int) -> int:
    if not objective.is_warm_started:
        epoch_count = 4
        step_count_range = (512, 1500)
    elif objective.is_implicit_feedback:
        epoch_count = 1
        step_count_range = (256, 256)
    else:
        epoch_count = 2
        step_count_range = (512, 768)
    return data.compute_step_count(epoch_count / batch_size, *step_count_range)


def learn_long_term_value(
    config: QRankerConfig,
    dataset: RankerDataset,
    network: RankerNetwork,
    rows: RankerRows,
    head: ScorerEnsemble | None,
    rng: np.random.Generator,
    budget: TimeBudget,
) -> LongTermValue:
    """Trains a Q-network offline by double DQN.

    Args:
        config: The hyperparameters.
        dataset: The log and its input encoder.
        network: The initial weights.
        rows: The rows of `dataset` to train on.
        head: Predicts the immediate reward. If it is None, `network` learns all of Q.
        rng: Samples the transitions.
        budget: Training stops after the round in which it expires.

    Returns:
        The trained value. If a round diverges, it is the value before that round, with a shrinkage of 0.
    """
    data = dataset.data
    objective = build_q_objective(data, config, dataset.compute_activeness_weight())
    replay_buffer = build_replay_buffer(rows, head, data.feedback_type)
    transitions = build_ranker_transitions(rows, np.arange(len(rows.user)), rows.time.max(), objective)
    initial_value = create_long_term_value(network, replay_buffer, transitions, objective)
    learner = DoubleQLearner(initial_value, dataset.input_encoder, objective, config.cautious, rng)

    round_count = _compute_q_step_count(data, objective, config.batch) // STEPS_PER_ROUND + 1
    learning_rate = config.learning_rate / 2 if objective.is_warm_started else config.learning_rate
    learning_rates = np.full(STEPS_PER_ROUND, learning_rate)
    for _ in track_progress(range(round_count), "Learning Q"):
        previous_value = learner.target_value
        learner.run_training_round(replay_buffer, transitions, learning_rates, config.batch, config.weight_decay)
        if not is_finite(learner.target_value):
            return previous_value._replace(shrinkage=to_device_float32(0.0))
        if budget.remaining_seconds <= 0:
            break
    learner.update_shrinkage(data.catalogue, replay_buffer, transitions)
    return learner.target_value


# (dataset, training_rows, previous_network, data, context) -> the network and its step count.
# `training_rows` and `data` exclude the validation events in the first fit, and include them in the refit.
# `previous_network` is None in the first fit, and the first fit's result in the refit.
NetworkFitFunction = Callable[
    [RankerDataset, RankerRows, RankerNetwork | None, TrainingData, FitContext], tuple[RankerNetwork, int]
]


def fit_ridge_network(
    dataset: RankerDataset,
    training_rows: RankerRows,
    previous_network: RankerNetwork | None,
    data: TrainingData,
    context: FitContext,
) -> tuple[RankerNetwork, int]:
    """A `NetworkFitFunction` that solves LinUCB's ridge regression on fixed random embeddings."""
    template_network = dataset.create_network(LinearNetwork.initialize, context.rng)
    if previous_network is None:
        table_shape = (len(template_network.embeddings), 2 * dataset.embedding_size)
        embeddings = sample_normal_weights(context.rng, table_shape, 1.0)
    else:
        embeddings = previous_network.embeddings
    mean_network, _ = dataset.build_ridge_regression(embeddings, training_rows).solve_networks()
    return mean_network, 0


def fit_q_network(
    create_body: BodyFactory,
    config: QRankerConfig,
    dataset: RankerDataset,
    training_rows: RankerRows,
    previous_network: RankerNetwork | None,
    data: TrainingData,
    context: FitContext,
) -> tuple[RankerNetwork, int]:
    """With `create_body` and `config` bound, a `NetworkFitFunction` that learns all of Q, without a warm start.

    The refit ignores `previous_network`, and starts from random weights again.
    """
    network = dataset.create_network(create_body, context.rng)
    q_function = learn_long_term_value(config, dataset, network, training_rows, None, context.rng, context.budget)
    return q_function.network, 0


def _get_previous_step_count(context: FitContext) -> int:
    if context.previous_result is None:
        return 0
    return context.previous_result.hyperparameters["steps"]


def _get_validation_mask_or_all_rows(dataset: RankerDataset) -> Bool[np.ndarray, " rows"]:
    if dataset.validation_mask.any():
        return dataset.validation_mask
    return np.ones_like(dataset.validation_mask)


def _fine_tune_response_network(
    network: RankerNetwork, label: str, dataset: RankerDataset, context: FitContext
) -> tuple[RankerNetwork, int]:
    """Continues training `network` on the validation rows, which are new to it, and on a sample of the other rows."""
    config = dataset.config
    feedback_type = dataset.data.feedback_type
    sampling_rate = 2 * dataset.validation_mask.mean()
    is_sampled = context.rng.random(len(dataset.validation_mask)) < sampling_rate
    is_selected = _get_validation_mask_or_all_rows(dataset) | is_sampled
    examples = ResponseExamples.from_rows(take_rows(dataset.rows, is_selected), feedback_type)

    previous_step_count = _get_previous_step_count(context)
    step_count = int(previous_step_count * is_selected.mean()) // 2 + 1
    network, _ = fit_by_gradient_descent(
        compute_response_loss,
        network,
        examples,
        TrainingSchedule(step_count, config.batch, config.learning_rate / 3, config.weight_decay),
        context.rng,
        constants=(dataset.input_encoder, feedback_type),
        budget=context.budget,
        label=f"Fitting {label}",
    )
    return network, previous_step_count


def fit_response_network(
    create_body: BodyFactory,
    label: str,
    dataset: RankerDataset,
    training_rows: RankerRows,
    previous_network: RankerNetwork | None,
    data: TrainingData,
    context: FitContext,
) -> tuple[RankerNetwork, int]:
    """With `create_body` and `label` bound, a `NetworkFitFunction` that learns the next response by supervision.

    `label` names the network in progress messages. The refit fine-tunes `previous_network`.
    """
    if previous_network is not None:
        return _fine_tune_response_network(previous_network, label, dataset, context)
    config = dataset.config
    feedback_type = dataset.data.feedback_type

    validation_indices = context.rng.permutation(np.flatnonzero(_get_validation_mask_or_all_rows(dataset)))
    validation_rows = take_rows(dataset.rows, validation_indices[:MAX_RANKER_VALIDATION_ROWS])
    compute_validation_loss = partial(
        evaluate_response_loss,
        input_encoder=dataset.input_encoder,
        feedback_type=feedback_type,
        examples=ResponseExamples.from_rows(validation_rows, feedback_type),
    )
    if feedback_type == "choice":
        bias = 0.0
        epoch_count = 4
    else:
        bias = float(apply_link(feedback_type, data.scaled_rewards.mean()))
        epoch_count = 3
    step_count = data.compute_step_count(epoch_count / config.batch, 256, 2500)
    return fit_by_gradient_descent(
        compute_response_loss,
        dataset.create_network(create_body, context.rng, bias),
        ResponseExamples.from_rows(training_rows, feedback_type),
        TrainingSchedule(step_count, config.batch, config.learning_rate, config.weight_decay),
        context.rng,
        constants=(dataset.input_encoder, feedback_type),
        compute_validation_loss=compute_validation_loss,
        budget=context.budget,
        label=f"Fitting {label}",
    )


def fit_ranker(
    fit_network: NetworkFitFunction,
    dataset: RankerDataset,
    retrievers: tuple[Scorer | None, Scorer | None],
    data: TrainingData,
    context: FitContext,
) -> FitResult:
    """Fits a `Ranker`, or refits the one in `context.previous_result`.

    Args:
        fit_network: Fits the network. A refit skips it if the budget has expired.
        dataset: The rows of the whole log.
        retrievers: The retriever fitted without the validation events, for the first fit, and the one fitted with them,
            for the refit.
        data: The events of this fit.
        context: The random generator, the budget and any previous result.
    """
    validation_retriever, final_retriever = retrievers
    training_rows = dataset.rows
    if context.previous_result is None:
        retriever = validation_retriever
        previous_network = None
        if not dataset.validation_mask.all():
            training_rows = take_rows(dataset.rows, ~dataset.validation_mask)
    else:
        retriever = final_retriever
        previous_network = context.get_previous_scorer(Ranker).network

    if previous_network is not None and context.budget.remaining_seconds <= 0:
        network = previous_network
        step_count = _get_previous_step_count(context)
    else:
        network, step_count = fit_network(dataset, training_rows, previous_network, data, context)

    timeline = build_counter_timeline(data, compute_counter_times(data))
    final_item_states = jax.device_get(timeline.compute_catalogue_states(data.catalogue.n_items))
    ranker = Ranker(
        network=network,
        feature_extractor=dataset.feature_extractor,
        input_encoder=dataset.input_encoder,
        counter_snapshot=ItemCounterSnapshot(
            to_device_float32(final_item_states.compute_counter_features(DRN_WINDOWS))
        ),
        retriever=retriever,
        candidate_count=dataset.config.candidates,
    )
    return FitResult(ranker, {"steps": step_count}, is_refit_required=True)


def create_reranker(
    dataset: RankerDataset,
    head: ScorerEnsemble,
    long_term_value: LongTermValue | None = None,
    *,
    is_warm_started: bool = True,
) -> Reranker:
    """Returns the agent with `head`, `long_term_value` and `is_warm_started`, and the other weights from `dataset`."""
    conservatism = dataset.config.conservatism * dataset.data.compute_exposure_imbalance()
    return Reranker(
        head=head,
        long_term_value=long_term_value,
        activeness_weight=to_device_float32(dataset.compute_activeness_weight()),
        conservatism=to_device_float32(conservatism),
        is_warm_started=is_warm_started,
    )
