"""The named single-visit worlds, each with the files that an agent receives in it."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.experiments import plugins
from longplay.experiments.datasets import reward_matrices
from longplay.experiments.live_run import LIVE_WORLDS
from longplay.settings import WorldSettings
from longplay.worlds.behaviours import BEHAVIOUR_NAMES, build_behaviour_world
from longplay.worlds.leave_rules import DistanceRule, NeverLeaveRule, Rule, TagRule
from longplay.worlds.response_worlds import RESPONSE_WORLD_NAMES
from longplay.worlds.world import World

DATASET_LOADERS = {
    "coat": reward_matrices.load_coat,
    "kuairec-likes": reward_matrices.load_kuairec_likes,
    "kuairec": reward_matrices.load_kuairec,
    "kuairand": reward_matrices.load_kuairand,
}
WORLD_NAMES = (*DATASET_LOADERS, *BEHAVIOUR_NAMES)
SIMULATION_MODES = ("no-repeats", "repeats", "no-leaving")
STEPS_WITHOUT_LEAVING = 10
RULE_SETTING_KEYS = ("window", "lookback", "tolerance", "distance")
DEFAULT_DISTANCE_LOOKBACK = 7
DEFAULT_TAG_LOOKBACK = 4


class WorldSetup(NamedTuple):
    """A world, and the tables from which agents are trained in it."""

    world: World
    items: pl.DataFrame
    users: pl.DataFrame | None
    load_training_events: Callable[[int], pl.DataFrame] | None  # takes a seed; None if the world must generate them


def load_world_setup(
    name: str, data_directory: Path | None, mode: str, settings: WorldSettings, seed: int
) -> WorldSetup:
    """Builds a single-visit world.

    Args:
        name: One of `WORLD_NAMES`, or the path of a file that defines `make_world(data, seed)`.
        data_directory: The directory of public datasets.
        mode: One of `SIMULATION_MODES`.
        settings: Selects and configures the leave rule.
        seed: The seed of the world's generated parameters.
    """
    _validate_world_arguments(name, mode, settings)
    dataset = None
    if name in DATASET_LOADERS:
        dataset = _load_dataset(name, data_directory)
        rule_kind = "distance" if name == "coat" else "tag"
        rule = _build_leave_rule(rule_kind, dataset.rewards, dataset.tags, settings)
        world = World.of(dataset.rewards, dataset.tags, rule)
    elif name in BEHAVIOUR_NAMES:
        preferences = reward_matrices.load_kuairec_preferences(data_directory)
        world = build_behaviour_world(name, preferences, seed)
    else:
        make_world = plugins.load_plugin_function(name, "make_world")
        world = make_world(data_directory, seed)

    if settings.rule != "own":
        rule = _build_leave_rule(settings.rule, np.asarray(world.rewards), np.asarray(world.tags), settings)
        world = dataclasses.replace(world, rule=rule)
    if mode == "no-leaving":
        world = dataclasses.replace(world, rule=NeverLeaveRule(), max_steps=STEPS_WITHOUT_LEAVING)
    world = dataclasses.replace(world, allows_repeats=mode == "repeats")

    if dataset is None:
        return WorldSetup(world, build_world_items_frame(world), users=None, load_training_events=None)
    items = build_world_items_frame(world) if dataset.items is None else dataset.items
    return WorldSetup(world, items, dataset.users, dataset.load_training_events)


def build_world_items_frame(world: World) -> pl.DataFrame:
    """Returns the items table of `world`: `item_id`, and `tags` as tag indices joined by `|`."""
    item_indices, tag_indices = np.nonzero(np.asarray(world.tags))
    item_tag_pairs = pl.DataFrame({"item_id": item_indices, "tags": tag_indices})
    tags_by_item = item_tag_pairs.group_by("item_id").agg(pl.col("tags").cast(pl.String).str.join("|"))
    items = pl.DataFrame({"item_id": np.arange(len(world.tags))})
    return items.join(tags_by_item, on="item_id", how="left", maintain_order="left")


def _validate_world_arguments(name: str, mode: str, settings: WorldSettings) -> None:
    if mode not in SIMULATION_MODES:
        raise InputError(f"Unknown mode {mode!r}. Use one of: {', '.join(SIMULATION_MODES)}.")
    if name not in WORLD_NAMES and not plugins.is_plugin_path(name):
        valid_names = ", ".join((*WORLD_NAMES, *LIVE_WORLDS, *RESPONSE_WORLD_NAMES))
        raise InputError(f"Unknown world {name!r}. Use a .py file or one of: {valid_names}.")
    if name in DATASET_LOADERS or settings.rule != "own":
        return
    # Only the tag and distance rules read these settings, so here they would be ignored silently.
    for key in RULE_SETTING_KEYS:
        value = getattr(settings, key)
        if value != WorldSettings.model_fields[key].default:
            raise InputError(
                f"The leave rule of {name} has no {key}, got {key}={value}. "
                "Omit it, or add --set rule=tag or rule=distance."
            )


@lru_cache(maxsize=1)
def _load_dataset(name: str, data_directory: Path | None) -> reward_matrices.RewardDataset:
    return DATASET_LOADERS[name](data_directory)


def _build_leave_rule(kind: str, rewards: np.ndarray, tags: np.ndarray, settings: WorldSettings) -> Rule:
    """Returns the leave rule of `kind`, which is "distance" or "tag"."""
    uses_published_window = settings.window == "published"
    if kind == "distance":
        lookback = settings.lookback or DEFAULT_DISTANCE_LOOKBACK
        return DistanceRule.of(rewards, settings.distance, lookback, uses_published_window)
    lookback = settings.lookback or DEFAULT_TAG_LOOKBACK
    return TagRule(jax.device_put(tags), lookback, settings.tolerance, uses_published_window)
