"""Trains DORL and its model-based baselines, which learn a policy in an environment that is fitted to the log."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from longplay.agents.base import Agent
from longplay.agents.policy.actor_critic import train_actor_critic
from longplay.agents.policy.dorl import EntropyBonus, compute_penalised_reward
from longplay.agents.policy.networks import PolicyNetwork
from longplay.agents.policy.q_learning import train_q_network
from longplay.agents.policy.simulator import LearnedEnvironment, evaluate_greedy_policy
from longplay.arrays import SECONDS_PER_DAY
from longplay.logs.splits import assign_user_folds
from longplay.nets.layers import to_device_float32
from longplay.runtime.progress import log_progress
from longplay.scorers.base import TrainingData
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.settings.algorithms import DORLConfig, DQNConfig, MOPOConfig, PolicyConfig
from longplay.state.replay import map_batches
from longplay.state.transition import apply_request
from longplay.state.types import RequestTiming, State
from longplay.training.algorithms.heads import train_on_head
from longplay.training.algorithms.policy import (
    DEFAULT_REWARD_MODEL,
    PolicySetup,
    create_policy_setup,
    fit_reward_model,
    predict_reward_matrix,
    train_policy,
)
from longplay.training.job import TrainedAgent, TrainingJob
from longplay.training.report import LongTermFindings
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT
from longplay.user_model.features import build_engagement_rows
from longplay.user_model.oracle import OracleLeaveRule
from longplay.user_model.stay import StayHead
from longplay.user_model.stay_fit import StayFit, fit_stay_head
from longplay.worlds.leave_rules import MAX_VISIT_STEPS

MAX_REWARD_MATRIX_CELLS = 2**21  # users x actions whose rewards the environment holds
MAX_ENTROPY_TAGS_PER_ITEM = 4
MAX_INITIAL_LOGIT = 5.0
ROUND_COUNT = 30
PPO_ROUND_COUNT = 12
PPO_EPOCHS = 3

# It yields the network after each round of training in the environment.
Learner = Callable[[PolicySetup, LearnedEnvironment], Iterator[PolicyNetwork]]


class RewardShaping(NamedTuple):
    """The terms that modify the predicted reward: R - uncertainty_weight * U + entropy_weight * E."""

    uncertainty_weight: float = 0.0
    entropy_weight: float = 0.0
    entropy_over: str | None = None  # "items" or "tags". None omits the entropy bonus


def fit_dorl(job: TrainingJob, config: DORLConfig) -> TrainedAgent:
    """Trains DORL: A2C with an uncertainty penalty and an entropy bonus."""
    shaping = RewardShaping(config.uncertainty_weight, config.entropy_weight, config.entropy_over)
    return _fit_model_based_agent(job, config, _run_actor_critic, shaping)


def fit_mopo(job: TrainingJob, config: MOPOConfig) -> TrainedAgent:
    """Trains MOPO: A2C with an uncertainty penalty."""
    return _fit_model_based_agent(job, config, _run_actor_critic, RewardShaping(config.uncertainty_weight))


def fit_a2c(job: TrainingJob, config: PolicyConfig) -> TrainedAgent:
    """Trains A2C on the unmodified predicted reward, which is also the MBPO baseline."""
    return _fit_model_based_agent(job, config, _run_actor_critic, RewardShaping())


def fit_ips(job: TrainingJob, config: PolicyConfig) -> TrainedAgent:
    """Trains A2C on a reward model that was fitted with inverse propensity weights."""
    return _fit_model_based_agent(job, config, _run_actor_critic, RewardShaping(), reward_model_name="weighted deepfm")


def fit_ppo(job: TrainingJob, config: PolicyConfig) -> TrainedAgent:
    """Trains PPO."""
    learner = partial(_run_actor_critic, epoch_count=PPO_EPOCHS)
    return _fit_model_based_agent(job, config, learner, RewardShaping(), base_round_count=PPO_ROUND_COUNT)


def fit_dqn(job: TrainingJob, config: DQNConfig) -> TrainedAgent:
    """Trains double DQN, which explores with probability `config.epsilon`."""
    learner = partial(_run_q_learning, epsilon=config.epsilon)
    return _fit_model_based_agent(job, config, learner, RewardShaping(), outputs_logits=False)


def _run_actor_critic(
    setup: PolicySetup, environment: LearnedEnvironment, epoch_count: int = 1
) -> Iterator[PolicyNetwork]:
    return train_actor_critic(
        environment,
        setup.action_space,
        setup.initial_network,
        setup.rng,
        learning_rate=setup.config.learning_rate,
        discount=setup.config.discount,
        epoch_count=epoch_count,
    )


def _run_q_learning(setup: PolicySetup, environment: LearnedEnvironment, epsilon: float) -> Iterator[PolicyNetwork]:
    return train_q_network(
        environment,
        setup.action_space,
        setup.initial_network,
        setup.rng,
        learning_rate=setup.config.learning_rate,
        discount=setup.config.discount,
        variant=setup.variant,
        epsilon=epsilon,
    )


def _fit_model_based_agent(
    job: TrainingJob,
    config: PolicyConfig,
    learner: Learner,
    shaping: RewardShaping,
    *,
    reward_model_name: str = DEFAULT_REWARD_MODEL,
    base_round_count: int = ROUND_COUNT,
    outputs_logits: bool = True,
) -> TrainedAgent:
    def train_agent(head: ScorerEnsemble) -> tuple[Agent, LongTermFindings]:
        stay_model, findings = _get_stay_model(job)
        setup = create_policy_setup(job, config, head, reward_model_name=reward_model_name)
        environment = _build_environment(setup, shaping, stay_model)
        setup = setup._replace(initial_network=_initialize_action_biases(setup, environment, outputs_logits))
        round_count = int(job.data.settings.effort * base_round_count) + 1
        evaluate_network = partial(evaluate_greedy_policy, environment, setup.action_space)
        return train_policy(setup, learner(setup, environment), round_count, evaluate_network), findings

    return train_on_head(job, fit_reward_model(job, reward_model_name), train_agent)


def _get_stay_model(job: TrainingJob) -> tuple[StayHead | OracleLeaveRule, LongTermFindings]:
    """Returns the oracle's leave rule if there is one, or else a stay head and its validation metrics."""
    shared = job.shared
    if shared.oracle_rule is not None:
        return shared.oracle_rule, LongTermFindings()
    budget = job.budget.allocate_fraction(0.3)

    def fit_head() -> StayFit:
        log_progress("Learning why users leave")
        rng = np.random.default_rng([job.seed, 3])
        folds = assign_user_folds(shared.data.events, ENGAGEMENT_MEMBER_COUNT, job.seed)
        rows = build_engagement_rows(shared.data, shared.outcomes, folds, rng)
        return fit_stay_head(shared.data, rows, rng, budget)

    stay_fit = shared.get_or_compute("stay head", fit_head)
    return stay_fit.head, LongTermFindings(user_model_checks={"stay": stay_fit.validation_metrics})


def _build_environment(
    setup: PolicySetup, shaping: RewardShaping, stay_model: StayHead | OracleLeaveRule
) -> LearnedEnvironment:
    job = setup.job
    data = job.data
    oracle_rule = job.shared.oracle_rule
    actions = setup.action_space.items

    if oracle_rule is None:
        users = np.unique(data.events.user)
    else:
        users = np.flatnonzero(np.asarray(oracle_rule.world_user_indices) >= 0)
    users = setup.rng.permutation(users)[: MAX_REWARD_MATRIX_CELLS // len(actions)].astype(np.int32)
    rewards, uncertainties = map_batches(
        lambda rows: predict_reward_matrix(setup.reward_model, users[rows], actions), len(users), (16,)
    )

    # The shift makes every reward non-negative, so that ending a visit is never an advantage.
    penalised_rewards = compute_penalised_reward(
        rewards, uncertainties, 0, shaping.uncertainty_weight, shaping.entropy_weight
    )
    reward_shift = max(0.0, -penalised_rewards.min())
    reward_coefficients = np.array([shaping.uncertainty_weight, shaping.entropy_weight, reward_shift])

    mean_reward_by_outcome = np.asarray(setup.head.mean_reward_by_outcome)
    if data.feedback_type == "choice":
        mean_reward_by_outcome = mean_reward_by_outcome[[1, 1]]  # every logged event is a like

    return LearnedEnvironment(
        data.catalogue,
        _start_next_visits(job.shared.get_states(users)),
        to_device_float32(rewards),
        to_device_float32(uncertainties),
        _build_entropy_bonus(data, shaping.entropy_over),
        to_device_float32(reward_coefficients),
        to_device_float32(mean_reward_by_outcome),
        stay_model,
        jax.device_put(job.log.default_context),
        to_device_float32(data.events.get_median_step_seconds()),
        oracle_rule.max_steps if oracle_rule else MAX_VISIT_STEPS,
    )


@jax.jit
def _start_next_visits(states: State) -> State:
    timing = RequestTiming(SECONDS_PER_DAY, np.True_, np.False_)
    return jax.vmap(apply_request, (0, None))(states, timing)


def _build_entropy_bonus(data: TrainingData, entropy_over: str | None) -> EntropyBonus | None:
    if entropy_over is None:
        return None
    catalogue = data.catalogue
    if entropy_over == "tags" and catalogue.n_tags > 1:
        symbols_by_item = np.asarray(catalogue.tags)[:, :MAX_ENTROPY_TAGS_PER_ITEM]
    else:
        symbols_by_item = np.arange(catalogue.n_items)[:, None]
    return EntropyBonus.from_events(data.events, symbols_by_item)


def _initialize_action_biases(
    setup: PolicySetup, environment: LearnedEnvironment, outputs_logits: bool
) -> PolicyNetwork:
    """Sets each action's bias from its mean reward, so that exploration need not find good ones among thousands."""
    rewards = jax.device_get(environment.rewards)
    uncertainties = jax.device_get(environment.uncertainties)
    uncertainty_weight = jax.device_get(environment.reward_coefficients)[0]
    mean_rewards = compute_penalised_reward(rewards, uncertainties, 0, uncertainty_weight, 0).mean(0)
    action_mask = np.asarray(setup.action_space.items) > 0
    biases = (mean_rewards - mean_rewards[action_mask].mean()) * action_mask
    if outputs_logits:
        biases = MAX_INITIAL_LOGIT * biases / (np.abs(biases).max() + 1e-6)
    return eqx.tree_at(
        lambda network: network.score_layer.action_weights.bias, setup.initial_network, to_device_float32(biases)
    )
