"""Trains the bandit baselines of DORL, which rank by the DeepFM reward model and learn no policy."""

from typing import Any

from longplay.agents.bandits import Bandit, create_bandit
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.settings.algorithms import DeepFMConfig, EpsilonGreedyConfig, NoRepeatConfig, UCBConfig
from longplay.training.algorithms.heads import train_on_head
from longplay.training.algorithms.policy import fit_reward_model
from longplay.training.job import TrainedAgent, TrainingJob
from longplay.training.report import LongTermFindings


def fit_greedy(job: TrainingJob, config: DeepFMConfig) -> TrainedAgent:
    """Trains the bandit that picks the highest predicted reward."""
    return _fit_bandit(job)


def fit_greedy_no_repeat(job: TrainingJob, config: NoRepeatConfig) -> TrainedAgent:
    """Trains the greedy bandit that avoids the tags of the latest `config.no_repeat` items."""
    return _fit_bandit(job, no_repeat_window=config.no_repeat)


def fit_epsilon_greedy(job: TrainingJob, config: EpsilonGreedyConfig) -> TrainedAgent:
    """Trains the bandit that picks a random item with probability `config.epsilon`."""
    return _fit_bandit(job, epsilon=config.epsilon)


def fit_ucb(job: TrainingJob, config: UCBConfig) -> TrainedAgent:
    """Trains the bandit that adds the UCB1 bonus, weighted by `config.optimism`."""
    return _fit_bandit(job, optimism=config.optimism)


def fit_random(job: TrainingJob, config: DeepFMConfig) -> TrainedAgent:
    """Trains the bandit that always picks a random item."""
    return _fit_bandit(job, epsilon=1.0)


def _fit_bandit(job: TrainingJob, **bandit_options: Any) -> TrainedAgent:
    def create_agent(head: ScorerEnsemble) -> tuple[Bandit, LongTermFindings]:
        return create_bandit(job.data, head, job.seed, **bandit_options), LongTermFindings()

    return train_on_head(job, fit_reward_model(job), create_agent)
