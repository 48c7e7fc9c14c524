"""Reads CSV, TSV and other delimited text, with a detected layout or with that of a publisher's preset."""

import re
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.io.cell_parser import parse_cells
from longplay.logs.io.formula_escaping import unescape_formulas
from longplay.logs.io.headers import (
    MAX_HEADER_SEARCH_LINES,
    UNIT_SEPARATOR,
    CellRows,
    DelimitedLayout,
    detect_layout,
    is_colon_separated,
    split_cells,
)
from longplay.logs.io.line_validation import MAX_LINE_BYTES, validate_line_lengths
from longplay.logs.io.table import ReadOptions, SourceTable, validate_header
from longplay.logs.schema.presets import FilePreset, find_file_preset

_MAX_SAMPLE_LINES = 3 * MAX_HEADER_SEARCH_LINES
_TOTAL_ROW_PATTERN = re.compile(
    r"(?i)[\s,;|\"]*((grand ?|sub)?totals?|sum|summe|gesamt)[: \"]*([,;|\t]|$)|\(\d+ rows?( affected)?\)"
)


def read_delimited(content: bytes, source_name: str, options: ReadOptions, *, unescape: bool = True) -> SourceTable:
    """Reads delimited text as a table.

    Args:
        content: UTF-8 text.
        source_name: The name of the file in messages. Some presets match on it.
        options: Identifies the header, and selects the columns to read.
        unescape: Whether to remove the apostrophe from escaped formulas.

    Returns:
        A table of strings, except that a column is Int64 if that preserves the text of all its cells.
    """
    validate_line_lengths(content, source_name)  # first, because Polars copies a long line several times
    file_name = PurePath(source_name).name
    lines = _decode_sample_lines(content)
    preset = find_file_preset(file_name, lines[0])
    if preset:
        return _read_preset_file(content, source_name, preset, lines)
    if is_colon_separated(lines):
        return read_delimited(content.replace(b"::", UNIT_SEPARATOR.encode()), source_name, options, unescape=unescape)

    layout = detect_layout(lines, source_name, options)
    if layout.separator == " ":
        content = re.sub(rb"(?m)^ +| +(?= |\r?$)", b"", content)  # leaves one space between cells
    sample_rows = split_cells(lines[layout.skipped_line_count :], layout.separator)
    if not sample_rows:
        column_names = [name for name in validate_header(layout.column_names, source_name) if name]
        return SourceTable(pl.DataFrame(schema=column_names), source_name, np.zeros(0, int))

    last_line = content[-1000:].rstrip(b"\r\n\t ,;|").rpartition(b"\n")[2]
    has_total_row = len(sample_rows) > 2 and _is_total_row(last_line.decode(errors="ignore"), layout, sample_rows)
    data_content = content[: content.rindex(last_line)] if has_total_row else content
    table = parse_cells(data_content, source_name, layout, sample_rows, options)
    if has_total_row:
        table = table.add_notes(f"The last line of {file_name} is a total, and was left out.")
    if not layout.has_header:
        table = table.add_notes(f"{file_name} has no header, so its columns are named by number.")
    if unescape and b"'" in content:
        table = _unescape_table(table)
    return table


def _decode_sample_lines(content: bytes) -> list[str]:
    text = content[:MAX_LINE_BYTES].decode(errors="ignore").lstrip("\ufeff")
    lines = text.split("\n", _MAX_SAMPLE_LINES)[:_MAX_SAMPLE_LINES]
    return [line.replace("\r", "") for line in lines]


def _unescape_table(table: SourceTable) -> SourceTable:
    header = pl.select(unescape_formulas(pl.lit(pl.Series(table.header)))).to_series()
    text_columns = table.frame.select(pl.col(pl.String))
    escaped_names = [column.name for column in text_columns if column.str.starts_with("'").any()]
    frame = table.frame.with_columns(unescape_formulas(pl.col(name)) for name in escaped_names)
    frame = frame.rename(dict(zip(table.header, header, strict=True)), strict=False)
    return replace(table, frame=frame, header=tuple(header))


def _is_total_row(line: str, layout: DelimitedLayout, sample_rows: CellRows) -> bool:
    """Returns whether `line` is a footer such as `Total,,,412`.

    It must have fewer non-empty cells than the first data row, or its word must be in a column that contains digits.
    """
    if not _TOTAL_ROW_PATTERN.match(line):
        return False
    footer_row = split_cells([line], layout.separator)[0]
    first_row = next((row for row in sample_rows if any(row)), [""])
    has_fewer_cells = sum(map(bool, footer_row)) < sum(map(bool, first_row))
    return has_fewer_cells or any(map(str.isdigit, first_row[0]))


def _read_preset_file(content: bytes, source_name: str, preset: FilePreset, sample_lines: list[str]) -> SourceTable:
    separator = preset.separator if len(preset.separator) == 1 else UNIT_SEPARATOR
    content = content.replace(preset.separator.encode(), separator.encode())
    if preset.matrix_columns:
        return _read_matrix(content, source_name, preset)

    layout = DelimitedLayout(0, separator, [*preset.header, *preset.flag_columns], has_header=False)
    sample_rows = [line.split(preset.separator) for line in sample_lines]
    options = ReadOptions(id_column_keys=frozenset())
    table = parse_cells(content, source_name, layout, sample_rows, options, use_quoting=separator == ",")
    if preset.flag_columns:
        tags = [pl.when(pl.col(name).cast(pl.String) == "1").then(pl.lit(name)) for name in preset.flag_columns]
        frame = table.frame.with_columns(tags=pl.concat_list(tags).list.drop_nulls()).drop(preset.flag_columns)
        table = SourceTable(frame, source_name, table.row_numbers, "line")
    return table.add_notes(f"{PurePath(source_name).name} is read as {preset.publisher}.")


def _read_matrix(content: bytes, source_name: str, preset: FilePreset) -> SourceTable:
    """Reads the non-zero entries of a dense matrix: one row for each value, or one list for each row of flags."""
    try:
        matrix = np.loadtxt(content.splitlines(), ndmin=2)
    except ValueError as error:
        raise InputError(f"{source_name} is not a complete matrix ({error}). Download it again.") from None
    row_indices, column_indices = np.nonzero(matrix)
    entries = (row_indices, column_indices, matrix[row_indices, column_indices])
    frame = pl.DataFrame(dict(zip(preset.matrix_columns, entries, strict=False)))
    id_column = preset.matrix_columns[0]
    if frame.width < len(entries):
        frame = frame.group_by(id_column, maintain_order=True).all()
    return SourceTable(frame, source_name, frame[id_column].to_numpy() + 1, "line")
