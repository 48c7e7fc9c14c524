"""Runs groups of rows. Each group's results are stored in benchmarks/out/speed/, and the table is built from all."""

import json
import platform
import re
import sys
import time
import traceback
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.paths import OUTPUT_DIRECTORY
from benchmarks.speed import agents, evaluation, reading, recommending, serving, training
from benchmarks.speed.rows import SpeedRow, SpeedRun
from benchmarks.speed.table import StoredResult, publish_table, render_table
from longplay.runtime.resources import get_cpu_count

ROW_GROUPS = {
    "reading": reading.generate_reading_rows,
    "myopic": training.generate_myopic_rows,
    "sequences": training.generate_sequence_rows,
    "planning": agents.generate_planning_rows,
    "rankers": agents.generate_ranker_rows,
    "simulation": agents.generate_simulation_rows,
    "evaluation": evaluation.generate_evaluation_rows,
    "recommending": recommending.generate_recommending_rows,
    "serving": serving.generate_serving_rows,
}
FAILED_STATUS = "failed"


def _describe_environment() -> str:
    cpu_match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = cpu_match[1] if cpu_match else platform.machine()
    versions = f"Python {platform.python_version()} and JAX {version('jax')}"
    return f"{time.strftime('%Y-%m-%d')}, on a {get_cpu_count()}-core {cpu_name} with {versions}"


def _measure_row(row: SpeedRow) -> StoredResult:
    """A row fails if any peer fails, since it could otherwise be compared with a slower peer."""
    start_time = time.monotonic()
    result: StoredResult
    try:
        result = [measurement._asdict() for measurement in row.measure_systems()]
    except Exception, SystemExit:
        traceback.print_exc()
        result = FAILED_STATUS
    print(f"{row.key} ({time.monotonic() - start_time:.0f} s): {result}", file=sys.stderr, flush=True)
    return result


def run_speed_groups(group_names: list[str], is_quick: bool) -> int:
    """Measures the groups `group_names`, prints the table, and returns the number of rows that failed.

    If `is_quick`, the inputs are tiny, to check that each row works, and neither the results nor the page is written.
    """
    failure_count = 0
    with TemporaryDirectory() as directory:
        run = SpeedRun(Path(directory), is_quick)
        rows_by_group = {}
        for name, generate_rows in ROW_GROUPS.items():
            if name in group_names or not is_quick:
                rows_by_group[name] = list(generate_rows(run))
        results_directory = run.create_directory() if is_quick else OUTPUT_DIRECTORY / "speed"
        results_directory.mkdir(exist_ok=True)

        def update_table() -> str:
            table = render_table(rows_by_group, results_directory)
            if not is_quick:
                publish_table(table)
            return table

        # Earlier results are deleted first and the page is updated after each row, so an interrupted run leaves no
        # stale result.
        for name in group_names:
            (results_directory / f"{name}.json").unlink(missing_ok=True)
        table = update_table()
        for name in group_names:
            results = {}
            for row in rows_by_group[name]:
                results[row.key] = _measure_row(row)
                if results[row.key] == FAILED_STATUS:
                    failure_count += 1
                payload = {"run": _describe_environment(), "rows": results}
                (results_directory / f"{name}.json").write_text(json.dumps(payload, indent=1))
                table = update_table()
    print(table)
    if is_quick:
        print("\nThese results are for tiny inputs, not for the inputs that the table names.")
    return failure_count
