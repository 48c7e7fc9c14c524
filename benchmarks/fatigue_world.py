"""The `fatigue` world that the served models and the speed table's planner are trained in."""

from functools import cache

import polars as pl

from longplay.experiments.world_registry import build_world_items_frame
from longplay.experiments.world_runner import build_world_events_frame
from longplay.worlds.behaviours import build_behaviour_world, generated_tastes
from longplay.worlds.logging_policy import generate_world_log
from longplay.worlds.world import World

FATIGUE_USER_COUNT = 900


def build_fatigue_world(item_count: int, user_count: int = FATIGUE_USER_COUNT) -> World:
    """Returns a world of `item_count` items with the user ids 0 to `user_count`, since wrk numbers users from 1."""
    return build_behaviour_world("fatigue", generated_tastes(user_count + 1, item_count, 0), 0)


@cache
def generate_fatigue_log(item_count: int, user_count: int = FATIGUE_USER_COUNT) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the events and the items of `build_fatigue_world(item_count, user_count)`."""
    world = build_fatigue_world(item_count, user_count)
    events = build_world_events_frame(*generate_world_log(world, 0))
    return events, build_world_items_frame(world)
