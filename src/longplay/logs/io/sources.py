"""Reads any source as one table: a file, a directory, a glob pattern, standard input, a query or a frame."""

import glob
import io
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from longplay.errors import InputError
from longplay.logs.io.concatenation import concatenate_tables
from longplay.logs.io.files import TABLE_FILE_PATTERN, read_file_tables
from longplay.logs.io.frames import decode_json_columns, read_frame_table
from longplay.logs.io.queries import read_query_table
from longplay.logs.io.table import ReadOptions, SourceTable, format_name_list
from longplay.logs.schema.column_names import get_event_kind, get_standard_names, normalize_name, split_name_words
from longplay.logs.schema.presets import find_column_preset

_SQLITE_SIGNATURE = b"SQLite format 3"


def load_source_table(source: Any, description: str, options: ReadOptions) -> SourceTable:
    """Reads `source` as one table.

    Args:
        source: A frame, a `SourceTable`, a path, a glob pattern, "-" for standard input, or the database of
            `options.query`. A path may end in `#NAME`, to select a sheet or a member of a zip archive.
        description: What the source contains, for messages, such as "log".
        options: Gives the query and the encoding, identifies the header, and selects the columns to read.
    """
    if isinstance(source, SourceTable):
        return source
    table = _read_source(source, description, options)

    preset = find_column_preset(table.frame.columns)
    if preset and preset.fallback_columns:
        filled_columns = [
            pl.coalesce(table.require_column(name, description), table.require_column(fallback_name, description))
            for name, fallback_name in preset.fallback_columns.items()
        ]
        return replace(table, frame=table.frame.with_columns(filled_columns))
    if any(map(options.is_id_column, table.column_names)):
        return table
    return decode_json_columns(table, options)


def _read_source(source: Any, description: str, options: ReadOptions) -> SourceTable:
    if not isinstance(source, str | os.PathLike):
        if options.query:
            raise InputError(f"query needs a SQLite file or a database URL as its source, got {type(source).__name__}.")
        return read_frame_table(source, f"The {description} frame", options)

    location = os.path.expanduser(source)  # noqa: PTH111 (a Path would lose a URL's double slash)
    if options.query:
        return read_query_table(location, options.query, options)
    if "://" in location:
        raise InputError(
            f"The {description} is a URL. For a database, add --query 'SELECT ...'; download a file first."
        )
    if location == "-":
        tables = read_file_tables(io.BytesIO(sys.stdin.buffer.read()), "Standard input", None, options)
        return concatenate_tables(tables, "Standard input")
    container_path, hash_sign, member_name = location.rpartition("#")
    if hash_sign and not Path(location).exists() and Path(container_path).is_file():
        return concatenate_tables(_read_path(Path(container_path), member_name, options), location)
    return _read_matching_files(location, description, options)


def _read_matching_files(location: str, description: str, options: ReadOptions) -> SourceTable:
    """Reads the file, directory or glob pattern `location`."""
    paths, ignored_names = _list_table_files(location, description)
    if paths == [Path(location)]:
        return concatenate_tables(_read_path(paths[0], None, options), location)

    event_kinds = {get_event_kind(_get_base_name(path)) for path in paths}
    names_are_event_types = len(event_kinds) > 1 and None not in event_kinds
    tables = []
    for path in paths:
        for table in _read_path(path, None, options):
            tables.append(_add_path_columns(table, path, name_is_event_type=names_are_event_types))
    table = concatenate_tables(tables, location)
    if ignored_names:
        table = table.add_notes(
            f"These files are left out, as their names are not a table's: {format_name_list(ignored_names, 5)}."
        )
    return table


def _get_base_name(path: Path) -> str:
    """Returns the file name without any of its suffixes."""
    return path.name.partition(".")[0]


def _add_path_columns(table: SourceTable, path: Path, *, name_is_event_type: bool) -> SourceTable:
    """Adds the columns that `path` encodes: partitions such as `date=2026-01-01/`, and the type in `clicks.csv`."""
    path_values = dict(directory.split("=", 1) for directory in path.parts[:-1] if "=" in directory[1:])
    if name_is_event_type:
        column_keys = {normalize_name(name) for name in (*table.column_names, *path_values)}
        if column_keys.isdisjoint(get_standard_names("event", "reward")):
            path_values["event"] = _get_file_event_type(path)

    new_columns = {name: pl.lit(unquote(value)) for name, value in path_values.items() if not table.find_column(name)}
    if not new_columns or not table.row_count:
        return table
    return replace(table, frame=table.frame.with_columns(**new_columns), header=(*table.column_names, *new_columns))


def _get_file_event_type(path: Path) -> str:
    base_name = _get_base_name(path)
    event_kind = get_event_kind(base_name)
    if event_kind == "positive":  # this kind covers many types, which must stay distinct
        return "_".join(split_name_words(base_name))
    return event_kind or ""


def _list_table_files(location: str, description: str) -> tuple[list[Path], list[str]]:
    """Returns the files to read, in natural order, and the names of a directory's files that are not tables."""
    root = Path(location)
    ignored_names = []
    if root.is_dir():
        data_files = [path for path in root.rglob("*") if _is_data_file(path, root)]
        paths = [path for path in data_files if TABLE_FILE_PATTERN.match(path.name)]
        ignored_names = sorted(path.name for path in data_files if not TABLE_FILE_PATTERN.match(path.name))
    elif root.exists():
        paths = [root]
    else:
        paths = [Path(match) for match in glob.glob(location, recursive=True)]  # noqa: PTH207

    # An empty file is skipped among several. Alone, it is read so that the error says that it is empty.
    is_single_match = len(paths) == 1
    paths = [path for path in paths if not path.is_dir() and (is_single_match or path.stat().st_size)]
    if not paths:
        problem = "contains no table" if root.is_dir() else "does not exist"
        raise InputError(f"The {description} {location} {problem}. Pass a CSV, TSV, JSON Lines, xlsx or Parquet file.")
    return sorted(paths, key=_get_natural_sort_key), ignored_names


def _is_data_file(path: Path, root: Path) -> bool:
    """Returns whether `path` is a file that is not hidden below `root`, and not a README or a licence."""
    if any(component.startswith((".", "_")) for component in path.relative_to(root).parts):
        return False
    return path.is_file() and not path.name.lower().startswith(("readme", "licen"))


def _get_natural_sort_key(path: Path) -> str:
    """Zero-pads the numbers in `path`, so that day 10 sorts after day 9."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), str(path))


def _read_path(path: Path, member_name: str | None, options: ReadOptions) -> list[SourceTable]:
    try:
        with path.open("rb") as file:
            if file.peek(16).startswith(_SQLITE_SIGNATURE):
                raise InputError(f"{path} is a database. Select the rows to read with --query 'SELECT ...'.")
            seekable_file = file if file.seekable() else io.BytesIO(file.read())
            return read_file_tables(seekable_file, str(path), member_name, options)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None
