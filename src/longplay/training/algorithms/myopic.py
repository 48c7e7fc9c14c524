"""Trains the agents that rank by their head alone."""

from longplay.agents.base import Myopic
from longplay.agents.planner.myopic import create_myopic_agent
from longplay.nets.layers import to_device_float32
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.settings.algorithms import ModelSelectionConfig
from longplay.settings.spec import AlgorithmConfig
from longplay.training.algorithms.heads import fit_scorer_head, select_best_head, train_on_head
from longplay.training.job import TrainedAgent, TrainingJob
from longplay.training.report import LongTermFindings


def fit_scorer_agent(job: TrainingJob, config: AlgorithmConfig) -> TrainedAgent:
    """Trains the agent that ranks by the registered scorer `job.agent_name`.

    Agents share that scorer, so its config comes from the log's settings instead of `config`.
    """
    selection = fit_scorer_head(job, job.agent_name, job.budget)
    return train_on_head(job, selection, lambda head: (Myopic(head), LongTermFindings()))


def fit_myopic(job: TrainingJob, config: ModelSelectionConfig) -> TrainedAgent:
    """Trains `myopic` or `blend`, whose head is selected from all candidate scorers and `config.also`."""
    selection = select_best_head(job, config, job.agent_name, job.budget)
    return train_on_head(job, selection, lambda head: (build_myopic_agent(job, config, head), LongTermFindings()))


def build_myopic_agent(job: TrainingJob, config: ModelSelectionConfig, head: ScorerEnsemble) -> Myopic:
    """Returns the agent that ranks by `head` alone, for the surface of the log of `job`."""
    step_seconds = to_device_float32(job.data.events.get_median_step_seconds())
    return create_myopic_agent(head, step_seconds, config.candidates, is_page=job.log.settings.surface == "page")
