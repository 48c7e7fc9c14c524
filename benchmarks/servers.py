"""Starts `longplay serve`, and generates load on a local server with wrk."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.fatigue_world import FATIGUE_USER_COUNT
from benchmarks.paths import BENCHMARKS_DIRECTORY
from longplay.experiments.demo.load_generator import find_free_port, run_server_process

PEAK_CONNECTION_COUNT = 64
IDLE_CLOCK_TICKS = 20  # the resolution at which a server's CPU time must stop growing
USER_TIME_FIELD_INDEX = 13  # in /proc/PID/stat


def _wait_until_idle(process_id: int) -> None:
    previous_cpu_time = None
    while True:
        fields = Path(f"/proc/{process_id}/stat").read_text().split()
        cpu_time = int(fields[USER_TIME_FIELD_INDEX]) // IDLE_CLOCK_TICKS
        if cpu_time == previous_cpu_time:
            return
        previous_cpu_time = cpu_time
        time.sleep(1)


@contextmanager
def serve_model(model_directory: Path, *options: str) -> Iterator[tuple[int, subprocess.Popen]]:
    """Serves `model_directory` with `options` and an empty store. Yields the port and process after compilation."""
    port = find_free_port()
    with (
        TemporaryDirectory() as directory,
        run_server_process(model_directory, port, "--db", f"{directory}/store", *options) as server,
    ):
        _wait_until_idle(server.pid)
        yield port, server


def start_wrk(
    port: int,
    route: str,
    connection_count: int,
    seconds: int,
    pause_ms: float | None = None,
    user_count: int = FATIGUE_USER_COUNT,
) -> subprocess.Popen:
    """Starts wrk against `route` on the loopback `port`.

    Args:
        port: The server's port.
        route: "recommend" or "feedback".
        connection_count: The number of concurrent connections.
        seconds: The duration of the load.
        pause_ms: The mean pause between one connection's requests, or None for no pause.
        user_count: User ids are drawn from 1 to this.
    """
    options = ["-t1", f"-c{connection_count}", f"-d{seconds}", "--timeout", "20"]
    script = str(BENCHMARKS_DIRECTORY / "wrk.lua")
    command = ["wrk", *options, "-s", script, f"http://127.0.0.1:{port}/{route}", "--", str(user_count)]
    if pause_ms is not None:
        command.append(str(pause_ms))
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def wait_for_wrk(process: subprocess.Popen) -> dict[str, float]:
    """Returns the statistics of the wrk `process`: `requests`, `failed`, `rate` a second, and `p50` and `p99` in ms."""
    output, _ = process.communicate()
    return json.loads(output.splitlines()[-1])
