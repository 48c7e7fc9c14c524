"""Trains each learner in an environment of three items, whose optimal values are known.

Item 1 has reward 1 and ends the visit. Items 2 and 3 have rewards 0.5 and 0.3, and either ends the visit if it follows
itself. The optimal policy therefore alternates 2 and 3, and at a discount of 0.8 its value is
(0.5 + 0.8 x 0.3) / (1 - 0.64).
"""

from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from tiny_logs import build_log_and_data

from longplay.agents.policy.actor_critic import train_actor_critic
from longplay.agents.policy.networks import (
    OBSERVATION_LENGTH,
    ActionSpace,
    Observation,
    PolicyNetwork,
    compute_ranking_scores,
)
from longplay.agents.policy.q_learning import QLearningVariant, train_q_network
from longplay.agents.policy.simulator import LearnedEnvironment, PolicyTransition, evaluate_greedy_policy
from longplay.nets.layers import to_device_float32
from longplay.state.transition import create_initial_states
from longplay.user_model.oracle import OracleLeaveRule
from longplay.worlds.leave_rules import Rule

REWARD_BY_ITEM = np.float32([0, 1, 0.5, 0.3])
OPTIMAL_VALUE = 0.74 / 0.36
ACTION_ITEMS = np.pad(np.int32([1, 2, 3]), (0, 61))
ACTION_SPACE = ActionSpace(
    items=jax.device_put(ACTION_ITEMS),
    action_by_item=jax.device_put(np.int32([99, 0, 1, 2])),
    topics=to_device_float32(np.zeros((64, 0))),
    item_vectors=to_device_float32(np.eye(4)),
    user_vectors=to_device_float32(np.zeros((1, 0))),
    history_length=1,
    allows_repeats=True,
)

BCQ = QLearningVariant("supported", "all", support_threshold=0.3)
CQL = QLearningVariant(conservatism=0.1)
CRR = QLearningVariant("imitation", "advantaged")
SQN = QLearningVariant("imitation", "liked")


class ThreeItemLeaveRule(Rule):
    def chance(self, user, earlier, items, liked):
        return 1.0 * ((items == 1) | (items == earlier[0]))


@pytest.fixture(scope="module")
def environment():
    """Visits are truncated after four steps, which a learner must not treat as termination."""
    _, data = build_log_and_data(pl.DataFrame({"item_id": list("abcab")}))
    return LearnedEnvironment(
        catalogue=data.catalogue,
        start_states=jax.device_put(create_initial_states(data.catalogue, np.zeros(1, int))),
        rewards=to_device_float32(REWARD_BY_ITEM[ACTION_ITEMS][None]),
        uncertainties=to_device_float32(np.zeros((1, 64))),
        entropy_bonus=None,
        reward_coefficients=to_device_float32(np.zeros(3)),
        mean_reward_by_outcome=to_device_float32(np.zeros(2)),
        stay_model=OracleLeaveRule(ThreeItemLeaveRule(), jnp.zeros(1, int), jnp.arange(4), 4),
        context=np.zeros(0, np.int32),
        step_seconds=to_device_float32(0),
        max_steps=4,
    )


def build_observations(latest_items):
    """Returns one observation for each of `latest_items`. Item 0 stands for the start of a visit."""
    items = np.zeros((len(latest_items), OBSERVATION_LENGTH), np.int32)
    items[:, 0] = latest_items
    return Observation(user=np.zeros(len(items), np.int32), items=items, rewards=np.zeros(items.shape, np.float32))


def build_logged_transitions(item_probabilities):
    """Returns the transitions of a logging policy that samples items 1, 2 and 3 with `item_probabilities`."""
    rng = np.random.default_rng(0)
    previous_items = rng.choice([0, 2, 3], 3000)
    items = rng.choice([1, 2, 3], 3000, p=item_probabilities)
    has_left = (items == 1) | (items == previous_items)
    return PolicyTransition(
        observation=build_observations(previous_items),
        action=np.int32(items - 1),
        reward=REWARD_BY_ITEM[items],
        stay_probability=(~has_left).astype(np.float32),
        next_observation=build_observations(items),
        is_done=has_left,
    )


def select_greedy_items(network, variant):
    """Returns the top item at the start of a visit, after item 2 and after item 3."""
    observations = build_observations([0, 2, 3])
    hidden, _ = network(ACTION_SPACE, observations)
    scores = compute_ranking_scores(
        network, ACTION_SPACE, hidden, observations, variant.ranking_mode, variant.support_threshold
    )
    return (scores.argmax(1) + 1).tolist()


def compute_initial_q_values(network):
    """Returns Q of items 1, 2 and 3 at the start of a visit."""
    hidden, values = network(ACTION_SPACE, build_observations([0]))
    action_scores = network.score_layer.build_weights(ACTION_SPACE)(hidden)
    return (values[0] + action_scores[0, :3]).tolist()


def train_network(learner, source, round_count, encoder_name="mean", has_imitation_layer=False, **options):
    rng = np.random.default_rng(0)
    initial_network = PolicyNetwork.initialize(rng, ACTION_SPACE, encoder_name, has_imitation_layer=has_imitation_layer)
    networks = learner(source, ACTION_SPACE, initial_network, rng, learning_rate=3e-3, discount=0.8, **options)
    return list(islice(networks, round_count))[-1]


def train_offline(variant, item_probabilities, round_count, **options):
    transitions = build_logged_transitions(item_probabilities)
    has_imitation_layer = variant.imitation_mode is not None
    return train_network(
        train_q_network, transitions, round_count, has_imitation_layer=has_imitation_layer, variant=variant, **options
    )


@pytest.mark.parametrize(
    ("epoch_count", "encoder_name"), [(1, "mean"), (3, "mean"), (1, "memory")], ids=["a2c", "ppo", "memory"]
)
def test_actor_critic_learns_optimal_policy_and_value(environment, epoch_count, encoder_name):
    network = train_network(train_actor_critic, environment, 6, encoder_name, epoch_count=epoch_count)
    assert select_greedy_items(network, QLearningVariant()) == [2, 3, 2]
    _, initial_values = network(ACTION_SPACE, build_observations([0]))
    assert initial_values[0] == pytest.approx(OPTIMAL_VALUE, rel=0.1)
    assert evaluate_greedy_policy(environment, ACTION_SPACE, network) == pytest.approx(1.6)


def test_dqn_learns_optimal_q_values(environment):
    network = train_network(train_q_network, environment, 25, variant=QLearningVariant(), epsilon=0.2)
    expected_q_values = [1, OPTIMAL_VALUE, 0.3 + 0.8 * OPTIMAL_VALUE]
    assert compute_initial_q_values(network) == pytest.approx(expected_q_values, rel=0.03)


@pytest.mark.parametrize(
    ("variant", "min_value_ratio", "max_value_ratio"),
    [
        pytest.param(BCQ, 0.94, 1.06, id="bcq"),
        pytest.param(CQL, 0.5, 1, id="cql"),  # its Q is a lower bound
        pytest.param(CRR, 0.5, 1, id="crr"),  # its Q is that of its own policy, which remains stochastic
    ],
)
def test_offline_learner_improves_on_uniform_logging_policy(variant, min_value_ratio, max_value_ratio):
    network = train_offline(variant, [1 / 3, 1 / 3, 1 / 3], round_count=20)
    assert select_greedy_items(network, variant) == [2, 3, 2]
    value_ratio = compute_initial_q_values(network)[1] / OPTIMAL_VALUE
    assert min_value_ratio < value_ratio < max_value_ratio


@pytest.mark.parametrize("variant", [BCQ, QLearningVariant(conservatism=3.0)], ids=["bcq", "cql"])
def test_conservative_learner_avoids_rarely_logged_action(variant):
    network = train_offline(variant, [0.5, 0.48, 0.02], round_count=10)
    assert 3 not in select_greedy_items(network, variant)


def test_sqn_imitates_liked_actions_and_learns_auxiliary_q_values():
    network = train_offline(SQN, [0.3, 0.3, 0.4], round_count=20, like_threshold=0.6)
    assert select_greedy_items(network, SQN) == [1, 1, 1]
    assert compute_initial_q_values(network)[1] == pytest.approx(OPTIMAL_VALUE, rel=0.06)
