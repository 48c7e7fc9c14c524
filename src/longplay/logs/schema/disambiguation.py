"""Chooses by their values among several columns whose names suit one role equally."""

import numpy as np
import polars as pl

from longplay.arrays import SECONDS_PER_DAY
from longplay.errors import InputError
from longplay.logs.ids import cast_to_text, is_scalar_column
from longplay.logs.io.table import SourceTable, format_name_list
from longplay.logs.schema.column_names import COLUMN_ROLES, normalize_name
from longplay.logs.schema.role_inference import parse_calendar_times

# Two columns can describe one instant if they differ by at most a truncation to the date, plus a time zone offset.
_MAX_EQUIVALENT_TIME_DIFFERENCE = SECONDS_PER_DAY + 15 * 3600
_MIN_ROWS_FOR_CARDINALITY_CHECK = 50


def disambiguate_columns(sample: SourceTable, role: str, names: list[str]) -> str:
    """Returns the one of the columns `names` to use for `role`.

    Raises:
        InputError: The values in `sample` neither identify one column, nor show that the columns are equivalent.
    """
    if role == "time":
        names = _filter_time_columns(sample, names)
    elif all(is_scalar_column(sample.frame[name]) for name in names):
        names = _filter_categorical_columns(sample.frame, role, names)
    if len(names) > 1:
        raise build_ambiguity_error(sample, role, names)
    return names[0]


def build_ambiguity_error(table: SourceTable, role: str, names: list[str]) -> InputError:
    """Builds the error that asks the user to choose among the columns `names` of `table` for `role`."""
    option_role = "reward" if role == "share" else role
    advice = f"Choose with --column {option_role}={names[0]}" if option_role in COLUMN_ROLES else "Remove one"
    return InputError(f"{table.name}: the columns {format_name_list(names)} could each be the {role}. {advice}.")


def _filter_time_columns(sample: SourceTable, names: list[str]) -> list[str]:
    """Keeps the columns of calendar times, finest resolution first, or only the finest if they all agree."""
    seconds_by_name = {}
    for name in names:
        seconds = parse_calendar_times(sample, name)
        if seconds is not None:
            seconds_by_name[name] = seconds
    if not seconds_by_name:
        return names
    names = sorted(seconds_by_name, key=lambda name: -len(np.unique(seconds_by_name[name])))
    row_differences = np.ptp(list(seconds_by_name.values()), axis=0)
    if (row_differences > _MAX_EQUIVALENT_TIME_DIFFERENCE).any():
        return names
    return names[:1]


def _filter_categorical_columns(frame: pl.DataFrame, role: str, names: list[str]) -> list[str]:
    """Keeps the columns with a plausible cardinality for `role`, or only the first if they are identical."""
    distinct_counts = {name: frame[name].drop_nulls().n_unique() for name in names}
    if role in ("user", "item", "visit", "request"):
        names = _filter_id_columns(frame, distinct_counts)
    elif role == "event":
        names = [name for name in names if distinct_counts[name] > 1] or names
    text_columns = [cast_to_text(frame[name]) for name in names]
    if all(column.equals(text_columns[0]) for column in text_columns):
        return names[:1]
    return names


def _filter_id_columns(frame: pl.DataFrame, distinct_counts: dict[str, int]) -> list[str]:
    """Keeps the plausible id columns among the keys of `distinct_counts`, or only one if they map one to one."""
    names = list(distinct_counts)
    if frame.height >= _MIN_ROWS_FOR_CARDINALITY_CHECK:
        # Neither a constant column nor a row number identifies a user or an item.
        names = [name for name in names if 1 < distinct_counts[name] < frame.height] or names
    is_one_to_one = frame.select(names).n_unique() == min(distinct_counts[name] for name in names)
    all_have_repeats = frame.height > max(distinct_counts.values())
    if is_one_to_one and all_have_repeats:
        id_names = [name for name in names if normalize_name(name).endswith("id")]
        return (id_names or names)[:1]
    return names
