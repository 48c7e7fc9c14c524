"""Registers Gymnasium environments on import: longplay/NAME-v0 for each named world, and longplay/world-v0 for any."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium

from longplay.experiments.world_registry import WORLD_NAMES, load_world_setup
from longplay.settings import WorldSettings
from longplay.worlds.gym import VisitEnv, VisitVectorEnv
from longplay.worlds.world import World


def create_environment(**world_arguments: Any) -> VisitEnv:
    """The entry point of `gymnasium.make`. `world_arguments` are `world`, `data`, `mode` and `settings`."""
    return VisitEnv(_load_world(**world_arguments))


def create_vector_environment(num_envs: int, **world_arguments: Any) -> VisitVectorEnv:
    """The entry point of `gymnasium.make_vec`: `num_envs` environments, as from `create_environment`."""
    return VisitVectorEnv(_load_world(**world_arguments), num_envs)


def _load_world(
    world: str | World,
    data: str | PathLike[str] | None = None,
    mode: str = "no-repeats",
    settings: Mapping[str, Any] | None = None,
) -> World:
    """Returns `world` if it is a `World`, and otherwise loads it with the arguments of `longplay.simulate`."""
    if isinstance(world, World):
        return world
    data_directory = None if data is None else Path(data)
    world_settings = WorldSettings().apply_overrides(settings)
    return load_world_setup(world, data_directory, mode, world_settings, seed=0).world


def _register_environment(name: str, **default_arguments: Any) -> None:
    gymnasium.register(
        f"longplay/{name}-v0",
        entry_point="longplay.gym:create_environment",
        vector_entry_point="longplay.gym:create_vector_environment",
        kwargs=default_arguments,
    )


for _world_name in WORLD_NAMES:
    _register_environment(_world_name, world=_world_name)
_register_environment("world")
