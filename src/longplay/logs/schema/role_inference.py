"""Classifies columns by their values, and infers the column for a role that has no column with a standard name."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.ids import MISSING_ID_TOKENS, is_scalar_column
from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.numbers import parse_numbers
from longplay.logs.parsing.timestamps import TimestampFormat, read_timestamp_column
from longplay.logs.schema.column_names import (
    get_event_kind,
    get_name_keys,
    get_standard_names,
    has_name_pattern,
    is_known_event_type,
    list_inferred_names,
    normalize_name,
)

INFERENCE_SAMPLE_ROWS = 5000
MIN_DISTINCT_USER_IDS = 20
_UNAMBIGUOUS_EVENT_TYPES = ("impression", "skip", "like", "dislike", "purchase", "play")
# The years 1973 to 2103. Smaller numbers are durations.
_MIN_CALENDAR_SECONDS = 1e8
_MAX_CALENDAR_SECONDS = 4.2e9


def mark_non_missing(column: pl.Series) -> np.ndarray:
    """Returns a mask of the cells of `column` that are neither empty nor a token such as `NULL`."""
    if column.dtype == pl.String:
        return (~column.is_in(["", *MISSING_ID_TOKENS])).fill_null(False).to_numpy()
    if isinstance(column.dtype, pl.List):
        return (column.list.len() > 0).fill_null(False).to_numpy()
    return column.is_not_null().to_numpy()


def is_numeric_column(column: pl.Series) -> bool:
    """Returns whether most of the first non-null cells of `column` are numbers."""
    numbers, is_invalid = parse_numbers(column.drop_nulls().head(INFERENCE_SAMPLE_ROWS))
    return bool(np.isfinite(numbers).sum() > is_invalid.sum())


def is_entity_attribute(table: SourceTable, name: str, id_columns: Iterable[str]) -> bool:
    """Returns whether the column `name` of `table` describes the users or items in one of `id_columns`, not events.

    That is so if the ids repeat, and each id has a single value in the column.
    """
    sample = table.frame.head(INFERENCE_SAMPLE_ROWS)
    for id_column in id_columns:
        if id_column == name or not is_scalar_column(sample[id_column]):
            continue
        id_count = sample[id_column].n_unique()
        if sample.n_unique([id_column, name]) == id_count and id_count < sample.height / 1.5:
            return True
    return False


def parse_calendar_times(table: SourceTable, name: str) -> np.ndarray | None:
    """Returns the first rows of the column `name` as seconds since 1970, or None if they are not calendar times."""
    sample = replace(
        table, frame=table.frame.head(INFERENCE_SAMPLE_ROWS), row_numbers=table.row_numbers[:INFERENCE_SAMPLE_ROWS]
    )
    for date_order in ("day", "month"):
        try:
            seconds, _ = read_timestamp_column(sample, name, TimestampFormat(date_order=date_order), optional=True)
        except InputError:
            continue
        is_in_range = (seconds > _MIN_CALENDAR_SECONDS) & (seconds < _MAX_CALENDAR_SECONDS)
        if np.mean(is_in_range) > np.mean(seconds > 0) / 2:
            return seconds
    return None


def _contains_event_types(table: SourceTable, name: str) -> bool:
    sample = table.frame[name].drop_nulls().head(INFERENCE_SAMPLE_ROWS)
    if sample.dtype not in (pl.String, pl.Categorical, pl.Enum) or is_numeric_column(sample):
        return False
    value_counts = sample.alias("value").value_counts()

    # Such a column may contain item types that resemble event types, such as `report` or `show`.
    if get_name_keys(name) & {"type", "kind"}:
        values = value_counts["value"]
        kinds = set(map(get_event_kind, values))
        if kinds & {"click", "view"} or any(normalize_name(value) in _UNAMBIGUOUS_EVENT_TYPES for value in values):
            return True
        return bool(kinds) and None not in kinds

    known_count = sum(count for value, count in value_counts.rows() if is_known_event_type(value))
    return len(sample) > 0 and 2 * known_count >= len(sample)


def _contains_user_ids(table: SourceTable, name: str) -> bool:
    """Rejects a flag such as `subscriber`, and a column of a few values that would merge many visits into few users."""
    column = table.frame[name]
    if not is_scalar_column(column) or mark_non_missing(column).mean() <= 0.3:
        return False
    sample = table.frame.head(INFERENCE_SAMPLE_ROWS)
    numbers, is_invalid = parse_numbers(sample[name].drop_nulls())
    if not is_invalid.any() and np.isin(numbers, (0, 1)).all():
        return False
    visit_names = get_standard_names("visit")
    visit_counts = [candidate.n_unique() for candidate in sample if get_name_keys(candidate.name) & visit_names]
    return sample[name].n_unique() >= min(max(visit_counts, default=0) / 10, MIN_DISTINCT_USER_IDS)


def _contains_item_ids(table: SourceTable, name: str) -> bool:
    """Rejects a `name` column of event types, and an `app_id` column that has only the sending application's id."""
    sample = table.frame[name].drop_nulls().head(INFERENCE_SAMPLE_ROWS)
    distinct_count = sample.n_unique()
    is_repetitive = distinct_count < len(sample) / 2
    if is_repetitive and (distinct_count == 1 or _contains_event_types(table, name)):
        return False
    return sample.dtype not in (pl.Boolean, pl.Binary) and bool(mark_non_missing(sample).any())


def _contains_event_times(table: SourceTable, name: str) -> bool:
    return mark_non_missing(table.frame[name]).mean() > 0.99 and parse_calendar_times(table, name) is not None


def _contains_ratings(table: SourceTable, name: str) -> bool:
    return is_numeric_column(table.frame[name])


def _contains_outcomes(table: SourceTable, name: str) -> bool:
    """Accepts a numeric column with both positive and non-positive values."""
    numbers, is_invalid = parse_numbers(table.frame[name])
    return not is_invalid.any() and bool((numbers > 0).any() and (numbers <= 0).any())


_VALUE_CHECKS: dict[str, Callable[[SourceTable, str], bool]] = {
    "user": _contains_user_ids,
    "item": _contains_item_ids,
    "time": _contains_event_times,
    "event": _contains_event_types,
    "rating": _contains_ratings,
    "reward": _contains_outcomes,
    "skip": _contains_outcomes,
}


def infer_role_column(
    table: SourceTable, role: str, used_columns: Collection[str], id_columns: Collection[str] = ()
) -> str | None:
    """Returns the first column of `table` whose name suggests `role` and whose values suit it, or None.

    It skips `used_columns`, and attributes of the users or items in `id_columns`.
    """
    for name in list_inferred_names(table.frame.columns, role):
        if name in used_columns:
            continue
        if _VALUE_CHECKS[role](table, name) and not is_entity_attribute(table, name, id_columns):
            return name
    return None


def find_only_foreign_key(table: SourceTable, used_columns: Collection[str]) -> str | None:
    """Returns the only column of `table` outside `used_columns` that is named like `restaurant_id`, or None."""
    names = [name for name in table.frame.columns if name not in used_columns and has_name_pattern(name, "foreign_key")]
    return names[0] if len(names) == 1 else None
