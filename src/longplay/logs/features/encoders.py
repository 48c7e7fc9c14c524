"""Encodes feature columns as small integer codes. Code 0 is a missing or unknown value."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from longplay.arrays import FeatureField
from longplay.errors import InputError
from longplay.logs.features.text import TopicEncoder
from longplay.logs.ids import Vocabulary, is_scalar_column
from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.numbers import clean_text_column, parse_numbers
from longplay.logs.parsing.timestamps import TimestampFormat, read_timestamp_column

MAX_BIN_COUNT = 32
MAX_POSITION_CODES = 100
_MAX_DISTINCT_FRACTION = 0.9  # a categorical column with more distinct values per row is treated as unique
_ID_COLUMN_PATTERN = re.compile(r"(?i:(^|[\W_])(id|code|zip|zipcode))$|[a-z](Id|ID)$|^(?i:id)[\W_]")


@dataclass(frozen=True)
class CategoricalEncoder:
    """Encodes a feature with unordered values as their indices in `vocabulary`."""

    name: str
    vocabulary: Vocabulary

    @property
    def field(self) -> FeatureField:
        """The cardinality and ordering of the codes."""
        return FeatureField(self.vocabulary.size, is_ordered=False)

    def encode(self, table: SourceTable, column: str) -> np.ndarray:
        """Returns the code of each cell of `column` in `table`.

        Unless the feature is an id, a value without an exact match can match after case and Unicode normalization.
        """
        labels = table.read_labels(column).str.strip_chars()
        codes = self.vocabulary.encode_exact(labels)
        unknown_rows = np.flatnonzero((codes == 0) & labels.is_not_null().to_numpy())
        if len(unknown_rows) and not _ID_COLUMN_PATTERN.search(self.name):
            codes[unknown_rows] = self._normalized_vocabulary.encode_exact(_normalize_labels(labels[unknown_rows]))
        return codes

    @cached_property
    def _normalized_vocabulary(self) -> Vocabulary:
        normalized_names = _normalize_labels(self.vocabulary.names)
        if normalized_names.is_unique().all():
            return Vocabulary(normalized_names)
        return self.vocabulary


def _normalize_labels(labels: pl.Series) -> pl.Series:
    return labels.str.normalize("NFKC").str.to_lowercase().str.strip_suffix(".")


@dataclass(frozen=True)
class BinEncoder:
    """Encodes numbers, or timestamps if `timestamp_format` is set, as bins. Each of `edges` starts a new bin."""

    name: str
    edges: np.ndarray
    timestamp_format: TimestampFormat | None = None

    @property
    def field(self) -> FeatureField:
        """The cardinality and ordering of the codes."""
        return FeatureField(len(self.edges) + 2, is_ordered=True)

    def encode(self, table: SourceTable, column: str) -> np.ndarray:
        """Returns the code of each cell of `column` in `table`."""
        if self.timestamp_format:
            numbers, _ = read_timestamp_column(table, column, self.timestamp_format, optional=True)
        else:
            numbers = read_numeric_column(table, column)
        return self.encode_numbers(numbers)

    def encode_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the one-based bin of each of `numbers`, or 0 for NaN."""
        # Comparing in float32 gives a value the same bin whether it arrives as float32 or float64.
        dtype = np.float64 if self.timestamp_format else np.float32
        with np.errstate(over="ignore"):
            codes = np.searchsorted(self.edges.astype(dtype), numbers.astype(dtype), side="right") + 1
        return np.where(np.isnan(numbers), 0, codes).astype(np.int32)


FeatureEncoder = CategoricalEncoder | BinEncoder | TopicEncoder


def read_numeric_column(table: SourceTable, column: str) -> np.ndarray:
    """Parses `column` of `table` as numbers, with NaN for an empty cell. Any other value raises `InputError`."""
    numbers, is_non_numeric = parse_numbers(table.frame[column])
    table.validate_cells(
        column, is_non_numeric, "is not a number", "Write it like 3 or 1234.5, or leave the cell empty."
    )
    return numbers


def fit_feature_encoders(
    table: SourceTable, columns: Sequence[str], timestamp_format: TimestampFormat, *, min_category_count: int
) -> list[FeatureEncoder]:
    """Returns an encoder for each of `columns`, omitting those that are constant, unique per row or nested.

    Args:
        table: The rows to fit on.
        columns: The names of the feature columns.
        timestamp_format: The format for columns that contain dates.
        min_category_count: The minimum number of rows for a category to get a code.
    """
    encoders = [_fit_feature_encoder(table, name, timestamp_format, min_category_count) for name in columns]
    return [encoder for encoder in encoders if encoder is not None]


def _fit_feature_encoder(
    table: SourceTable, name: str, timestamp_format: TimestampFormat, min_category_count: int
) -> FeatureEncoder | None:
    column = table.frame[name]
    if not is_scalar_column(column):
        return None
    has_id_name = bool(_ID_COLUMN_PATTERN.search(name))
    numbers, is_non_numeric = parse_numbers(column)
    if not is_non_numeric.any():
        is_integer_id = has_id_name and np.nansum(np.nan_to_num(numbers) % 1) == 0
        if not is_integer_id:
            return _fit_bin_encoder(name, numbers)
    labels = clean_text_column(column)
    if not has_id_name and labels.str.contains(r"\d.*[-/. ].*\d").all():
        try:
            times, column_format = read_timestamp_column(table, name, timestamp_format, optional=True)
        except InputError:
            pass  # not dates, but other text with digits, such as sizes or ranges
        else:
            return _fit_bin_encoder(name, times, column_format)
    return _fit_categorical_encoder(name, labels, min_category_count, merge_variants=not has_id_name)


def _fit_categorical_encoder(
    name: str, labels: pl.Series, min_category_count: int, *, merge_variants: bool
) -> CategoricalEncoder | None:
    counts = labels.drop_nulls().alias("value").value_counts()
    if merge_variants:  # the most frequent variant of a value represents the others
        counts = counts.sort("count", "value", descending=[True, False])
        counts = counts.group_by(normalized=_normalize_labels(counts["value"])).agg(pl.first("value"), pl.sum("count"))
    is_constant = counts.height == 1 and not labels.has_nulls()
    is_unique = counts.height > max(_MAX_DISTINCT_FRACTION * labels.count(), MAX_BIN_COUNT)
    categories = counts.filter(pl.col("count") >= min_category_count)["value"]
    if is_constant or is_unique or categories.is_empty():
        return None
    return CategoricalEncoder(name, Vocabulary.from_columns(categories))


def _fit_bin_encoder(
    name: str, numbers: np.ndarray, timestamp_format: TimestampFormat | None = None
) -> BinEncoder | None:
    present_values = numbers[~np.isnan(numbers)]
    distinct_values = np.unique(present_values)
    is_constant = len(distinct_values) == 1 and len(present_values) == len(numbers)
    if is_constant or not len(distinct_values):
        return None
    if len(distinct_values) <= MAX_BIN_COUNT:
        return BinEncoder(name, distinct_values[1:], timestamp_format)
    quantiles = np.quantile(present_values, np.arange(1, MAX_BIN_COUNT) / MAX_BIN_COUNT, method="higher")
    # No edge is below the second distinct value, or a column that is nearly all zeros would get a single bin.
    edges = np.unique(np.maximum(quantiles, distinct_values[1]))
    return BinEncoder(name, edges, timestamp_format)


def fit_position_encoder(positions: np.ndarray) -> BinEncoder:
    """Returns an encoder that codes the distinct `positions` as 1, 2 and so on, capped at `MAX_POSITION_CODES`."""
    distinct_positions = np.unique(positions[~np.isnan(positions)])
    return BinEncoder("position", distinct_positions[1:MAX_POSITION_CODES])


def stack_code_columns(columns: list[np.ndarray], row_count: int) -> np.ndarray:
    """Stacks `columns`, which may be empty, into an array of shape (`row_count`, columns)."""
    if not columns:
        return np.zeros((row_count, 0), np.int32)
    return np.stack(columns, axis=1)
