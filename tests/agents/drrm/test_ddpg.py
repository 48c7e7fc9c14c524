"""DRRM's reward and losses against values computed by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longplay.agents.drrm.ddpg import DDPGLossConstants, compute_action_reward, compute_reinforce_loss


@pytest.mark.parametrize(
    ("target_item", "earlier_item", "later_item", "is_warm_started", "expected_reward"),
    [
        (5, 0, 0, False, 1),
        (6, 0, 2, False, 0.5),
        (6, 2, 0, False, 0.5),
        (6, 0, 7, False, -1),
        (6, 2, 0, True, 1),
        (7, 2, 0, True, -1),
    ],
)
def test_graded_reward(target_item, earlier_item, later_item, is_warm_started, expected_reward):
    """Item i has rank i. After a warm start, the user's earlier items are excluded from the list and earn nothing."""
    items = np.arange(9)
    constants = DDPGLossConstants(
        target_networks=None,
        item_vectors=-jnp.arange(9.0)[:, None],
        item_biases=jnp.zeros(9),
        negatives=items,
        is_negative=items > 0,
        noise_scale=0,
        discount=0,
        is_warm_started=is_warm_started,
    )
    action = np.ones(1)
    reward = compute_action_reward(
        constants, action, np.array(target_item), np.array([earlier_item]), np.array([later_item])
    )
    assert reward == expected_reward


def test_reinforce_increases_probability_of_mode_with_higher_reward():
    rewards = np.float32([1, -1])
    log_probabilities = np.zeros(2, np.float32)
    entropies = np.zeros(2, np.float32)
    gradient = jax.grad(compute_reinforce_loss, argnums=1)(rewards, log_probabilities, entropies)
    assert gradient.tolist() == [-0.5, 0.5]
