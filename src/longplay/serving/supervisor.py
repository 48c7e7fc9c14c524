"""Keeps a server's maintenance worker process running, and counts its failures in the server's metrics."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from longplay.serving import telemetry

MAINTENANCE_COMMAND = (sys.executable, "-m", "longplay.serving.maintenance.worker")
PORT_POLL_SECONDS = 0.5
RESTART_DELAY_SECONDS = 5
STOP_TIMEOUT_SECONDS = 10  # after SIGTERM, before SIGKILL
WORKER_THREAD_VARIABLES = ("PJRT_NPROC", "POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS")


def _wait_for_port(host: str, port: int, stop_event: threading.Event) -> None:
    """Returns once `host` accepts a connection on `port`, or `stop_event` is set."""
    while not stop_event.wait(PORT_POLL_SECONDS):
        with suppress(OSError), socket.create_connection((host, port), timeout=1):
            return


def _stop_process(process: subprocess.Popen) -> None:
    process.terminate()  # a worker that is still starting does not yet watch its standard input
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_TIMEOUT_SECONDS)
    process.kill()


@contextmanager
def supervise_maintenance_worker(host: str, port: int, thread_count: int) -> Iterator[None]:
    """Runs the maintenance worker for the duration of the context, and restarts it whenever it exits.

    The worker stops when its standard input closes, so it cannot be orphaned. It has the server's priority: at a lower
    one, a busy machine starves it even while it holds the store's write lock.

    Args:
        host: The address on which the server listens.
        port: The server's port. The worker starts once that is open, since it would only slow the server's startup.
        thread_count: The size of the worker's thread pools.
    """
    stop_event = threading.Event()
    process: subprocess.Popen | None = None
    environment = os.environ | dict.fromkeys(WORKER_THREAD_VARIABLES, str(thread_count))
    environment.pop(telemetry.METRICS_DIRECTORY_VARIABLE, None)

    def run_and_restart_worker() -> None:
        nonlocal process
        _wait_for_port(host, port, stop_event)
        while not stop_event.is_set():
            process = subprocess.Popen(
                MAINTENANCE_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0, env=environment
            )
            with process:
                telemetry.count_forwarded_failures(process.stdout or ())
                process.wait()
            if process.returncode != 0 and not stop_event.is_set():
                telemetry.count_failure(telemetry.WORKER_EXIT_FAILURE_KIND)
                telemetry.log_message(telemetry.WORKER_EXIT_FAILURE_KIND, "error", status=process.returncode)
            stop_event.wait(RESTART_DELAY_SECONDS)

    threading.Thread(target=run_and_restart_worker, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
        if process is not None:
            _stop_process(process)
