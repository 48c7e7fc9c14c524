"""`demo`: trains on a generated log, and compares `planner` with `myopic` on users who leave after repeated topics."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from longplay.errors import InputError
from longplay.experiments.datasets.downloads import is_empty_directory
from longplay.experiments.world_registry import build_world_items_frame
from longplay.experiments.world_runner import (
    UserReturns,
    build_world_events_frame,
    compute_user_returns,
    serve_in_world,
)
from longplay.learning.confidence_intervals import ConfidenceInterval, compute_relative_gain
from longplay.logs.reader import read_log
from longplay.model.model import Model
from longplay.model.storage.model_file import check_destination
from longplay.runtime.progress import log_progress
from longplay.training.train import train
from longplay.worlds.behaviours import build_behaviour_world, generated_tastes
from longplay.worlds.logging_policy import generate_world_log

DEMO_USER_COUNT = 400
DEMO_ITEM_COUNT = 1500
SERVED_USER_COUNT = 128


class DemoResult(NamedTuple):
    """The demo's model, and its results in the 14 days after the log."""

    model: Model
    returns_by_agent: dict[str, UserReturns]
    lift: ConfidenceInterval  # the relative gain in reward per user, of `planner` over `myopic`


def run_demo(output_directory: Path | None, seed: int) -> DemoResult:
    """Generates a log, trains `planner` on it, and serves the same users with `planner` and with `myopic`.

    Args:
        output_directory: A new or empty directory for the log, the items file and the model. None saves nothing.
        seed: The seed of the world and of training.
    """
    if output_directory is not None:
        _validate_output_directory(output_directory)

    log_progress("Simulating 14 days of users under a suboptimal logging policy")
    preferences = generated_tastes(DEMO_USER_COUNT, DEMO_ITEM_COUNT, seed)
    world = build_behaviour_world("fatigue", preferences, seed)
    events = build_world_events_frame(*generate_world_log(world, seed))
    items = build_world_items_frame(world)
    model = train(read_log(events, items=items), "planner", seed)
    if output_directory is not None:
        model.save(output_directory / "model")
        events.write_csv(output_directory / "events.csv")
        items.write_csv(output_directory / "items.csv")

    log_progress("Serving the same users for 14 more days, with each agent")
    users = np.arange(SERVED_USER_COUNT)
    returns_by_agent = {}
    for name, agent in (("planner", model.agent), ("myopic", model.predictor.myopic_agent)):
        event_users, served_events = serve_in_world(world, model, agent, users, k=1, seed=seed + 1)
        returns_by_agent[name] = compute_user_returns(users, event_users, served_events)
    lift = compute_relative_gain(returns_by_agent["planner"].total_reward, returns_by_agent["myopic"].total_reward)
    return DemoResult(model, returns_by_agent, lift)


def _validate_output_directory(output_directory: Path) -> None:
    if output_directory.exists() and not is_empty_directory(output_directory):
        raise InputError(
            f"--out {output_directory} is not an empty directory, and the demo writes files there. Choose another."
        )
    check_destination(output_directory / "model")
