"""Measures the server's latency and memory under load, its durability, and the gain from online learning."""

import copy
import random
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from feedback_writers import FeedbackWriters
from postgres_server import PostgresServer

from benchmarks.fatigue_world import generate_fatigue_log
from benchmarks.paths import OUTPUT_DIRECTORY
from benchmarks.servers import PEAK_CONNECTION_COUNT, serve_model, start_wrk, wait_for_wrk
from benchmarks.studies import ResultRow
from longplay import read_log, train
from longplay.experiments.demo.live import train_on_world_log
from longplay.experiments.demo.load_generator import ApiClient, find_free_port, generate_traffic, run_server_process
from longplay.learning.confidence_intervals import compute_relative_gain
from longplay.serving.store.database import Database
from longplay.worlds.live import concatenate_visits
from longplay.worlds.news import NewsWorld

ROUTES = ("recommend", "feedback")
LOAD_SECONDS = 8
PACED_CONNECTION_COUNT = 16
KILL_COUNT = 50
FEEDBACK_BATCH_COUNT = 200
FEEDBACK_BATCH_SIZE = 100
KILOBYTES_PER_PAGE = 4
SIZE_QUERIES = {
    "SQLite": "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size",
    "PostgreSQL": "SELECT pg_database_size(current_database())",
}


def _get_or_train_model(agent: str, item_count: int) -> Path:
    """Returns the directory of a model of the `fatigue` world, which is trained once and kept with the results."""
    model_directory = OUTPUT_DIRECTORY / f"{agent}-{item_count}"
    if not model_directory.exists():
        events, items = generate_fatigue_log(item_count)
        model = train(read_log(events, items=items), agent, settings={"effort": 0.3})
        model.save(model_directory)
    return model_directory


def _run_paced_load(port: int, seconds: int, pauses_ms: list[float]) -> list[dict[str, float]]:
    """Loads all `ROUTES` concurrently, each with its element of `pauses_ms`, and returns their statistics."""
    processes = [
        start_wrk(port, route, PACED_CONNECTION_COUNT, seconds, pause_ms)
        for route, pause_ms in zip(ROUTES, pauses_ms, strict=True)
    ]
    return [wait_for_wrk(process) for process in processes]


def run_latency_study() -> Iterator[ResultRow]:
    """Yields each route's latency at half the peak rate, for `planner` with 10,000 items.

    Each list is followed by one event, and the maintenance worker refits throughout.
    """
    model_directory = _get_or_train_model("planner", 10_000)
    with serve_model(model_directory, "--set", "refit_minutes=0.01", "--set", "settle_seconds=0") as (port, _):
        feedback_load = start_wrk(port, "feedback", PACED_CONNECTION_COUNT, LOAD_SECONDS, pause_ms=40)
        peak_rate = wait_for_wrk(start_wrk(port, "recommend", PEAK_CONNECTION_COUNT, LOAD_SECONDS))["rate"]
        wait_for_wrk(feedback_load)

        # A connection pauses between requests, so its rate depends on the latency, which a first run measures.
        period_ms = PACED_CONNECTION_COUNT * 1000 / (peak_rate / 2)
        calibration = _run_paced_load(port, 3, [period_ms, period_ms])
        pauses_ms = [max(period_ms - statistics["p50"], 0) for statistics in calibration]
        results = _run_paced_load(port, 2 * LOAD_SECONDS, pauses_ms)
        for route, statistics in zip(ROUTES, results, strict=True):
            yield {"route": f"/{route}", "peak": peak_rate, **statistics}


def run_memory_study() -> Iterator[ResultRow]:
    """Yields the worker's resident memory over a million requests to `mf`, with concurrent feedback."""
    with serve_model(_get_or_train_model("mf", 1682), "--set", "learn=false") as (port, server):
        request_count = 0
        while request_count < 10**6:
            recommend_load = start_wrk(port, "recommend", PEAK_CONNECTION_COUNT, 30)
            feedback_load = start_wrk(port, "feedback", 2, 30, pause_ms=100)
            results = [wait_for_wrk(recommend_load), wait_for_wrk(feedback_load)]
            request_count += sum(int(statistics["requests"]) for statistics in results)
            resident_pages = int(Path(f"/proc/{server.pid}/statm").read_text().split()[1])
            yield {
                "requests": request_count,
                "MB": resident_pages * KILOBYTES_PER_PAGE // 1024,
                "failed": sum(statistics["failed"] for statistics in results),
            }


def _get_database_bytes(database: Database, store_name: str) -> int:
    with database.begin_read() as connection:
        return connection.exec_driver_sql(SIZE_QUERIES[store_name]).scalar_one()


def _measure_batched_feedback_rate(client: ApiClient, rng: random.Random) -> int:
    """Returns the events per second that the server stores when they are posted in batches."""
    start_time = time.monotonic()
    for _ in range(FEEDBACK_BATCH_COUNT):
        events = [{"user": rng.randrange(10**6), "item": item, "reward": 1} for item in range(FEEDBACK_BATCH_SIZE)]
        client("POST", "/feedback", events)
    return round(FEEDBACK_BATCH_COUNT * FEEDBACK_BATCH_SIZE / (time.monotonic() - start_time))


def run_write_study() -> Iterator[ResultRow]:
    """Yields, for each store, one worker's write rates and the bytes that a request and an event occupy."""
    model_directory = _get_or_train_model("mf", 1682)
    rng = random.Random(0)
    with PostgresServer() as postgres, TemporaryDirectory() as directory:
        database_urls = {"SQLite": f"{directory}/store", "PostgreSQL": postgres.create_database()}
        for store_name, database_url in database_urls.items():
            with serve_model(model_directory, "--db", database_url, "--set", "learn=false") as (port, _):
                database = Database(database_url)
                row: ResultRow = {"store": store_name}
                for route in ROUTES:
                    initial_bytes = _get_database_bytes(database, store_name)
                    statistics = wait_for_wrk(start_wrk(port, route, PEAK_CONNECTION_COUNT, 4))
                    added_bytes = _get_database_bytes(database, store_name) - initial_bytes
                    row[f"{route} a second"] = statistics["rate"]
                    row[f"{route}, bytes"] = added_bytes // statistics["requests"]
                row["events a second, 100 a call"] = _measure_batched_feedback_rate(ApiClient(port), rng)
                yield row
                database.close()


def run_kill_study() -> Iterator[ResultRow]:
    """Yields each store's event counts after SIGKILLs at random times, while four clients write and retry.

    PostgreSQL itself is also crashed five times.
    """
    model_directory = _get_or_train_model("popularity", 1682)
    rng = random.Random(0)
    with PostgresServer() as postgres, TemporaryDirectory() as directory:
        database_urls = {"SQLite": f"{directory}/store", "PostgreSQL": postgres.create_database()}
        for store_name, database_url in database_urls.items():
            port = find_free_port()
            writers = FeedbackWriters(port)
            options = ["--db", database_url, "--set", "learn=false"]
            for kill_count in range(KILL_COUNT + 1):
                with run_server_process(model_directory, port, *options, stderr=subprocess.DEVNULL) as server:
                    if store_name == "PostgreSQL" and kill_count % 10 == 5:
                        postgres.stop_immediately()
                        postgres.start()
                    writers.wait_for_acknowledgements()
                    if kill_count == KILL_COUNT:
                        yield {"store": store_name, "kills": kill_count, **writers.stop_and_count_events()}
                    time.sleep(rng.random() / 20)
                    server.kill()


def run_drift_study() -> Iterator[ResultRow]:
    """Yields the clicks of DRN over HTTP in a week of `news`, with and without online learning.

    The model is trained on the log of the week before.
    """
    world = NewsWorld(500, 0)
    configurations = (
        ("frozen", None, ["--set", "learn=false", "--set", "explore=0"]),
        ("learning", 200, ["--set", "settle_seconds=0"]),
    )
    user_clicks = {}
    with TemporaryDirectory() as directory:
        model_directory = Path(directory, "model")
        train_on_world_log(world, 7, "drn", 0).save(model_directory)
        for name, max_lag_events, options in configurations:
            with serve_model(model_directory, "--set", "holdout=0", *options) as (port, _):
                batches = generate_traffic(copy.deepcopy(world), ApiClient(port), 7, max_lag_events)
                visits = concatenate_visits(batches)
            user_clicks[name] = np.bincount(visits.users, visits.rewards.sum(1), len(world.visit_rates))
            gain = compute_relative_gain(user_clicks[name], user_clicks["frozen"])
            yield {
                "server": name,
                "clicks a user": user_clicks[name].mean(),
                **{f"gain, {key}": round(value, 3) for key, value in gain._asdict().items()},
            }
