"""Reads what an event log says about its users: attributes on its rows, and a history of earlier clicks."""

from dataclasses import replace
from itertools import compress

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from longplay.arrays import get_positions_in_group, mark_group_starts
from longplay.logs.events.builder import EventBuilder
from longplay.logs.features.side_tables import EMPTY_SIDE_TABLE, SideTable
from longplay.logs.ids import Vocabulary, is_scalar_column
from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.list_columns import is_list_column, parse_list_column
from longplay.logs.parsing.timestamps import TimestampFormat, read_timestamp_column
from longplay.logs.schema.column_names import USER_COLUMN_NAMES, normalize_name

MAX_HISTORY_LENGTH = 200  # the latest clicks that are kept for each user
MIN_CONSTANT_USER_FRACTION = 0.9  # an attribute has one value for at least this fraction of the users
_USER_ID_COLUMN = "\0user"


def _find_columns(table: SourceTable, kind: str) -> list[str]:
    return [name for name in table.frame.columns if normalize_name(name) in USER_COLUMN_NAMES[kind]]


def _find_history_column(table: SourceTable) -> str | None:
    return next((name for name in _find_columns(table, "history") if is_list_column(table.frame[name])), None)


def _get_first_rows(builder: EventBuilder) -> tuple[Int[np.ndarray, " users"], SourceTable]:
    """Returns the users of `builder`, and the row of each one's first event. A later row could contain the future."""
    is_first_event = mark_group_starts(builder.row_keys.user)
    rows = builder.row_indices[is_first_event]
    table = replace(builder.table, frame=builder.table.frame[rows], row_numbers=builder.table.row_numbers[rows])
    return builder.row_keys.user[is_first_event], table


def find_attribute_columns(builder: EventBuilder, context_columns: tuple[str, ...]) -> list[str]:
    """Returns the columns of `builder` that are named like a user's attribute, and are constant for most users.

    A column with a role, or in `context_columns`, is not an attribute.
    """
    used_columns = {*builder.roles.values(), *builder.reward_rule.column_names, *context_columns}
    columns = []
    for name in _find_columns(builder.table, "attribute"):
        column = builder.table.frame[name]
        if name in used_columns or not is_scalar_column(column):
            continue
        rows = pl.DataFrame({"user": builder.row_keys.user, "value": column[builder.row_indices]}).drop_nulls()
        value_counts = rows.group_by("user").agg(pl.col("value").n_unique())["value"].to_numpy()
        if len(value_counts) and np.mean(value_counts == 1) >= MIN_CONSTANT_USER_FRACTION:
            columns.append(name)
    return columns


def build_attribute_table(builder: EventBuilder, users: Vocabulary, columns: list[str]) -> SideTable:
    """Returns a users file with those of `columns` that `builder` has. `users` decodes the users of `builder`."""
    present_columns = list(filter(None, map(builder.table.find_column, columns)))
    if not present_columns:
        return EMPTY_SIDE_TABLE
    user_indices, first_rows = _get_first_rows(builder)
    user_ids = users.decode(user_indices)
    frame = first_rows.frame.select(present_columns).with_columns(user_ids.alias(_USER_ID_COLUMN))
    return SideTable(SourceTable(frame, first_rows.name, first_rows.row_numbers), _USER_ID_COLUMN, user_ids)


def split_history_rows(table: SourceTable) -> tuple[SourceTable, SourceTable | None]:
    """Separates the rows of `table` that came from a file of histories, if it also has other files.

    Such a file has a history column, and shares only the user's id and attributes with the files that have none. A file
    that also shares their item column holds events.
    """
    history_column = _find_history_column(table) if table.file_parts else None
    if history_column is None:
        return table, None
    history_key = normalize_name(history_column)
    headers = [set(map(normalize_name, part.header)) for part in table.file_parts]
    event_keys = set().union(*(header for header in headers if history_key not in header))
    event_keys -= USER_COLUMN_NAMES["attribute"]
    is_history_file = np.array([history_key in header and len(header & event_keys) == 1 for header in headers])
    if not is_history_file.any():
        return table, None
    file_offsets = [part.row_number_offset for part in table.file_parts]
    is_history_row = is_history_file[np.searchsorted(file_offsets, table.row_numbers, "right") - 1]
    event_files = tuple(compress(table.file_parts, ~is_history_file))
    return replace(table.filter_rows(~is_history_row), file_parts=event_files), table.filter_rows(is_history_row)


def _explode_histories(table: SourceTable, column: str, user_indices: np.ndarray) -> pl.DataFrame:
    """Returns the columns `user`, `item` and `time`, oldest first. The time is negative infinity if it is unknown."""
    item_lists = parse_list_column(table, column, "|,; ")
    lengths = item_lists.list.len().fill_null(0).to_numpy()
    clicks = pl.DataFrame(
        {"user": np.repeat(user_indices, lengths), "item": item_lists.filter(lengths > 0).explode(empty_as_null=False)}
    )
    for time_column in _find_columns(table, "history_time"):
        time_lists = table.frame[time_column]
        if isinstance(time_lists.dtype, pl.List) and np.array_equal(time_lists.list.len().fill_null(0), lengths):
            frame = time_lists.filter(lengths > 0).explode(empty_as_null=False).to_frame()
            time_table = SourceTable(frame, table.name, np.repeat(table.row_numbers, lengths), table.row_unit)
            times, _ = read_timestamp_column(time_table, time_column, TimestampFormat(), optional=True)
            return clicks.with_columns(time=times).unique(maintain_order=True)
    return clicks.with_columns(time=-np.inf)


def read_user_histories(
    builder: EventBuilder, history_rows: SourceTable | None, users: Vocabulary, items: Vocabulary
) -> tuple[Int[np.ndarray, "users length"] | None, list[str]]:
    """Returns each user's clicks from before their first event, latest first and padded with 0, and the columns read.

    Args:
        builder: The events. A history on their rows is read from each user's first row.
        history_rows: The rows of a separate file of histories, from `split_history_rows`.
        users: The log's users. Other users' histories are ignored.
        items: The log's items. Other items are ignored, as they have neither features nor events.
    """
    column = _find_history_column(history_rows or builder.table)
    if column is None or column in builder.roles.values() or "user" not in builder.roles:
        return None, []
    user_indices, table = _get_first_rows(builder)
    first_event_times: Float[np.ndarray, " users"] = np.full(users.size, np.inf)
    first_event_times[user_indices] = builder.row_keys.time[mark_group_starts(builder.row_keys.user)]
    if history_rows is not None:
        table = history_rows
        user_indices = users.encode(table.read_labels(builder.roles["user"]))

    clicks = _explode_histories(table, column, user_indices).sort("user", "time", maintain_order=True).reverse()
    click_users = clicks["user"].to_numpy()
    click_items = items.encode(clicks["item"].str.strip_chars(" \t\"'"))
    is_kept = (click_users > 0) & (click_items > 0) & (clicks["time"].to_numpy() < first_event_times[click_users])
    if not is_kept.any():
        return None, []
    lags = get_positions_in_group(mark_group_starts(click_users[is_kept]))
    histories = np.zeros((users.size, min(lags.max() + 1, MAX_HISTORY_LENGTH)), np.int32)
    is_recent = lags < MAX_HISTORY_LENGTH
    histories[click_users[is_kept][is_recent], lags[is_recent]] = click_items[is_kept][is_recent]
    return histories, [column, *_find_columns(table, "history_time")]
