"""Worlds as Gymnasium environments."""

import dataclasses

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from worlds.sample_worlds import REWARDS, TAGS

import longplay.gym  # noqa: F401
from longplay.worlds.leave_rules import NeverLeaveRule
from longplay.worlds.world import World


def test_vector_environment_resets_on_step_after_episode_end():
    world = dataclasses.replace(World.of(REWARDS, TAGS, NeverLeaveRule()), max_steps=2)
    environments = gymnasium.make_vec("longplay/world-v0", 3, world=world)
    _, infos = environments.reset(seed=0)

    _, rewards, _, truncated, _ = environments.step(np.full(3, 0))
    assert rewards.tolist() == REWARDS[infos["user"], 0].tolist()
    assert not truncated.any()

    observations, _, terminated, truncated, _ = environments.step(np.full(3, 1))
    assert truncated.all()
    assert not terminated.any()
    assert environments.observation_space.contains(observations)

    observations, rewards, terminated, truncated, _ = environments.step(np.full(3, 2))
    assert not observations.any()
    assert not rewards.any()
    assert not terminated.any()
    assert not truncated.any()

    with pytest.raises(ValueError, match="from 0 to 39"):
        environments.step(np.full(3, 40))


# A ResourceWarning comes from whichever earlier test left garbage, at whatever time it is collected.
@pytest.mark.filterwarnings("error", "default::ResourceWarning")
@pytest.mark.parametrize(("world_name", "item_count"), [("coat", 300), ("kuairec-likes", 3327), ("fatigue", 3327)])
def test_environment_passes_gymnasium_checker(shared_data, world_name, item_count):
    environment = gymnasium.make(f"longplay/{world_name}-v0", data=shared_data).unwrapped
    check_env(environment)
    assert environment.action_space.n == item_count
