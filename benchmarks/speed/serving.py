"""The rows of lists over HTTP from one worker with default settings, against implicit's ALS behind FastAPI."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import polars as pl
import psutil

from benchmarks.processes import build_script_command
from benchmarks.servers import PEAK_CONNECTION_COUNT, serve_model, start_wrk, wait_for_wrk
from benchmarks.speed.agents import FATIGUE_INPUT, get_fatigue_user_count, train_planner
from benchmarks.speed.logs import LARGE_LOG, NDCG_METRIC, SMALL_LOG, compute_ndcg, load_log_split
from benchmarks.speed.recommending import train_factor_model
from benchmarks.speed.rows import LONGPLAY_SYSTEM, Measurement, SpeedRow, SpeedRun
from benchmarks.speed.training import ALS_SYSTEM
from longplay.experiments.demo.load_generator import ApiClient, find_free_port, wait_until_healthy


class LoadLevel(NamedTuple):
    """A level of concurrency, and how its row reports it."""

    connection_count: int
    request_count: int  # the row's time is for this many requests
    task_template: str


LOAD_LEVELS = (
    LoadLevel(1, 1, "One list from `{agent}`"),
    LoadLevel(PEAK_CONNECTION_COUNT, 1000, f"1,000 lists from `{{agent}}`, {PEAK_CONNECTION_COUNT} at once"),
)
LOAD_SECONDS = 3


@contextmanager
def _serve_als_model(model_directory: Path) -> Iterator[tuple[int, subprocess.Popen]]:
    port = find_free_port()
    command = [*build_script_command("peers/implicit_server.py"), model_directory, str(port)]
    with subprocess.Popen(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}) as server:
        try:
            wait_until_healthy(server, port)
            yield port, server
        finally:
            server.terminate()


def _get_peak_megabytes(server: subprocess.Popen) -> int:
    """Returns the sum of the peak resident memory of `server` and of its descendants."""
    total_kilobytes = 0
    for process in [server, *psutil.Process(server.pid).children(recursive=True)]:
        peak_match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        if peak_match:
            total_kilobytes += int(peak_match[1])
    return total_kilobytes // 1024


def _measure_load_levels(
    run: SpeedRun, system: str, port: int, server: subprocess.Popen, user_count: int
) -> dict[LoadLevel, Measurement]:
    wait_for_wrk(start_wrk(port, "recommend", PEAK_CONNECTION_COUNT, 1, user_count=user_count))  # warm-up
    load_seconds = run.select_size(LOAD_SECONDS, 1)
    measurements = {}
    for level in LOAD_LEVELS:
        process = start_wrk(port, "recommend", level.connection_count, load_seconds, user_count=user_count)
        statistics = wait_for_wrk(process)
        if statistics["failed"]:
            raise RuntimeError(f"{statistics['failed']} requests to {system} failed.")
        seconds = level.request_count / statistics["rate"]
        measurements[level] = Measurement(system, seconds, _get_peak_megabytes(server))
    return measurements


def _fetch_lists(port: int, user_ids: pl.Series) -> pl.DataFrame:
    client = ApiClient(port)
    client.headers["Content-Type"] = "application/json"
    rows = []
    for user_id in user_ids:
        response = client("POST", "/recommend", {"user": user_id, "k": 10})
        for rank, recommendation in enumerate(response["items"], start=1):
            rows.append((user_id, int(recommendation["item"]), rank))
    return pl.DataFrame(rows, orient="row")


@cache
def _measure_factor_server(run: SpeedRun, system: str, log_name: str) -> dict[LoadLevel, Measurement]:
    """The quality is that of the server's responses, including any exploration."""
    model_directory = train_factor_model(run, system, log_name).model_directory
    split = load_log_split(run, log_name)
    if system == LONGPLAY_SYSTEM:
        label = LONGPLAY_SYSTEM
        server_context = serve_model(model_directory)
    else:
        label = f"FastAPI, {ALS_SYSTEM}"
        server_context = _serve_als_model(model_directory)
    with server_context as (port, server):
        lists = _fetch_lists(port, split.test["user_id"])
        measurements = _measure_load_levels(run, label, port, server, split.train["user_id"].n_unique())
    ndcg = compute_ndcg(run, log_name, lists)
    return {level: measurement._replace(quality=ndcg) for level, measurement in measurements.items()}


@cache
def _measure_planner_server(run: SpeedRun) -> dict[LoadLevel, Measurement]:
    _, model_directory = train_planner(run)
    with serve_model(model_directory) as (port, server):
        return _measure_load_levels(run, LONGPLAY_SYSTEM, port, server, get_fatigue_user_count(run))


def generate_serving_rows(run: SpeedRun) -> Iterator[SpeedRow]:
    """Yields `run`'s rows for `mf` and `planner` at each of `LOAD_LEVELS`."""

    def measure_factor_models(log_name: str, level: LoadLevel) -> list[Measurement]:
        return [_measure_factor_server(run, system, log_name)[level] for system in (LONGPLAY_SYSTEM, ALS_SYSTEM)]

    def measure_planner(level: LoadLevel) -> list[Measurement]:
        return [_measure_planner_server(run)[level]]

    for level in LOAD_LEVELS:
        task = level.task_template.format(agent="mf")
        for log_name in (SMALL_LOG, LARGE_LOG):
            yield SpeedRow(task, "HTTP", log_name, NDCG_METRIC, partial(measure_factor_models, log_name, level))
        task = level.task_template.format(agent="planner")
        yield SpeedRow(task, "HTTP", FATIGUE_INPUT, "", partial(measure_planner, level))
