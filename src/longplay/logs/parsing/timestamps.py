"""Detects the format of a timestamp column, and reads it as seconds since 1970. The default time zone is UTC."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from longplay.arrays import SECONDS_PER_DAY
from longplay.logs.ids import cast_to_text
from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.date_strings import (
    convert_to_epoch_seconds,
    normalize_date_strings,
    parse_with_date_patterns,
    parse_with_pattern,
)
from longplay.logs.parsing.numbers import clean_text_column, parse_numbers

TIMESTAMP_UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
# The year 5138. The same number in the next smaller unit is in 1973, so the magnitude determines the unit.
_MAX_EPOCH_SECONDS = 1e11
# The years 2000 to 2049, as spreadsheets' serial day numbers.
_MIN_SERIAL_DAY = 36_526
_MAX_SERIAL_DAY = 54_789

_ISO_REGEX = re.compile(r"\d{4}-\d\d-\d\d(?:(?P<separator>[T ])\d\d:\d\d:[\d.]+(?P<zone>Z| UTC|[-+][\d:]+)?)?")
_TIME_OF_DAY_REGEX = r"^(1899-12-3\d )?\d\d?:\d\d(:[\d.]+)?( ?[AaPp][Mm])?$"  # spreadsheets prefix their day zero
_ISO_DATE_PATTERN = "%Y-%m-%d"
_UNAMBIGUOUS_DATE_PATTERNS = (
    _ISO_DATE_PATTERN,
    "%d-%b-%Y",
    "%d-%b-%y",
    "%d %B %Y",
    "%B %d %Y",
    "%a %d %B %Y",
    "%a %B %d %Y",
)
_DATE_PATTERNS_BY_ORDER = {"day": ("%d-%m-%Y", "%d-%m-%y"), "month": ("%m-%d-%Y", "%m-%d-%y")}
_PATTERNS_BY_DIGIT_COUNT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


@dataclass(frozen=True)
class TimestampFormat:
    """The format of a log's timestamps. An empty field is detected from the first column that needs it.

    Attributes:
        pattern: A strptime pattern.
        unit: The unit of numeric timestamps, a key of `TIMESTAMP_UNITS_PER_SECOND`.
        date_order: Whether "day" or "month" is first in dates like 03/04/2026.
    """

    pattern: str = ""
    unit: str = ""
    date_order: str = ""

    @classmethod
    def from_pattern(cls, pattern: str, date_order: str = "") -> TimestampFormat:
        """Returns the format for the setting `time_format`, `pattern`. `date_order` applies if that implies none."""
        if pattern == "%s":
            return cls(unit="s")
        order_match = re.match(r"%-?([dm])\W%-?[dm]", pattern)
        if order_match:
            date_order = "day" if order_match[1] == "d" else "month"
        return cls(pattern, date_order=date_order)


def read_timestamp_column(
    table: SourceTable, name: str, timestamp_format: TimestampFormat, *, optional: bool = False
) -> tuple[np.ndarray, TimestampFormat]:
    """Reads the column `name` of `table` as timestamps. An empty cell is an error, or NaN if `optional`.

    Returns:
        Seconds since 1970, and `timestamp_format` with the fields that were detected from the column.
    """
    column = table.frame[name]
    if isinstance(column.dtype, pl.Datetime | pl.Date):
        seconds = convert_to_epoch_seconds(column)
    elif column.dtype.is_nested() or column.dtype in (pl.Boolean, pl.Binary, pl.Time):
        seconds = np.full(len(column), np.nan)
        _reject_invalid_times(table, name, np.ones(len(column), bool))
    else:
        seconds, timestamp_format = _parse_timestamps(table, name, timestamp_format)
        if optional:
            _reject_unparsed_non_empty_cells(table, name, seconds)
    if not optional:
        _reject_invalid_times(table, name, np.isnan(seconds))
    return seconds, timestamp_format


def is_time_of_day(column: pl.Series) -> bool:
    """Returns whether `column` contains times without dates, such as 09:30."""
    if column.dtype != pl.String:
        return column.dtype == pl.Time
    sample = column.drop_nulls().head(20)
    return len(sample) > 0 and sample.str.contains(_TIME_OF_DAY_REGEX).all()


def read_event_timestamps(
    table: SourceTable, roles: Mapping[str, str], timestamp_format: TimestampFormat
) -> tuple[np.ndarray, TimestampFormat]:
    """Reads the timestamps of `table` from the "time" column of `roles`, and from its "date" column if it has one.

    Returns:
        Seconds since 1970, with NaN for an empty cell, and `timestamp_format` with the fields that were detected.
    """
    time_column = roles["time"]
    if "date" not in roles:
        return read_timestamp_column(table, time_column, timestamp_format, optional=True)

    date_seconds, timestamp_format = read_timestamp_column(table, roles["date"], timestamp_format, optional=True)
    time_text = "1970-01-01 " + clean_text_column(table.frame[time_column]).str.replace(r"^1899-12-3\d ", "")
    time_seconds = parse_with_date_patterns(time_text, [_ISO_DATE_PATTERN])
    is_invalid = np.isnan(time_seconds) & time_text.is_not_null().to_numpy()
    table.validate_cells(time_column, is_invalid, "is not a time of day", "Write it like 09:30:00.")
    date_includes_time = date_seconds % SECONDS_PER_DAY > 0
    return np.where(date_includes_time, date_seconds, date_seconds + time_seconds), timestamp_format


def _reject_invalid_times(table: SourceTable, name: str, invalid_mask: np.ndarray) -> None:
    advice = "Write it like 2026-03-04T09:30:00Z, or give its pattern with --set time_format=PATTERN."
    table.validate_cells(name, invalid_mask, "is not a time", advice)


def _reject_unparsed_non_empty_cells(table: SourceTable, name: str, seconds: np.ndarray) -> None:
    is_unparsed = np.isnan(seconds)
    if not is_unparsed.any():
        return
    is_invalid = np.zeros(len(seconds), bool)
    is_invalid[is_unparsed] = clean_text_column(table.frame[name].filter(is_unparsed)).is_not_null().to_numpy()
    _reject_invalid_times(table, name, is_invalid)


def _parse_timestamps(
    table: SourceTable, name: str, timestamp_format: TimestampFormat
) -> tuple[np.ndarray, TimestampFormat]:
    """Parses a column of strings or numbers."""
    column = table.frame[name]
    if timestamp_format.pattern:
        seconds = parse_with_pattern(clean_text_column(column), timestamp_format.pattern)
        if not np.isnan(seconds).all():
            return seconds, timestamp_format

    # Fast path: nearly all string columns use a single ISO 8601 variant, which one pass parses.
    iso_pattern = _detect_iso_pattern(column)
    if iso_pattern:
        seconds = parse_with_pattern(column, iso_pattern)
        if np.isnan(seconds).sum() == column.null_count():
            return seconds, timestamp_format

    sample_numbers, _ = parse_numbers(column.drop_nulls().head(200))
    if np.isnan(sample_numbers).all():
        return _parse_string_timestamps(table, name, timestamp_format)
    return _parse_numeric_timestamps(table, name, timestamp_format)


def _detect_iso_pattern(column: pl.Series) -> str | None:
    """Returns the strptime pattern of the first cell, if that is an ISO 8601 string."""
    if column.dtype != pl.String:
        return None
    first_cell = "".join(column.head(1).drop_nulls())
    match = _ISO_REGEX.fullmatch(first_cell)
    if not match:
        return None
    pattern = _ISO_DATE_PATTERN
    if match["separator"]:
        pattern += f"{match['separator']}%H:%M:%S"
    if "." in first_cell:
        pattern += "%.f"
    if match["zone"] in ("Z", " UTC"):
        pattern += match["zone"]
    elif match["zone"]:
        pattern += "%#z"
    return pattern


def _parse_numeric_timestamps(
    table: SourceTable, name: str, timestamp_format: TimestampFormat
) -> tuple[np.ndarray, TimestampFormat]:
    """Parses epoch timestamps, or dates written as digits, such as 20260314."""
    column = table.frame[name]
    numbers, _ = parse_numbers(column)
    if not timestamp_format.unit:
        min_number = np.nanmin(numbers)
        max_number = np.nanmax(numbers)
        for digit_count, pattern in _PATTERNS_BY_DIGIT_COUNT.items():
            scale = 10 ** (digit_count - 1)
            if 1.9 * scale <= min_number <= max_number < 2.1 * scale:  # the years 1900 to 2099
                seconds = parse_with_pattern(cast_to_text(column), pattern)
                if (np.isnan(seconds) == np.isnan(numbers)).all():
                    return seconds, replace(timestamp_format, pattern=pattern)
        if table.row_unit == "line" and _MIN_SERIAL_DAY <= min_number <= max_number <= _MAX_SERIAL_DAY:
            advice = "Save the column as dates or, if it contains seconds, use --set time_format=%s."
            table.validate_cells(name, numbers > 0, "could be a spreadsheet's serial day number", advice)
        timestamp_format = replace(timestamp_format, unit=_detect_epoch_unit(numbers))

    unit = timestamp_format.unit
    with np.errstate(over="ignore"):
        microseconds = numbers * (1e6 / TIMESTAMP_UNITS_PER_SECOND[unit])
    microseconds.round(out=microseconds)
    seconds = np.divide(microseconds, 1e6, out=microseconds)  # in place, to save memory
    is_out_of_range = (seconds >= _MAX_EPOCH_SECONDS) | (seconds <= -_MAX_EPOCH_SECONDS)
    if unit != "s":
        is_out_of_range |= (seconds > 0) & (seconds < 1e7)  # probably in a larger unit
    problem = f"is no plausible time in {unit} since 1970, the unit of the log's times"
    table.validate_cells(name, is_out_of_range, problem, "Write all times in that unit, or as dates.")
    return seconds, timestamp_format


def _detect_epoch_unit(numbers: np.ndarray) -> str:
    sample_step = len(numbers) // 100_000 + 1
    median_magnitude = np.nanmedian(np.abs(numbers[~np.isnan(numbers)][::sample_step]))
    for unit, units_per_second in TIMESTAMP_UNITS_PER_SECOND.items():
        if median_magnitude < _MAX_EPOCH_SECONDS * units_per_second:
            return unit
    return "ns"


def _parse_string_timestamps(
    table: SourceTable, name: str, timestamp_format: TimestampFormat
) -> tuple[np.ndarray, TimestampFormat]:
    """Parses date strings in any mixture of formats."""
    text = normalize_date_strings(clean_text_column(table.frame[name]))
    is_ambiguous = text.str.contains(r"^\d\d?-\d\d?-\d\d").fill_null(False)
    seconds = parse_with_date_patterns(text.set(is_ambiguous, None), _UNAMBIGUOUS_DATE_PATTERNS)
    if not is_ambiguous.any():
        return seconds, timestamp_format

    ambiguous_text = text.set(~is_ambiguous, None)
    if not timestamp_format.date_order:
        _validate_year_is_last(table, name, ambiguous_text)
    seconds_by_order = {
        order: parse_with_date_patterns(ambiguous_text, patterns) for order, patterns in _DATE_PATTERNS_BY_ORDER.items()
    }
    if not timestamp_format.date_order:
        timestamp_format = replace(timestamp_format, date_order=_detect_date_order(table, name, seconds_by_order))
    ambiguous_mask = is_ambiguous.to_numpy()
    seconds[ambiguous_mask] = seconds_by_order[timestamp_format.date_order or "day"][ambiguous_mask]
    return seconds, timestamp_format


def _detect_date_order(table: SourceTable, name: str, seconds_by_order: Mapping[str, np.ndarray]) -> str:
    """Returns the order that parses more cells, or "" if both give the same times. Any other tie is an error."""
    day_failure_count = np.isnan(seconds_by_order["day"]).sum()
    month_failure_count = np.isnan(seconds_by_order["month"]).sum()
    if day_failure_count != month_failure_count:
        return "day" if day_failure_count < month_failure_count else "month"
    depends_on_order = np.abs(seconds_by_order["day"] - seconds_by_order["month"]) > 0
    advice = "Specify the order with --set time_format=PATTERN, such as %d/%m/%Y or '%m/%d/%Y %H:%M'."
    table.validate_cells(name, depends_on_order, "could have its day or its month first", advice)
    return ""


def _validate_year_is_last(table: SourceTable, name: str, text: pl.Series) -> None:
    """Rejects dates like 14-03-26, unless one is invalid with its year first, or the first number varies more."""
    dates = text.str.extract(r"^(\d\d-\d\d-\d\d)(\D|$)")
    year_first_dates = dates.str.to_date("%y-%m-%d", strict=False)
    if year_first_dates.count() == text.count() and dates.str.head(2).n_unique() <= dates.str.tail(2).n_unique():
        advice = "Specify the order with --set time_format=PATTERN, such as %d/%m/%y or %y/%m/%d."
        table.validate_cells(name, text.is_not_null().to_numpy(), "could have its year first or last", advice)
