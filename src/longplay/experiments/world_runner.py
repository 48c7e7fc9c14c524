"""Converts a world's events to a log, and serves a model of that log to the same users for 14 more days."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import polars as pl
from jaxtyping import Float, Int

from longplay.agents.base import Agent
from longplay.arrays import SECONDS_PER_DAY, to_epoch_minutes
from longplay.experiments.model_policy import ModelPolicy, ModelPolicyState, OraclePolicy
from longplay.logs.ids import Vocabulary
from longplay.logs.log import Log
from longplay.model.model import Model
from longplay.state.eligibility import ELIGIBLE
from longplay.worlds.rollout import UNLIMITED_VISITS, run_world_policy
from longplay.worlds.world import SIMULATION_DAYS, SimulatedEvent, World

WORLD_START_TIMESTAMP = 1_767_225_600  # the start of a world's log: 1 January 2026


class IndexMaps(NamedTuple):
    """Conversions between a world's and a model's indices of users or of items."""

    world_to_model: np.ndarray  # 0 for an id that the model lacks
    model_to_world: np.ndarray  # -1 for an id that the world lacks


class UserReturns(NamedTuple):
    """Each user's totals over the serving period."""

    total_reward: Float[np.ndarray, " users"]
    visit_count: Float[np.ndarray, " users"]
    step_count: Int[np.ndarray, " users"]


def build_world_events_frame(
    event_users: Int[np.ndarray, " events"], events: SimulatedEvent, start: float = WORLD_START_TIMESTAMP
) -> pl.DataFrame:
    """Returns simulated events as an ordinary log, sorted by time. It omits visit boundaries and their causes.

    Args:
        event_users: The user of each event.
        events: A batch of events.
        start: The timestamp of the world's time 0, in seconds since 1970.
    """
    timestamps = (start + np.asarray(events.time, float)).round().astype(np.int64)
    columns = {"user_id": event_users, "item_id": events.item, "timestamp": timestamps, "reward": events.reward}
    return pl.DataFrame(columns).sort("timestamp", maintain_order=True)


def build_index_maps(vocabulary: Vocabulary, world_id_count: int) -> IndexMaps:
    """Returns the maps between a model's `vocabulary` and a world's ids, which are `range(world_id_count)`."""
    world_ids = np.arange(world_id_count)
    world_to_model = vocabulary.encode_exact(world_ids)
    model_to_world = np.full(vocabulary.size, -1, np.int32)
    model_to_world[world_to_model] = world_ids
    model_to_world[0] = -1  # index 0 stands for every unknown id
    return IndexMaps(world_to_model, model_to_world)


def serve_in_world(
    world: World,
    model: Model,
    agent: Agent,
    users: Int[np.ndarray, " users"],
    k: int,
    seed: int,
    horizon: float | None = None,
    *,
    max_visits: int = UNLIMITED_VISITS,
    allows_earlier_items: bool = False,
) -> tuple[Int[np.ndarray, " events"], SimulatedEvent]:
    """Simulates the `SIMULATION_DAYS` days after a model's log.

    Args:
        world: The simulator.
        model: Supplies the catalogue, the eligibility rules and the users' initial states.
        agent: The agent that builds the lists.
        users: The world's ids of the users to serve.
        k: The length of each list.
        seed: The seed of the world's random draws.
        horizon: If set, an `OraclePolicy` with this horizon builds the lists from the agent's response head.
        max_visits: The maximum number of visits per user.
        allows_earlier_items: Whether items from the log and from earlier visits are eligible.

    Returns:
        The user of each event, and the events.
    """
    log = model.log
    start_timestamp = _get_serving_start_timestamp(log)
    item_maps = build_index_maps(log.items, len(world.tags))
    policy_fields = (
        agent,
        model.catalogue,
        log.default_context,
        item_maps.world_to_model,
        item_maps.model_to_world,
        np.array(to_epoch_minutes(np.array(start_timestamp))),
        log.has_timestamps,
        world.allows_repeats,
        allows_earlier_items,
    )
    if horizon is None:
        policy = ModelPolicy(*policy_fields)
    else:
        policy = OraclePolicy(*policy_fields, world, jnp.float32(horizon))

    user_indices = log.users.encode_exact(users)
    first_rows, event_counts = log.events.get_user_ranges(user_indices)
    history_lengths = np.zeros_like(event_counts) if allows_earlier_items else event_counts
    request_times = np.full(len(users), start_timestamp)
    eligibility = model.rules.get_eligibility(log.events, first_rows, history_lengths, request_times)
    item_mask = (eligibility == ELIGIBLE) & (item_maps.model_to_world >= 0)

    last_event_timestamps = log.events.time[first_rows + event_counts - 1]
    last_event_seconds = np.where(event_counts > 0, last_event_timestamps - start_timestamp, 0).astype(np.float32)
    policy_states = ModelPolicyState(model.predictor.get_states(user_indices), item_mask, last_event_seconds)
    return run_world_policy(world, policy, policy_states, users.astype(np.int32), k, seed, max_visits)


def compute_user_returns(
    users: Int[np.ndarray, " users"], event_users: Int[np.ndarray, " events"], events: SimulatedEvent
) -> UserReturns:
    """Returns the totals of each of `users`, from the `event_users` and `events` that `serve_in_world` returned."""
    bin_count = users.max() + 1

    def sum_by_user(weights: np.ndarray | None) -> np.ndarray:
        return np.bincount(event_users, weights, minlength=bin_count)[users]

    return UserReturns(
        total_reward=sum_by_user(events.reward),
        visit_count=sum_by_user(events.step == 0),
        step_count=sum_by_user(None),
    )


def _get_serving_start_timestamp(log: Log) -> float:
    generated_log_end = WORLD_START_TIMESTAMP + SIMULATION_DAYS * SECONDS_PER_DAY
    if WORLD_START_TIMESTAMP <= log.end_time <= generated_log_end:
        return generated_log_end
    # A dataset's training file has its own dates, so serving starts where that file ends.
    return log.end_time
