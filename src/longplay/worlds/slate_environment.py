"""The adapter that makes a Gymnasium environment of slates and clicks a world for `longplay simulate`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from jaxtyping import Float, Int

from longplay.errors import InputError

MAX_EPISODE_STEPS = 1000


def read_clicks(observation: Any, reward: float, info: Mapping[str, Any]) -> Any:
    """Returns the entry "clicks" of `observation` or of `info`, or else the step's `reward`."""
    if isinstance(observation, Mapping) and "clicks" in observation:
        return observation["clicks"]
    return info.get("clicks", reward)


class SlateEnvironment(NamedTuple):
    """A simulator that someone else wrote. An episode is one visit of a new user.

    Attributes:
        make_environment: Returns a new Gymnasium environment. Its action is an item index (`Discrete`) or one for each
            slot (`MultiDiscrete`). Every instance must have the same items.
        item_tags: A tag for each item, or several joined by `|`, or None if agents get no items file.
        read_rewards: Takes a step's observation, reward and info, and returns the reward of each slot.
    """

    make_environment: Callable[[], gymnasium.Env]
    item_tags: Sequence[Any] | None = None
    read_rewards: Callable[[Any, float, Mapping[str, Any]], Any] = read_clicks


def get_action_shape(environment: gymnasium.Env) -> tuple[int, int]:
    """Returns the number of items and of slots of `environment`."""
    space = environment.action_space
    if isinstance(space, gymnasium.spaces.Discrete) and space.start == 0:
        return int(space.n), 1
    is_slate = isinstance(space, gymnasium.spaces.MultiDiscrete) and space.nvec.ndim == 1
    if is_slate and np.ptp(space.nvec) == 0 and not space.start.any():  # type: ignore[attr-defined]
        return int(space.nvec[0]), len(space.nvec)  # type: ignore[attr-defined]
    raise InputError(f"The action space must be Discrete(items) or MultiDiscrete([items] * slots), got {space}.")


class EpisodeBatch:
    """One episode of `adapter` for each of `seeds`, which advance together.

    Attributes:
        item_count: The number of items.
        slot_count: The length of a slate.
        active_users: The indices of the episodes that have not ended. All end after `MAX_EPISODE_STEPS`.
        step: The number of steps so far.
    """

    def __init__(self, adapter: SlateEnvironment, seeds: Int[np.ndarray, " users"]) -> None:
        self._read_rewards = adapter.read_rewards
        self._environments = [adapter.make_environment() for _ in seeds]
        self.item_count, self.slot_count = get_action_shape(self._environments[0])
        for environment, seed in zip(self._environments, seeds, strict=True):
            environment.reset(seed=int(seed))
        self.active_users = np.arange(len(seeds))
        self.step = 0

    def show_slates(self, slates: Int[np.ndarray, "users slots"]) -> Float[np.ndarray, "users slots"]:
        """Shows a row of `slates` to each of `active_users`, and returns the reward of each slot."""
        self.step += 1
        rewards = np.zeros(slates.shape, np.float32)
        is_active = np.ones(len(slates), bool)
        for row, user in enumerate(self.active_users):
            environment = self._environments[user]
            action = slates[row].reshape(environment.action_space.shape or ())[()]
            observation, reward, is_terminated, is_truncated, info = environment.step(action)
            slot_rewards = np.ravel(self._read_rewards(observation, float(reward), info))
            if len(slot_rewards) != self.slot_count:
                raise InputError(
                    f"A step gave {len(slot_rewards)} rewards for {self.slot_count} slots. "
                    "Give SlateEnvironment a read_rewards that returns one for each slot."
                )
            rewards[row] = slot_rewards
            if is_terminated or is_truncated or self.step == MAX_EPISODE_STEPS:
                is_active[row] = False
                environment.close()
        self.active_users = self.active_users[is_active]
        return rewards
