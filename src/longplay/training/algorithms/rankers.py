"""Trains DRN, IDQN and their baselines, which rank retrieved candidates by the same features."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from longplay.agents.drn.network import DuelingNetwork
from longplay.agents.idqn import IDQNNetwork
from longplay.agents.rankers.baselines import FactorisationMachine, LinearNetwork, WideAndDeep
from longplay.agents.rankers.fit import (
    BodyFactory,
    NetworkFitFunction,
    RankerDataset,
    create_reranker,
    fit_q_network,
    fit_ranker,
    fit_response_network,
    fit_ridge_network,
    learn_long_term_value,
)
from longplay.agents.rankers.ranker import NETWORK_SCORER_NAME, LongTermValue, Reranker, get_ranker
from longplay.report.types import MethodReport
from longplay.runtime.budget import TimeBudget
from longplay.scorers.base import FitContext, FitResult, Scorer, TrainingData
from longplay.scorers.content import has_content
from longplay.scorers.fitters import ScorerFitter, build_scorer_fitters
from longplay.scorers.selection import SelectionResult, select_model
from longplay.scorers.stacking import REPEAT_ITEM_MEMBER
from longplay.scorers.validation import MAX_RANKED_EVENTS, MAX_SLOW_RANKED_EVENTS
from longplay.settings.algorithms import DRNConfig, IDQNConfig, LinUCBConfig, QRankerConfig, RankerConfig
from longplay.settings.spec import Stage
from longplay.training.job import TrainedAgent, TrainingJob
from longplay.training.report import LongTermFindings, build_training_report

RETRIEVER_MEMBER = "retriever"
WARM_START_BUDGET_FRACTION = 0.7
NO_SKIP_TOWER_NOTE = "This log has no skips, so IDQN has no skip tower. Log the items that were shown and not taken."


class Retrievers(NamedTuple):
    """The scorer that generates a ranker's candidates, fitted without the validation events and with them."""

    for_validation: Scorer | None
    final: Scorer | None


NO_RETRIEVERS = Retrievers(None, None)


def fit_drn(job: TrainingJob, config: DRNConfig) -> TrainedAgent:
    """Trains DRN: a dueling Q-network over time-window features."""
    create_body = partial(DuelingNetwork.initialize, dueling=config.dueling)
    return _fit_q_ranker(job, config, create_body, notes=[])


def fit_idqn(job: TrainingJob, config: IDQNConfig) -> TrainedAgent:
    """Trains IDQN: a Q-network with one tower for likes and one for skips."""
    create_body = partial(IDQNNetwork.initialize, dueling=config.dueling, time_order=config.time_order)
    notes = [NO_SKIP_TOWER_NOTE] if job.data.feedback_type == "choice" else []
    return _fit_q_ranker(job, config, create_body, notes)


def fit_lr(job: TrainingJob, config: RankerConfig) -> TrainedAgent:
    """Trains logistic regression."""
    return fit_supervised_ranker(job, config, LinearNetwork.initialize)


def fit_fm(job: TrainingJob, config: RankerConfig) -> TrainedAgent:
    """Trains a factorisation machine."""
    return fit_supervised_ranker(job, config, FactorisationMachine.initialize)


def fit_wide_deep(job: TrainingJob, config: RankerConfig) -> TrainedAgent:
    """Trains Wide & Deep."""
    return fit_supervised_ranker(job, config, WideAndDeep.initialize)


def fit_supervised_ranker(job: TrainingJob, config: RankerConfig, create_body: BodyFactory) -> TrainedAgent:
    """Trains a ranker that predicts the next response with the network that `create_body` initialises."""
    fit_network = partial(fit_response_network, create_body, job.agent_name)
    selection = _fit_head(job, config, fit_network, job.budget)
    agent = create_reranker(get_ranker_dataset(job, config), selection.head)
    return _build_result(job, agent, selection, {"notes": []})


def fit_linucb(job: TrainingJob, config: LinUCBConfig) -> TrainedAgent:
    """Trains LinUCB: ridge regression, with its confidence width as the long-term value."""
    selection = _fit_head(job, config, fit_ridge_network, job.budget)

    def create_agent() -> Reranker:
        dataset = get_ranker_dataset(job, config)
        embeddings = get_ranker(selection.head).network.embeddings
        _, confidence_network = dataset.build_ridge_regression(embeddings, dataset.rows).solve_networks()
        return create_reranker(dataset, selection.head, LongTermValue.from_network(confidence_network, config.optimism))

    return _build_result(job, _get_or_create_agent(job, config, create_agent), selection, {"notes": []})


def _fit_q_ranker(job: TrainingJob, config: QRankerConfig, create_body: BodyFactory, notes: list[str]) -> TrainedAgent:
    if config.warm_start:
        fit_network = partial(fit_response_network, create_body, job.agent_name)
        selection = _fit_head(job, config, fit_network, job.budget.allocate_fraction(WARM_START_BUDGET_FRACTION))
    else:
        fit_network = partial(fit_q_network, create_body, config)
        selection = _fit_head(job, config, fit_network, job.budget, is_warm_started=False)

    def create_agent() -> Reranker:
        dataset = get_ranker_dataset(job, config)
        value = None
        if config.warm_start and (config.discount or dataset.compute_activeness_weight()):
            rng = np.random.default_rng([job.seed, 8])
            network = dataset.create_network(create_body, rng)
            value = learn_long_term_value(config, dataset, network, dataset.rows, selection.head, rng, job.budget)
        return create_reranker(dataset, selection.head, value, is_warm_started=config.warm_start)

    agent = _get_or_create_agent(job, config, create_agent)
    method_report: MethodReport = {"notes": notes}
    if agent.long_term_value:
        method_report["trust_in_the_future"] = float(agent.long_term_value.shrinkage)
    return _build_result(job, agent, selection, method_report)


def _get_or_create_agent(job: TrainingJob, config: RankerConfig, create_agent: Callable[[], Reranker]) -> Reranker:
    return job.shared.get_or_compute("ranker agent", create_agent, job.build_cache_key(config, Stage.AGENT))


def _build_result(
    job: TrainingJob, agent: Reranker, selection: SelectionResult, method_report: MethodReport
) -> TrainedAgent:
    report = build_training_report(job, selection, LongTermFindings())
    report["method"] = method_report
    return TrainedAgent(agent, selection, report, ann_index=None)


def _fit_head(
    job: TrainingJob,
    config: RankerConfig,
    fit_network: NetworkFitFunction,
    budget: TimeBudget,
    *,
    is_warm_started: bool = True,
) -> SelectionResult:
    """Returns a head of the network, popularity and the retriever. Without a warm start, it has the network alone."""

    def fit_head() -> SelectionResult:
        retrievers = fit_retrievers(job, budget.allocate_fraction(0.25)) if config.retrieve else NO_RETRIEVERS
        fitters = build_scorer_fitters(["popularity"], job.data.settings)
        fit = partial(fit_ranker, fit_network, get_ranker_dataset(job, config), retrievers)
        fitters[NETWORK_SCORER_NAME] = ScorerFitter(fit)
        has_retriever = retrievers.final is not None
        if has_retriever and config.vote and is_warm_started:
            fitters[RETRIEVER_MEMBER] = ScorerFitter(partial(_get_fitted_retriever, retrievers))
        member_names = tuple(fitters) if is_warm_started else (NETWORK_SCORER_NAME,)
        max_ranked_events = MAX_RANKED_EVENTS if has_retriever else MAX_SLOW_RANKED_EVENTS
        validation_mask = job.shared.ranker_validation_mask
        return select_model(
            job.data, validation_mask, job.agent_name, job.seed, budget, fitters, member_names, max_ranked_events
        )

    # Without a warm start the head is the Q-network, so the value function's keys affect it too.
    last_stage = Stage.HEAD if is_warm_started else Stage.VALUE
    return job.shared.get_or_compute("network head", fit_head, job.build_cache_key(config, last_stage))


def _get_fitted_retriever(retrievers: Retrievers, data: TrainingData, context: FitContext) -> FitResult:
    retriever = retrievers.final if context.previous_result else retrievers.for_validation
    assert retriever is not None
    return FitResult(retriever, is_refit_required=True)


def get_ranker_dataset(job: TrainingJob, config: RankerConfig) -> RankerDataset:
    """Returns the feature rows of `job.data`, which rankers share if their `config` selects the same features."""

    def build_dataset() -> RankerDataset:
        rng = np.random.default_rng([job.seed, 7])
        return RankerDataset.from_training_data(job.data, config, job.shared.ranker_validation_mask, rng)

    dataset = job.shared.get_or_compute("ranker dataset", build_dataset, config.get_cache_key(Stage.DATASET))
    return dataset._replace(data=job.data, config=config)


def fit_retrievers(job: TrainingJob, budget: TimeBudget) -> Retrievers:
    """Returns a blend of cheap scorers that predicts a user's likes, fitted within `budget` unless it is cached."""
    data = job.shared.data
    likes = data.select_likes()
    validation_mask = job.shared.ranker_validation_mask[data.is_liked]
    if validation_mask.all() or not validation_mask.any():
        validation_mask = np.arange(len(validation_mask)) % 10 == 1
    if not validation_mask.any():
        return NO_RETRIEVERS
    is_implicit = data.feedback_type == "choice"

    def fit_blend() -> SelectionResult:
        member_names = ["popularity", "recent", "knn"]
        if has_content(likes):
            member_names.append("content")
        fitters = build_scorer_fitters(member_names, data.settings)
        # With skips the retriever only generates candidates, so its weights need not be exact.
        max_ranked_events = MAX_RANKED_EVENTS if is_implicit else MAX_RANKED_EVENTS // 4
        return select_model(
            likes, validation_mask, RETRIEVER_MEMBER, job.seed, budget, fitters, tuple(member_names), max_ranked_events
        )

    selection = job.shared.get_or_compute("retriever", fit_blend)
    if is_implicit or likes.eligibility_rules.allows_repeats:
        return Retrievers(selection.validation_head, selection.head)
    # The retriever's score is also blended into the prediction for a shown item, and an item that was liked before
    # may be liked again. So it must not suppress repeats.
    return Retrievers(
        selection.validation_head.drop_member(REPEAT_ITEM_MEMBER), selection.head.drop_member(REPEAT_ITEM_MEMBER)
    )
