"""Detects the layout of delimited text: its separator, its header, and the line on which its rows begin."""

import csv
import re
from collections import Counter
from typing import NamedTuple

from longplay.errors import InputError
from longplay.logs.io.table import ReadOptions
from longplay.logs.schema.column_names import STANDARD_COLUMN_NAMES, get_name_keys, normalize_name

UNIT_SEPARATOR = "\x1f"  # replaces a multi-character separator, because Polars accepts only one character
MAX_HEADER_SEARCH_LINES = 50
_NON_SPACE_SEPARATORS = f",\t;|{UNIT_SEPARATOR}"
_MAX_SPLIT_LINE_LENGTH = 131_000  # keeps a long cell within the csv module's field size limit
_NUMBER_OR_TIME_PATTERN = re.compile(r"[-+]?\d[\d.,:/TZ +-]*")
_DIGIT_PATTERN = re.compile(r"\d")
_NULL_TOKENS = ("", "na", "null", "nan", "none", "\\n")

type CellRows = list[list[str]]


class DelimitedLayout(NamedTuple):
    """How to parse a delimited file."""

    skipped_line_count: int  # lines before the first data row, including the header
    separator: str
    column_names: list[str]
    has_header: bool


class _HeaderCandidate(NamedTuple):
    line_index: int
    separator: str
    score: tuple[int, int]  # the number of standard names, then the number of distinct names


class _ModalWidth(NamedTuple):
    """The most frequent number of cells in a non-empty line, and the number of lines that have it."""

    cell_count: int
    line_count: int


def split_cells(lines: list[str], separator: str) -> CellRows:
    """Splits each of `lines` at `separator` into stripped cells. A quoted cell cannot span lines."""
    rows = []
    for line in lines:
        reader = csv.reader([line[:_MAX_SPLIT_LINE_LENGTH]], delimiter=separator, skipinitialspace=True)
        rows.append([cell.strip() for cell in next(reader, [])])
    return rows


def is_colon_separated(lines: list[str]) -> bool:
    """Returns whether `::` occurs equally often in all non-blank `lines`, and ends the first cell of each."""
    lines = [line for line in lines if line.strip()]
    if len({line.count("::") for line in lines}) != 1:
        return False
    if not all(re.match(r"[^,;|\t]*::", line) for line in lines):
        return False
    return not all("\t" in line or "," in line for line in lines)


def detect_layout(lines: list[str], source_name: str, options: ReadOptions) -> DelimitedLayout:
    """Detects the layout of the file `source_name` from its first `lines` and the id columns in `options`."""
    rows_by_separator = {}
    widths = {}
    for separator in f"{_NON_SPACE_SEPARATORS} ":
        rows = split_cells(lines, separator)
        width_counts = Counter(len(row) for row in rows if any(row))
        if not width_counts:
            raise InputError(f"{source_name} is empty. Pass a file with at least one row.")
        rows_by_separator[separator] = rows
        widths[separator] = _ModalWidth(*width_counts.most_common(1)[0])

    splitting_separators = [separator for separator in _NON_SPACE_SEPARATORS if widths[separator].cell_count > 1]
    candidate_separators = _NON_SPACE_SEPARATORS
    # Spaces separate cells only if nothing else does, and every line has the same number of them.
    if not splitting_separators and widths[" "].cell_count > 1:
        non_empty_line_count = sum(map(any, rows_by_separator[" "]))
        if widths[" "].line_count == non_empty_line_count:
            candidate_separators = " ,"

    headers = []
    for separator in candidate_separators:
        headers += _list_header_candidates(rows_by_separator[separator], separator, options)
    if headers:
        header = max(headers, key=lambda candidate: candidate.score)
        return _build_layout_with_header(rows_by_separator[header.separator], header.line_index, header.separator)

    def score_separator(separator: str) -> tuple[int, bool, int]:
        # Of the separators that split the lines evenly, a comma or a pipe is the most likely to be inside a cell.
        return widths[separator].line_count, separator not in ",|", widths[separator].cell_count

    separator = candidate_separators[0]
    if splitting_separators:
        separator = max(reversed(splitting_separators), key=score_separator)
    return _detect_layout_from_values(rows_by_separator[separator], separator, widths[separator].cell_count, options)


def _list_header_candidates(rows: CellRows, separator: str, options: ReadOptions) -> list[_HeaderCandidate]:
    """Lists the lines that name an id column and do not look like data."""
    candidates = []
    filled_row_widths = set()  # of the earlier lines that have enough non-empty cells to be a header
    for line_index, row in enumerate(rows[:MAX_HEADER_SEARCH_LINES]):
        keys = {key for cell in row for key in get_name_keys(cell)}
        id_keys = keys & options.id_column_keys
        names = {normalize_name(cell) for cell in row if cell}

        # A data row may contain words like `video` and `click`, but it follows a filled line or contains numbers.
        is_data = False
        if not names <= STANDARD_COLUMN_NAMES:
            is_data = len(row) in filled_row_widths
            if id_keys and not any(key.endswith("id") for key in id_keys):
                is_data |= options.has_numbered_columns or _contains_number(row) or _contains_known_id(row, options)

        if len(names) >= max(2, len(row) - 1):
            filled_row_widths.add(len(row))
        if id_keys and not is_data:
            score = (len(keys & STANDARD_COLUMN_NAMES), len(names))
            candidates.append(_HeaderCandidate(line_index, separator, score))
    return candidates


def _detect_layout_from_values(rows: CellRows, separator: str, width: int, options: ReadOptions) -> DelimitedLayout:
    """Detects the layout of a file of `width` columns in which no line names an id column."""
    line_indices = [index for index, row in enumerate(rows) if len(row) == width and any(row)]
    filled_indices = (index for index in line_indices if sum(map(bool, rows[index])) >= min(2, width))
    first_index = next(filled_indices, line_indices[0])
    later_rows = [rows[index] for index in line_indices if index > first_index]
    if _is_header(rows[first_index], later_rows, options):
        return _build_layout_with_header(rows, first_index, separator)
    column_names = [str(index + 1) for index in range(width)]
    return DelimitedLayout(first_index, separator, column_names, has_header=False)


def _build_layout_with_header(rows: CellRows, header_index: int, separator: str) -> DelimitedLayout:
    """Builds the layout in which the data begin after the header and any empty lines or lines of dashes."""
    data_index = header_index + 1
    while data_index < len(rows) and not "".join(rows[data_index]).strip("-+="):
        data_index += 1
    data_rows = rows[data_index:]

    column_names = rows[header_index]
    complete_rows = data_rows[:-1] or data_rows  # the last sampled line may be truncated
    widths = {len(row) for row in complete_rows if any(row)}
    # R omits the column of row names from the header.
    if widths == {len(column_names) + 1} and data_rows[0][0] == "1" and all(row[-1] for row in data_rows if row):
        column_names = ["", *column_names]
    return DelimitedLayout(data_index, separator, column_names, has_header=True)


def _is_header(first_row: list[str], later_rows: CellRows, options: ReadOptions) -> bool:
    """Returns whether `first_row`, which contains no standard name, is the header of `later_rows`."""
    columns = [[row[index] for row in later_rows if row[index]] for index in range(len(first_row))]
    if _is_pandas_default_header(first_row):
        return len(first_row) > 3 or not all(map(_is_mostly_numeric, columns))
    if _contains_known_id(first_row[:1], options):
        return False
    if any(map(_is_column_name, first_row, columns, strict=False)):
        return True
    if options.has_numbered_columns or _contains_number(first_row):
        return False
    return not all(map(_DIGIT_PATTERN.search, first_row))


def _is_pandas_default_header(row: list[str]) -> bool:
    """Returns whether `row` is 0, 1, 2, ..., where any cell but the last may be empty."""
    return row[-1] == str(len(row) - 1) and all(cell in (str(index), "") for index, cell in enumerate(row))


def _is_column_name(cell: str, column: list[str]) -> bool:
    """Returns whether `cell` is a word above a `column` of numbers, or of codes such as u17."""
    if not column or cell.lower() in _NULL_TOKENS:
        return False
    if _is_mostly_numeric(column):
        return not cell[0].isdigit() and not _NUMBER_OR_TIME_PATTERN.fullmatch(cell)
    return not _DIGIT_PATTERN.search(cell) and all(map(_DIGIT_PATTERN.search, column))


def _is_mostly_numeric(column: list[str]) -> bool:
    number_count = sum(bool(_NUMBER_OR_TIME_PATTERN.fullmatch(cell)) for cell in column)
    return number_count > 0.8 * len(column)


def _contains_number(row: list[str]) -> bool:
    return any(map(_NUMBER_OR_TIME_PATTERN.fullmatch, row))


def _contains_known_id(row: list[str], options: ReadOptions) -> bool:
    return options.known_ids is not None and options.known_ids.is_in(row).any()
