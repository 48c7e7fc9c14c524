"""Assembles a `Log` from ordered rows and the items and users files."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from longplay.arrays import Events, get_positions_in_group
from longplay.logs import diagnostics
from longplay.logs.events.builder import EventBuilder
from longplay.logs.events.ordering import RowKeys, get_previous_row_keys, mark_boundaries
from longplay.logs.events.outliers import describe_outliers, find_reward_limit
from longplay.logs.events.source_rows import SourceRows, extract_merge_columns, extract_source_columns
from longplay.logs.features.encoders import fit_feature_encoders, fit_position_encoder, stack_code_columns
from longplay.logs.features.side_tables import SideTable, apply_publication_times
from longplay.logs.ids import CategoricalColumn, Vocabulary, cast_to_text, is_scalar_column
from longplay.logs.log import IngestionStats, Log, ParserState
from longplay.logs.parsing.timestamps import TimestampFormat
from longplay.settings import Settings

# If more events are on items that were published during the log, the catalogue turns over. The publication time is
# then not a feature, because what is learned about a date would not apply to later items.
MAX_NEW_ITEM_EVENT_FRACTION = 0.5


class EntitySource(NamedTuple):
    """The ids and the side table of either the users or the items."""

    ids: Vocabulary  # the union of the ids in the event log and in the side table
    logged_ids: pl.Series  # the ids in the event log
    side_table: SideTable
    histories: np.ndarray | None = None  # of users: `Log.user_histories`
    log_columns: tuple[str, ...] = ()  # of users: the event log's columns that describe them

    @classmethod
    def from_sources(cls, logged_ids: Vocabulary, side_table: SideTable) -> EntitySource:
        """Combines the event log's `logged_ids` with the ids in `side_table`."""
        all_ids = Vocabulary.from_columns(logged_ids.names, side_table.ids)
        return cls(all_ids, logged_ids.names, side_table)


def assemble_log(
    builder: EventBuilder,
    context_columns: tuple[str, ...],
    timestamp_format: TimestampFormat,
    settings: Settings,
    users: EntitySource,
    items: EntitySource,
    tags_column: str | None,
) -> Log:
    """Encodes the events and the side tables, and returns them as a `Log` with its diagnostic notes.

    Args:
        builder: The rows, already filtered and merged.
        context_columns: The columns of `builder.table` to encode as context features.
        timestamp_format: The format of the event log's timestamps.
        settings: The settings to store in the log.
        users: The user ids and the users file.
        items: The item ids and the items file.
        tags_column: The items file's column of tags, if any.
    """
    events, parser_state = _build_events(builder, context_columns, timestamp_format, settings)
    reward_limit = find_reward_limit(events.reward, builder.reward_rule.get_min_clip_limit(settings))
    outlier_notes = describe_outliers(builder.dropped_counts, events, reward_limit)
    if outlier_notes:
        events = events._replace(reward=events.reward.clip(-reward_limit, reward_limit))

    # A side table may format dates as the event log does, but its numeric timestamps have their own unit.
    date_format = TimestampFormat.from_pattern(settings.time_format, timestamp_format.date_order)
    tags = items.side_table.read_tags(items.ids, tags_column)
    availability_windows, availability_columns = items.side_table.read_availability(items.ids, date_format)
    publication_notes = []
    if "time" in builder.roles:
        publication_times, publication_column = items.side_table.read_publication_times(items.ids, date_format)
        if publication_column:
            apply_publication_times(availability_windows, publication_times, events)
            if np.mean(publication_times[events.item] >= events.time.min()) > MAX_NEW_ITEM_EVENT_FRACTION:
                availability_columns.append(publication_column)
        else:
            publication_notes = list(diagnostics.describe_unread_publication_column(items.side_table))
    item_columns = items.side_table.list_feature_columns(tags_column, *availability_columns)
    item_features = items.side_table.encode_features(items.ids, item_columns, date_format, with_text=True)
    user_columns = users.side_table.list_feature_columns()
    user_features = users.side_table.encode_features(users.ids, user_columns, date_format, with_text=False)
    parser_state = replace(
        parser_state, item_encoders=tuple(item_features.encoders), user_encoders=tuple(user_features.encoders)
    )

    impressions = builder.get_impressions(events.is_visit_start, settings)
    ingestion_stats = IngestionStats(
        row_count=builder.table.row_count + sum(builder.table.dropped_counts.values()),
        user_count=len(users.logged_ids),
        item_count=len(items.logged_ids),
        dropped_counts=builder.dropped_counts,
        item_feature_names=tuple(item_features.used_columns),
        user_feature_names=tuple(user_features.used_columns),
        notes=(
            *diagnostics.describe_columns(builder, parser_state, context_columns, users.log_columns),
            *diagnostics.describe_user_histories(users.histories),
            *diagnostics.describe_event_anomalies(builder, events, parser_state, impressions),
            *outlier_notes,
            *publication_notes,
            *diagnostics.describe_side_table("item", items.logged_ids, items.side_table, item_features),
            *diagnostics.describe_side_table("user", users.logged_ids, users.side_table, user_features),
        ),
    )
    context_fields = [encoder.field for encoder in parser_state.context_encoders]
    default_context = [np.bincount(codes).argmax() for codes in events.context.T[: len(context_fields)]]
    if parser_state.position_encoder:
        context_fields.append(parser_state.position_encoder.field)
        default_context.append(1)  # the code of the top position
    role_columns = {**parser_state.roles, **parser_state.reward_rule.get_role_columns()}
    if context_columns:
        role_columns["context"] = context_columns
    if tags_column:
        role_columns["tags"] = tags_column
    return Log(
        settings=settings,
        columns=role_columns,
        events=events,
        end_time=float(events.time.max()),
        users=users.ids,
        items=items.ids,
        tags=tags.vocabulary,
        item_tags=tags.item_tags,
        item_codes=item_features.codes,
        item_fields=tuple(encoder.field for encoder in item_features.encoders),
        user_codes=user_features.codes,
        user_histories=users.histories,
        user_fields=tuple(encoder.field for encoder in user_features.encoders),
        context_fields=tuple(context_fields),
        default_context=np.array(default_context, np.int32),
        availability_windows=availability_windows,
        parser_state=parser_state,
        ingestion_stats=ingestion_stats,
        impressions=impressions,
        item_text=item_features.item_text,
        item_titles=items.side_table.read_titles(items.ids),
        source_rows=extract_source_columns(builder, users.ids) | _extract_merged_rows(builder, events),
    )


def _extract_merged_rows(builder: EventBuilder, events: Events) -> SourceRows:
    """Returns the columns that restore the unmerged rows of `builder` from `events`."""
    row_indices, row_keys, item, row_rewards = builder.unmerged_rows
    if len(row_indices) == events.row_count:
        unclipped_events = events._replace(reward=row_rewards.reward)
        return extract_merge_columns(unclipped_events, np.ones(events.row_count, bool), events)
    is_event_by_table_row = np.zeros(builder.table.row_count, bool)
    is_event_by_table_row[builder.row_indices] = True
    is_event = is_event_by_table_row[row_indices]
    # A merged row gets the context of the preceding event.
    event_indices = np.maximum(np.cumsum(is_event) - 1, 0)
    unmerged_events = events.take(event_indices)._replace(
        user=row_keys.user, item=item, reward=row_rewards.reward, time=row_keys.time
    )
    return extract_merge_columns(unmerged_events, is_event, events)


def _build_events(
    builder: EventBuilder, context_columns: tuple[str, ...], timestamp_format: TimestampFormat, settings: Settings
) -> tuple[Events, ParserState]:
    """Marks the visit and page boundaries of the rows in `builder`, and encodes their context."""
    row_keys = builder.row_keys
    is_visit_start, is_same_page = mark_boundaries(get_previous_row_keys(row_keys), row_keys, settings)
    context_table = builder.table
    if context_columns:
        context_table = replace(
            context_table,
            frame=context_table.frame.select(context_columns)[builder.row_indices],
            row_numbers=context_table.row_numbers[builder.row_indices],
        )
    date_format = TimestampFormat.from_pattern(settings.time_format, timestamp_format.date_order)
    context_encoders = fit_feature_encoders(context_table, context_columns, date_format, min_category_count=1)
    code_columns = [encoder.encode(context_table, encoder.name) for encoder in context_encoders]
    context_values = {}
    for name in context_columns:
        column = context_table.frame[name]
        if is_scalar_column(column):
            context_values[name] = CategoricalColumn.from_series(cast_to_text(column))
    position_encoder = None
    if settings.surface == "page":
        positions = _get_page_positions(row_keys, is_same_page, settings)
        position_encoder = fit_position_encoder(positions)
        code_columns.append(position_encoder.encode_numbers(positions))
    if row_keys.position is not None:
        context_values["position"] = CategoricalColumn.from_series(pl.Series(row_keys.position))
    events = Events(
        user=row_keys.user,
        item=builder.item,
        reward=builder.row_rewards.reward,
        time=row_keys.time,
        is_visit_start=is_visit_start,
        is_same_page=is_same_page,
        context=stack_code_columns(code_columns, len(builder.row_indices)),
    )
    parser_state = ParserState(
        roles=dict(builder.roles),
        reward_rule=builder.reward_rule,
        timestamp_format=timestamp_format,
        context_encoders=tuple(context_encoders),
        position_encoder=position_encoder,
        first_event_labels=_read_labels_by_user(builder, events.get_first_event_mask()),
        last_event_labels=_read_labels_by_user(builder, events.get_last_event_mask()),
        context_values=context_values,
    )
    return events, parser_state


def _get_page_positions(row_keys: RowKeys, is_same_page: np.ndarray, settings: Settings) -> np.ndarray:
    """Returns each row's logged position. The fallback is its offset in its page, or 0 if pages are shuffled."""
    if row_keys.position is not None:
        return row_keys.position
    if settings.list_order == "shuffled":
        return np.zeros(len(is_same_page))
    return get_positions_in_group(~is_same_page).astype(float)


def _read_labels_by_user(builder: EventBuilder, event_mask: np.ndarray) -> dict[str, CategoricalColumn]:
    """Returns the visit and request labels, by user index, of the one event per user that `event_mask` marks."""
    user = builder.row_keys.user
    labels_by_role = {}
    for role in ("visit", "request"):
        if role not in builder.roles:
            continue
        column = builder.table.frame[builder.roles[role]]
        labels = CategoricalColumn.from_series(column[builder.row_indices[event_mask]])
        indices_by_user = np.zeros(user[-1] + 1, np.int32)
        indices_by_user[user[event_mask]] = labels.indices
        labels_by_role[role] = CategoricalColumn(labels.vocabulary, indices_by_user)
    return labels_by_role
