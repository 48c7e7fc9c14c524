"""Writes the results of `simulate` and `reproduce` to the `--out` directory."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from longplay.cli import output
from longplay.errors import InputError
from longplay.model.storage.model_file import check_writable_directory
from longplay.runtime.atomic_files import replace_file

# Its presence shows that Longplay wrote the directory's tables and charts, so they may be overwritten.
RESULTS_MANIFEST_FILE = "longplay-results.json"
RESULT_FILE_SUFFIXES = (".csv", ".svg")


def validate_results_directory(output_directory: Path) -> None:
    """Raises `InputError` if `output_directory` is not writable, or if writing could replace a user's own file."""
    check_writable_directory(output_directory)
    if not output_directory.exists() or (output_directory / RESULTS_MANIFEST_FILE).exists():
        return
    if any(path.suffix in RESULT_FILE_SUFFIXES for path in output_directory.iterdir()):
        raise InputError(
            f"{output_directory} contains tables or charts that Longplay did not write. Choose another --out."
        )


def write_results(output_directory: Path, results: Any, tables: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """Writes `results` as JSON and each of `tables` as NAME.csv, to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    replace_file(output_directory / RESULTS_MANIFEST_FILE, json.dumps(results, indent=2).encode())
    for name, rows in tables.items():
        frame = pl.DataFrame([_flatten_row(row) for row in rows], infer_schema_length=None)
        output.write_frames([frame], output_directory / f"{name}.csv", spreadsheet=False)


def write_charts(output_directory: Path, svg_by_file_name: Mapping[str, str]) -> None:
    """Writes each chart in `svg_by_file_name` to `output_directory`, which must exist."""
    for file_name, svg in svg_by_file_name.items():
        replace_file(output_directory / file_name, svg.encode())


def _flatten_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the scalar fields of `row`, with each metric's interval as METRIC_low and METRIC_high."""
    flat_row = {key: value for key, value in row.items() if not isinstance(value, dict)}
    for metric, interval in row["intervals"].items():
        flat_row[f"{metric}_low"] = interval["low"]
        flat_row[f"{metric}_high"] = interval["high"]
    return flat_row
