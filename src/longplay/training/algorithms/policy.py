"""The steps that DORL and its baselines share: the reward model, the initial policy, and the training loop."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from longplay.agents.policy.networks import ActionSpace, NeuralPolicyAgent, PolicyNetwork
from longplay.agents.policy.q_learning import QLearningVariant
from longplay.arrays import Array
from longplay.errors import InputError
from longplay.learning.optimizer import is_finite
from longplay.nets.layers import to_device_float32
from longplay.runtime.progress import log_progress, track_progress
from longplay.scorers.deepfm import DeepFMScorer
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.scorers.selection import SelectionResult
from longplay.settings.algorithms import PolicyConfig
from longplay.training.algorithms.heads import HEAD_BUDGET_FRACTION, fit_scorer_head
from longplay.training.job import TrainingJob

DEFAULT_REWARD_MODEL = "deepfm"
PLAIN_VARIANT = QLearningVariant()  # it ranks by the network's scores, and imitates nothing


class PolicySetup(NamedTuple):
    """What a policy's training starts from."""

    job: TrainingJob
    config: PolicyConfig
    head: ScorerEnsemble
    reward_model: DeepFMScorer
    action_space: ActionSpace
    initial_network: PolicyNetwork
    variant: QLearningVariant
    rng: np.random.Generator


def fit_reward_model(job: TrainingJob, scorer_name: str = DEFAULT_REWARD_MODEL) -> SelectionResult:
    """Returns the head of the DeepFM scorer `scorer_name`, fitted within a fraction of `job.budget`."""
    return fit_scorer_head(job, scorer_name, job.budget.allocate_fraction(HEAD_BUDGET_FRACTION))


@eqx.filter_jit
def predict_reward_matrix(
    reward_model: DeepFMScorer, users: Int[Array, " users"], items: Int[Array, " items"]
) -> tuple[Float[Array, "users items"], Float[Array, "users items"]]:
    """Returns the mean and the variance that `reward_model` predicts for each pair of `users` and `items`."""
    return jax.vmap(reward_model.predict_mean_and_variance, (0, None))(users, items)


def create_policy_setup(
    job: TrainingJob,
    config: PolicyConfig,
    head: ScorerEnsemble,
    variant: QLearningVariant = PLAIN_VARIANT,
    reward_model_name: str = DEFAULT_REWARD_MODEL,
) -> PolicySetup:
    """Chooses the actions and initialises a network for `variant`. `reward_model_name` is a member of `head`."""
    rng = np.random.default_rng([job.seed, 2])
    reward_model = head.members[reward_model_name]
    assert isinstance(reward_model, DeepFMScorer)
    action_space = ActionSpace.from_training_data(job.data, config, reward_model, _get_available_items(job))
    network = PolicyNetwork.initialize(
        rng, action_space, config.encoder, has_imitation_layer=variant.imitation_mode is not None
    )
    return PolicySetup(job, config, head, reward_model, action_space, network, variant, rng)


def _get_available_items(job: TrainingJob) -> np.ndarray:
    """Returns the items that can be actions: those in the world, or else the unexpired ones, or all if none is."""
    oracle_rule = job.shared.oracle_rule
    if oracle_rule is not None:
        return np.flatnonzero(np.asarray(oracle_rule.world_item_indices) >= 0)
    expiry_times = job.data.eligibility_rules.availability_periods[1:, 1]
    is_unexpired = expiry_times > job.data.events.time.max()
    if not is_unexpired.any():
        return np.arange(len(expiry_times)) + 1
    return np.flatnonzero(is_unexpired) + 1


def train_policy(
    setup: PolicySetup,
    networks: Iterator[PolicyNetwork],
    round_count: int,
    evaluate_network: Callable[[PolicyNetwork], float] | None = None,
) -> NeuralPolicyAgent:
    """Runs a learner until it finishes, diverges or exhausts the budget, and returns the agent of its best network.

    Args:
        setup: What the learner started from.
        networks: Yields the network after each round of training.
        round_count: The maximum number of rounds.
        evaluate_network: Scores a network, where higher is better. Without it, the last network is the best.

    Raises:
        InputError: If the first round diverges.
    """
    log_progress("Learning the policy")
    unknown_user = np.zeros(1, np.int32)
    all_items = np.arange(setup.job.data.catalogue.n_items, dtype=np.int32)
    unknown_user_rewards, _ = predict_reward_matrix(setup.reward_model, unknown_user, all_items)

    best_network = setup.initial_network
    best_score = -np.inf
    for round_index in track_progress(range(round_count), "Learning the policy"):
        network = next(networks)
        if not is_finite(network):
            if round_index == 0:
                raise InputError(
                    f"The policy diverged at once with learning_rate={setup.config.learning_rate}. "
                    "Give it a lower --set learning_rate."
                )
            break
        score = evaluate_network(network) if evaluate_network else round_index
        if score > best_score:
            best_network = network
            best_score = score
        if setup.job.budget.remaining_seconds <= 0:
            break

    fallback_scores = to_device_float32(np.asarray(unknown_user_rewards)[0])
    variant = setup.variant
    return NeuralPolicyAgent(
        setup.head, best_network, setup.action_space, fallback_scores, variant.ranking_mode, variant.support_threshold
    )
