"""Simulated users: a reward for each item, a rule for leaving, and a rate of returning.

The next visit comes after half an hour and an exponential wait, whose rate is the user's visit rate x exp(the mean
return effect of the visit's items).
"""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import SECONDS_PER_DAY, Array
from longplay.nets.layers import to_device_float32
from longplay.worlds.leave_rules import MAX_VISIT_STEPS, Rule, VisitHistory

SIMULATION_DAYS = 14
WORLD_STEP_SECONDS = 20.0
MIN_ABSENCE_SECONDS = 1900.0  # just over the half hour that ends a visit
_LEAVE_STREAM = 0
_RETURN_STREAM = 1


class World(eqx.Module):
    """Simulated users with known rewards and a known rule for leaving. `World.of` builds one."""

    rewards: Float[Array, "users items"]
    tags: Bool[Array, "items tags"]
    rule: Rule
    visit_rates: Float[Array, " users"]  # visits a day
    item_return_effects: Float[Array, " items"]
    like_threshold: float
    max_steps: int = MAX_VISIT_STEPS
    allows_repeats: bool = False  # an item may be shown twice in a visit

    @classmethod
    def of(cls, rewards: np.ndarray, tags: np.ndarray, rule: Rule) -> World:
        """Returns a world whose users visit once a day. A like is a reward above the median, or the largest one.

        Args:
            rewards: Each user's reward for each item, of shape (users, items).
            tags: Whether each item has each tag, of shape (items, tags).
            rule: The probability that a user leaves after an item.
        """
        user_count, item_count = rewards.shape
        float_rewards = rewards * 1.0
        second_largest = np.max(float_rewards, where=rewards < rewards.max(), initial=0)
        return cls(
            rewards=to_device_float32(rewards),
            tags=jax.device_put(tags > 0),
            rule=rule,
            visit_rates=to_device_float32(np.ones(user_count)),
            item_return_effects=to_device_float32(np.zeros(item_count)),
            like_threshold=float(min(np.median(float_rewards), second_largest)),
        )


class SimulatedUserState(NamedTuple):
    """All that the world knows of one user. An agent sees none of it."""

    user: Int[Array, ""]
    time: Float[Array, ""]  # seconds since the run began, at the coming step
    step: Int[Array, ""]
    visit: Int[Array, ""]
    visit_history: VisitHistory
    return_effect_sum: Float[Array, ""]  # summed over the visit


class SimulatedEvent(NamedTuple):
    """One row of a log, and whether the user then left."""

    is_valid: Bool[Array, ""]  # false for slots that the user never viewed
    item: Int[Array, ""]
    reward: Float[Array, ""]
    time: Float[Array, ""]
    step: Int[Array, ""]
    visit: Int[Array, ""]
    has_left: Bool[Array, ""]  # running out of steps is not leaving


def _derive_key(seed: Array, user_state: SimulatedUserState, stream: int) -> Array:
    """The key depends only on the user, visit and step, so that two policies get common random numbers."""
    user_key = jax.random.fold_in(seed, user_state.user)
    return jax.random.fold_in(user_key, (user_state.visit * 64 + user_state.step) * 2 + stream)


def _start_next_visit(
    world: World, user_state: SimulatedUserState, seed: Array, mean_return_effect: Array | float
) -> SimulatedUserState:
    user_state = user_state._replace(step=0 * user_state.step)
    unit_wait = jax.random.exponential(_derive_key(seed, user_state, _RETURN_STREAM))
    visits_per_day = world.visit_rates[user_state.user] * jnp.exp(mean_return_effect)
    wait_seconds = unit_wait * SECONDS_PER_DAY / visits_per_day
    return user_state._replace(
        time=user_state.time + MIN_ABSENCE_SECONDS + wait_seconds,
        visit=user_state.visit + 1,
        visit_history=jnp.full(MAX_VISIT_STEPS, -1, jnp.int32),
        return_effect_sum=jnp.zeros(()),
    )


def create_simulated_user(world: World, user: Int[Array, ""], seed: Array) -> SimulatedUserState:
    """Returns the state of `user` just before their first visit to `world`. `seed` is the run's PRNG key."""
    zero = jnp.zeros((), jnp.int32)
    initial_state = SimulatedUserState(user, jnp.zeros(()), zero, zero, zero, zero)
    return _start_next_visit(world, initial_state, seed, 0.0)


def advance_within_visit(world: World, user_state: SimulatedUserState, item: Array) -> SimulatedUserState:
    """Returns `user_state` after `item`, if the user stays in `world`."""
    return user_state._replace(
        time=user_state.time + WORLD_STEP_SECONDS,
        step=user_state.step + 1,
        visit_history=jnp.append(item, user_state.visit_history[:-1]),
        return_effect_sum=user_state.return_effect_sum + world.item_return_effects[item],
    )


def step_world(
    world: World, user_state: SimulatedUserState, item: Int[Array, ""], seed: Array
) -> tuple[SimulatedUserState, SimulatedEvent]:
    """Shows `item` to the user in `user_state`, and returns their next state and the event.

    The item that ends a visit is rewarded, and a repeat that `world` forbids is not. `seed` is the run's PRNG key.
    """
    is_allowed = world.allows_repeats | (user_state.visit_history != item).all()
    reward = world.rewards[user_state.user, item] * is_allowed
    liked = 1.0 * (reward > world.like_threshold)
    leave_probability = world.rule.chance(user_state.user, user_state.visit_history, item[None], liked)[0]
    has_left = jax.random.uniform(_derive_key(seed, user_state, _LEAVE_STREAM)) < leave_probability

    same_visit = advance_within_visit(world, user_state, item)
    next_visit = _start_next_visit(world, user_state, seed, same_visit.return_effect_sum / same_visit.step)
    visit_ends = has_left | (same_visit.step == world.max_steps)
    next_state = jax.tree.map(partial(jnp.where, visit_ends), next_visit, same_visit)
    is_valid = user_state.time < SIMULATION_DAYS * SECONDS_PER_DAY
    event = SimulatedEvent(is_valid, item, reward, user_state.time, user_state.step, user_state.visit, has_left)
    return next_state, event
