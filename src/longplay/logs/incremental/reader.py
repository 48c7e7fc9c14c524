"""Parses new frames and files with a log's `ParserState`. The cost depends on their size, not on the log's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from longplay.arrays import Events, Impressions
from longplay.errors import InputError
from longplay.logs.events.builder import REASON_TRAINED_ON, EventBuilder
from longplay.logs.events.ordering import RowKeys, read_row_keys
from longplay.logs.events.outliers import REASON_OUTLYING_TIME, mark_far_future
from longplay.logs.events.user_resolution import resolve_row_users
from longplay.logs.features.encoders import BinEncoder
from longplay.logs.features.user_columns import split_history_rows
from longplay.logs.ids import CategoricalColumn, Vocabulary, build_index_map
from longplay.logs.incremental.column_matching import adapt_reward_rule, add_impression_roles, match_role_columns
from longplay.logs.incremental.overlap import (
    assign_page_positions,
    build_continuation_events,
    continue_visits,
    find_duplicate_events,
    get_event_positions,
    get_user_label_keys,
)
from longplay.logs.io.sources import load_source_table
from longplay.logs.io.table import SourceTable, build_single_cell_table, format_name_list
from longplay.logs.log import Log
from longplay.logs.parsing.list_columns import explode_to_events
from longplay.logs.parsing.rewards import RewardRule
from longplay.logs.parsing.timestamps import TimestampFormat, read_event_timestamps, read_timestamp_column
from longplay.logs.reader import build_read_options
from longplay.logs.schema.column_names import PROPENSITY_KIND_COLUMN, SERVER_LOG_COLUMNS, normalize_name
from longplay.logs.schema.roles import validate_file_columns


class NewEvents(NamedTuple):
    """Events that follow a log's events. The user `unknown_user_ids[j]` has index `log.users.size + j`."""

    events: Events
    unknown_user_ids: pl.Series
    item_column: CategoricalColumn | None = None  # each event's item id, including ids that the log lacks
    impressions: Impressions | None = None
    dropped_counts: Mapping[str, int] = {}
    positions: np.ndarray | None = None  # from the position column, if there is one


class NewRows(NamedTuple):
    """The rows of a new table, sorted but not yet merged."""

    log: Log  # with the parser state that applies to the table
    event_builder: EventBuilder
    context_codes: np.ndarray  # for every row of the table
    unknown_user_ids: pl.Series


class PredictionQueries(NamedTuple):
    """The rows to predict, in input order."""

    user_column: CategoricalColumn
    item_column: CategoricalColumn
    time: np.ndarray  # infinity for a row without a time
    context: np.ndarray
    request_keys: np.ndarray  # equal for rows with the same request label
    positions: np.ndarray | None = None  # from the position column, if there is one


def load_new_table(source: Any, description: str, *logs: Log, query: str | None = None) -> SourceTable:
    """Loads the columns of `source` that any of `logs` uses.

    Args:
        source: A path, a data frame or, with `query`, a database.
        description: What `source` contains, for error messages.
        logs: The logs whose columns to load. The first determines the item column and the text encoding.
        query: The SQL query that selects the rows.
    """
    requested_columns: list[str] = []
    for log in logs:
        requested_columns.extend(log.parser_state.roles.values())
        requested_columns.extend(log.parser_state.reward_rule.column_names)
        requested_columns.extend(encoder.name for encoder in log.parser_state.context_encoders)
    item_column = logs[0].parser_state.roles["item"]
    read_options = build_read_options(requested_columns, item_column, logs[0].settings.encoding, query)
    table, _ = split_history_rows(load_source_table(source, description, read_options))
    return table


def read_new_rows(log: Log, table: SourceTable, *, default_time: float | None = None, is_whole_log: bool) -> NewRows:
    """Parses, sorts and filters the rows of `table` with the parser state of `log`.

    Args:
        log: The existing log.
        table: The new rows.
        default_time: The time of rows without a timestamp, in seconds since 1970.
        is_whole_log: Whether `table` has all users' events of a period, so that bots and outlying times can be
            detected from its statistics.
    """
    is_server_export = PROPENSITY_KIND_COLUMN in table.column_names
    if is_server_export:
        log = _adapt_to_server_export(log)
    parser_state = log.parser_state
    roles = match_role_columns(parser_state, table)
    if is_whole_log:
        roles = add_impression_roles(parser_state, table, roles)
    if parser_state.position_encoder and not log.has_timestamps:
        table.require_column(roles.get("request", parser_state.roles["request"]), "the request")
    table = explode_to_events(table, roles)

    user_column, _ = resolve_row_users(table, roles, log.users, keep_placeholders=is_server_export)
    item_column = table.read_categorical(roles["item"])
    if not is_server_export:
        item_column = item_column.mask_missing_ids(log.items)
    user_indices, unknown_user_ids = _encode_users(log, user_column.vocabulary.names)
    reward_rule = adapt_reward_rule(parser_state.reward_rule, table)
    context_columns = [column for column in _find_context_columns(log, table) if column]
    validate_file_columns(table, [roles["item"], *list(reward_rule.column_weights)[:1], reward_rule.event_column])
    user = build_index_map(user_indices)[user_column.indices]
    times = _read_times(log, table, roles, default_time)

    builder = EventBuilder(table, roles, reward_rule, user, item_column, times, context_columns)
    builder.drop_bots(log.settings, by_behaviour=is_whole_log)
    if log.settings.outliers != "keep":
        latest_known_time = max(log.end_time, default_time or log.end_time)
        builder.drop_rows(REASON_OUTLYING_TIME, mark_far_future(builder.row_keys.time, latest_known_time))
    if is_whole_log:
        builder.drop_outlying_times(log.settings)
    context_codes = _encode_context(log, table, roles.get("position"))
    return NewRows(log, builder, context_codes, unknown_user_ids)


def read_new_events(log: Log, source: Any, *, default_time: float | None = None, new_only: bool = False) -> NewEvents:
    """Returns the events of `source` that `log` does not contain, as a continuation of its visits.

    Args:
        log: The existing log.
        source: A path, a data frame or another `Log`.
        default_time: The time of rows without a timestamp, in seconds since 1970, as from `parse_timestamp`.
        new_only: Whether `source` is a complete log that may repeat `log`. If so, rows without timestamps are matched
            to the log's by their occurrence count per user and item. Otherwise all such rows are new.
    """
    if isinstance(source, Log):
        return _extract_new_events(log, source, new_only)
    table = load_new_table(source, "events", log)
    if not table.row_count:
        return NewEvents(_create_empty_events(log), log.users.names.clear())
    log, builder, context_codes, unknown_user_ids = read_new_rows(
        log, table, default_time=default_time, is_whole_log=new_only
    )
    builder.merge_feedback(log.settings)
    item_vocabulary = builder.item_column.vocabulary
    item_index_map = build_index_map(log.items.encode(item_vocabulary.names))
    if "time" in builder.roles or new_only:
        times = builder.row_keys.time if "time" in builder.roles else None
        positions = None if PROPENSITY_KIND_COLUMN in table.column_names else builder.row_keys.position
        is_duplicate = find_duplicate_events(log, builder.row_keys.user, item_index_map[builder.item], times, positions)
        builder.drop_rows(REASON_TRAINED_ON, is_duplicate)
    rewards = log.clip_rewards(builder.row_rewards.reward)
    events = build_continuation_events(
        log, builder.row_keys, item_index_map[builder.item], rewards, context_codes[builder.row_indices]
    )
    if "position" not in log.parser_state.roles:
        assign_page_positions(log, events)
    impressions = None
    if new_only:
        impressions = builder.get_impressions(events.is_visit_start | events.get_first_event_mask(), log.settings)
    item_column = CategoricalColumn(item_vocabulary, builder.item)
    return NewEvents(
        events, unknown_user_ids, item_column, impressions, builder.dropped_counts, builder.row_keys.position
    )


def read_prediction_queries(log: Log, source: Any) -> PredictionQueries:
    """Returns one query, encoded as in `log`, per row of the path or frame `source`. Outcome columns are ignored."""
    table = load_new_table(source, "queries", log)
    if not table.row_count:
        empty_events = _create_empty_events(log)
        no_ids = CategoricalColumn(Vocabulary(log.users.names.clear()), empty_events.user)
        return PredictionQueries(no_ids, no_ids, empty_events.time, empty_events.context, empty_events.user)
    is_server_export = PROPENSITY_KIND_COLUMN in table.column_names
    if is_server_export:
        log = _adapt_to_server_export(log)
    roles = match_role_columns(log.parser_state, table)
    if roles.get("shown") == roles["item"]:
        raise InputError(
            f"{table.name} lists several items in a row, in column {roles['item']!r}. "
            "Provide one row for each item, in a column item_id."
        )
    user_column, _ = resolve_row_users(table, roles, log.users, keep_placeholders=is_server_export)
    times = np.full(table.row_count, np.inf)
    if "time" in roles:
        times = np.nan_to_num(_read_times(log, table, roles, None), nan=np.inf, posinf=np.inf)
    row_keys = read_row_keys(table, roles, user_column.indices, times)
    request_keys = np.zeros(table.row_count, np.uint64)
    if row_keys.request is not None and log.parser_state.position_encoder:
        request_keys = row_keys.request
    contexts = _encode_context(log, table, roles.get("position"))
    item_column = table.read_categorical(roles["item"])
    return PredictionQueries(user_column, item_column, times, contexts, request_keys, row_keys.position)


def parse_timestamp(log: Log, value: Any) -> float:
    """Converts `value` to seconds since 1970. It is a datetime, a date, text, or a number in the time unit of `log`."""
    table = build_single_cell_table("at", value)
    times, _ = read_timestamp_column(table, "at", log.parser_state.timestamp_format)
    return float(times[0])


def encode_request_context(log: Log, context: Mapping[str, Any] | None) -> np.ndarray:
    """Encodes a request's `context` values by column name. An omitted column gets its most frequent value in `log`."""
    codes = log.default_context.copy()
    if context is None:
        return codes
    if not isinstance(context, Mapping):
        raise InputError(f"The context cannot be a {type(context).__name__}. Map column names to values.")
    context_columns = log.columns.get("context", ())
    for name, value in context.items():
        name_key = normalize_name(str(name))
        if name_key not in map(normalize_name, context_columns):
            raise InputError(
                f"Unknown context {name!r}. The log's context columns are {format_name_list(context_columns)}. "
                "Use one of them, or train with --column context=NAME."
            )
        for field_index, encoder in enumerate(log.parser_state.context_encoders):
            if normalize_name(encoder.name) == name_key:
                column = f"context {name}"
                codes[field_index] = encoder.encode(build_single_cell_table(column, value), column)[0]
    return codes


def get_server_position_encoder(log: Log) -> BinEncoder | None:
    """Returns the encoder for a server's positions, which start at 1 whatever those of `log` do. None on a feed."""
    encoder = log.parser_state.position_encoder
    if encoder is None:
        return None
    return BinEncoder(encoder.name, np.arange(2, len(encoder.edges) + 2))


def _create_empty_events(log: Log) -> Events:
    """Returns zero events with the dtypes and context fields of `log`."""
    return log.events.take(np.zeros(0, int))


def _adapt_to_server_export(log: Log) -> Log:
    """Returns `log` with the parser state for the columns that a server exports."""
    position_encoder = get_server_position_encoder(log)
    required_roles = {"user", "item", *log.parser_state.roles} - {"position"}
    if position_encoder:
        required_roles |= {"request", "position"}
    parser_state = replace(
        log.parser_state,
        roles={role: column for role, column in SERVER_LOG_COLUMNS.items() if role in required_roles},
        reward_rule=RewardRule({SERVER_LOG_COLUMNS["reward"]: 1.0}, None, None),
        timestamp_format=TimestampFormat(),
        position_encoder=position_encoder,
    )
    return replace(log, parser_state=parser_state)


def _encode_users(log: Log, user_ids: pl.Series) -> tuple[np.ndarray, pl.Series]:
    """Returns the index of each of `user_ids`, and the sorted unknown ids, whose indices follow those of `log`."""
    user_indices = log.users.encode(user_ids)
    unknown_rows = np.flatnonzero(user_indices == 0)
    if not len(unknown_rows):
        return user_indices, user_ids.clear()
    unknown_users = Vocabulary.from_columns(user_ids[unknown_rows])
    user_indices[unknown_rows] = log.users.size - 1 + unknown_users.encode_exact(user_ids[unknown_rows])
    return user_indices, unknown_users.names


def _read_times(log: Log, table: SourceTable, roles: Mapping[str, str], default_time: float | None) -> np.ndarray:
    """Returns the time of each row of `table`. An empty cell is NaN unless `default_time` is set."""
    fill_time = log.end_time
    if log.has_timestamps and default_time is not None:
        fill_time = default_time
    if "time" not in roles:
        return np.full(table.row_count, fill_time, np.float64)
    times, _ = read_event_timestamps(table, roles, log.parser_state.timestamp_format)
    if default_time is None:
        return times
    return np.nan_to_num(times, nan=fill_time)


def _find_context_columns(log: Log, table: SourceTable) -> list[str | None]:
    return [table.find_column(encoder.name) for encoder in log.parser_state.context_encoders]


def _encode_context(log: Log, table: SourceTable, position_column: str | None) -> np.ndarray:
    """Returns the context codes of each row of `table`. `position_column` applies only if `log` has one too."""
    parser_state = log.parser_state
    codes = np.tile(log.default_context, (table.row_count, 1))
    for field_index, column in enumerate(_find_context_columns(log, table)):
        if column:
            codes[:, field_index] = parser_state.context_encoders[field_index].encode(table, column)
    if parser_state.position_encoder and position_column and "position" in parser_state.roles:
        codes[:, -1] = parser_state.position_encoder.encode(table, position_column)
    return codes


def _validate_compatible_logs(log: Log, source_log: Log) -> None:
    if source_log.has_timestamps != log.has_timestamps or source_log.settings.surface != log.settings.surface:
        time_description = "with times" if log.has_timestamps else "without times"
        raise InputError(
            f"The model's log was read {time_description} and with surface={log.settings.surface}, "
            "but this one was not. Pass its path or frame instead."
        )


def _extract_new_events(log: Log, source_log: Log, new_only: bool) -> NewEvents:
    """Implements `read_new_events` for a source that is already a `Log`."""
    _validate_compatible_logs(log, source_log)
    source_events = source_log.events
    source_state = source_log.parser_state
    is_first_event = source_events.get_first_event_mask()
    user_indices, unknown_user_ids = _encode_users(log, source_log.users.decode(source_events.user[is_first_event]))
    user = user_indices[np.cumsum(is_first_event) - 1]
    item = build_index_map(log.items.encode(source_log.items.names))[source_events.item]
    new_rows = np.argsort(user, kind="stable")
    if log.has_timestamps or new_only:
        times = source_events.time[new_rows] if log.has_timestamps else None
        source_positions = get_event_positions(source_log)
        positions = None if source_positions is None else source_positions[new_rows]
        is_duplicate = find_duplicate_events(log, user[new_rows], item[new_rows], times, positions)
        new_rows = new_rows[~is_duplicate]

    context_values = {name: column.decode_rows(new_rows) for name, column in source_state.context_values.items()}
    context_table = SourceTable(pl.DataFrame(context_values), "The log", new_rows)
    has_position_columns = "position" in source_state.roles and "position" in log.parser_state.roles
    context_codes = _encode_context(log, context_table, "position" if has_position_columns else None)
    events = source_events._replace(user=user, item=item).take(new_rows)
    events = events._replace(context=context_codes)

    if "visit" not in source_state.roles:
        # The visit gap of `log` applies, whatever that of `source_log` is.
        follows_idle_gap = np.diff(source_events.time, prepend=0) > log.settings.visit_gap_minutes * 60
        events.is_visit_start[:] = (follows_idle_gap | is_first_event)[new_rows]
        events.is_same_page[:] &= ~events.is_visit_start
    label_keys = get_user_label_keys(source_state.first_event_labels, source_events.user[new_rows])
    row_keys = RowKeys(events.user, events.time, label_keys.get("visit"), label_keys.get("request"), None)
    # After rows that both logs contain, the boundaries in `source_log` are already correct.
    continue_visits(log, events, row_keys, is_first_event[new_rows])
    if not has_position_columns:
        assign_page_positions(log, events)
    impressions = source_log.impressions.take(new_rows) if source_log.impressions else None
    item_column = CategoricalColumn(source_log.items, source_events.item[new_rows])
    return NewEvents(events, unknown_user_ids, item_column, impressions)
