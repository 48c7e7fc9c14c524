"""Converts external ids to text, and maps them to and from integer indices."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import polars as pl

from longplay.errors import InputError

# The magnitude up to which each float type represents every integer exactly.
_MAX_EXACT_INTEGER: dict[Any, int] = {pl.Float16: 2**11, pl.Float32: 2**24, pl.Float64: 2**53}
# The strings that exports write for a missing id.
MISSING_ID_TOKENS = [
    "NULL",
    "null",
    "Null",
    "\\N",
    "None",
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "NaN",
    "nan",
    "(not set)",
    "undefined",
]


def convert_to_series(values: Any, name: str = "") -> pl.Series:
    """Converts a scalar, iterable, array or series of `values` to a series called `name`. Mixed types become text."""
    if isinstance(values, pl.Series) and values.dtype != pl.Object:
        return values
    if isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind in "biufM":
        if values.dtype.kind == "M":
            values = values.astype("datetime64[us]")
        return pl.Series(name, np.atleast_1d(values), nan_to_null=True)
    if hasattr(values, "notna"):  # pandas: converting through NumPy does not require pyarrow
        if getattr(values.dtype, "tz", None) is not None:
            return pl.Series(name, values.to_numpy(dtype="datetime64[us]"))
        values = values.to_numpy(dtype=object, na_value=None)
    if isinstance(values, np.ndarray):
        values = values.tolist()
    is_collection = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    values = list(values) if is_collection else [values]
    value_types = set(map(type, values)) - {type(None)}
    if len(value_types) == 1:
        try:
            series = pl.Series(name, values)
            if series.dtype != pl.Object:
                return series
        except TypeError, OverflowError:
            pass  # lists of mixed types, or integers too large for any dtype
    return pl.Series(name, map(_format_value, values), dtype=pl.String)


def _format_value(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return None
        if float(value).is_integer():
            return str(int(value))
    if isinstance(value, np.ndarray):
        return str(value.tolist())
    return str(value)


def is_scalar_column(series: pl.Series) -> bool:
    """Returns whether each cell of `series` is a single value that can be cast to text."""
    return not series.dtype.is_nested() and series.dtype != pl.Binary


def cast_to_text(series: pl.Series) -> pl.Series:
    """Casts a scalar `series` to text. Integral floats are formatted as integers, and durations as seconds."""
    if series.dtype.is_float():
        integers = series.cast(pl.Int64, strict=False)
        is_integral = (integers == series).fill_null(False)
        float_text = series.fill_nan(None).cast(pl.String)
        return integers.cast(pl.String).zip_with(is_integral, float_text)
    if isinstance(series.dtype, pl.Decimal):
        return series.cast(pl.String).str.replace(r"\.0+$", "")
    if isinstance(series.dtype, pl.Duration):
        return cast_to_text(series.dt.total_microseconds() / 1e6)
    if series.dtype == pl.String:
        return series
    return series.cast(pl.String)


def convert_ids_to_text(values: Any) -> pl.Series:
    """Converts one id or a collection of ids, `values`, to text. `123`, `123.0` and `"123"` are the same id."""
    series = convert_to_series(values)
    if series.dtype.is_float():
        max_exact_integer = _MAX_EXACT_INTEGER[series.dtype.base_type()]
        if (np.abs(series.to_numpy()) > max_exact_integer).any():
            raise InputError(
                f"The ids are floats so large that digits are lost: {series.dtype} is exact up to "
                f"{max_exact_integer:,}. Provide them as text or integers."
            )
    try:
        return cast_to_text(series)
    except pl.exceptions.PolarsError:
        raise InputError(f"Ids cannot be of type {series.dtype}. Provide them as text or integers.") from None


def list_id_variants(name: str) -> list[str]:
    """Returns the equivalent forms of the id `name`: 7 and 7.0, or Unicode's composed and decomposed forms."""
    if not name.isascii():
        return sorted({normalize("NFC", name), normalize("NFD", name)} - {name})
    if name.isdigit():
        return [f"{name}.0"]
    integer_form = name.removesuffix(".0")
    return [integer_form] if integer_form.isdigit() else []


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A mapping between names and indices. Index i is `names[i - 1]`, and index 0 is any unknown name."""

    names: pl.Series
    is_sorted: bool = False

    @classmethod
    def from_columns(cls, *columns: pl.Series) -> Self:
        """Collects the distinct ids in text `columns`, sorted so that indices do not depend on row order."""
        non_empty_columns = [column.alias("") for column in columns if len(column)]
        if len(non_empty_columns) == 1:
            names = non_empty_columns[0]
            if not names.has_nulls() and (names[1:] > names[:-1]).all():  # already distinct and sorted
                return cls(names.rechunk(), is_sorted=True)
        names = pl.concat([column.unique().alias("") for column in columns])
        return cls(names.drop_nulls().unique().sort().rechunk(), is_sorted=True)

    @property
    def size(self) -> int:
        """The number of indices, including index 0."""
        return len(self.names) + 1

    @cached_property
    def index_by_name(self) -> dict[str, int]:
        """The index of each name, for a process that does many small lookups."""
        return {name: index for index, name in enumerate(self.names.to_list(), 1)}

    @cached_property
    def _sorted_names_and_indices(self) -> tuple[pl.Series, np.ndarray]:
        if self.is_sorted:
            return self.names, np.arange(1, self.size, dtype=np.int32)
        order = self.names.arg_sort().to_numpy()
        return self.names[order], order.astype(np.int32) + 1

    def encode_exact(self, values: Any) -> np.ndarray:
        """Returns the index of each of `values`, or 0 where it is unknown."""
        text = convert_ids_to_text(values)
        if self.names.is_empty() or text.is_empty():
            return np.zeros(len(text), np.int32)
        if len(text) == len(self.names) and text.equals(self.names):
            return np.arange(1, self.size, dtype=np.int32)
        if len(text) <= max(len(self.names) // 4, 1000):  # a short input does not justify hashing every name
            return self._encode_by_binary_search(text)
        indices = pl.Series(np.arange(1, self.size, dtype=np.int32))
        return text.replace_strict(self.names, indices, default=0).to_numpy().astype(np.int32)

    def _encode_by_binary_search(self, text: pl.Series) -> np.ndarray:
        sorted_names, indices = self._sorted_names_and_indices
        max_offset = len(sorted_names) - 1
        single_name = text[0] if len(text) == 1 else None
        if single_name is not None:  # `bisect` avoids the overhead of starting a Polars query
            offset = min(bisect_left(sorted_names, single_name), max_offset)
            return indices[[offset]] * np.int32(sorted_names[offset] == single_name)
        offsets = np.minimum(sorted_names.search_sorted(text, "left").to_numpy(), max_offset)
        return indices[offsets] * sorted_names[offsets].eq_missing(text).to_numpy()

    def encode(self, values: Any) -> np.ndarray:
        """Returns the index of each of `values`, or 0. An id without an exact match can match `list_id_variants`."""
        text = convert_ids_to_text(values)
        indices = self.encode_exact(text)
        if indices.all():
            return indices
        unknown_rows = np.flatnonzero((indices == 0) & text.is_not_null().to_numpy())
        variants_by_row = [list_id_variants(name) for name in text[unknown_rows].to_list()]
        variant_rows = np.repeat(unknown_rows, [len(variants) for variants in variants_by_row])
        all_variants = pl.Series(list(chain.from_iterable(variants_by_row)), dtype=pl.String)
        np.maximum.at(indices, variant_rows, self.encode_exact(all_variants))
        return indices

    def extend(self, *name_columns: pl.Series) -> Vocabulary:
        """Returns the vocabulary with the unknown names in `name_columns` appended. Existing indices stay valid."""
        names = Vocabulary.from_columns(self.names.clear(), *name_columns).names
        new_names = names.filter(self.encode(names) == 0)
        if not len(new_names):
            return self
        return Vocabulary(pl.concat([self.names.alias(""), new_names]))

    def encode_one(self, name: str) -> int:
        """Returns the result of `encode` for a single `name`, for a process that does many lookups."""
        index = self.index_by_name.get(name)
        if index:
            return index
        return max((self.index_by_name.get(variant, 0) for variant in list_id_variants(name)), default=0)

    def list_variants(self, name: str) -> list[str]:
        """Returns `name`, followed by those of its variants that do not identify a different entry."""
        index = self.encode_one(name)
        variants = [variant for variant in list_id_variants(name) if self.encode_one(variant) == index]
        return [name, *variants]

    def canonicalize_id(self, name: str) -> str:
        """Returns the variant of `name` that this vocabulary stores, or `name` if it is unknown."""
        if name in self.index_by_name:
            return name
        index = self.encode_one(name)
        return self.names[index - 1] if index else name

    def decode(self, indices: Any) -> pl.Series:
        """Returns the name of each of `indices`, or null for index 0."""
        offsets = np.asarray(indices, np.int64).ravel() - 1
        is_unknown = offsets < 0
        if not is_unknown.any():
            return self.names[offsets]
        nullable_offsets = pl.Series(offsets).scatter(np.flatnonzero(is_unknown), None)
        return self.names.gather(nullable_offsets)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.names.equals(other.names)


class CategoricalColumn(NamedTuple):
    """A dictionary-encoded column of ids. Index 0 is an empty cell."""

    vocabulary: Vocabulary
    indices: np.ndarray

    @classmethod
    def from_series(cls, column: pl.Series) -> CategoricalColumn:
        """Encodes `column` with the sorted vocabulary of its non-empty values."""
        codes = None
        if is_scalar_column(column) and len(column) > 1000:
            # Converting only the distinct values to text is much faster than converting all rows.
            codes, representative_rows = _factorize_column(column)
            column = column[representative_rows]
        text = convert_ids_to_text(column).rechunk()
        order = text.arg_sort(nulls_last=True).to_numpy()
        text = text[order]
        is_present = (text != "").fill_null(False)
        is_first_occurrence = is_present & text.ne_missing(text.shift())
        indices = np.zeros(len(order), np.int32)
        indices[order] = is_first_occurrence.cum_sum().to_numpy() * is_present.to_numpy()
        vocabulary = Vocabulary(text.filter(is_first_occurrence).alias("").rechunk(), is_sorted=True)
        if codes is not None:
            indices = indices[codes]
        return cls(vocabulary, indices)

    def decode_rows(self, rows: np.ndarray) -> pl.Series:
        """Returns the ids at `rows` as text, or null for an empty cell."""
        return self.vocabulary.decode(self.indices[rows])

    def reencode_with(self, vocabulary: Vocabulary) -> CategoricalColumn:
        """Returns this column encoded with `vocabulary`. Ids that it lacks get index 0."""
        if vocabulary == self.vocabulary:
            return CategoricalColumn(vocabulary, self.indices)
        index_map = build_index_map(vocabulary.encode_exact(self.vocabulary.names))
        return CategoricalColumn(vocabulary, index_map[self.indices])

    def mask_missing_ids(self, known_ids: Vocabulary | None = None) -> CategoricalColumn:
        """Returns this column with index 0 for the `MISSING_ID_TOKENS` that are not in `known_ids`.

        `NA` remains a valid id if most ids are short uppercase codes.
        """
        names = self.vocabulary.names
        missing_ids = names.filter(names.is_in(MISSING_ID_TOKENS))
        if known_ids:
            missing_ids = missing_ids.filter(known_ids.encode_exact(missing_ids) == 0)
        if "NA" in missing_ids:
            uppercase_code_count = names.str.contains(r"^[A-Z]{2,5}$").sum()
            if uppercase_code_count > max(len(names) / 2, len(missing_ids)):
                missing_ids = missing_ids.filter(missing_ids != "NA")
        return self.mask_ids(missing_ids)

    def mask_ids(self, masked_ids: pl.Series) -> CategoricalColumn:
        """Returns this column with index 0 for `masked_ids`, which are removed from the vocabulary."""
        if not len(masked_ids):
            return self
        names = self.vocabulary.names
        remaining_names = names.filter(~names.is_in(masked_ids.implode()))
        return self.reencode_with(Vocabulary(remaining_names, is_sorted=True))


def build_index_map(new_indices: np.ndarray) -> np.ndarray:
    """Returns a lookup table from a vocabulary's indices to the `new_indices` of its names. Index 0 maps to 0."""
    return np.r_[np.int32(0), new_indices]


def _factorize_column(column: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """Returns a dense code for each cell of `column`, and for each code the index of a row that has it."""
    min_value = None
    max_value = None
    if column.dtype == pl.Int64 and not column.has_nulls():
        min_value = column.min()
        max_value = column.max()
    if isinstance(min_value, int) and isinstance(max_value, int) and max_value - min_value < 2 * len(column):
        codes = (column - min_value).cast(pl.UInt32).to_numpy()
        code_count = max_value - min_value + 1
    else:
        # With a million ids, a hash collision occurs once in 30 million logs.
        hashes = column.hash()
        distinct_hashes = hashes.unique()
        code_count = len(distinct_hashes)
        distinct_codes = pl.int_range(code_count, dtype=pl.UInt32, eager=True)
        codes = hashes.replace_strict(distinct_hashes, distinct_codes).to_numpy()
    representative_rows = np.full(code_count, -1, np.int32)
    representative_rows[codes] = np.arange(len(codes), dtype=np.int32)
    is_used = representative_rows >= 0
    if is_used.all():
        return codes, representative_rows
    dense_codes = is_used.cumsum(dtype=np.int32) - 1
    return dense_codes[codes], representative_rows[is_used]


def encode_with_unknown_ids(vocabulary: Vocabulary, *columns: CategoricalColumn) -> list[np.ndarray]:
    """Returns the indices of `columns` in `vocabulary`. Each id that it lacks gets one of the indices after its own."""
    extended_vocabulary = vocabulary.extend(*(column.vocabulary.names for column in columns))
    return [build_index_map(extended_vocabulary.encode(column.vocabulary.names))[column.indices] for column in columns]
