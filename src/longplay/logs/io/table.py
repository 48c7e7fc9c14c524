"""`SourceTable`, a frame that records the source location of each row, and the options for reading one."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.ids import CategoricalColumn, convert_ids_to_text, convert_to_series
from longplay.logs.schema.column_names import (
    INFERRED_ROLES,
    STANDARD_NAMES_BY_ROLE,
    get_name_keys,
    get_standard_names,
    list_inferred_names,
    normalize_name,
)

MAX_COLUMNS = 4096
MAX_CELL_BYTES = 1_000_000
_UNNAMED_COLUMN_PREFIXES = ("Unnamed: ", "__index_level_")


class ReadOptions(NamedTuple):
    """What the caller knows about a source before it is read. A key is a result of `get_name_keys`.

    Attributes:
        id_column_keys: Keys of id columns. The header is expected to contain one of them.
        requested_column_keys: Keys of the columns to read, or None to read all columns.
        has_numbered_columns: Whether the caller refers to columns by number, so that an ambiguous first row is data.
        known_ids: Ids that identify a row as data, as opposed to a header.
        encoding: The text encoding, or "" to detect it.
        query: The SQL query, if the source is a database.
    """

    id_column_keys: Set[str]
    requested_column_keys: Set[str] | None = None
    has_numbered_columns: bool = False
    known_ids: pl.Series | None = None
    encoding: str = ""
    query: str | None = None

    def is_id_column(self, name: str) -> bool:
        """Returns whether the column `name` matches one of `id_column_keys`."""
        return not get_name_keys(name).isdisjoint(self.id_column_keys)

    def select_columns(self, header: Sequence[str]) -> list[int]:
        """Returns the indices in `header` of the columns to read.

        For a role that has no standard name in `header`, they include the columns from which it could be inferred.
        """
        header_keys = {key for name in header for key in get_name_keys(name)}
        if self.requested_column_keys is None or header_keys.isdisjoint(self.id_column_keys):
            return [index for index, name in enumerate(header) if name]

        inferable_names: set[str] = set()
        for role in INFERRED_ROLES:
            if role not in STANDARD_NAMES_BY_ROLE or header_keys.isdisjoint(get_standard_names(role)):
                inferable_names.update(list_inferred_names(header, role))
        # An item column of a lower tier, such as `sku`, may be almost entirely null.
        if header_keys.isdisjoint(STANDARD_NAMES_BY_ROLE["item"][0]):
            inferable_names.update(list_inferred_names(header, "item"))

        return [
            index
            for index, name in enumerate(header)
            if get_name_keys(name) & self.requested_column_keys or name in inferable_names
        ]


class SourceFilePart(NamedTuple):
    """One of the files that were concatenated into a `SourceTable`."""

    name: str
    row_number_offset: int  # added to this file's row numbers in the concatenated table
    row_unit: str
    header: tuple[str, ...]


@dataclass(frozen=True)
class SourceTable:
    """A frame, with the information needed to name the source of a cell in an error message.

    Attributes:
        frame: The columns that were read.
        name: The name of the source in messages.
        row_numbers: For each row, its line number in the file or its row index in the source frame.
        row_unit: What `row_numbers` count: "line", "row", or "" for a single value.
        header: All column names of the source, in order, including those that were not read.
        file_parts: The files, if several were concatenated.
        dropped_counts: The number of dropped rows, by reason.
        notes: Messages for the user about how the source was read.
    """

    frame: pl.DataFrame
    name: str
    row_numbers: np.ndarray
    row_unit: str = "row"
    header: tuple[str, ...] = ()
    file_parts: tuple[SourceFilePart, ...] = ()
    dropped_counts: Mapping[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.row_numbers)

    @property
    def column_names(self) -> list[str]:
        """The non-empty column names of the source, including those that were not read."""
        return [name for name in self.header if name] or self.frame.columns

    def filter_rows(self, mask: np.ndarray) -> Self:
        """Returns the rows where `mask` is True."""
        if mask.all():
            return self
        return replace(self, frame=self.frame.filter(mask), row_numbers=self.row_numbers[mask])

    def drop_rows(self, reason: str, mask: np.ndarray) -> Self:
        """Removes the rows where `mask` is True, and records their count under `reason`."""
        if not mask.any():
            return self
        dropped_counts = {**self.dropped_counts, reason: int(mask.sum())}
        return replace(self.filter_rows(~mask), dropped_counts=dropped_counts)

    def take_sample(self, max_rows: int = 5000) -> Self:
        """Returns at most `max_rows` evenly spaced rows, for inferring what a column contains."""
        step = self.row_count // max_rows + 1
        return replace(self, frame=self.frame.gather_every(step), row_numbers=self.row_numbers[::step])

    def format_location(self, row_index: int) -> str:
        """Returns the source location of the row at `row_index`, such as "log.csv, line 5"."""
        row_number = int(self.row_numbers[row_index])
        for file_part in reversed(self.file_parts):
            if file_part.row_number_offset <= row_number:
                return f"{file_part.name}, {file_part.row_unit} {row_number - file_part.row_number_offset}"
        return f"{self.name}, {self.row_unit} {row_number}"

    def add_notes(self, *notes: str) -> Self:
        """Returns a copy with `notes` appended."""
        return replace(self, notes=(*self.notes, *notes))

    def find_column(self, name: str) -> str | None:
        """Returns the column that matches `name`, ignoring case and punctuation, or None."""
        if name in self.frame.columns:
            return name
        matches = [column for column in self.frame.columns if normalize_name(column) == normalize_name(name)]
        if len(matches) > 1:
            raise InputError(f"{self.name}: {name!r} could be any of {format_name_list(matches)}. Use the exact name.")
        return matches[0] if matches else None

    def require_column(self, name: str, purpose: str) -> str:
        """Returns the column that matches `name`, or raises an `InputError` that mentions `purpose`."""
        column = self.find_column(name)
        if column is None:
            raise InputError(
                f"{self.name} has no column {name!r} for {purpose}. Its columns are "
                f"{format_name_list(self.column_names)}. Add the column, or correct its name."
            )
        return column

    def resolve_column(self, name: str, purpose: str) -> str:
        """Like `require_column`, except that `name` may also be a 1-based column number."""
        header = self.header or self.frame.columns
        if name.isdecimal() and not self.find_column(name) and 0 < int(name) <= len(header):
            name = header[int(name) - 1]
        return self.require_column(name, purpose)

    def validate_cells(self, column: str, invalid_mask: np.ndarray, problem: str, advice: str) -> None:
        """Raises an `InputError` for the first invalid cell, if there is one.

        Args:
            column: The name of the column.
            invalid_mask: True for each row whose cell is invalid.
            problem: The predicate that follows the cell's value in the message, such as "is not a number".
            advice: A sentence that says how to fix the cell.
        """
        if not invalid_mask.any():
            return
        row_index = int(invalid_mask.argmax())
        value = self.frame[column][row_index : row_index + 1].to_list()[0]
        value_text = "an empty cell" if value is None or value == "" else repr(str(value)[:80])
        location = f"{self.format_location(row_index)}, column {column!r}" if self.row_unit else self.name
        invalid_count = int(invalid_mask.sum())
        count_text = f" ({invalid_count:,} rows)" if invalid_count > 1 else ""
        raise InputError(f"{location}: {value_text} {problem}{count_text}. {advice}")

    def read_labels(self, column: str) -> pl.Series:
        """Returns the ids in `column` as strings, with null for an empty cell."""
        try:
            labels = convert_ids_to_text(self.frame[column])
        except InputError as error:
            raise InputError(f"{self.name}, column {column!r}: {error}") from None
        is_empty = labels == ""
        return labels.set(is_empty, None) if is_empty.any() else labels

    def read_categorical(self, column: str) -> CategoricalColumn:
        """Returns the ids in `column` as vocabulary indices, with 0 for an empty cell."""
        try:
            return CategoricalColumn.from_series(self.frame[column])
        except InputError as error:
            raise InputError(f"{self.name}, column {column!r}: {error}") from None


def format_name_list(names: Iterable[str], max_names: int = 20) -> str:
    """Formats `names` for a message: the first `max_names` in quotes, then the count of the rest."""
    names = list(names)
    if not names:
        return "none"
    text = ", ".join(repr(name[:60]) for name in names[:max_names])
    if len(names) > max_names:
        text += f" and {len(names) - max_names} more"
    return text


def summarize_error(error: Exception) -> str:
    """Returns the first line of the message of a library's `error`, truncated to 200 characters."""
    return str(error).partition("\n")[0][:200]


def build_single_cell_table(name: str, value: Any) -> SourceTable:
    """Wraps the `value` of the argument `name` in a table, so that it is parsed like a cell of a file."""
    frame = convert_to_series([value], name).to_frame()
    return SourceTable(frame, name, np.zeros(1, int), row_unit="")


def validate_column_count(column_count: int, source_name: str) -> None:
    """Raises an `InputError` that names `source_name` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{source_name} has {column_count:,} columns, over the limit of {MAX_COLUMNS:,}. Remove the unused ones."
        )


def validate_header(names: Iterable[str], source_name: str) -> tuple[str, ...]:
    """Checks that the column `names` of `source_name` are unique and within `MAX_COLUMNS`.

    Returns:
        The names, with "" for an unnamed column, which is a saved index or a spreadsheet's margin.
    """
    header = tuple("" if name.startswith(_UNNAMED_COLUMN_PREFIXES) else name for name in names)
    validate_column_count(len(header), source_name)
    non_empty_names = [name for name in header if name]
    if len(set(non_empty_names)) < len(non_empty_names):
        duplicates = sorted({name for name in non_empty_names if non_empty_names.count(name) > 1})
        raise InputError(
            f"{source_name} has more than one column named {format_name_list(duplicates)}. Rename or remove one."
        )
    return header
