"""Reads a Polars, pandas or Arrow frame as a table, and flattens its nested objects."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.ids import convert_to_series
from longplay.logs.io.table import MAX_CELL_BYTES, ReadOptions, SourceTable, summarize_error, validate_header

_ROW_INDEX_COLUMN = "\0"  # cannot collide with a user's column


def read_frame_table(
    source: Any, source_name: str, options: ReadOptions, line_numbers: np.ndarray | None = None
) -> SourceTable:
    """Reads a frame as a table, without its all-null rows.

    The fields of a nested object become columns, named like `properties.sku`. If the ids occur only in a list of
    objects, each object becomes a row.

    Args:
        source: A Polars, pandas or Arrow frame.
        source_name: The name of the source in messages.
        options: Identifies the id columns, and selects the columns to read.
        line_numbers: The line number of each row, if the frame was parsed from a file.
    """
    row_numbers = line_numbers
    try:
        query = _flatten_structs(_convert_to_polars(source, source_name).lazy())
        query = _unwrap_records(query, options)
        id_list_column = _find_id_list_column(query.collect_schema(), options)
        if id_list_column is not None:
            query = _flatten_structs(query.with_row_index(_ROW_INDEX_COLUMN).explode(id_list_column))
            row_indices = query.select(_ROW_INDEX_COLUMN).collect().to_series().to_numpy()
            row_numbers = row_indices if line_numbers is None else line_numbers[row_indices]
            query = query.drop(_ROW_INDEX_COLUMN)
        header = validate_header(query.collect_schema(), source_name)
        frame = pl.DataFrame()
        if any(header):
            column_indices = options.select_columns(header) or [0]  # at least one, to preserve the row count
            frame = query.select(pl.nth(column_indices)).collect()
    except (pl.exceptions.PolarsError, OSError) as error:
        raise InputError(
            f"{source_name} cannot be collected ({summarize_error(error)}). Fix its query or its file."
        ) from None

    if row_numbers is None:
        row_numbers = np.arange(frame.height, dtype=np.uint32)
    else:
        row_numbers = np.resize(row_numbers, frame.height)  # unwrapped records all come from one line
    row_unit = "row" if line_numbers is None else "line"
    table = SourceTable(frame, source_name, row_numbers, row_unit, header)
    _validate_cell_sizes(table)
    return _drop_null_rows(table)


def decode_json_columns(table: SourceTable, options: ReadOptions) -> SourceTable:
    """Expands the string columns of `table` that contain JSON objects, as data warehouses export event properties.

    `options` identifies the id fields. A column with any cell that is not JSON is unchanged.
    """
    decoded_columns = []
    for column in table.frame.select(pl.col(pl.String)):
        if column.drop_nulls().head(1).str.contains(r'^\{\s*("|\})').any():
            with suppress(pl.exceptions.PolarsError):
                decoded_columns.append(column.str.json_decode(infer_schema_length=None))
    if not decoded_columns:
        return table
    frame = table.frame.with_columns(decoded_columns)
    decoded = read_frame_table(frame, table.name, options._replace(requested_column_keys=None), table.row_numbers)
    return replace(table, frame=decoded.frame, row_numbers=decoded.row_numbers, header=decoded.header)


def build_frame(columns: list[pl.Series], source_name: str) -> pl.DataFrame:
    """Builds a frame from the named `columns` of `source_name`, after validating their names."""
    header = validate_header((column.name for column in columns), source_name)
    return pl.DataFrame([column for column, name in zip(columns, header, strict=True) if name])


def _convert_to_polars(source: Any, source_name: str) -> pl.DataFrame | pl.LazyFrame:
    if isinstance(source, pl.LazyFrame):
        return source
    if isinstance(source, pl.DataFrame):
        object_columns = [column for column in source if column.dtype == pl.Object]
        return source.with_columns(convert_to_series(column, column.name) for column in object_columns)
    if hasattr(source, "reset_index") and hasattr(source, "columns"):  # pandas, without importing it
        index_names = [name for name in source.index.names if name is not None and name not in source.columns]
        if index_names:
            source = source.reset_index(index_names)
        columns = [convert_to_series(values, str(name)) for name, values in source.items()]
        return build_frame(columns, source_name)
    if hasattr(source, "__arrow_c_stream__"):
        return pl.DataFrame(source)
    raise InputError(
        f"{source_name} cannot be a {type(source).__name__}. Give a path, or a Polars, pandas or Arrow frame."
    )


def _flatten_structs(query: pl.LazyFrame) -> pl.LazyFrame:
    while True:
        struct_names = [name for name, dtype in query.collect_schema().items() if isinstance(dtype, pl.Struct)]
        if not struct_names:
            return query
        query = query.unnest(struct_names, separator=".")


def _unwrap_records(query: pl.LazyFrame, options: ReadOptions) -> pl.LazyFrame:
    """Extracts the records of an API response, such as {"data": [...]}, in which no field has a standard id name."""
    schema = query.collect_schema()
    list_names = [name for name, dtype in schema.items() if isinstance(getattr(dtype, "inner", None), pl.Struct)]
    if len(list_names) != 1:
        return query
    if any(options.is_id_column(name) or _is_list_with_id_field(dtype, options) for name, dtype in schema.items()):
        return query
    if query.select(pl.len()).collect().item() > 1:
        return query
    return _flatten_structs(query.select(list_names).explode(list_names).unnest(list_names))


def _find_id_list_column(schema: pl.Schema, options: ReadOptions) -> str | None:
    """Returns the first list of objects with an id field, unless another column is an id column."""
    list_names = [name for name, dtype in schema.items() if _is_list_with_id_field(dtype, options)]
    if not list_names or any(options.is_id_column(name) for name in schema if name not in list_names):
        return None
    return list_names[0]


def _is_list_with_id_field(dtype: pl.DataType, options: ReadOptions) -> bool:
    if not isinstance(dtype, pl.List) or not isinstance(dtype.inner, pl.Struct):
        return False
    return any(options.is_id_column(field.name) for field in dtype.inner.fields)


def _validate_cell_sizes(table: SourceTable) -> None:
    for column in table.frame.select(pl.col(pl.String)):
        is_oversized = (column.str.len_bytes() > MAX_CELL_BYTES).fill_null(False).to_numpy()
        table.validate_cells(column.name, is_oversized, f"is over the limit of {MAX_CELL_BYTES:,} bytes", "Shorten it.")


def _drop_null_rows(table: SourceTable) -> SourceTable:
    if not table.frame.width or not all(column.has_nulls() for column in table.frame):
        return table
    is_null_row = table.frame.select(pl.all_horizontal(pl.all().is_null())).to_series().to_numpy()
    return table.filter_rows(~is_null_row)
