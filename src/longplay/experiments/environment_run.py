"""Writes a log from a Gymnasium environment, trains agents on it, and evaluates them on new users of it."""

import time
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import polars as pl
from jaxtyping import Int

from longplay.arrays import SECONDS_PER_DAY, Events
from longplay.errors import InputError
from longplay.experiments import plugins
from longplay.experiments.live_serving import FrozenAgentLoop
from longplay.experiments.world_runner import WORLD_START_TIMESTAMP, build_index_maps
from longplay.inference.slates import build_request_timing
from longplay.logs.reader import read_log
from longplay.model.model import Model
from longplay.runtime.progress import log_progress
from longplay.settings import Settings, WorldSettings
from longplay.state.replay import put_rows, take_rows
from longplay.state.transition import create_initial_states
from longplay.training.trainer import Trainer
from longplay.worlds.response_worlds import RESPONSE_WORLD_NAMES, build_response_world
from longplay.worlds.slate_environment import EpisodeBatch, SlateEnvironment
from longplay.worlds.world import SIMULATION_DAYS, WORLD_STEP_SECONDS

ENVIRONMENT_PREFIX = "gym:"
LOGGED_BATCH_SIZE = 50  # episodes
RANDOM_SLOT_PROBABILITY = 0.4  # the other slots are divided equally between a liked item and an item with its tag


def is_environment_world(world: str) -> bool:
    """Returns whether `load_slate_environment` loads `world`."""
    return world in RESPONSE_WORLD_NAMES or world.startswith(ENVIRONMENT_PREFIX)


def load_slate_environment(world: str, seed: int) -> SlateEnvironment:
    """Returns the adapter for `world`.

    That is one of `RESPONSE_WORLD_NAMES`, whose items `seed` draws, or `gym:` and then a Gymnasium id or the path of a
    file that defines `make_adapter()`.
    """
    if world in RESPONSE_WORLD_NAMES:
        return build_response_world(world, seed)
    name = world.removeprefix(ENVIRONMENT_PREFIX)
    if plugins.is_plugin_path(name):
        adapter = plugins.load_plugin_function(name, "make_adapter")()
        if not isinstance(adapter, SlateEnvironment):
            raise InputError(f"make_adapter() in {name} must return a SlateEnvironment, got {type(adapter).__name__}.")
        return adapter
    try:
        gymnasium.make(name).close()
    except (gymnasium.error.Error, ModuleNotFoundError, ValueError) as error:
        raise InputError(f"Cannot make the environment {name!r}: {error} Use gym:MODULE:ID or gym:FILE.py.") from None
    return SlateEnvironment(partial(gymnasium.make, name, disable_env_checker=True))


class LoggingPolicy:
    """Fills each slot with a random item, one that the user liked, or one with the same tags as a liked item.

    Args:
        tag_codes: Equal for the items with equal tags.
        rng: Makes the choices.
    """

    def __init__(self, tag_codes: Int[np.ndarray, " items"], rng: np.random.Generator) -> None:
        self.rng = rng
        self.tag_codes = tag_codes
        self.items_by_tag = [np.flatnonzero(tag_codes == code) for code in range(tag_codes.max() + 1)]

    def sample_slate(self, liked_items: list[int], slot_count: int) -> list[int]:
        """Returns `slot_count` distinct items for a user with `liked_items`."""
        slate: list[int] = []
        while len(slate) < slot_count:
            source_draw, liked_draw, item_draw = self.rng.random(3)
            item = int(item_draw * len(self.tag_codes))
            if liked_items and source_draw > RANDOM_SLOT_PROBABILITY:
                item = liked_items[int(liked_draw * len(liked_items))]
                if source_draw > (1 + RANDOM_SLOT_PROBABILITY) / 2:
                    similar_items = self.items_by_tag[self.tag_codes[item]]
                    item = int(similar_items[int(item_draw * len(similar_items))])
            if item not in slate:
                slate.append(item)
        return slate


def generate_environment_log(
    adapter: SlateEnvironment, row_count: int, rng: np.random.Generator
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns at least `row_count` events of whole episodes of `adapter` under `LoggingPolicy`, and the items table."""
    frames: list[pl.DataFrame] = []
    first_user = 0
    while sum(map(len, frames)) < row_count:
        episodes = EpisodeBatch(adapter, rng.integers(2**30, size=LOGGED_BATCH_SIZE))
        items = _build_items_frame(adapter, episodes)
        tags = np.zeros(len(items)) if adapter.item_tags is None else adapter.item_tags
        policy = LoggingPolicy(np.unique(tags, return_inverse=True)[1], rng)
        start_times = WORLD_START_TIMESTAMP + rng.integers(SIMULATION_DAYS * SECONDS_PER_DAY, size=LOGGED_BATCH_SIZE)
        liked_items: list[list[int]] = [[] for _ in start_times]
        while len(episodes.active_users):
            users = episodes.active_users
            slates = np.array([policy.sample_slate(liked_items[user], episodes.slot_count) for user in users])
            rewards = episodes.show_slates(slates)
            for user, slate, slot_rewards in zip(users, slates, rewards, strict=True):
                liked_items[user].extend(slate[slot_rewards > 0])
            rows, slots = np.indices(slates.shape).reshape(2, -1)
            columns = {
                "user_id": first_user + users[rows],
                "item_id": slates.ravel(),
                "timestamp": start_times[users[rows]] + int(WORLD_STEP_SECONDS) * episodes.step,
                "reward": rewards.ravel(),
            }
            if episodes.slot_count > 1:
                columns["request_id"] = columns["user_id"] * 2**20 + episodes.step
                columns["position"] = slots + 1
            frames.append(pl.DataFrame(columns))
        first_user += LOGGED_BATCH_SIZE
    return pl.concat(frames), items


def _build_items_frame(adapter: SlateEnvironment, episodes: EpisodeBatch) -> pl.DataFrame:
    if episodes.slot_count > episodes.item_count:
        raise InputError(f"The environment has {episodes.slot_count} slots but only {episodes.item_count} items.")
    items = pl.DataFrame({"item_id": np.arange(episodes.item_count)})
    if adapter.item_tags is None:
        return items
    if len(adapter.item_tags) != episodes.item_count:
        raise InputError(f"item_tags has {len(adapter.item_tags)} entries for {episodes.item_count} items.")
    return items.with_columns(tags=pl.Series(list(map(str, adapter.item_tags))))


def serve_episodes(model: Model, episodes: EpisodeBatch) -> tuple[np.ndarray, np.ndarray]:
    """Serves `model` until all `episodes` end, and returns each one's total reward and number of steps."""
    log = model.log
    loop = FrozenAgentLoop(model)
    item_maps = build_index_maps(log.items, episodes.item_count)
    user_count = len(episodes.active_users)
    states = create_initial_states(model.catalogue, np.zeros(user_count, int))
    total_rewards = np.zeros(user_count)
    step_counts = np.zeros(user_count)
    while len(episodes.active_users):
        users = episodes.active_users
        last_event_times = np.full(len(users), log.end_time + WORLD_STEP_SECONDS * episodes.step)
        times = last_event_times + WORLD_STEP_SECONDS
        timings = build_request_timing(log, times, last_event_times, np.ones(len(users), bool))
        item_mask = np.tile(item_maps.model_to_world >= 0, (len(users), 1))
        contexts = np.tile(log.default_context, (len(users), 1))
        user_states = take_rows(states, users)
        slates = loop.push_slates(model.catalogue, user_states, timings, contexts, item_mask, episodes.slot_count)
        rewards = episodes.show_slates(item_maps.model_to_world[slates.items])

        rows, slots = np.indices(rewards.shape, np.int32).reshape(2, -1)
        is_visit_start = (slots == 0) & (episodes.step == 1)
        events = Events(
            rows, slates.items.ravel(), rewards.ravel(), times[rows], is_visit_start, slots > 0, contexts[rows]
        )
        put_rows(states, users, loop.record_feedback(users, user_states, last_event_times, events, 0 * events.reward))
        total_rewards[users] += rewards.sum(1)
        step_counts[users] += 1
    return total_rewards, step_counts


class EnvironmentRun:
    """One environment and seed. All agents train on the same log, and serve the same new users.

    Args:
        adapter: The environment.
        settings: The settings of the world and of training. Repeats are always allowed.
        seed: The seed of the episodes, of the logging policy and of training.
    """

    def __init__(self, adapter: SlateEnvironment, settings: WorldSettings, seed: int) -> None:
        self.adapter = adapter
        self.seed = seed
        rng = np.random.default_rng([seed, 10])
        self.evaluation_seeds = rng.integers(2**30, 2**31, settings.judged_users)  # disjoint from those of the log
        self.events, self.items = generate_environment_log(adapter, settings.log_rows, rng)
        overrides = settings.model_dump(include=set(Settings.model_fields), exclude_unset=True) | {"repeats": "allow"}
        if "position" in self.events.columns:
            overrides["surface"] = "page"
        self.trainer = Trainer(read_log(self.events, items=self.items, settings=overrides), seed)

    def evaluate_model(self, model: Model) -> dict[str, float]:
        """Returns the `reward` and `length` of a new user's episode under `model`, and the reward for each slot."""
        episodes = EpisodeBatch(self.adapter, self.evaluation_seeds)
        rewards, step_counts = serve_episodes(model, episodes)
        return {
            "reward": float(rewards.mean()),
            "length": float(step_counts.mean()),
            "reward_per_item": float(rewards.sum() / step_counts.sum() / episodes.slot_count),
        }

    def evaluate_agent(self, agent: str, **overrides: Any) -> dict[str, float]:
        """Trains `agent` with the settings `overrides`, and returns `evaluate_model` of it."""
        log_progress(f"Seed {self.seed}: {agent} {overrides or ''}")
        start_time = time.monotonic()
        model = plugins.train_agent_or_plugin(agent, self.trainer, **overrides)
        return self.evaluate_model(model) | {"seconds": time.monotonic() - start_time}
