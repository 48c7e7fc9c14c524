"""`demo --live`: a real server, under traffic from the simulated users of the `news` world."""

import os
import signal
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from longplay.arrays import SECONDS_PER_DAY
from longplay.experiments.demo.load_generator import LOOPBACK_HOST, ApiClient, generate_traffic, run_server_process
from longplay.experiments.live_run import build_live_events_frame, build_live_items_frame
from longplay.experiments.world_runner import WORLD_START_TIMESTAMP
from longplay.logs.reader import read_log
from longplay.model.model import Model
from longplay.runtime.progress import enable_progress, log_progress
from longplay.runtime.resources import disable_gpu_preallocation
from longplay.serving.api.auth import ADMIN_KEY_VARIABLE, APP_KEY_VARIABLE
from longplay.serving.server import check_port
from longplay.training.train import train
from longplay.worlds.live import LiveWorld
from longplay.worlds.news import NewsWorld

LIVE_DEMO_USER_COUNT = 400
LOGGED_DAYS = 7
SERVED_DAYS = 20
MAX_LEARNER_LAG_EVENTS = 600


def train_on_world_log(
    world: LiveWorld, day_count: float, agent: str, seed: int, start_timestamp: float = WORLD_START_TIMESTAMP
) -> Model:
    """Generates a world's log, and trains on it and on the articles that were published by its end.

    Args:
        world: The world, which advances by `day_count`.
        day_count: The log's length, in simulated days.
        agent: The name of the agent to train.
        seed: The seed of training.
        start_timestamp: The timestamp of the world's time 0, in seconds since 1970.
    """
    offset_seconds = round(start_timestamp - WORLD_START_TIMESTAMP)
    events = build_live_events_frame(world, world.generate_log(day_count))
    events = events.with_columns(pl.col("timestamp") + offset_seconds)

    end_timestamp = start_timestamp + world.now
    items = build_live_items_frame(world)
    items = items.with_columns(pl.col("available_from", "available_until") + offset_seconds)
    items = items.filter(pl.col("available_from") <= end_timestamp)
    # `generate_traffic` sends an article's expiry time only once it has passed.
    has_expired = pl.col("available_until") <= end_timestamp
    items = items.with_columns(available_until=pl.when(has_expired).then("available_until"))
    return train(read_log(events, items=items), agent, seed)


def run_live_demo(port: int, seed: int) -> None:
    """Runs until it is interrupted or terminated, and then stops its server and deletes its files.

    Args:
        port: The server's port, on loopback.
        seed: The seed of the world and of training.
    """
    check_port(LOOPBACK_HOST, port)  # otherwise the simulated traffic would reach another server on that port
    disable_gpu_preallocation()
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: sys.exit(0))

    world = NewsWorld(LIVE_DEMO_USER_COUNT, seed)
    # The last simulated day is yesterday.
    current_day = time.time() // SECONDS_PER_DAY
    start_timestamp = (current_day - LOGGED_DAYS - SERVED_DAYS) * SECONDS_PER_DAY
    environment = dict(os.environ)
    environment.pop(APP_KEY_VARIABLE, None)
    environment.pop(ADMIN_KEY_VARIABLE, None)

    with TemporaryDirectory() as temporary_directory:
        model_directory = Path(temporary_directory, "model")
        with enable_progress():
            log_progress("Training DRN on a week of generated news")
            model = train_on_world_log(world, LOGGED_DAYS, "drn", seed, start_timestamp)
            model.save(model_directory)
        # --db is explicit because LONGPLAY_DB may name a production store.
        options = ("--db", f"{model_directory}.sqlite", "--set", "holdout=0.2", "--set", "settle_seconds=0")
        with run_server_process(model_directory, port, *options, env=environment):
            dashboard_url = f"http://{LOOPBACK_HOST}:{port}/"
            print(f"Watch it at {dashboard_url}. These users are simulated. Ctrl-C stops it.", flush=True)
            for day in range(1, SERVED_DAYS + 1):
                _simulate_day(world, port, start_timestamp, day)
            print("The simulated traffic has ended. The server runs until Ctrl-C.", flush=True)
            signal.pause()


def _simulate_day(world: LiveWorld, port: int, start_timestamp: float, day: int) -> None:
    """Sends one day of traffic to the server on `port`, and prints its click-through rate."""
    click_count = 0.0
    view_count = 0
    for visits in generate_traffic(world, ApiClient(port), 1, MAX_LEARNER_LAG_EVENTS, start_timestamp):
        click_count += float(visits.rewards.sum())
        view_count += int(visits.is_viewed.sum())
    print(f"Day {day}: {click_count:.0f} clicks on {view_count} articles ({click_count / view_count:.0%}).", flush=True)
