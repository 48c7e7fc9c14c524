"""Parses date and time strings with strptime patterns, as seconds since 1970."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.io.table import summarize_error

_TIME_PATTERNS = (" %H:%M:%S%.f", "", " %H:%M:%S%.f%#z", " %H:%M", " %H:%M%#z", " %I:%M:%S %p", " %I:%M %p")
_YEAR_1000_SECONDS = -3.06e10
_MAX_IN_MEMORY_ROWS = 10**5  # above this, the streaming engine is used, because it runs on every core


def convert_to_epoch_seconds(column: pl.Series) -> np.ndarray:
    """Converts a Date or Datetime `column` to seconds since 1970, with NaN for null."""
    # Every format is rounded to whole microseconds, so that one instant is always the same float.
    return column.dt.epoch("us").to_numpy() / 1e6


def normalize_date_strings(text: pl.Series) -> pl.Series:
    """Normalizes the punctuation and time zones of the dates in `text`, so that a few patterns cover them."""
    return (
        text.str.replace(r"^(\d+)[/.](\w+)[/.](\d+)", "$1-$2-$3")
        .str.replace(r"^(\w{3} \w{3} +\d+) ([\d:]+(?: \S+)?) (\d{4})$", "$1 $3 $2")  # C's ctime has the year last
        .str.replace(r" at | ?\(.*\)$", " ")
        .str.replace(r"(UTC|GMT)([-+]\d)", "$2")
        .str.strip_chars()
        .str.replace(r"(\d)T(\d)", "$1 $2")
        .str.replace(r"(:\d\d),(\d+)", "$1.$2")
        .str.replace(r"\s*(Z|UTC|GMT)$", "")
        .str.replace(r"(\d) ([-+]\d\d:?\d\d)$", "$1$2")
        .str.replace_all(r",?\s+", " ")
    )


def parse_with_date_patterns(text: pl.Series, date_patterns: Sequence[str]) -> np.ndarray:
    """Parses each cell of `text` with one of `date_patterns`, followed by an optional time of day.

    Parsing stops at the first cell that matches no pattern. The cells that are still unparsed are NaN.
    """
    seconds = np.full(len(text), np.nan)
    patterns = [date_pattern + time_pattern for date_pattern in date_patterns for time_pattern in _TIME_PATTERNS]
    unparsed_indices = np.flatnonzero(text.is_not_null().to_numpy())
    while len(unparsed_indices):
        pattern = _find_matching_pattern(text[unparsed_indices[:1]], patterns)
        if pattern is None:
            break
        seconds[unparsed_indices] = parse_with_pattern(text[unparsed_indices], pattern)
        unparsed_indices = unparsed_indices[np.isnan(seconds[unparsed_indices])]
    return seconds


def _find_matching_pattern(single_cell: pl.Series, patterns: Sequence[str]) -> str | None:
    for pattern in patterns:
        if not np.isnan(parse_with_pattern(single_cell, pattern)[0]):
            return pattern
    return None


def parse_with_pattern(text: pl.Series, pattern: str) -> np.ndarray:
    """Parses `text` with the strptime `pattern`, with NaN for a cell that does not match."""
    if pattern.endswith("%H"):  # Polars rejects an hour without a minute
        text = text + "00"
        pattern += "%M"
    engine: Literal["streaming", "in-memory"] = "streaming" if len(text) > _MAX_IN_MEMORY_ROWS else "in-memory"
    try:
        datetimes = pl.first().str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
        seconds = convert_to_epoch_seconds(text.to_frame().lazy().select(datetimes).collect(engine=engine).to_series())
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"Setting time_format cannot be {pattern!r} ({summarize_error(error)}). "
            "Use a pattern like '%d/%m/%Y %H:%M'."
        ) from None
    # %Y parses the 26 of 03/04/26 as the year 26.
    return np.where(seconds < _YEAR_1000_SECONDS, np.nan, seconds)
