"""The rows of `--help`, and of reading a CSV file into a `Log` against Polars' read and sort, as whole processes."""

import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from benchmarks.processes import LONGPLAY_COMMAND
from benchmarks.speed.rows import LONGPLAY_SYSTEM, Measurement, SpeedRow, SpeedRun, measure_process
from benchmarks.synthetic_site import SECONDS_PER_DAY, START_TIMESTAMP


class FileSpec(NamedTuple):
    """A generated CSV file."""

    row_count: int
    is_text: bool  # whether it has string ids and ISO times, in random order


FILE_SPECS = {
    "100K rows": FileSpec(10**5, is_text=False),
    "10M rows": FileSpec(10**7, is_text=False),
    "10M unsorted rows of text": FileSpec(10**7, is_text=True),
}
POLARS_COMMAND = [sys.executable, "-c", "import sys, polars; polars.read_csv(sys.argv[1]).sort('user_id', 'timestamp')"]
READ_LOG_COMMAND = [sys.executable, "-c", "import sys, longplay; longplay.read_log(sys.argv[1])"]
INSPECT_COMMAND = [*LONGPLAY_COMMAND, "inspect"]
MAX_NOISY_SECONDS = 1.5


@cache
def _write_log_file(run: SpeedRun, input_name: str) -> Path:
    spec = FILE_SPECS[input_name]
    row_count = run.select_size(spec.row_count, 10**4)
    rng = np.random.default_rng(0)
    columns = {
        "user_id": rng.integers(row_count // 10, size=row_count),
        "item_id": (rng.random(row_count) ** 3 * row_count / 100).astype(int),
        "timestamp": START_TIMESTAMP + np.sort(rng.integers(14 * SECONDS_PER_DAY, size=row_count)),
        "reward": rng.integers(2, size=row_count),
    }
    frame = pl.DataFrame(columns)
    if spec.is_text:
        frame = frame.with_columns(
            timestamp=pl.from_epoch("timestamp").dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
            user_id=pl.format("u{}", "user_id"),
            item_id=pl.format("SKU-{}", "item_id"),
        )
        frame = frame.sample(fraction=1, shuffle=True, seed=0)
    path = run.create_directory() / "log.csv"
    frame.write_csv(path)
    return path


def _measure_fastest_process(run: SpeedRun, system: str, command: list[Any]) -> Measurement:
    """Returns the fastest of three runs if `command` is short enough to be noisy, and its only run otherwise."""
    measurements = [measure_process(system, command, run.directory)]
    if measurements[0].seconds < MAX_NOISY_SECONDS and not run.is_quick:
        for _ in range(2):
            measurements.append(measure_process(system, command, run.directory))
    return min(measurements, key=lambda measurement: measurement.seconds)


@cache
def _measure_polars(run: SpeedRun, input_name: str) -> Measurement:
    return _measure_fastest_process(run, "Polars", [*POLARS_COMMAND, _write_log_file(run, input_name)])


def _measure_reading(run: SpeedRun, command: list[str], input_name: str) -> list[Measurement]:
    measurement = _measure_fastest_process(run, LONGPLAY_SYSTEM, [*command, _write_log_file(run, input_name)])
    return [measurement, _measure_polars(run, input_name)]


def _measure_help(run: SpeedRun) -> list[Measurement]:
    return [_measure_fastest_process(run, LONGPLAY_SYSTEM, [*LONGPLAY_COMMAND, "--help"])]


def generate_reading_rows(run: SpeedRun) -> Iterator[SpeedRow]:
    """Yields `run`'s rows for `--help`, `read_log` and `inspect`."""
    yield SpeedRow("`--help`", "command", "", "", partial(_measure_help, run))
    for input_name in FILE_SPECS:
        measure_systems = partial(_measure_reading, run, READ_LOG_COMMAND, input_name)
        yield SpeedRow("Read a log: `read_log`", "Python", input_name, "", measure_systems)
    for input_name, spec in FILE_SPECS.items():
        if not spec.is_text:
            measure_systems = partial(_measure_reading, run, INSPECT_COMMAND, input_name)
            yield SpeedRow("Read a log: `inspect`", "command", input_name, "", measure_systems)
