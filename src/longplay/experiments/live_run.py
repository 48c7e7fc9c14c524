"""Trains agents on a live world's log, and evaluates them by serving that world's users."""

import copy
import time
from typing import Any

import numpy as np
import polars as pl

from longplay.arrays import SECONDS_PER_DAY
from longplay.evaluation.metrics.top_k import compute_hit_metrics, compute_intra_list_similarity
from longplay.experiments import plugins
from longplay.experiments.live_serving import LiveServingSession
from longplay.experiments.world_runner import WORLD_START_TIMESTAMP
from longplay.logs.reader import read_log
from longplay.runtime.progress import log_progress
from longplay.settings import Settings, WorldSettings
from longplay.training.trainer import Trainer
from longplay.worlds.live import LIVE_LIST_LENGTH, LiveWorld, VisitBatch
from longplay.worlds.news import NewsWorld
from longplay.worlds.shop import ShopWorld

LIVE_WORLDS = {"news": NewsWorld, "shop": ShopWorld}


class LiveSimulationRun:
    """One live world and seed. All agents train on the same log, and serve the same users with the same random draws.

    Args:
        world_name: A key of `LIVE_WORLDS`.
        settings: The settings of the world and of training.
        seed: The seed of the world, of training and of exploration.
    """

    def __init__(self, world_name: str, settings: WorldSettings, seed: int) -> None:
        self.world = LIVE_WORLDS[world_name](settings.live_users, seed)
        self.day_count = settings.live_days
        self.seed = seed
        logged_visits = self.world.generate_log(self.day_count)
        log = read_log(
            build_live_events_frame(self.world, logged_visits),
            items=build_live_items_frame(self.world),
            users=pl.DataFrame({"user_id": range(settings.live_users)}),
            rewards=dict(self.world.event_rewards) or None,
            settings=settings.model_dump(include=set(Settings.model_fields), exclude_unset=True),
        )
        self.trainer = Trainer(log, seed)

    def evaluate_agent(self, agent: str, **overrides: Any) -> dict[str, float]:
        """Trains `agent` with the settings `overrides`, serves a copy of the world, and returns the metrics."""
        log_progress(f"Seed {self.seed}: {agent} {overrides or ''}")
        start_time = time.monotonic()
        world = copy.deepcopy(self.world)
        model = plugins.train_agent_or_plugin(agent, self.trainer, **overrides)
        training_data = self.trainer.data._replace(settings=model.log.settings)
        visits = LiveServingSession(model, training_data, world, self.seed).serve_days(self.day_count)
        return compute_live_metrics(world, visits) | {"seconds": time.monotonic() - start_time}


def build_live_events_frame(world: LiveWorld, visits: VisitBatch) -> pl.DataFrame:
    """Returns the viewed slots of `visits` as a log. If `world` has event types, `event` replaces `reward`."""
    is_viewed = visits.is_viewed
    visit_indices, _ = is_viewed.nonzero()
    timestamps = (WORLD_START_TIMESTAMP + visits.times).astype(np.int64)
    events = pl.DataFrame(
        {
            "user_id": visits.users[visit_indices],
            "item_id": visits.items[is_viewed],
            "timestamp": timestamps[is_viewed],
            "reward": visits.rewards[is_viewed],
        }
    )
    if not world.event_rewards:
        return events
    event_types, rewards = zip(*world.event_rewards, strict=True)
    return events.with_columns(event=pl.col("reward").replace_strict(rewards, event_types)).drop("reward")


def build_live_items_frame(world: LiveWorld) -> pl.DataFrame:
    """Returns the items table of `world`, with availability timestamps if its items expire."""
    columns = {"item_id": np.arange(len(world.topics)), "tags": np.char.add("topic ", world.topics.astype(str))}
    if np.isfinite(world.availability).all():
        available_from, available_until = (WORLD_START_TIMESTAMP + world.availability.T).astype(np.int64)
        columns["available_from"] = available_from
        columns["available_until"] = available_until
    return pl.DataFrame(columns | world.item_features)


def compute_live_metrics(world: LiveWorld, visits: VisitBatch) -> dict[str, float]:
    """Returns the metrics of `visits`, which end at `world.now`.

    `reward` and `visits` are per user. MAP and NDCG cover only the lists with a hit.
    """
    user_count = len(world.visit_rates)
    hits = visits.rewards > 0
    hits_in_scored_lists = hits[hits.any(axis=1)]
    ranking_metrics = compute_hit_metrics(hits_in_scored_lists, hits_in_scored_lists.sum(axis=1), LIVE_LIST_LENGTH)
    # Tag codes start at 1, and an empty slot gets 0.
    tag_codes = (world.topics[visits.items] + 1) * (visits.items >= 0)
    return {
        "reward": float(visits.rewards.sum(dtype=float) / user_count),
        "ctr": float(hits.sum() / visits.is_viewed.sum()),
        "visits": len(visits.users) / user_count,
        "retention": _compute_retention(visits, world.now),
        "precision@5": float(hits[:, :5].mean()),
        "map": float(ranking_metrics["map"].mean()),
        "ndcg": float(ranking_metrics["ndcg"].mean()),
        "similarity": compute_intra_list_similarity(tag_codes[..., None]),
    }


def _compute_retention(visits: VisitBatch, end_seconds: float) -> float:
    """Returns the fraction of `visits` that the same user follows with another within a day.

    Visits in the last day before `end_seconds` are censored, so they are excluded. With no others, it is NaN.
    """
    order = np.argsort(visits.users, kind="stable")
    users = visits.users[order]
    start_times = visits.times[order, 0]
    has_same_user_next = users[1:] == users[:-1]
    is_next_within_day = np.diff(start_times) <= SECONDS_PER_DAY
    has_returned = np.append(has_same_user_next & is_next_within_day, False)
    is_uncensored = start_times <= end_seconds - SECONDS_PER_DAY
    if not is_uncensored.any():
        return np.nan
    return float(has_returned[is_uncensored].mean())
