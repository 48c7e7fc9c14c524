"""Converts feedback rows to a data frame with the columns that `train` and `evaluate` read."""

import re
from typing import Any

import polars as pl

from longplay.logs.schema.column_names import (
    PROPENSITY_KIND_COLUMN,
    SERVER_LOG_COLUMNS,
    STANDARD_NAMES_BY_ROLE,
    normalize_name,
)
from longplay.serving.store.feedback_log import FeedbackRow

# `SERVER_LOG_COLUMNS` gives the column names of those fields that are renamed in the frame.
FEEDBACK_LOG_SCHEMA: dict[str, Any] = {
    "user": pl.String,
    "item": pl.String,
    "time": pl.Datetime("us", "UTC"),
    "reward": pl.Float64,
    "visit": pl.String,
    "request": pl.String,
    "position": pl.Int64,
    "propensity": pl.Float64,
    PROPENSITY_KIND_COLUMN: pl.String,
    "feedback": pl.String,  # the event type, or "inferred"
    "model_version": pl.Int64,
    "arm": pl.String,
}


def _collect_reserved_names() -> set[str]:
    """Returns the normalised names that a context column may not have, since a reader would give it another role."""
    reserved_names = {normalize_name(name) for name in (*FEEDBACK_LOG_SCHEMA, *SERVER_LOG_COLUMNS.values())}
    for name_tiers in STANDARD_NAMES_BY_ROLE.values():
        if name_tiers:
            reserved_names.update(name_tiers[0])
    return reserved_names


_RESERVED_NAMES = _collect_reserved_names()


def find_feedback_context_columns(rows: list[FeedbackRow]) -> dict[str, str]:
    """Returns a column name for each context field in `rows`, keyed by the field's normalised name.

    Fields that differ only in case or punctuation share a column, since `read_log` does not distinguish them.
    """
    field_names = {}
    for row in rows:
        for field_name in row["context"] or ():
            field_names[normalize_name(field_name)] = field_name
    column_names = {}
    for normalized_name, field_name in field_names.items():
        if normalized_name not in _RESERVED_NAMES:
            column_names[normalized_name] = re.sub(r"[$^*]", "_", field_name)  # Polars would parse these as a pattern
    return column_names


def _get_propensity_kind(row: FeedbackRow) -> str | None:
    """Returns "conditional" for a propensity that the server logged, and "given" for one that the client sent."""
    if PROPENSITY_KIND_COLUMN in row:
        return row[PROPENSITY_KIND_COLUMN]
    if row["propensity"] is not None:
        return "given"
    return None


def _get_column_values(rows: list[FeedbackRow], field_name: str) -> list[Any]:
    if field_name == "time":
        return [round(1e6 * row["time"]) for row in rows]  # microseconds
    if field_name == "feedback":
        return [row["event"] for row in rows]
    if field_name == PROPENSITY_KIND_COLUMN:
        return [_get_propensity_kind(row) for row in rows]
    return [row.get(field_name) for row in rows]


def _format_context_value(value: Any) -> str | None:
    """Returns the text that `value` would have as a column of a log."""
    if value is None:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def build_feedback_frame(rows: list[FeedbackRow], context_columns: dict[str, str]) -> pl.DataFrame:
    """Returns `rows` with the columns of `FEEDBACK_LOG_SCHEMA`, followed by text columns for the context.

    Args:
        rows: The feedback, from `read_feedback_rows`.
        context_columns: The column name of each context field to include, keyed by the field's normalised name.
    """
    columns = []
    for field_name, dtype in FEEDBACK_LOG_SCHEMA.items():
        column_name = SERVER_LOG_COLUMNS.get(field_name, field_name)
        columns.append(pl.Series(column_name, _get_column_values(rows, field_name), dtype))

    normalized_contexts = []
    for row in rows:
        context = row["context"] or {}
        normalized_contexts.append({normalize_name(name): value for name, value in context.items()})
    for normalized_name, column_name in context_columns.items():
        values = [_format_context_value(context.get(normalized_name)) for context in normalized_contexts]
        columns.append(pl.Series(column_name, values, pl.String))
    return pl.DataFrame(columns)
