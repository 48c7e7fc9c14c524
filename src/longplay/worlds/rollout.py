"""Runs any policy in a world for its 14 days."""

from abc import abstractmethod
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from longplay.arrays import SECONDS_PER_DAY, Array
from longplay.worlds.world import (
    SIMULATION_DAYS,
    SimulatedEvent,
    SimulatedUserState,
    World,
    create_simulated_user,
    step_world,
)

REQUESTS_PER_CALL = 16  # in one compiled call
WORLD_BATCH_SIZE = 64
UNLIMITED_VISITS = 2**24


class WorldPolicy(eqx.Module):
    """Pure functions of one user's memory, which the policy shapes as it likes."""

    @abstractmethod
    def recommend(self, memory: Any, user_state: SimulatedUserState, k: int, key: PRNGKeyArray) -> Int[Array, " k"]:
        """Returns `k` items for a feed. Only an oracle may read more of `user_state` than its time and step."""

    @abstractmethod
    def observe(self, memory: Any, event: SimulatedEvent) -> Any:
        """Returns `memory` after `event`."""


type _RolloutState = tuple[SimulatedUserState, Any]  # the world's state of a user, and the policy's memory

_create_users = eqx.filter_jit(eqx.filter_vmap(create_simulated_user, in_axes=(None, 0, None)))


@eqx.filter_jit
def _run_requests(world: World, policy: WorldPolicy, states: tuple, k: int, seed: Array, max_visits: Array) -> tuple:
    def run_request(state: _RolloutState, _: None) -> tuple[_RolloutState, SimulatedEvent]:
        request_state, request_memory = state
        user_key = jax.random.fold_in(~seed, request_state.user)
        key = jax.random.fold_in(user_key, request_state.visit * 64 + request_state.step)

        def show_item(state: _RolloutState, item: Array) -> tuple[_RolloutState, SimulatedEvent]:
            user_state, memory = state
            next_user_state, event = step_world(world, user_state, item, seed)
            is_valid = event.is_valid & (event.visit == request_state.visit) & (event.visit <= max_visits)
            event = event._replace(is_valid=is_valid)
            next_state = (next_user_state, policy.observe(memory, event))
            return jax.tree.map(partial(jnp.where, is_valid), next_state, state), event

        return jax.lax.scan(show_item, state, policy.recommend(request_memory, request_state, k, key))

    request_count = max(REQUESTS_PER_CALL // k, 1)
    return jax.vmap(lambda state: jax.lax.scan(run_request, state, length=request_count))(states)


def run_world_policy(
    world: World,
    policy: WorldPolicy,
    memories: Any,
    users: Int[np.ndarray, " n"],
    k: int,
    seed: int,
    max_visits: int = UNLIMITED_VISITS,
) -> tuple[np.ndarray, SimulatedEvent]:
    """Returns the user of each event, and the events, ordered by user and time.

    Args:
        world: The simulated users.
        policy: Chooses each list.
        memories: The policy's initial memory, with one row for each of `users`.
        users: The indices of the users to simulate.
        k: The length of each list.
        seed: The random seed.
        max_visits: The maximum number of visits of each user.
    """
    key = jax.random.PRNGKey(seed)
    states = jax.tree.map(np.array, (_create_users(world, users, key), memories))
    user_states = states[0]
    batches = []
    while True:
        is_active = (user_states.time < SIMULATION_DAYS * SECONDS_PER_DAY) & (user_states.visit <= max_visits)
        active_rows = np.flatnonzero(is_active)
        if not len(active_rows):
            break
        rows = np.resize(active_rows[:WORLD_BATCH_SIZE], WORLD_BATCH_SIZE)
        batch_states = jax.tree.map(lambda leaf: leaf[rows], states)
        next_states, events = jax.device_get(_run_requests(world, policy, batch_states, k, key, np.array(max_visits)))
        for leaf, next_leaf in zip(jax.tree.leaves(states), jax.tree.leaves(next_states), strict=True):
            leaf[rows] = next_leaf
        is_padding = np.arange(WORLD_BATCH_SIZE) >= len(active_rows)
        is_kept = events.is_valid & ~is_padding[:, None, None]
        batch_users = users[rows[np.nonzero(is_kept)[0]]]
        batches.append((batch_users, SimulatedEvent(*(column[is_kept] for column in events))))
    event_users, events = jax.tree.map(lambda *columns: np.concatenate(columns), *batches)
    order = np.argsort(event_users, kind="stable")
    return event_users[order], SimulatedEvent(*(column[order] for column in events))
