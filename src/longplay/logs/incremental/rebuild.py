"""Rebuilds a log's events from its source rows and a new file's rows, with the result of one read of all the rows."""

from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from longplay.arrays import Events, Impressions, get_positions_in_group
from longplay.logs.events.attribution import MergeResult, detect_response_rows, merge_rows
from longplay.logs.events.builder import REASON_TRAINED_ON, EventBuilder, build_impressions, get_visit_gap_seconds
from longplay.logs.events.ordering import RowKeys, argsort_unique_rows, get_previous_row_keys, mark_boundaries
from longplay.logs.events.outliers import REASON_OUTLYING_TIME, describe_outliers, find_reward_limit, find_time_limit
from longplay.logs.events.source_rows import extract_source_columns, find_quantity_column
from longplay.logs.ids import CategoricalColumn, Vocabulary, build_index_map
from longplay.logs.incremental.append import reindex_users, replace_events
from longplay.logs.incremental.row_matching import match_duplicate_rows, replace_duplicate_rows, resolve_logins
from longplay.logs.incremental.row_table import (
    NO_EVENT_INDEX,
    RowTable,
    concatenate_row_tables,
    get_event_type_vocabulary,
    restore_row_table,
)
from longplay.logs.log import Log
from longplay.logs.parsing.rewards import RewardRule, RowRewards
from longplay.logs.schema.column_names import PROPENSITY_KIND_COLUMN


def rebuild_log(
    log: Log, builder: EventBuilder, context_codes: Int[np.ndarray, "table_rows fields"], user_ids: pl.Series
) -> tuple[Log, Bool[np.ndarray, " events"]]:
    """Merges the rows of `builder` into `log`.

    Args:
        log: The existing log. Its vocabulary must already include the items of the new rows.
        builder: The new rows, not yet merged.
        context_codes: The context codes of every row of `builder.table`.
        user_ids: The ids of the log's users followed by the new users, in the index order that `builder` uses.

    Returns:
        The rebuilt log, and a mask of its events that are new or whose reward changed.
    """
    type_names = _combine_event_types(log, builder)
    old_rows = restore_row_table(log, type_names)
    dropped_counts = Counter(builder.dropped_counts)
    if log.source_rows is None and log.has_timestamps and log.settings.outliers != "keep":
        # A log in an older format may still contain outlying times.
        is_outlier = old_rows.time > find_time_limit(log.events.time, log.events.user)
        outlier_count = int(np.sum(is_outlier & (old_rows.event_index >= 0)))
        dropped_counts += Counter({REASON_OUTLYING_TIME: outlier_count})
        old_rows = old_rows.take(~is_outlier)
    new_rows = _build_new_rows(log, builder, context_codes, Vocabulary(user_ids), type_names)
    rows = _concatenate_rows(log, old_rows, new_rows)
    del new_rows  # reduces peak memory
    reindexed_log, rows = _apply_logins(log, rows, user_ids)

    duplicate_pairs = match_duplicate_rows(
        rows.take(slice(old_rows.row_count)),
        rows.take(slice(old_rows.row_count, None)),
        _mark_appended(log, old_rows.event_index),
        has_timestamps=log.has_timestamps,
        is_server_export=PROPENSITY_KIND_COLUMN in builder.table.column_names,
    )
    if duplicate_pairs.height:
        dropped_counts[REASON_TRAINED_ON] = duplicate_pairs["new"].n_unique()
    rows = replace_duplicate_rows(rows, old_rows.row_count, duplicate_pairs)
    # Comparing the row index makes every row distinct, so this only sorts.
    rows = rows.take(
        argsort_unique_rows(_get_row_keys(rows), [np.arange(rows.row_count)], has_timestamps=log.has_timestamps)
    )

    rule, merge_result = _merge_feedback(log, builder, rows, type_names)
    event_rows = rows._replace(reward=merge_result.reward)
    if not merge_result.is_event.all():
        event_rows = event_rows.take(merge_result.is_event)
    reward_limit = find_reward_limit(event_rows.reward, rule.get_min_clip_limit(log.settings))
    outlier_notes = describe_outliers(dropped_counts, event_rows.to_events(), reward_limit)
    event_rows = event_rows._replace(reward=event_rows.reward.clip(-reward_limit, reward_limit))
    events = _build_events(log, event_rows)

    impressions = _rebuild_impressions(log, builder, event_rows, events.is_visit_start)
    rebuilt_log = replace_events(reindexed_log, events, impressions)
    notes = tuple(dict.fromkeys([*log.ingestion_stats.notes, *outlier_notes]))
    source_rows = None
    if not _is_merged_per_file(log):
        source_rows = rows.to_source_rows(type_names, merge_result.is_event, events)
    old_indices = event_rows.event_index
    rebuilt_log = replace(
        rebuilt_log,
        ingestion_stats=replace(rebuilt_log.ingestion_stats, dropped_counts=dict(dropped_counts), notes=notes),
        parser_state=replace(rebuilt_log.parser_state, reward_rule=rule),
        source_rows=source_rows,
        is_appended=_mark_appended(log, old_indices),
    )
    is_changed = (old_indices < 0) | (events.reward != log.events.reward[old_indices])
    return rebuilt_log, is_changed


def _get_row_keys(rows: RowTable) -> RowKeys:
    return RowKeys(rows.user, rows.time, rows.visit, rows.request, rows.position)


def _combine_event_types(log: Log, builder: EventBuilder) -> Vocabulary:
    name_columns = [get_event_type_vocabulary(log).names]
    if builder.row_rewards.event_types:
        name_columns.append(builder.row_rewards.event_types.vocabulary.names)
    return Vocabulary.from_columns(*name_columns)


def _is_merged_per_file(log: Log) -> bool:
    """Returns whether new rows must be merged before matching, because `log` has no timestamps or source rows."""
    return not log.has_timestamps and log.source_rows is None


def _build_new_rows(
    log: Log, builder: EventBuilder, context_codes: np.ndarray, users: Vocabulary, type_names: Vocabulary
) -> RowTable:
    row_indices, row_keys, item, row_rewards = builder.unmerged_rows
    item_index_map = build_index_map(log.items.encode(builder.item_column.vocabulary.names))
    rows = RowTable(
        user=row_keys.user,
        item=item_index_map[item],
        time=row_keys.time,
        reward=row_rewards.reward,
        context=context_codes[row_indices],
        propensity=builder.read_propensities()[row_indices],
        event_index=np.full(len(row_indices), NO_EVENT_INDEX),
    )
    rows = rows.add_source_columns(extract_source_columns(builder, users), type_names)
    if _is_merged_per_file(log):
        builder.merge_feedback(log.settings)
        rows = rows.take(np.isin(row_indices, builder.row_indices))
        rows = rows._replace(reward=builder.row_rewards.reward)
    return rows


def _concatenate_rows(log: Log, old_rows: RowTable, new_rows: RowTable) -> RowTable:
    """Concatenates the tables. On a page surface, if only one has request labels, the other uses its timestamps."""
    if log.settings.surface == "page" and log.has_timestamps:
        if old_rows.request is None and new_rows.request is not None:
            old_rows = old_rows._replace(request=old_rows.time.view(np.uint64))
        elif new_rows.request is None and old_rows.request is not None:
            new_rows = new_rows._replace(request=new_rows.time.view(np.uint64))
    return concatenate_row_tables(old_rows, new_rows)


def _apply_logins(log: Log, rows: RowTable, user_ids: pl.Series) -> tuple[Log, RowTable]:
    """Reassigns anonymous `rows` to users who logged in, and removes the anonymous users that have no rows left."""
    user = resolve_logins(rows)
    is_reassigned = user != rows.user
    is_kept = np.ones(len(user_ids) + 1, bool)
    is_kept[rows.user[is_reassigned]] = False
    is_kept[user] = True
    log, index_map = reindex_users(log, user_ids, is_kept[1:])
    rows = rows._replace(user=index_map[user])
    if rows.is_anonymous is not None:
        rows = rows._replace(is_anonymous=rows.is_anonymous & ~is_reassigned)
    return log, rows


def _mark_appended(log: Log, event_index: np.ndarray) -> Bool[np.ndarray, " n"]:
    return (event_index < 0) | log.get_appended_mask()[event_index]


def _build_row_rewards(rule: RewardRule, rows: RowTable, type_names: Vocabulary) -> RowRewards:
    event_types = None if rows.event_type is None else CategoricalColumn(type_names, rows.event_type)
    row_rewards = RowRewards(rows.reward.copy(), [], event_types, None)
    if rule.is_view_impression:
        row_rewards.reward[row_rewards.mark_event_kinds("view")] = 0
    quantities = rows.quantity if rule.quantity_column else None
    return row_rewards._replace(quantity=rule.get_signed_quantities(row_rewards, quantities))


def _update_reward_rule(log: Log, builder: EventBuilder, rows: RowTable, type_names: Vocabulary) -> RewardRule:
    """Updates the rule of `log`, whose rows may have had no returns, no impressions or too few responses to detect."""
    rule = log.parser_state.reward_rule
    if not rule.quantity_column and rows.quantity is not None:
        new_quantities = rows.quantity[rows.event_index < 0]
        if (new_quantities < 0).any():
            rule = replace(rule, quantity_column=find_quantity_column(builder))
    row_rewards = _build_row_rewards(rule, rows, type_names)
    if rule.logged_types is not None:
        rule = rule.record_logged_types(row_rewards.event_types)
    if not rule.has_response_rows and row_rewards.mark_event_kinds("impression").any():
        return replace(rule, has_response_rows=True, is_implicit=False)
    if PROPENSITY_KIND_COLUMN in builder.table.column_names or log.source_rows is None:
        return rule
    gap_seconds = get_visit_gap_seconds(log.settings, has_timestamps=log.has_timestamps)
    return detect_response_rows(rule, _get_row_keys(rows), rows.item, row_rewards, gap_seconds)


def _merge_feedback(
    log: Log, builder: EventBuilder, rows: RowTable, type_names: Vocabulary
) -> tuple[RewardRule, MergeResult]:
    """Returns the updated reward rule, and the result of merging the responses and returns in `rows` under it."""
    if _is_merged_per_file(log):
        is_return = np.zeros(rows.row_count, bool)
        is_response = np.zeros(rows.row_count, bool)
        return log.parser_state.reward_rule, MergeResult(rows.reward, is_return, is_response)
    rule = _update_reward_rule(log, builder, rows, type_names)
    row_rewards = _build_row_rewards(rule, rows, type_names)
    gap_seconds = get_visit_gap_seconds(log.settings, has_timestamps=log.has_timestamps)
    return rule, merge_rows(rule, _get_row_keys(rows), rows.item, row_rewards, gap_seconds)


def _build_events(log: Log, rows: RowTable) -> Events:
    """Returns `rows` as events with boundaries. Two events that were adjacent in `log` keep their boundary."""
    parser_state = log.parser_state
    row_keys = _get_row_keys(rows)
    is_visit_start, is_same_page = mark_boundaries(get_previous_row_keys(row_keys), row_keys, log.settings)
    old_indices = rows.event_index
    is_consecutive = (np.diff(old_indices, prepend=NO_EVENT_INDEX) == 1) & (old_indices > 0)
    was_adjacent = is_consecutive & ~log.events.get_first_event_mask()[old_indices]
    is_visit_start[was_adjacent] = log.events.is_visit_start[old_indices[was_adjacent]]
    is_same_page[was_adjacent] = log.events.is_same_page[old_indices[was_adjacent]]
    if not log.has_timestamps and "visit" in parser_state.roles and rows.visit is not None:
        # Without a timestamp or a label, the last visit would otherwise never end.
        follows_unlabelled_old_row = np.r_[False, (old_indices[:-1] >= 0) & (rows.visit[:-1] == 0)]
        is_visit_start |= ~was_adjacent & (old_indices < 0) & follows_unlabelled_old_row
    events = rows.to_events()._replace(is_visit_start=is_visit_start, is_same_page=is_same_page & ~is_visit_start)
    if parser_state.position_encoder and "position" not in parser_state.roles:
        max_position_code = parser_state.position_encoder.field.cardinality - 1
        events.context[:, -1] = np.minimum(get_positions_in_group(~events.is_same_page) + 1, max_position_code)
    return events


def _rebuild_impressions(
    log: Log, builder: EventBuilder, rows: RowTable, is_visit_start: np.ndarray
) -> Impressions | None:
    """Returns the impressions of `rows`, or None unless `log` and `builder` have the same kind of propensities."""
    old_impressions = log.impressions
    if not old_impressions or not builder.has_impressions(log.settings):
        return None
    if old_impressions.is_marginal != builder.has_marginal_propensities(log.settings):
        return None
    row_keys = _get_row_keys(rows)
    is_old = rows.event_index >= 0
    if row_keys.request is not None:  # a log without source rows has request indices instead of labels
        fallback_labels = old_impressions.request_index[rows.event_index].astype(np.uint64) + np.uint64(1)
        lacks_label = is_old & (row_keys.request == 0)
        row_keys = row_keys._replace(request=np.where(lacks_label, fallback_labels, row_keys.request))
    impressions = build_impressions(
        row_keys,
        is_visit_start,
        rows.propensity,
        is_page=log.settings.surface == "page",
        is_marginal=old_impressions.is_marginal,
    )
    if "position" in log.parser_state.roles and rows.position is not None:
        lacks_position = is_old & np.isnan(rows.position)
        impressions.position[lacks_position] = old_impressions.position[rows.event_index[lacks_position]]
    return impressions
