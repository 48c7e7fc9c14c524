"""Parses the cells of delimited text with Polars, once the layout is known."""

import re

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.io.headers import CellRows, DelimitedLayout
from longplay.logs.io.line_validation import has_literal_quotes, validate_rows
from longplay.logs.io.table import MAX_CELL_BYTES, ReadOptions, SourceTable, validate_header
from longplay.logs.schema.column_names import PROPENSITY_KIND_COLUMN

# An empty cell, or an integer that converts to Int64 and back to the same text.
_CANONICAL_INTEGER_PATTERN = re.compile(r"0|-?[1-9]\d{0,17}|")


def parse_cells(
    content: bytes,
    source_name: str,
    layout: DelimitedLayout,
    sample_rows: CellRows,
    options: ReadOptions,
    *,
    use_quoting: bool = True,
) -> SourceTable:
    """Parses delimited text into a table, without its empty rows and repeated headers.

    Args:
        content: UTF-8 text.
        source_name: The name of the file in messages.
        layout: The layout of `content`.
        sample_rows: The first data rows, which indicate the integer columns.
        options: Selects the columns to read.
        use_quoting: Whether quotes may enclose cells. Quoting is disabled if they prove to be ordinary characters.
    """
    header = validate_header(layout.column_names, source_name)
    column_indices = options.select_columns(header)
    integer_indices = _find_integer_columns(sample_rows, len(header), column_indices)
    use_quoting = use_quoting and b'"' in content

    line_numbers = None
    try:
        frame = _scan_cells(content, layout, column_indices, integer_indices, use_quoting=use_quoting)
        lossy_indices = {index for index in integer_indices if frame[f"is_lossy_{index}"].any()}
        if lossy_indices:
            integer_indices -= lossy_indices
            frame = _scan_cells(content, layout, column_indices, integer_indices, use_quoting=use_quoting)
        # Polars pads a short row with nulls, and a quoted line break shifts the line numbers of all later rows.
        has_multiline_cell = frame["is_multiline"].any()
        if has_multiline_cell or frame["ends_with_null"].any():
            line_numbers = validate_rows(content, source_name, layout, use_quoting=use_quoting)[: frame.height]
    except pl.exceptions.PolarsError, InputError:
        if use_quoting and has_literal_quotes(content, source_name, layout):
            return parse_cells(content, source_name, layout, sample_rows, options, use_quoting=False)
        validate_rows(content, source_name, layout, use_quoting=use_quoting)  # its error names the line
        raise

    if has_multiline_cell and _may_have_stray_quotes(layout) and has_literal_quotes(content, source_name, layout):
        return parse_cells(content, source_name, layout, sample_rows, options, use_quoting=False)

    if line_numbers is None:
        first_line_number = layout.skipped_line_count + 1
        line_numbers = np.arange(first_line_number, first_line_number + frame.height, dtype=np.uint32)
    if frame["has_oversized_cell"].any():
        line_number = line_numbers[frame["has_oversized_cell"].arg_max()]
        raise InputError(
            f"{source_name}, line {line_number}: a cell is over the limit of {MAX_CELL_BYTES:,} bytes. "
            "Shorten it, or remove its column."
        )

    named_frame = pl.DataFrame([frame[str(index)].alias(header[index]) for index in column_indices])
    table = SourceTable(named_frame, source_name, line_numbers, "line", header)
    if not column_indices:
        return table
    return table.filter_rows(~frame["is_skipped"].to_numpy())


def _is_server_export(layout: DelimitedLayout) -> bool:
    return PROPENSITY_KIND_COLUMN in layout.column_names


def _may_have_stray_quotes(layout: DelimitedLayout) -> bool:
    """Returns whether a multiline cell could be two stray quotes and the rows between them.

    A server's export has no stray quotes. Outside TSV, one or two columns are too few for the number of separators in
    a line to show that it is a row.
    """
    if _is_server_export(layout):
        return False
    return len(layout.column_names) >= 3 or layout.separator == "\t"


def _find_integer_columns(sample_rows: CellRows, column_count: int, column_indices: list[int]) -> set[int]:
    """Returns the `column_indices` whose cells in `sample_rows` are canonical integers, and not all empty."""
    complete_rows = [row for row in sample_rows if len(row) == column_count]
    integer_indices = set()
    for index in column_indices:
        cells = [row[index] for row in complete_rows]
        if any(cells) and all(map(_CANONICAL_INTEGER_PATTERN.fullmatch, cells)):
            integer_indices.add(index)
    return integer_indices


def _scan_cells(
    content: bytes, layout: DelimitedLayout, column_indices: list[int], integer_indices: set[int], *, use_quoting: bool
) -> pl.DataFrame:
    """Parses all columns in one streaming pass, and keeps those at `column_indices`, named by index.

    The result also has the flags `ends_with_null`, `is_multiline`, `has_oversized_cell` and `is_skipped`. The columns
    at `integer_indices` are Int64, and `is_lossy_{index}` flags a cell whose text that conversion does not preserve.
    """
    index_names = [str(index) for index in range(len(layout.column_names))]
    rows = pl.scan_csv(
        content,
        has_header=False,
        separator=layout.separator,
        quote_char='"' if use_quoting else None,
        skip_lines=layout.skipped_line_count,
        schema=dict.fromkeys(index_names, pl.String),
        raise_if_empty=False,
    )
    cells = pl.col(index_names)
    rows = rows.with_columns(
        _clean_cells(cells, content, layout, use_quoting=use_quoting),
        ends_with_null=pl.col(index_names[-1]).is_null(),
        is_multiline=pl.any_horizontal(cells.str.contains("\n", literal=True)) if use_quoting else False,
        has_oversized_cell=pl.max_horizontal(cells.str.len_bytes()) > MAX_CELL_BYTES,
    )

    is_skipped = pl.all_horizontal(cells.is_null()) | _mark_repeated_headers(layout)
    columns = []
    lossy_flags = []
    for index in column_indices:
        text = pl.col(str(index))
        if index not in integer_indices:
            columns.append(text)
            continue
        integers = text.cast(pl.Int64, strict=False)
        columns.append(integers)
        has_leading_zero = text.str.starts_with("0") & (text != "0")
        is_non_canonical = has_leading_zero | text.str.starts_with("+") | text.str.starts_with("-0")
        is_lossy = is_non_canonical | (integers.is_null() & text.is_not_null())
        lossy_flags.append((is_lossy & ~is_skipped).alias(f"is_lossy_{index}"))

    row_flags = ["ends_with_null", "is_multiline", "has_oversized_cell"]
    return rows.select(*columns, *lossy_flags, *row_flags, is_skipped=is_skipped).collect(engine="streaming")


def _clean_cells(cells: pl.Expr, content: bytes, layout: DelimitedLayout, *, use_quoting: bool) -> pl.Expr:
    """Strips quotes and whitespace from `cells`, omitting each step that `content` cannot need."""
    has_quotes = b'"' in content
    has_whitespace = b" " in content or (layout.separator != "\t" and b"\t" in content) or b"\xc2\xa0" in content
    is_verbatim = _is_server_export(layout)  # whitespace and quotes in a server's ids are significant

    if use_quoting and not is_verbatim:
        # Polars keeps the quotes of a quoted cell that follows ", ".
        cells = cells.str.replace(r'^ +"([^"]*)" *$', "$1")
    elif not use_quoting and has_quotes:
        # A file with stray quotes may still contain correctly quoted cells.
        unquoted_cells = cells.str.replace(r'^ *"(.*)" *$', "$1").str.replace_all('""', '"', literal=True)
        cells = pl.when(cells.str.contains(r'^ *"([^"]|"")*" *$')).then(unquoted_cells).otherwise(cells)
    if has_whitespace and not is_verbatim:
        cells = cells.str.strip_chars()
    if has_whitespace or has_quotes:
        cells = cells.replace("", None)
    return cells


def _mark_repeated_headers(layout: DelimitedLayout) -> pl.Expr:
    """Marks the rows that repeat the header, as in concatenated files."""
    name_matches = [pl.col(str(index)).eq_missing(name) for index, name in enumerate(layout.column_names) if name]
    if not layout.has_header or not name_matches:
        return pl.lit(False)
    # The first name may follow a byte-order mark, so it is compared only if it is the only one.
    return pl.all_horizontal(name_matches[1:4] or name_matches)
