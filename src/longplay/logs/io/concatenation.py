"""Concatenates the tables of several files."""

from collections import defaultdict

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.ids import cast_to_text, is_scalar_column
from longplay.logs.io.table import SourceFilePart, SourceTable
from longplay.logs.schema.column_names import normalize_name

_MAX_NOTES = 5


def concatenate_tables(tables: list[SourceTable], source_name: str) -> SourceTable:
    """Concatenates the non-empty `tables` into one called `source_name`. A single table is returned unchanged.

    Columns are matched by normalized name, regardless of their order or dtype in each table.
    """
    tables = [table for table in tables if table.row_count] or tables[:1]
    if len(tables) == 1:
        return tables[0]

    first_names_by_key: dict[str, str] = {}
    frames = [
        table.frame.rename(lambda name: first_names_by_key.setdefault(normalize_name(name), name)) for table in tables
    ]
    frames = _cast_conflicting_columns(frames)
    try:
        frame = pl.concat(frames, how="diagonal_relaxed")
    except pl.exceptions.PolarsError:
        raise InputError(f"The files of {source_name} have incompatible columns. Pass files of one schema.") from None

    header = []
    notes: list[str] = []
    file_parts = []
    row_numbers = []
    offset = 0
    for table in tables:
        header += [first_names_by_key.get(normalize_name(name), name) for name in table.header]
        notes += table.notes
        file_parts.append(SourceFilePart(table.name, offset, table.row_unit, tuple(table.column_names)))
        row_numbers.append(table.row_numbers.astype(np.int64) + offset)
        offset += int(table.row_numbers[-1]) + 1

    return SourceTable(
        frame,
        source_name,
        np.concatenate(row_numbers),
        row_unit=tables[0].row_unit,
        header=tuple(dict.fromkeys(header)),
        file_parts=tuple(file_parts),
        notes=tuple(dict.fromkeys(notes))[:_MAX_NOTES],
    )


def _cast_conflicting_columns(frames: list[pl.DataFrame]) -> list[pl.DataFrame]:
    """Casts to strings the scalar columns whose dtype differs between `frames`."""
    dtypes_by_name = defaultdict(set)
    for frame in frames:
        for name, dtype in frame.schema.items():
            if dtype != pl.Null:
                dtypes_by_name[name].add(dtype)

    cast_frames = []
    for frame in frames:
        columns = [column for column in frame if len(dtypes_by_name[column.name]) > 1 and is_scalar_column(column)]
        cast_frames.append(frame.with_columns(cast_to_text(column) for column in columns))
    return cast_frames
