"""Trains the model-free offline baselines of DORL, which learn Q from logged transitions."""

from longplay.agents.base import Agent
from longplay.agents.policy.offline_data import build_offline_transitions
from longplay.agents.policy.q_learning import QLearningVariant, train_q_network
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.settings.algorithms import BCQConfig, CQLConfig, PolicyConfig
from longplay.training.algorithms.heads import train_on_head
from longplay.training.algorithms.policy import create_policy_setup, fit_reward_model, train_policy
from longplay.training.job import TrainedAgent, TrainingJob
from longplay.training.report import LongTermFindings


def fit_bcq(job: TrainingJob, config: BCQConfig) -> TrainedAgent:
    """Trains batch-constrained Q-learning, which chooses among actions with at least `config.support`."""
    return _fit_offline_agent(job, config, QLearningVariant("supported", "all", support_threshold=config.support))


def fit_cql(job: TrainingJob, config: CQLConfig) -> TrainedAgent:
    """Trains conservative Q-learning, whose penalty has the weight `config.conservatism`."""
    return _fit_offline_agent(job, config, QLearningVariant(conservatism=config.conservatism))


def fit_crr(job: TrainingJob, config: PolicyConfig) -> TrainedAgent:
    """Trains critic-regularised regression, which imitates logged actions in proportion to their advantage."""
    return _fit_offline_agent(job, config, QLearningVariant("imitation", "advantaged"))


def fit_sqn(job: TrainingJob, config: PolicyConfig) -> TrainedAgent:
    """Trains self-supervised Q-learning, which imitates the liked actions."""
    return _fit_offline_agent(job, config, QLearningVariant("imitation", "liked"))


def _fit_offline_agent(job: TrainingJob, config: PolicyConfig, variant: QLearningVariant) -> TrainedAgent:
    data = job.data

    def train_agent(head: ScorerEnsemble) -> tuple[Agent, LongTermFindings]:
        setup = create_policy_setup(job, config, head, variant)
        transitions = build_offline_transitions(
            data, job.shared.outcomes, setup.action_space, job.shared.oracle_rule, setup.rng
        )
        scaled_like_threshold = data.eligibility_rules.like_threshold / float(data.catalogue.reward_scale)
        networks = train_q_network(
            transitions,
            setup.action_space,
            setup.initial_network,
            setup.rng,
            learning_rate=config.learning_rate,
            discount=config.discount,
            variant=variant,
            like_threshold=scaled_like_threshold,
        )
        round_count = data.compute_step_count(1 / 8000, 11, 40)
        return train_policy(setup, networks, round_count), LongTermFindings()

    return train_on_head(job, fit_reward_model(job), train_agent)
