"""Reads JSON and JSON Lines as a table."""

import json
import re

import polars as pl

from longplay.errors import InputError
from longplay.logs.io.frames import read_frame_table
from longplay.logs.io.table import ReadOptions, SourceTable, validate_column_count

MAX_JSON_DEPTH = 32
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_PREFIX_BYTES = 4096  # from which the format is detected
_SAMPLE_BLOCK_BYTES = 2**20
_FIELD_NAME_PATTERN = re.compile(rb'[{,]\s*"([^"]{1,200})"\s*:')
_EXCESSIVE_NESTING_PATTERN = rf'(\{{\s*"[^"]*"\s*:\s*|\[\s*){{{MAX_JSON_DEPTH + 1}}}'
_STRING_OR_NAN_PATTERN = re.compile(rb'("(?:[^"\\]++|\\.)*+")|NaN')


def is_json(content: bytes, source_name: str) -> bool:
    """Returns whether `content` begins like JSON objects, or `source_name` has a JSON Lines suffix."""
    if re.match(rb"""\s*(\[\s*)?\{\s*["']""", content[:_PREFIX_BYTES]):
        return True
    return source_name.endswith(_JSON_LINES_SUFFIXES) and b"{" in content


def read_json_table(content: bytes, source_name: str, options: ReadOptions) -> SourceTable:
    """Reads the columns that `options` selects from the UTF-8 `content` of the JSON (Lines) file `source_name`."""
    _validate_field_count(content, source_name)
    if pl.Series([content]).cast(pl.String).str.contains(_EXCESSIVE_NESTING_PATTERN).item():
        raise InputError(
            f"{source_name} has values that are nested over {MAX_JSON_DEPTH} deep, which is the limit. Flatten them."
        )
    if b"NaN" in content:  # invalid JSON, but Python writes it for a missing number
        content = _STRING_OR_NAN_PATTERN.sub(lambda match: match[1] or b"null", content)

    is_single_document = re.match(rb"\s*(\[|\{\s*\n)", content[:_PREFIX_BYTES])
    if is_single_document:
        return read_frame_table(pl.read_json(content, infer_schema_length=None), source_name, options)

    lines = pl.read_lines(content, row_index_name="line_number", row_index_offset=1)
    lines = lines.filter(pl.col("line").str.contains(r"\S"))
    try:
        frame = pl.read_ndjson(content, infer_schema_length=None)
    except pl.exceptions.PolarsError:
        _validate_json_lines(lines, source_name)  # its error names the line
        raise
    return read_frame_table(frame, source_name, options, lines["line_number"].to_numpy())


def _validate_field_count(content: bytes, source_name: str) -> None:
    """Samples the field names before parsing, because each one becomes a column with a cell for every row."""
    field_names = set()
    stride = max(len(content) // 8, _SAMPLE_BLOCK_BYTES)
    for block_start in range(0, len(content), stride):
        field_names.update(_FIELD_NAME_PATTERN.findall(content, block_start, block_start + _SAMPLE_BLOCK_BYTES))
    validate_column_count(len(field_names), source_name)


def _validate_json_lines(lines: pl.DataFrame, source_name: str) -> None:
    for line_number, line in lines.iter_rows():
        if not _is_json_object(line):
            raise InputError(
                f"{source_name}, line {line_number}: {line[:80]!r} is not a JSON object. Fix or remove it."
            ) from None


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line, parse_constant=int), dict)  # int() rejects Infinity, as Polars does
    except ValueError, RecursionError:
        return False
