"""Compares the stored rows with the speed target, and writes them into docs/benchmarks.md."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.paths import REPOSITORY_DIRECTORY
from benchmarks.speed.rows import Measurement, SpeedRow

type StoredResult = list[dict[str, Any]] | str  # each system's `Measurement` as a dict, or the row's status

PAGE_PATH = REPOSITORY_DIRECTORY / "docs/benchmarks.md"
START_MARKER = "<!-- speed -->"
END_MARKER = "<!-- /speed -->"
TARGET_SPEEDUP = 2
TARGET_MET = "met"
ROW_HEADERS = ("Work", "Through", "Input", "Measure", "Time", "Cached", "Peak MB", "Quality")
PEER_HEADERS = ("Peer", "Its time", "Its MB", "Its quality", "Ratio", "Target")
HEADERS = [*ROW_HEADERS, *PEER_HEADERS]


def describe_target_status(measurement: Measurement, fastest_peer: Measurement) -> str:
    """Returns `TARGET_MET`, or the criteria in which Longplay's `measurement` misses against `fastest_peer`."""
    missed_criteria = []
    if fastest_peer.seconds < TARGET_SPEEDUP * measurement.seconds:
        missed_criteria.append("speed")
    quality = measurement.quality
    if quality is not None and fastest_peer.quality is not None and quality < fastest_peer.quality:
        missed_criteria.append("quality")
    if missed_criteria:
        return f"**missed: {', '.join(missed_criteria)}**"
    return TARGET_MET


def _format_significant(value: float, digit_count: int, round_value: Callable[[float], int] = round) -> str:
    decimal_count = max(digit_count - 1 - math.floor(math.log10(value)), 0)
    rounded_value = round_value(value * 10**decimal_count) / 10**decimal_count
    return f"{rounded_value:,.{decimal_count}f}"


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds >= 1:
        return f"{_format_significant(seconds, 3)} s"
    return f"{_format_significant(1000 * seconds, 3)} ms"


def _format_quality(quality: float | None) -> str:
    if quality is None:
        return ""
    if quality < 1:
        return f"{quality:.4f}"
    return f"{quality:.2f}"


def _format_row(row: SpeedRow, result: StoredResult) -> Iterator[list[str]]:
    """Yields the cells of `row`'s lines. The first has the fastest peer, and each other peer has a line below it."""
    cells = [row.task, row.interface, row.input_name, row.metric_name]
    if isinstance(result, str):
        yield [*cells, f"**{result}**"]
        return
    measurement, *peers = (Measurement(**fields) for fields in result)
    cells += [
        _format_duration(measurement.seconds),
        _format_duration(measurement.cached),
        f"{measurement.megabytes:,}",
        _format_quality(measurement.quality),
    ]
    if not peers:
        yield cells
    peers.sort(key=lambda peer: peer.seconds)
    for index, peer in enumerate(peers):
        # The ratio is rounded down, so that a miss never reads 2.0.
        ratio = _format_significant(peer.seconds / measurement.seconds, 2, math.floor)
        peer_cells = [
            peer.system,
            _format_duration(peer.seconds),
            f"{peer.megabytes:,}",
            _format_quality(peer.quality),
            ratio,
        ]
        if index == 0:
            yield [*cells, *peer_cells, describe_target_status(measurement, peer)]
        else:
            yield [""] * len(cells) + peer_cells


def _format_line(cells: list[str]) -> str:
    padding = [""] * (len(HEADERS) - len(cells))
    return f"| {' | '.join(cells + padding)} |"


def render_table(rows_by_group: dict[str, list[SpeedRow]], results_directory: Path) -> str:
    """Returns the Markdown for `rows_by_group`, with the results that are stored in `results_directory`."""
    lines: list[list[str]] = []
    groups_by_environment: dict[str, list[str]] = {}
    for group, rows in rows_by_group.items():
        path = results_directory / f"{group}.json"
        results = {}
        if path.exists():
            payload = json.loads(path.read_text())
            results = payload["rows"]
            groups_by_environment.setdefault(payload["run"], []).append(f"`{group}`")
        for row in rows:
            lines.extend(_format_row(row, results.get(row.key, "not measured")))

    statuses = [cells[-1] for cells in lines if len(cells) == len(HEADERS)]
    summary = f"Of {len(statuses)} measured rows that have a peer, the target is met in {statuses.count(TARGET_MET)}."
    separator = ["---"] * len(HEADERS)
    table = "\n".join(_format_line(cells) for cells in [HEADERS, separator, *lines])
    paragraphs = [summary, table]
    for environment, groups in groups_by_environment.items():
        paragraphs.append(f"Measured on {environment}: {', '.join(groups)}.")
    return "\n\n".join(paragraphs)


def publish_table(table: str) -> None:
    """Replaces the text between the markers in docs/benchmarks.md with `table`."""
    prefix, start_marker, remainder = PAGE_PATH.read_text().partition(START_MARKER)
    _, end_marker, suffix = remainder.partition(END_MARKER)
    if not start_marker or not end_marker:
        raise ValueError(f"{PAGE_PATH} lacks {START_MARKER} or {END_MARKER}. Put them around the speed table.")
    PAGE_PATH.write_text(f"{prefix}{START_MARKER}\n\n{table}\n\n{END_MARKER}{suffix}")
