"""Parses columns as numbers, in the formats of different locales and spreadsheets."""

import numpy as np
import polars as pl

from longplay.logs.ids import cast_to_text

_NULL_TOKENS = [
    *("", "-", "--", "\u2013", "\u2014", "?"),
    *("na", "n/a", "<na>", "nan", "nat", "null", "none", "\\n", "(not set)", "undefined"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!"),  # spreadsheet errors
    *("0000-00-00", "0000-00-00 00:00:00"),  # MySQL's zero dates
]
_BOOLEAN_DIGITS = {"true": "1", "yes": "1", "t": "1", "y": "1", "false": "0", "no": "0", "f": "0", "n": "0"}
_DECIMAL_POINT_PATTERN = r"^[-+]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?(e[-+]?\d+)?$"  # 1,234.5
_DECIMAL_COMMA_PATTERN = r"^[-+]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?(e[-+]?\d+)?$"  # 1.234,5


def clean_text_column(column: pl.Series) -> pl.Series:
    """Returns `column` as stripped strings, with null for an empty cell or a token such as `NA` or `NULL`."""
    text = cast_to_text(column).str.strip_chars()
    return text.set(text.str.to_lowercase().is_in(_NULL_TOKENS), None)


def parse_numbers(column: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """Parses `column` as numbers. Booleans become 0 and 1, and durations become seconds.

    Returns:
        The float64 values, with NaN for a missing or invalid cell, and a mask of the invalid cells.
    """
    dtype = column.dtype
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        return column.cast(pl.Float64).to_numpy(), np.zeros(len(column), bool)
    if isinstance(dtype, pl.Duration):
        return column.dt.total_microseconds().to_numpy() / 1e6, np.zeros(len(column), bool)
    if dtype.is_nested() or dtype.is_temporal() or dtype == pl.Binary:
        return np.full(len(column), np.nan), column.is_not_null().to_numpy()

    numbers = cast_to_text(column).cast(pl.Float64, strict=False)
    if numbers.null_count() == column.null_count():
        return numbers.to_numpy(), np.zeros(len(column), bool)

    text = _normalize_decimal_separator(_normalize_number_text(column))
    numbers = text.cast(pl.Float64, strict=False)
    is_invalid = numbers.is_null() & text.is_not_null()
    return numbers.to_numpy(), is_invalid.to_numpy()


def _normalize_number_text(column: pl.Series) -> pl.Series:
    return (
        clean_text_column(column)
        .str.normalize("NFKC")
        .str.to_lowercase()
        .replace(_BOOLEAN_DIGITS)
        .str.replace("\u2212", "-", literal=True)  # the Unicode minus sign
        .str.replace_all(r"\s?\p{Sc}\s?", "")  # currency symbols
        .str.replace_all(r"[\s'\u2019](\d{3})", "$1")  # spaces and apostrophes as thousands separators
    )


def _normalize_decimal_separator(text: pl.Series) -> pl.Series:
    """Converts `1,234.5` or `1.234,5` to `1234.5`.

    `1,234` is ambiguous, and stays unparsed unless another cell, such as `0,5` or `0.5`, determines the format.
    """
    matches_point = text.str.contains(_DECIMAL_POINT_PATTERN)
    matches_comma = text.str.contains(_DECIMAL_COMMA_PATTERN)
    uses_point = (matches_point & ~matches_comma).any()
    uses_comma = (matches_comma & ~matches_point).any()
    if uses_point and not uses_comma:
        return text.str.replace_all(",", "", literal=True).zip_with(matches_point.fill_null(False), text)
    if uses_comma and not uses_point:
        return text.str.replace_many([".", ","], ["", "."]).zip_with(matches_comma.fill_null(False), text)
    return text
