"""Detects and parses columns of embedding vectors."""

import re
from collections import defaultdict

import numpy as np
import polars as pl

from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.list_columns import parse_list_column

_MIN_NUMBERED_COLUMNS = 16  # fewer numbered columns are separate features
_MIN_NON_INTEGER_FRACTION = 0.9
_VECTOR_PATTERN = r"^[\[{(]?\s*(-?[\d.]+([eE][-+]?\d+)?[\s,;|]+){1,}-?[\d.]+([eE][-+]?\d+)?\s*[\]})]?$"


def read_vector_column(table: SourceTable, name: str, dimension_count: int | None = None) -> np.ndarray:
    """Parses column `name` of `table` as a float32 array of shape (rows, `dimension_count`), NaN for an empty cell.

    By default, `dimension_count` is the median length of the vectors.
    """
    column = table.frame[name]
    if not column.dtype.is_nested():
        column = table.read_labels(name).str.extract_all(r"[^\s,;|\[\]{}()]+")
    elif isinstance(column.dtype, pl.Array):
        column = column.arr.to_list()
    lengths = column.list.len().fill_null(0).to_numpy()
    is_present = lengths > 0
    if not dimension_count:
        dimension_count = int(np.median(lengths[is_present]))
    has_wrong_length = is_present & (lengths != dimension_count)
    table.validate_cells(
        name, has_wrong_length, f"is not a vector of {dimension_count} numbers", "Use one length for all vectors."
    )
    vectors = np.full((table.row_count, dimension_count), np.nan, np.float32)
    if is_present.any():
        components = column.filter(is_present).explode().cast(pl.Float32, strict=False)
        vectors[is_present] = components.to_numpy().reshape(-1, dimension_count)
    is_invalid = is_present & ~np.isfinite(vectors).all(axis=1)
    table.validate_cells(name, is_invalid, "has a value that is not a finite number", "Correct or clear the cell.")
    return vectors


def combine_vector_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Returns `frame` with its first group of numbered float columns, such as emb_0 to emb_767, as one list column."""
    names_by_prefix = defaultdict(list)
    for name in frame.columns:
        match = re.fullmatch(r"(\D*)\d+", name)
        if match:
            names_by_prefix[match[1]].append(name)
    for prefix, names in names_by_prefix.items():
        if len(names) < _MIN_NUMBERED_COLUMNS:
            continue
        if any(frame[name].dtype not in (pl.String, pl.Float32, pl.Float64) for name in names):
            continue
        components = frame.select(pl.col(names).cast(pl.Float32, strict=False))
        non_integer_fraction = np.mean(components.head(1000).to_numpy() % 1 > 0)
        if non_integer_fraction > _MIN_NON_INTEGER_FRACTION:
            is_complete = pl.all_horizontal(pl.all().is_not_null())
            vectors = components.select(pl.when(is_complete).then(pl.concat_list(names))).to_series()
            return frame.drop(names).hstack([vectors.alias(f"{prefix}...")])
    return frame


def is_vector_column(table: SourceTable, name: str) -> bool:
    """Returns whether column `name` of `table` has lists of non-integer numbers, natively or as text."""
    sample = table.frame[name].drop_nulls().head(50)
    if sample.dtype == pl.String and len(sample) and sample.str.contains(_VECTOR_PATTERN).all():
        has_list_syntax = sample.str.contains(r"[\[{(|]|\s|,.*,.*,").all()  # excludes numbers with a decimal comma
        return bool(has_list_syntax and sample.str.contains(r"\.\d*[1-9]").any())
    if isinstance(sample.dtype, pl.List | pl.Array) and sample.dtype.inner.is_float():
        sample_table = SourceTable(sample.to_frame(), "", np.zeros(len(sample)))
        components = parse_list_column(sample_table, name, "").explode()
        return bool(components.str.contains(".", literal=True).any())
    return False
