"""Merges new events, users and items into a log, using the log's existing encoders."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from longplay.arrays import Events
from longplay.errors import InputError
from longplay.logs.events.builder import REASON_TRAINED_ON, EventBuilder
from longplay.logs.events.outliers import REASON_OUTLYING_TIME
from longplay.logs.features.encoders import FeatureEncoder, read_numeric_column
from longplay.logs.features.side_tables import (
    AVAILABILITY_ROLES,
    EMPTY_SIDE_TABLE,
    SideTable,
    apply_publication_times,
    create_unbounded_windows,
    read_side_table,
)
from longplay.logs.features.text_model import add_title_embeddings
from longplay.logs.features.user_columns import build_attribute_table
from longplay.logs.ids import Vocabulary, build_index_map, is_scalar_column
from longplay.logs.incremental.reader import load_new_table, read_new_rows
from longplay.logs.incremental.rebuild import rebuild_log
from longplay.logs.io.table import SourceTable
from longplay.logs.log import Log
from longplay.logs.parsing.rewards import ItemDurations
from longplay.logs.parsing.timestamps import TimestampFormat
from longplay.logs.schema.roles import find_standard_column

NO_NEW_EVENTS_MESSAGE = "The model was trained on every event in this log. Give it later events."


class MergedLog(NamedTuple):
    """The result of `merge_new_data`."""

    log: Log  # existing items keep their indices, and users are renumbered
    is_new_event: Bool[np.ndarray, " events"]  # each user's events from the first that was added or changed


def merge_new_data(log: Log, source: Any, items: Any = None, users: Any = None, query: str | None = None) -> MergedLog:
    """Merges new events, and optional items and users files, into `log`.

    Args:
        log: The existing log.
        source: The new events: a path, a data frame or, with `query`, a database. It may overlap with `log`. A row that
            both contain is taken from `source`, which may be more complete.
        items: A path or data frame of new or updated items.
        users: A path or data frame of new or updated users.
        query: The SQL query that selects the new events.
    """
    if isinstance(source, Log):
        raise InputError(
            "source must be a path or a frame, not a Log, because new events are parsed as the model's log was."
        )
    roles = log.parser_state.roles
    table = load_new_table(source, "events", log, query=query)
    if not table.row_count:
        raise InputError(NO_NEW_EVENTS_MESSAGE)
    item_table = _read_item_table(log, items, table)
    log = _update_item_durations(log, item_table)
    _, builder, context_codes, unknown_user_ids = read_new_rows(log, table, is_whole_log=True)
    if log.has_timestamps and "time" not in builder.roles:
        table.require_column(roles["time"], "the time")
    if not len(builder.row_indices):
        raise InputError(f"{table.name} has no usable row: {builder.format_dropped_counts()}.")
    logged_users = Vocabulary(pl.concat([log.users.names.alias(""), unknown_user_ids.alias("")]))
    user_table = EMPTY_SIDE_TABLE
    if users is not None:
        user_table = read_side_table(users, "user", roles.get("user"), logged_users, log.settings.encoding)

    logged_item_ids = builder.item_column.vocabulary.decode(np.unique(builder.item))
    log = _update_items(log, logged_item_ids, item_table)
    all_users = logged_users.extend(user_table.ids)
    if users is None:
        attribute_columns = [encoder.name for encoder in log.parser_state.user_encoders]
        user_table = _select_new_users(
            build_attribute_table(builder, logged_users, attribute_columns), unknown_user_ids
        )
    log, is_changed = rebuild_log(log, builder, context_codes, all_users.names)
    _validate_has_new_rows(log, builder, is_changed)
    if log.has_timestamps and len(item_table.ids):
        _update_publication_times(log, item_table)
    user_codes = _update_feature_codes(log.user_codes, log.users, user_table, log.parser_state.user_encoders)
    return MergedLog(replace(log, user_codes=user_codes), _mark_from_first_change(log.events, is_changed))


def _select_new_users(user_table: SideTable, new_user_ids: pl.Series) -> SideTable:
    is_new = user_table.ids.is_in(new_user_ids.implode())
    return replace(user_table, table=user_table.table.filter_rows(is_new.to_numpy()), ids=user_table.ids.filter(is_new))


def _read_item_table(log: Log, source: Any, event_table: SourceTable) -> SideTable:
    if source is None:
        return EMPTY_SIDE_TABLE
    log_column = log.parser_state.roles["item"]
    id_columns = [log.items.names]
    column = event_table.find_column(log_column)
    # A list column is exploded later. Until then, the log's ids suffice to identify the id column.
    if column and is_scalar_column(event_table.frame[column]):
        id_columns.append(event_table.read_categorical(column).vocabulary.names)
    item_table = read_side_table(
        source, "item", log_column, Vocabulary.from_columns(*id_columns), log.settings.encoding
    )
    if not find_standard_column(item_table.table, "title", [item_table.id_column]):
        return item_table
    return add_title_embeddings(item_table, log.settings.text_model)


def _validate_has_new_rows(rebuilt_log: Log, builder: EventBuilder, is_changed: np.ndarray) -> None:
    duplicate_count = rebuilt_log.ingestion_stats.dropped_counts.get(REASON_TRAINED_ON)
    if is_changed.any() or duplicate_count != len(builder.unmerged_rows.row_indices):
        return
    message = NO_NEW_EVENTS_MESSAGE
    outlier_count = builder.dropped_counts.get(REASON_OUTLYING_TIME)
    if outlier_count:
        message += f" {outlier_count:,} rows have a {REASON_OUTLYING_TIME}."
    raise InputError(message)


def _update_feature_codes(
    codes: Int[np.ndarray, "n fields"],
    vocabulary: Vocabulary,
    side_table: SideTable,
    encoders: Sequence[FeatureEncoder],
) -> np.ndarray:
    """Returns `codes` padded to the size of `vocabulary`, and overwritten by the columns that `side_table` has."""
    codes = np.pad(codes, ((0, vocabulary.size - len(codes)), (0, 0)))
    id_indices = vocabulary.encode(side_table.ids)
    if not len(id_indices):
        return codes
    is_known = id_indices > 0
    for field_index, encoder in enumerate(encoders):
        column = side_table.table.find_column(encoder.name)
        if column:
            codes[id_indices[is_known], field_index] = encoder.encode(side_table.table, column)[is_known]
    return codes


def _update_items(log: Log, logged_ids: pl.Series, item_table: SideTable) -> Log:
    """Adds the items in `logged_ids` and `item_table`. Each column of the table overwrites its items' old values."""
    items = log.items.extend(logged_ids, item_table.ids)
    added_count = items.size - log.items.size
    item_indices = items.encode(item_table.ids)
    item_table = replace(item_table, ids=items.decode(item_indices))
    titles = log.item_titles
    if titles is not None:
        titles = titles.extend_constant(None, items.size - 1 - len(titles))
    log = replace(
        log,
        items=items,
        item_tags=np.pad(log.item_tags, ((0, added_count), (0, 0))),
        item_codes=_update_feature_codes(log.item_codes, items, item_table, log.parser_state.item_encoders),
        availability_windows=np.vstack([log.availability_windows, create_unbounded_windows(added_count)]),
        item_titles=titles,
    )
    if not len(item_indices):
        return log

    new_windows, _ = item_table.read_availability(items, _get_date_format(log))
    for bound_index, role in enumerate(AVAILABILITY_ROLES):
        if find_standard_column(item_table.table, role):
            log.availability_windows[item_indices, bound_index] = new_windows[item_indices, bound_index]
    if titles is not None:
        new_titles = item_table.read_titles(items)
        if new_titles is not None:
            log = replace(log, item_titles=new_titles.fill_null(titles))
    return _update_item_tags(log, item_table)


def _update_publication_times(log: Log, item_table: SideTable) -> None:
    """Applies the publication times in `item_table`, if it has any, to the availability windows of `log`, in place."""
    item_table = replace(item_table, ids=log.items.decode(log.items.encode(item_table.ids)))
    publication_times, _ = item_table.read_publication_times(log.items, _get_date_format(log))
    apply_publication_times(log.availability_windows, publication_times, log.events)


def _get_date_format(log: Log) -> TimestampFormat:
    return TimestampFormat.from_pattern(log.settings.time_format, log.parser_state.timestamp_format.date_order)


def _update_item_tags(log: Log, item_table: SideTable) -> Log:
    """Replaces the tags of the items in `item_table`, if it has a tags column."""
    column = None
    if "tags" in log.columns:
        column = item_table.table.find_column(str(log.columns["tags"]))
    column = column or item_table.find_tags_column(None)
    if not column:
        return log
    file_tags = item_table.read_tags(log.items, column)
    item_indices = log.items.encode_exact(item_table.ids)
    tags = log.tags.extend(file_tags.vocabulary.names)
    tag_index_map = build_index_map(tags.encode(file_tags.vocabulary.names))
    new_tags = tag_index_map[file_tags.item_tags[item_indices]]
    sort_keys = np.where(new_tags > 0, new_tags, tags.size)  # padding sorts last
    new_tags = np.take_along_axis(new_tags, np.argsort(sort_keys), axis=1)
    width = max(new_tags.shape[1], log.item_tags.shape[1])
    item_tags = np.pad(log.item_tags, ((0, 0), (0, width - log.item_tags.shape[1])))
    item_tags[item_indices] = np.pad(new_tags, ((0, 0), (0, width - new_tags.shape[1])))
    return replace(log, tags=tags, item_tags=item_tags, columns={"tags": column} | log.columns)


def _update_item_durations(log: Log, item_table: SideTable) -> Log:
    """Adds the durations in `item_table` to the reward rule, if it divides watch time by item duration."""
    rule = log.parser_state.reward_rule
    if not rule.item_durations or not len(item_table.ids):
        return log
    column = find_standard_column(item_table.table, "duration")
    if not column:
        return log
    old_items, old_durations = rule.item_durations
    items = old_items.extend(item_table.ids)
    file_durations = read_numeric_column(item_table.table, column)
    default_duration = old_durations[0]
    durations = np.r_[old_durations, np.full(items.size - old_items.size, default_duration)]
    has_duration = ~np.isnan(file_durations)
    durations[items.encode(item_table.ids)[has_duration]] = file_durations[has_duration]
    rule = replace(rule, item_durations=ItemDurations(items, durations))
    return replace(log, parser_state=replace(log.parser_state, reward_rule=rule))


def _mark_from_first_change(events: Events, is_changed: Bool[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """Marks each user's `events` from the first that `is_changed` marks."""
    latest_changed_rows = np.maximum.accumulate(np.where(is_changed, np.arange(events.row_count), -1))
    return (latest_changed_rows >= 0) & (events.user[latest_changed_rows] == events.user)
