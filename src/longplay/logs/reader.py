"""`read_log`, which reads files, frames or a database query into a `Log`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from longplay.errors import InputError
from longplay.logs import diagnostics
from longplay.logs.assembly import EntitySource, assemble_log
from longplay.logs.events.builder import EventBuilder
from longplay.logs.events.user_resolution import resolve_row_users
from longplay.logs.features.side_tables import EMPTY_SIDE_TABLE, SideTable, read_side_table
from longplay.logs.features.text_model import add_title_embeddings
from longplay.logs.features.user_columns import (
    build_attribute_table,
    find_attribute_columns,
    read_user_histories,
    split_history_rows,
)
from longplay.logs.ids import Vocabulary
from longplay.logs.io.sources import load_source_table
from longplay.logs.io.table import ReadOptions, SourceTable
from longplay.logs.log import Log
from longplay.logs.parsing.list_columns import REASON_IGNORED_TYPE, explode_to_events, mark_ignored_types
from longplay.logs.parsing.rewards import RewardRule
from longplay.logs.parsing.timestamps import TimestampFormat, read_event_timestamps
from longplay.logs.schema.column_names import (
    PROPENSITY_KIND_COLUMN,
    STANDARD_COLUMN_NAMES,
    USER_COLUMN_NAMES,
    get_standard_names,
    normalize_name,
)
from longplay.logs.schema.config import read_config_file
from longplay.logs.schema.presets import PRESET_COLUMNS, find_column_preset
from longplay.logs.schema.reward_inference import infer_reward_rule
from longplay.logs.schema.roles import (
    apply_preset,
    assign_column_roles,
    get_id_column_names,
    parse_column_roles,
    validate_file_columns,
)
from longplay.settings import Settings

# The normalized names of the columns that can have a role in an event log without the caller naming them.
_EVENT_COLUMN_KEYS = (
    (STANDARD_COLUMN_NAMES - get_standard_names("tags", "title", "description"))
    | get_standard_names("item")
    | PRESET_COLUMNS
).union(*USER_COLUMN_NAMES.values())


def read_log(
    source: Any,
    *,
    items: Any = None,
    users: Any = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    rewards: Mapping[str, float] | None = None,
    settings: Mapping[str, Any] | None = None,
    query: str | None = None,
    config: str | PathLike[str] | None = None,
) -> Log:
    """Reads an event log, with optional tables of items and users.

    Args:
        source: The events: a path or a data frame. With `query`, the database to run it on.
        items: A path or a data frame with one row per item: tags, features, text, vectors and availability.
        users: A path or a data frame with one row of features per user.
        columns: The column name of each role, such as `{"user": "customer"}`, as with `--column`. The roles `context`
            and `feature` take a list of names. Roles that are omitted are inferred.
        rewards: The weight of each reward column or event type, such as `{"click": 1, "purchase": 5}`, as with
            `--reward`. By default, the reward is inferred.
        settings: Values by `--set` key, such as `{"surface": "page"}`.
        query: The SQL query that selects the events from the database `source`.
        config: The path of a TOML file with defaults for `items`, `users`, `columns`, `rewards`, `settings` and
            `query`. The arguments take precedence over it.

    Returns:
        The log. `Log.summary` describes how it was read.

    Raises:
        InputError: If an input cannot be read or has no usable row, or an argument is invalid.
    """
    config_file = read_config_file(config)
    log_settings = Settings().apply_overrides(config_file.settings).apply_overrides(settings)
    explicit_roles, list_roles = parse_column_roles({**config_file.columns, **(columns or {})})
    rewards = rewards or config_file.rewards
    query = query or config_file.query
    if items is None:
        items = config_file.items
    if users is None:
        users = config_file.users
    tags_column = explicit_roles.get("tags")
    if tags_column and items is None:
        raise InputError(f"--column tags={tags_column} requires an items file. Add --items FILE.")

    # Load the table and assign roles to its columns.
    reward_names = [str(name) for name in rewards]
    requested_columns = [*explicit_roles.values(), *list_roles.get("context", ()), *reward_names]
    read_options = build_read_options(requested_columns, explicit_roles.get("item"), log_settings.encoding, query)
    table = load_source_table(source, "log", read_options)
    if not table.row_count:
        raise InputError(f"{table.name} is empty: it has no events. Provide a log with at least one row.")
    table, history_rows = split_history_rows(table)
    explicit_roles, context_columns = apply_preset(table, explicit_roles, list_roles.get("context"))
    roles = assign_column_roles(table, explicit_roles, context_columns)
    log_settings = _apply_implied_settings(table, roles, log_settings)
    table = explode_to_events(table, roles)

    # Read the item and user ids, and their side tables.
    item_column = table.read_categorical(roles["item"])
    item_table = EMPTY_SIDE_TABLE
    if items is not None:
        item_table = read_side_table(items, "item", roles["item"], item_column.vocabulary, log_settings.encoding)
    item_table = add_title_embeddings(item_table, log_settings.text_model)
    user_table = _read_user_table(users, table, roles, log_settings.encoding)
    is_server_export = PROPENSITY_KIND_COLUMN in table.column_names
    if not is_server_export:
        item_column = item_column.mask_missing_ids(Vocabulary.from_columns(item_table.ids))
    user_column, user_note = resolve_row_users(
        table, roles, Vocabulary.from_columns(user_table.ids), keep_placeholders=is_server_export
    )

    # Infer the rewards.
    reward_rule = infer_reward_rule(table, explicit_roles, rewards, roles, context_columns, item_table, log_settings)
    validate_file_columns(table, [*list(reward_rule.column_weights)[:1], reward_rule.event_column])
    inferred_column_notes = diagnostics.describe_inferred_columns(
        roles | reward_rule.get_role_columns(), [*explicit_roles.values(), *reward_names]
    )
    table = table.add_notes(*inferred_column_notes)
    has_impression_lists = "item_list" in roles and "time" in roles and reward_rule.has_response_rows
    if has_impression_lists and "surface" not in log_settings.model_fields_set:
        log_settings = log_settings.apply_overrides({"surface": "page"})
    if reward_rule.event_column and reward_rule.type_weights is None:
        # With this role, `explode_to_events` also drops ignored types from new events.
        roles["event"] = reward_rule.event_column
        is_ignored = mark_ignored_types(table, reward_rule.event_column)
        if is_ignored.any():
            ignored_types = table.read_labels(reward_rule.event_column).filter(is_ignored)
            table = table.add_notes(diagnostics.describe_ignored_types(ignored_types))
            table = table.drop_rows(REASON_IGNORED_TYPE, is_ignored)
            item_column = item_column._replace(indices=item_column.indices[~is_ignored])
            user_column = user_column._replace(indices=user_column.indices[~is_ignored])
    item_table, user_table = _exclude_aggregates(item_table, user_table, list_roles.get("feature", ()))

    # Read the timestamps.
    times = np.zeros(table.row_count)
    timestamp_format = TimestampFormat.from_pattern(log_settings.time_format)
    if "time" in roles:
        times, timestamp_format = read_event_timestamps(table, roles, timestamp_format)

    # Order, filter and merge the rows.
    if user_note:
        table = table.add_notes(user_note)
    table = _drop_parsed_columns(table, roles, reward_rule, context_columns)
    user_source = EntitySource.from_sources(user_column.vocabulary, user_table)
    item_source = EntitySource.from_sources(item_column.vocabulary, item_table)
    user_column = user_column.reencode_with(user_source.ids)
    item_column = item_column.reencode_with(item_source.ids)
    builder = EventBuilder(table, roles, reward_rule, user_column.indices, item_column, times, context_columns)
    del user_column, item_column, times  # reduces peak memory
    _filter_and_merge_rows(builder, log_settings)

    tags_column = item_table.find_tags_column(tags_column)
    user_histories, user_columns = read_user_histories(builder, history_rows, user_source.ids, item_source.ids)
    if users is None:
        attribute_columns = find_attribute_columns(builder, context_columns)
        user_source = user_source._replace(
            side_table=build_attribute_table(builder, user_source.ids, attribute_columns)
        )
        user_columns.extend(attribute_columns)
    user_source = user_source._replace(histories=user_histories, log_columns=tuple(user_columns))
    log = assemble_log(builder, context_columns, timestamp_format, log_settings, user_source, item_source, tags_column)
    notes = (*log.ingestion_stats.notes, *diagnostics.describe_like_threshold(log))
    return replace(log, ingestion_stats=replace(log.ingestion_stats, notes=notes))


def build_read_options(
    requested_columns: Sequence[str], item_column: str | None, encoding: str, query: str | None
) -> ReadOptions:
    """Returns the options for loading an event log.

    Args:
        requested_columns: The names or numbers of the columns to load, in addition to those with a standard name.
        item_column: The name or number of the item column, if known.
        encoding: The text encoding, or "" to detect it.
        query: The SQL query, if the source is a database.
    """
    requested_keys = None  # a column number can refer to any column, so all are loaded
    if not any(name.isdecimal() for name in requested_columns):
        explicit_keys = {normalize_name(name) for name in (*requested_columns, PROPENSITY_KIND_COLUMN)}
        requested_keys = _EVENT_COLUMN_KEYS | explicit_keys
    return ReadOptions(
        id_column_keys=get_id_column_names("item", item_column) | get_standard_names("shown"),
        requested_column_keys=requested_keys,
        has_numbered_columns=bool(item_column and item_column.isdecimal()),
        encoding=encoding,
        query=query,
    )


def _apply_implied_settings(table: SourceTable, roles: Mapping[str, str], settings: Settings) -> Settings:
    """Returns `settings` with the values that the columns of `table` imply, except those that the caller set."""
    has_request_groups = "request" in roles or "time" in roles
    implied_settings: dict[str, Any] = {}
    if "shown" in roles and has_request_groups:
        implied_settings["surface"] = "page"
    preset = find_column_preset(table.column_names)
    if preset:
        implied_settings.update(preset.settings)
    overrides = {name: value for name, value in implied_settings.items() if name not in settings.model_fields_set}
    settings = settings.apply_overrides(overrides)
    if settings.surface == "page" and not has_request_groups:
        raise InputError(
            f"surface=page requires a request or time column to group items into pages, and {table.name} has neither. "
            "Name one with --column request=NAME, or use --set surface=feed."
        )
    return settings


def _read_user_table(source: Any, event_table: SourceTable, roles: Mapping[str, str], encoding: str) -> SideTable:
    if source is None:
        return EMPTY_SIDE_TABLE
    id_column = roles.get("user") or roles.get("visit") or roles["item"]
    logged_ids = event_table.read_categorical(id_column).vocabulary
    return read_side_table(source, "user", roles.get("user"), logged_ids, encoding)


def _exclude_aggregates(
    item_table: SideTable, user_table: SideTable, feature_columns: Sequence[str]
) -> tuple[SideTable, SideTable]:
    """Returns both side tables with their aggregate columns excluded, except the caller's `feature_columns`."""
    for name in feature_columns:
        if not (item_table.table.find_column(name) or user_table.table.find_column(name)):
            raise InputError(f"--column feature={name} names no column of the items or users file. Correct the name.")
    return item_table.exclude_aggregates(feature_columns), user_table.exclude_aggregates(feature_columns)


def _drop_parsed_columns(
    table: SourceTable, roles: Mapping[str, str], reward_rule: RewardRule, context_columns: Sequence[str]
) -> SourceTable:
    """Returns `table` without the user, item and time columns, whose text takes most of the memory."""
    required_columns = {*context_columns, *reward_rule.column_names}
    required_columns.update(column for role, column in roles.items() if role not in ("user", "item", "time"))
    return replace(table, frame=table.frame.drop(set(roles.values()) - required_columns))


def _filter_and_merge_rows(builder: EventBuilder, settings: Settings) -> None:
    builder.drop_bots(settings, by_behaviour=True)
    if not len(builder.row_indices):
        role_columns = {**builder.roles, **builder.reward_rule.get_role_columns()}
        raise InputError(
            f"{builder.table.name} has no usable row: {builder.format_dropped_counts()}. "
            f"Check the columns {role_columns}."
        )
    builder.drop_outlying_times(settings)
    builder.finalize_reward_rule(settings)
    builder.merge_feedback(settings)
