"""Trains DRRM and its baselines, which learn from likes alone to predict the next item."""

from collections.abc import Callable
from functools import partial
from typing import Any

from longplay.agents.base import Agent, ConservativeAgent, Myopic
from longplay.agents.drrm.fit import create_drr_reader, create_drrm_reader, fit_actor
from longplay.agents.rankers.ranker import NETWORK_SCORER_NAME
from longplay.errors import InputError
from longplay.nets.layers import to_device_float32
from longplay.scorers.base import FitContext, FitFunction, FitResult, TrainingData
from longplay.scorers.fitters import ScorerFitter, build_scorer_fitters
from longplay.scorers.pairwise import (
    create_bpr_network,
    create_dream_network,
    create_fpmc_network,
    create_rum_network,
    fit_pairwise,
)
from longplay.scorers.selection import SelectionResult, select_model
from longplay.scorers.validation import MAX_RANKED_EVENTS
from longplay.settings.algorithms import DDPGConfig, DRRMConfig, NetworkConfig, PairwiseConfig, RUMConfig
from longplay.settings.spec import Stage
from longplay.training.job import TrainedAgent, TrainingJob
from longplay.training.report import LongTermFindings, build_training_report


def fit_drrm(job: TrainingJob, config: DRRMConfig) -> TrainedAgent:
    """Trains DRRM: DDPG with an actor that reads a user memory."""
    return _fit_ddpg_agent(job, config, create_drrm_reader)


def fit_drr(job: TrainingJob, config: DDPGConfig) -> TrainedAgent:
    """Trains DRR: DDPG with an actor that reads a weighted average of the history."""
    return _fit_ddpg_agent(job, config, create_drr_reader)


def fit_bpr(job: TrainingJob, config: PairwiseConfig) -> TrainedAgent:
    """Trains BPR matrix factorisation."""
    return _fit_pairwise_agent(job, config, create_bpr_network)


def fit_fpmc(job: TrainingJob, config: PairwiseConfig) -> TrainedAgent:
    """Trains FPMC."""
    return _fit_pairwise_agent(job, config, create_fpmc_network)


def fit_dream(job: TrainingJob, config: PairwiseConfig) -> TrainedAgent:
    """Trains DREAM."""
    return _fit_pairwise_agent(job, config, create_dream_network)


def fit_rum(job: TrainingJob, config: RUMConfig) -> TrainedAgent:
    """Trains RUM."""
    return _fit_pairwise_agent(job, config, create_rum_network)


# The two closures below can go to a cluster, so neither refers to `job`, which holds the shared cache.


def _fit_ddpg_agent(job: TrainingJob, config: DDPGConfig, create_reader: Callable[..., Any]) -> TrainedAgent:
    full_data = job.data
    validation_mask = job.shared.ranker_validation_mask

    def fit_scorer(data: TrainingData, context: FitContext) -> FitResult:
        return fit_actor(data, context, config, create_reader, full_data, validation_mask)

    return _fit_agent(job, config, fit_scorer, blends_popularity=config.warm_start)


def _fit_pairwise_agent(job: TrainingJob, config: PairwiseConfig, create_network: Callable[..., Any]) -> TrainedAgent:
    label = job.agent_name

    def fit_scorer(data: TrainingData, context: FitContext) -> FitResult:
        return fit_pairwise(data, context, config, create_network, label)

    return _fit_agent(job, config, fit_scorer, blends_popularity=True)


def _fit_agent(
    job: TrainingJob, config: NetworkConfig, fit_scorer: FitFunction, *, blends_popularity: bool
) -> TrainedAgent:
    fit_head = partial(_fit_head, job, fit_scorer, blends_popularity)
    selection = job.shared.get_or_compute("network head", fit_head, job.build_cache_key(config, Stage.VALUE))
    agent: Agent
    if job.data.feedback_type == "choice":
        agent = Myopic(selection.head)
    else:
        conservatism = config.conservatism * job.data.compute_exposure_imbalance()
        agent = ConservativeAgent(selection.head, NETWORK_SCORER_NAME, to_device_float32(conservatism))
    report = build_training_report(job, selection, LongTermFindings())
    report["method"] = {}
    return TrainedAgent(agent, selection, report, job.build_index(agent))


def _fit_head(job: TrainingJob, fit_scorer: FitFunction, blends_popularity: bool) -> SelectionResult:
    validation_mask = job.shared.ranker_validation_mask
    if not job.data.is_liked[~validation_mask].any():
        raise InputError(
            f"Agent {job.agent_name} learns from likes, and this log has none before its last tenth. "
            "Use a log with more likes."
        )
    fitters = build_scorer_fitters(["popularity"], job.data.settings)
    fitters[NETWORK_SCORER_NAME] = ScorerFitter(fit_scorer)
    member_names = tuple(fitters) if blends_popularity else (NETWORK_SCORER_NAME,)
    max_ranked_events = MAX_RANKED_EVENTS // 2  # these scorers rank the catalogue at each of a dozen validations
    return select_model(
        job.data, validation_mask, job.agent_name, job.seed, job.budget, fitters, member_names, max_ranked_events
    )
