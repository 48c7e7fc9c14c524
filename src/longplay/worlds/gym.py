"""A world as a Gymnasium environment. An episode is one visit of a user drawn at random."""

from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from longplay.arrays import Array
from longplay.worlds.world import SimulatedUserState, World, advance_within_visit, create_simulated_user, step_world

OBSERVED_ITEM_COUNT = 8


@eqx.filter_jit
def _step_environments(
    world: World, user_states: SimulatedUserState, items: Array, new_users: Array, needs_reset: Array, seeds: Array
) -> tuple:
    """An environment that `needs_reset` ignores its item, and starts a visit of its one of `new_users`."""

    def step_one(user_state: SimulatedUserState, item: Array, new_user: Array, is_reset: Array, seed: Array) -> tuple:
        key = jax.random.key(seed)
        next_state, event = step_world(world, user_state, item, key)
        next_state = jax.tree.map(partial(jnp.where, is_reset), create_simulated_user(world, new_user, key), next_state)
        # The last observation of an episode is of the visit that ended, and not of the next.
        same_visit = advance_within_visit(world, user_state, item)
        recent_items = same_visit.visit_history[:OBSERVED_ITEM_COUNT]
        step = ~is_reset * same_visit.step
        is_filled = jnp.arange(OBSERVED_ITEM_COUNT) < step
        recent_events = jnp.column_stack([world.tags[recent_items], world.rewards[user_state.user, recent_items]])
        observation = jnp.append(recent_events * is_filled[:, None], step / world.max_steps)
        terminated = ~is_reset & event.has_left
        truncated = ~event.has_left & (step == world.max_steps)
        return next_state, observation, ~is_reset * event.reward, terminated, truncated

    return jax.vmap(step_one)(user_states, items, new_users, needs_reset, seeds)


class VisitVectorEnv(VectorEnv):
    """An observation holds the tags and reward of each of the last eight items, and then the share of steps used."""

    metadata: ClassVar[dict[str, Any]] = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    def __init__(self, world: World, num_envs: int) -> None:
        self.world = world
        self.num_envs = num_envs
        rewards = np.asarray(world.rewards)
        shape = (OBSERVED_ITEM_COUNT * (world.tags.shape[1] + 1) + 1,)
        self.single_observation_space = Box(min(rewards.min(), 0), max(rewards.max(), 1), shape)
        self.single_action_space = Discrete(len(world.tags))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        state_shapes = jax.eval_shape(lambda: create_simulated_user(world, jnp.int32(0), jax.random.key(0)))
        self._user_states = jax.tree.map(lambda leaf: np.zeros((num_envs, *leaf.shape), leaf.dtype), state_shapes)
        self._needs_reset = np.ones(num_envs, bool)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._needs_reset[:] = True
        observations, *_, infos = self.step(np.zeros(self.num_envs, int))
        return observations, infos

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        if not self.action_space.contains(np.asarray(actions)):
            last_item = len(self.world.tags) - 1
            raise ValueError(
                f"actions={actions!r} is invalid. Give one item from 0 to {last_item} for each environment."
            )
        new_users = self.np_random.integers(len(self.world.visit_rates), size=self.num_envs, dtype=np.int32)
        seeds = self.np_random.integers(2**31, size=self.num_envs, dtype=np.int32)
        items = np.asarray(actions, np.int32)
        results = _step_environments(self.world, self._user_states, items, new_users, self._needs_reset, seeds)
        self._user_states, observations, rewards, terminated, truncated = jax.tree.map(np.array, results)
        self._needs_reset = terminated | truncated
        return observations, rewards, terminated, truncated, {"user": self._user_states.user.copy()}

    def action_masks(self) -> np.ndarray:
        """Returns a mask of shape (environments, items) that is false for repeats, where those get no reward."""
        masks = np.ones((self.num_envs, len(self.world.tags) + 1), bool)
        np.put_along_axis(masks, self._user_states.visit_history, self.world.allows_repeats, 1)
        return masks[:, :-1]


class VisitEnv(gymnasium.Env):
    """`VisitVectorEnv`, for one environment."""

    def __init__(self, world: World) -> None:
        self._vector_env = VisitVectorEnv(world, 1)
        self.observation_space = self._vector_env.single_observation_space
        self.action_space = self._vector_env.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._vector_env.np_random = self.np_random
        observations, infos = self._vector_env.reset()
        return observations[0], {"user": int(infos["user"][0])}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        observations, rewards, terminated, truncated, infos = self._vector_env.step(np.array([action]))
        return (
            observations[0],
            float(rewards[0]),
            bool(terminated[0]),
            bool(truncated[0]),
            {"user": int(infos["user"][0])},
        )

    def action_masks(self) -> np.ndarray:
        return self._vector_env.action_masks()[0]
