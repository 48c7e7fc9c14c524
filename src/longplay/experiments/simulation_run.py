"""Trains and evaluates agents in one single-visit world, for one seed."""

import time
from typing import Any

import numpy as np
import polars as pl

from longplay.evaluation.metrics.visits import compute_visit_metrics, find_dominant_tags
from longplay.experiments import plugins
from longplay.experiments.world_registry import WorldSetup
from longplay.experiments.world_runner import build_index_maps, build_world_events_frame, serve_in_world
from longplay.logs.log import Log
from longplay.logs.reader import read_log
from longplay.model.model import Model
from longplay.runtime.progress import log_progress
from longplay.settings import DEFAULT_LOG_ROW_COUNT, Settings, WorldSettings
from longplay.training.trainer import Trainer
from longplay.user_model.oracle import OracleLeaveRule
from longplay.worlds.logging_policy import generate_sized_log
from longplay.worlds.world import World

# The oracle baseline is `myopic`, minus the items that would end the visit under the true leave rule.
ORACLE_AGENT = "greedy-told"
ORACLE_HORIZON = 1e3


class SimulationRun:
    """One world and seed. All agents train on the same files, and serve the same users with the same random draws.

    Args:
        setup: The world and its tables.
        protocol: "log-only" trains on a generated log. "rule-given" trains on the dataset's training file, if it has
            one, and replaces the stay head by the true leave rule.
        settings: The settings of the world and of training.
        seed: The seed of the log, of training and of the evaluation.
    """

    def __init__(self, setup: WorldSetup, protocol: str, settings: WorldSettings, seed: int) -> None:
        self.world = world = setup.world
        self.seed = seed
        user_count, item_count = world.rewards.shape
        cell_count = user_count * item_count

        is_rule_given = protocol == "rule-given"
        if is_rule_given and setup.load_training_events is not None:
            events = setup.load_training_events(seed)
            reference_row_count = DEFAULT_LOG_ROW_COUNT
        else:
            events = build_world_events_frame(*generate_sized_log(world, settings.log_rows, seed))
            reference_row_count = max(len(events), DEFAULT_LOG_ROW_COUNT)
        log = _read_training_log(events, setup, settings)
        oracle_rule = _build_oracle_rule(world, log) if is_rule_given else None
        self.trainer = Trainer(log, seed, oracle_rule)

        # If a log of the usual size would exhaust much of the catalogue, the items of earlier visits stay eligible.
        self.allows_earlier_items = world.allows_repeats or reference_row_count > cell_count / 4
        self.evaluated_users = np.random.default_rng(seed).permutation(user_count)[: settings.judged_users]

        # A dataset's training file can have users and items that the world lacks.
        events = events.filter(pl.col("item_id") < item_count)
        liked_items = events.filter(pl.col("reward") > world.like_threshold)["item_id"]
        self.tags = np.asarray(world.tags)
        self.dominant_tags = find_dominant_tags(self.tags[liked_items])

        logged_cells = events.unique(["user_id", "item_id"])
        user_counts_by_item = np.bincount(logged_cells["item_id"], minlength=item_count)
        self.item_popularity = np.maximum(user_counts_by_item, 1) / events["user_id"].n_unique()
        self.logged_cell_fraction = len(logged_cells.filter(pl.col("user_id") < user_count)) / cell_count

    def train_agent(self, agent: str, **overrides: Any) -> Model:
        """Trains `agent` (a name, a plugin's path or `ORACLE_AGENT`) with the settings `overrides`."""
        if agent == ORACLE_AGENT:
            agent = "myopic"
        return plugins.train_agent_or_plugin(agent, self.trainer, **overrides)

    def evaluate_agent(self, agent: str, **overrides: Any) -> dict[str, float]:
        """Trains `agent` with the settings `overrides`, and returns the metrics of one visit per evaluated user."""
        log_progress(f"Seed {self.seed}: {agent}")
        start_time = time.monotonic()
        model = self.train_agent(agent, **overrides)

        list_length = 1
        # If the next item does not depend on the last response, one list covers the whole visit.
        if model.agent.ignores_responses and not self.world.allows_repeats:
            list_length = self.world.max_steps
        horizon = ORACLE_HORIZON if agent == ORACLE_AGENT else None
        _, events = serve_in_world(
            self.world,
            model,
            model.agent,
            self.evaluated_users,
            list_length,
            self.seed + 1,
            horizon,
            max_visits=1,
            allows_earlier_items=self.allows_earlier_items,
        )
        is_visit_start = events.step == 0
        metrics = compute_visit_metrics(
            is_visit_start, events.item, events.reward, self.tags, self.dominant_tags, self.item_popularity
        )
        return metrics | {"seconds": time.monotonic() - start_time}


def _read_training_log(events: pl.DataFrame, setup: WorldSetup, settings: WorldSettings) -> Log:
    training_settings = settings.model_dump(include=set(Settings.model_fields), exclude_unset=True)
    training_settings["rows"] = "shown"
    if setup.world.allows_repeats:
        training_settings["repeats"] = "allow"
    users = setup.users
    if users is None:
        users = pl.DataFrame({"user_id": range(len(setup.world.rewards))})
    return read_log(events, items=setup.items, users=users, settings=training_settings)


def _build_oracle_rule(world: World, log: Log) -> OracleLeaveRule:
    """Returns the leave rule of `world`, in terms of the user and item indices of `log`."""
    user_count, item_count = world.rewards.shape
    user_maps = build_index_maps(log.users, user_count)
    item_maps = build_index_maps(log.items, item_count)
    return OracleLeaveRule(world.rule, user_maps.model_to_world, item_maps.model_to_world, world.max_steps)
