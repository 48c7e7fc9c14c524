"""Scans delimited text line by line, to number its rows and to locate a malformed one."""

import re

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.io.headers import DelimitedLayout
from longplay.logs.io.table import MAX_CELL_BYTES

MAX_LINE_BYTES = 4 * MAX_CELL_BYTES
_MAX_EXCERPT_LENGTH = 80


def validate_line_lengths(content: bytes, source_name: str) -> None:
    """Raises an `InputError` that names `source_name` if a `MAX_LINE_BYTES` block of `content` has no line break."""
    for block_start in range(0, len(content) - MAX_LINE_BYTES, MAX_LINE_BYTES):
        if content.find(b"\n", block_start, block_start + MAX_LINE_BYTES) < 0:
            line_number = content.count(b"\n", 0, block_start) + 1
            raise InputError(
                f"{source_name}, line {line_number}: the line is over the limit of {MAX_LINE_BYTES:,} bytes. "
                "Shorten it."
            )


def has_literal_quotes(content: bytes, source_name: str, layout: DelimitedLayout) -> bool:
    """Returns whether every line of `content` fits `layout` if quotes are ordinary characters, as in the size 12".

    Raises:
        InputError: A quote opens a cell of `source_name` and is not closed on its line. TSV is exempt, because it
            defines no quoting.
    """
    line = pl.col("line")
    lines = _scan_lines(content, layout).filter(~_mark_blank_lines(layout))
    is_complete_row = line.str.count_matches(layout.separator, literal=True) == len(layout.column_names) - 1
    if not lines.select(is_complete_row.all()).collect().item():
        return False
    if layout.separator == "\t":
        return True

    separator = re.escape(layout.separator)
    has_unclosed_quote = line.str.contains(f'(^|{separator})"[^"{separator}]*({separator}|$)')
    unclosed_lines = lines.filter(has_unclosed_quote).head(1).collect()
    if unclosed_lines.height:
        excerpt = unclosed_lines["line"][0][:_MAX_EXCERPT_LENGTH]
        raise _build_quote_error(source_name, unclosed_lines["line_number"][0], excerpt) from None
    return True


def validate_rows(content: bytes, source_name: str, layout: DelimitedLayout, *, use_quoting: bool) -> np.ndarray:
    """Checks that every row of `content` has closed quotes and one cell for each column of `layout`.

    Args:
        content: UTF-8 text.
        source_name: The name of the file in messages.
        layout: The layout of `content`.
        use_quoting: Whether quotes enclose cells, which may then contain separators and line breaks.

    Returns:
        The 1-based number of the line on which each row starts.
    """
    column_count = len(layout.column_names)
    has_unclosed_quote = pl.col("quote_count") % 2 == 1
    has_wrong_width = (pl.col("separator_count") != column_count - 1) & ~pl.col("is_blank")
    invalid_excerpt = pl.when(has_unclosed_quote | has_wrong_width).then(pl.col("line").str.head(_MAX_EXCERPT_LENGTH))
    row_query = _count_row_delimiters(content, layout, use_quoting=use_quoting)
    rows = row_query.select("line_number", "quote_count", "separator_count", excerpt=invalid_excerpt).collect()

    invalid_rows = rows.drop_nulls("excerpt")
    if invalid_rows.is_empty():
        return rows["line_number"].to_numpy()
    line_number, quote_count, separator_count, excerpt = invalid_rows.row(0)
    if quote_count % 2:
        raise _build_quote_error(source_name, line_number, excerpt)
    raise InputError(
        f"{source_name}, line {line_number}: {excerpt!r} should have {column_count} cells, not {separator_count + 1}. "
        f"Fix or remove the row; a cell that contains {layout.separator!r} must be quoted."
    )


def _count_row_delimiters(content: bytes, layout: DelimitedLayout, *, use_quoting: bool) -> pl.LazyFrame:
    """Returns each row's first `line`, `line_number`, `is_blank`, `quote_count` and unquoted `separator_count`."""
    line = pl.col("line")
    lines = _scan_lines(content, layout).with_columns(is_blank=_mark_blank_lines(layout))
    if not use_quoting:
        return lines.with_columns(quote_count=0, separator_count=line.str.count_matches(layout.separator, literal=True))

    # A line continues a quoted cell if an odd number of quotes precedes it.
    is_continuation = pl.col("quote_count").cum_sum().shift(fill_value=0) % 2 == 1
    reopened_line = pl.when("is_continuation").then('"' + line).otherwise(line)
    unquoted_text = reopened_line.str.replace_all(r'"[^"]*("|$)', "")
    return (
        lines.with_columns(quote_count=line.str.count_matches('"', literal=True))
        .with_columns(is_continuation=is_continuation)
        .with_columns(separator_count=unquoted_text.str.count_matches(layout.separator, literal=True))
        .group_by(row=(~pl.col("is_continuation")).cum_sum(), maintain_order=True)
        .agg(pl.first("line_number", "line", "is_blank"), pl.sum("quote_count", "separator_count"))
    )


def _scan_lines(content: bytes, layout: DelimitedLayout) -> pl.LazyFrame:
    lines = pl.scan_lines(content, row_index_name="line_number", row_index_offset=1)
    return lines.slice(layout.skipped_line_count)


def _mark_blank_lines(layout: DelimitedLayout) -> pl.Expr:
    return pl.col("line").str.strip_chars(f"{layout.separator} \t\r") == ""


def _build_quote_error(source_name: str, line_number: int, excerpt: str) -> InputError:
    return InputError(
        f"{source_name}, line {line_number}: a quote is never closed in {excerpt!r}. "
        'Quote the whole cell, and write a quote inside it as "".'
    )
