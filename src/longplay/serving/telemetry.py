"""Logs, as one JSON object per line on standard error, and Prometheus metrics. Neither contains a user's id."""

import json
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest, multiprocess, values
from prometheus_client.core import GaugeMetricFamily

METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
MAX_LOGGED_ERROR_LENGTH = 300  # characters
MAX_LOGGED_STACK_FRAMES = 4

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)  # seconds
LATENCY_HISTOGRAM = Histogram(
    "longplay_http_seconds", "HTTP response latency.", ["route", "status"], buckets=LATENCY_BUCKETS
)
STORED_EVENTS_COUNTER = Counter("longplay_events_stored", "Feedback events that were stored.")
FAILURE_COUNTER = Counter("longplay_failures", "Failures that were logged.", ["kind"])

# Operators' alerts match these label values, in which "steward" is the maintenance worker.
WORKER_EXIT_FAILURE_KIND = "the steward died"
FAILURE_KINDS = (
    "a request failed",
    "a user's events cannot be read",
    "cannot follow the store's models",
    "model failed",
    WORKER_EXIT_FAILURE_KIND,
    "the store is unavailable",
    *(f"the steward could not {task}" for task in ("follow", "judge_trial", "prune", "refit", "report", "scrub")),
)

_FORWARD_PREFIX = b"longplay failure: "
_is_forwarding = threading.Event()


def log_message(message: str, level: str = "info", **fields: Any) -> None:
    """Writes the time, `level`, `message` and `fields` to standard error as one JSON object."""
    timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
    record = {"time": timestamp, "level": level, "message": message} | fields
    try:
        print(json.dumps(record), file=sys.stderr, flush=True)
    except OSError:  # a full disk must not turn a 503 into a crash
        count_failure("log")


def log_failure(message: str, **fields: Any) -> None:
    """Logs the exception that is being handled with `fields`, and counts it as a failure of the kind `message`.

    Only the exception's first line and source locations are logged, since the rest may quote a user's data.
    """
    _, error, error_traceback = sys.exc_info()
    count_failure(message)
    frames = traceback.extract_tb(error_traceback)[-MAX_LOGGED_STACK_FRAMES:]
    source_locations = [f"{frame.filename}:{frame.lineno}" for frame in frames]
    first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
    log_message(message, "error", error=first_line[:MAX_LOGGED_ERROR_LENGTH], at=source_locations, **fields)


def initialize_failure_counters() -> None:
    """Exports each of `FAILURE_KINDS` as 0, since Prometheus sees no increase in a series that starts at 1."""
    for kind in FAILURE_KINDS:
        FAILURE_COUNTER.labels(kind)


def count_failure(kind: str) -> None:
    """Increments `longplay_failures_total` for `kind`, in this process and in any parent that it forwards to."""
    FAILURE_COUNTER.labels(kind).inc()
    if _is_forwarding.is_set():
        with suppress(OSError):
            os.write(sys.stdout.fileno(), b"\n%s%s\n" % (_FORWARD_PREFIX, kind.encode()))


def forward_failures() -> None:
    """Writes the kind of each later failure to standard output, for a parent's `count_forwarded_failures`."""
    _is_forwarding.set()


def count_forwarded_failures(lines: Iterable[bytes]) -> None:
    """Counts the failures in `lines`, the standard output of a child process that called `forward_failures`."""
    for line in lines:
        if line.startswith(_FORWARD_PREFIX):
            count_failure(line.removeprefix(_FORWARD_PREFIX).decode().strip())


@contextmanager
def share_metrics() -> Iterator[None]:
    """Keeps the metrics of child processes, and this process's failure counts, in files that any child can sum."""
    # The files are memory-mapped, and a write to such a file on a full disk kills the process.
    parent_directory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with TemporaryDirectory(dir=parent_directory) as metrics_directory:
        os.environ[METRICS_DIRECTORY_VARIABLE] = metrics_directory
        values.ValueClass = (
            values.get_value_class()
        )  # prometheus_client chose it on import, before the variable was set
        yield


class _GaugeCollector(NamedTuple):
    """A Prometheus collector of gauges whose values are already known."""

    families: list[GaugeMetricFamily]

    def collect(self) -> list[GaugeMetricFamily]:
        return self.families


def render_metrics(gauges: Iterable[tuple[str, str, float]]) -> bytes:
    """Returns the metrics, summed over the worker processes, in Prometheus's text format.

    Args:
        gauges: The name, description and value of each gauge to append.
    """
    registry = REGISTRY
    if METRICS_DIRECTORY_VARIABLE in os.environ:
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
    families = [GaugeMetricFamily(name, description, value) for name, description, value in gauges]
    return generate_latest(registry) + generate_latest(_GaugeCollector(families))
