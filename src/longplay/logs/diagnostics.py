"""Builds the notes of `Log.summary`: assumptions made in reading, and suspicious data. No note contains a user id."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from longplay.arrays import SECONDS_PER_DAY, Events, Impressions
from longplay.logs.capabilities import MAX_CONTINUOUS_SKIP_FRACTION, infer_log_feedback_type
from longplay.logs.events.builder import REASON_BOT, REASON_MERGED_RESPONSE, EventBuilder
from longplay.logs.events.outliers import MIN_CALENDAR_SECONDS, sample_times
from longplay.logs.features.encoders import BinEncoder, FeatureEncoder
from longplay.logs.features.side_tables import SideFeatures, SideTable
from longplay.logs.io.table import SourceTable, format_name_list
from longplay.logs.log import Log, ParserState
from longplay.logs.parsing.numbers import parse_numbers
from longplay.logs.parsing.rewards import MAX_WATCH_RATIO, RewardRule
from longplay.logs.parsing.timestamps import TimestampFormat
from longplay.logs.schema.column_names import (
    PROPENSITY_KIND_COLUMN,
    STANDARD_COLUMN_NAMES,
    get_name_keys,
    get_standard_names,
    has_name_pattern,
    is_known_event_type,
    normalize_name,
)
from longplay.logs.schema.presets import find_column_preset

_MAX_LISTED_EVENT_TYPES = 20


def describe_columns(
    builder: EventBuilder, parser_state: ParserState, context_columns: Sequence[str], user_columns: Sequence[str]
) -> Iterator[str]:
    """Yields notes on how `parser_state`, `context_columns` and `user_columns` use the columns of `builder.table`."""
    table = builder.table
    roles = parser_state.roles
    yield from table.notes
    preset = find_column_preset(table.column_names)
    if preset:
        yield f"The columns are those of {preset.publisher}, so its preset applies."
    if "user" not in roles:
        fallback = "each visit stands for a user" if "visit" in roles else "all rows count as one anonymous user's"
        yield f"There is no user column, so {fallback}. Name one with --column user=NAME."
    if "time" not in roles:
        yield "There is no time column, so row order is time order. Name one with --column time=NAME."
    yield from _describe_event_types(builder)
    yield from _describe_reward_rule(builder.reward_rule)
    if PROPENSITY_KIND_COLUMN not in table.column_names:
        used_columns = {*roles.values(), *parser_state.reward_rule.column_names, *context_columns, *user_columns}
        yield from _describe_unused_columns(table, used_columns)
    encoders = parser_state.context_encoders
    encoded_columns = [encoder.name for encoder in encoders]
    yield from _describe_features("context", table, context_columns, encoders, encoded_columns)


def describe_user_histories(histories: np.ndarray | None) -> Iterator[str]:
    """Yields a note on `Log.user_histories`, if the log has any `histories`."""
    if histories is not None:
        yield (
            f"{np.count_nonzero(histories[:, 0]):,} users have a history from before the log, with "
            f"{np.count_nonzero(histories):,} clicks on known items. It is a feature of the ranking stage."
        )


def describe_unread_publication_column(items: SideTable) -> Iterator[str]:
    """Yields a note if `items`, which gave no publication times, has a column that is named like them."""
    column = items.find_publication_column()
    if column:
        yield (
            f"The item column {column!r} does not say when items become available, because not all of its values are "
            "unambiguous dates. If it should, write them like 2026-01-31."
        )


def describe_inferred_columns(roles: Mapping[str, Any], explicit_columns: Sequence[str]) -> Iterator[str]:
    """Yields a note for each column in `roles` whose role was inferred from its values.

    Args:
        roles: The column of each role.
        explicit_columns: The columns that the caller or a preset named. These and standard names get no note.
    """
    recognized_keys = (STANDARD_COLUMN_NAMES - get_standard_names("title")) | get_standard_names("item")
    recognized_keys |= {normalize_name(column) for column in explicit_columns}
    for role in ("user", "item", "time", "reward", "event"):
        column = roles.get(role)
        if isinstance(column, str) and not get_name_keys(column) & recognized_keys:
            yield f"{column!r} is taken for the {role}. If it is not, use --column {role}=NAME."


def describe_ignored_types(event_types: pl.Series) -> str:
    """Returns the note on rows that were dropped for their type. `event_types` has the type of each such row."""
    type_names = format_name_list(event_types.unique().sort())
    return (
        f"Event types that are no responses, or look misspelt, are left out: {type_names}. "
        "Correct them, or weigh each type with --reward TYPE=WEIGHT."
    )


def describe_like_threshold(log: Log) -> Iterator[str]:
    """Yields a note if the lower rewards of `log` are treated as skips."""
    if not log.parser_state.reward_rule.column_weights:
        return
    if np.mean(log.events.reward <= 0) >= MAX_CONTINUOUS_SKIP_FRACTION:
        return
    _, threshold, _ = infer_log_feedback_type(log)
    if threshold:
        yield f"Rewards of {threshold:g} or less count as skips. If users chose every row, use --set rows=chosen."


def _describe_unused_columns(table: SourceTable, used_columns: set[str]) -> Iterator[str]:
    history_columns = []
    outcome_columns = []
    other_columns = []
    for column in table.column_names:
        if column in used_columns:
            continue
        if has_name_pattern(column, "history"):
            history_columns.append(column)
        elif has_name_pattern(column, "outcome"):
            outcome_columns.append(column)
        else:
            other_columns.append(column)
    if outcome_columns:
        names = format_name_list(outcome_columns)
        yield f"Unused columns look like outcomes: {names}. Count one with --reward NAME=WEIGHT."
    if history_columns:
        names = format_name_list(history_columns)
        yield f"Lists of earlier items are not read: {names}. To learn from them, give each item a row."
    if other_columns:
        names = format_name_list(other_columns, 8)
        yield f"These columns are not read: {names}. Give one a role with --column ROLE=NAME."


def _describe_event_types(builder: EventBuilder) -> Iterator[str]:
    rule = builder.reward_rule
    event_types = builder.row_rewards.event_types
    if not event_types:
        if not rule.column_weights:
            positives = "an item that was taken from its list" if "shown" in builder.roles else "every row"
            yield f"There is no reward or event column, so {positives} is a positive."
        return
    type_names = event_types.vocabulary.names
    weights = [f"{name[:60]}={rule.get_type_weight(name):g}" for name in type_names.head(_MAX_LISTED_EVENT_TYPES)]
    if len(type_names) > _MAX_LISTED_EVENT_TYPES:
        weights.append("...")
    yield f"Event types are worth {', '.join(weights)}. Change with --reward TYPE=WEIGHT."
    unknown_types = [name for name in type_names if not is_known_event_type(name)]
    if unknown_types and rule.type_weights is None:
        yield f"Event types of unknown meaning count as positives: {format_name_list(unknown_types)}."


def _describe_reward_rule(rule: RewardRule) -> Iterator[str]:
    if rule.rating_column:
        if rule.min_liked_rating == round(rule.min_liked_rating, 6):
            rating_range = f"under {rule.min_liked_rating:g}"
        else:
            rating_range = f"of {rule.min_liked_rating:g} or less"
        yield (
            f"A rating {rating_range} is no positive, and its item is not recommended again. "
            "Change with --set liked_from=N."
        )
        if rule.unrated_value is not None:
            yield f"A rating of {rule.unrated_value:g} stands for an item that was chosen and not rated: a positive."
    elif rule.offset:
        yield f"An event is a positive unless {format_name_list(rule.column_weights)} says that it was skipped."
    elif rule.missing_value == 0 and len(rule.column_weights) == 1 and not rule.event_column:
        yield f"{format_name_list(rule.column_weights)} is never 0, so an empty cell counts as 0."
    if rule.is_watch_ratio:
        yield f"The reward is the share of an item that was watched, up to {MAX_WATCH_RATIO:g} times its length."


def describe_event_anomalies(
    builder: EventBuilder, events: Events, parser_state: ParserState, impressions: Impressions | None
) -> Iterator[str]:
    """Yields notes on the rows that `builder` dropped, and on suspicious values in `events` and `impressions`."""
    roles = parser_state.roles
    for reason, row_index in builder.first_dropped_rows.items():
        if reason.startswith("no "):
            location = builder.table.format_location(row_index).rpartition("/")[2]
            yield f"The first row with {reason} is at {location}."
    if "no user" in builder.dropped_counts:
        yield "To keep rows with no user, name a column that tells visitors apart: --column device=NAME or visit=NAME."
    if events.row_count >= 10 and not np.ptp(events.item):
        yield f"Every event has the same item in {roles['item']!r}. Name another with --column item=NAME."
    if builder.reward_rule.has_response_rows:
        positive_count = np.count_nonzero(events.reward > 0)
        merged_count = builder.dropped_counts.get(REASON_MERGED_RESPONSE, 0)
        if positive_count > 2 * merged_count + 10:
            yield "Most responses follow no impression of their item, so each counts as an event of its own."
    if REASON_BOT in builder.dropped_counts:
        yield "Bots are flagged, or do far more or go far faster than others. Keep them with --set bots=keep."
    if "propensity" in roles and impressions:
        missing_count = np.isnan(impressions.propensity).sum()
        if missing_count:
            yield (
                f"{missing_count:,} events have no propensity above 0 and up to 1, "
                "so they count as no recommender's choice."
            )
    if "time" in roles:
        yield from _describe_timestamps(events.time, parser_state.timestamp_format)


def _describe_timestamps(times: np.ndarray, timestamp_format: TimestampFormat) -> Iterator[str]:
    if timestamp_format.unit and times.max() < MIN_CALENDAR_SECONDS:
        yield "The times are small numbers, read as seconds. If they are not, use --set time_format=PATTERN."
    elif not (sample_times(times) % SECONDS_PER_DAY).any():
        yield "The times are whole days, so the order within a day is the order of the rows."
    early_count = np.count_nonzero(times < MIN_CALENDAR_SECONDS)
    if 0 < early_count < len(times) / 2:
        yield (
            f"{early_count:,} events are dated before 1974, unlike the rest. Remove them if their times are not known."
        )


def describe_side_table(
    role: str, logged_ids: pl.Series, side_table: SideTable, features: SideFeatures
) -> Iterator[str]:
    """Yields notes on the ids and features of an items or users file.

    Args:
        role: "item" or "user".
        logged_ids: The distinct ids of `role` in the event log.
        side_table: The items or users file.
        features: The features that were encoded from `side_table`.
    """
    yield from side_table.table.notes
    yield from _describe_ids(role, logged_ids, side_table)
    if side_table.aggregate_columns:
        names = format_name_list(side_table.aggregate_columns)
        yield (
            f"These {role} columns are no features, as they sum up responses, later ones too: {names}. "
            "If one was known before the log began, use --column feature=NAME."
        )
    yield from _describe_features(
        role, side_table.table, features.candidate_columns, features.encoders, features.used_columns
    )


def _describe_ids(role: str, ids: pl.Series, side_table: SideTable) -> Iterator[str]:
    decimal_ids = ids.filter(ids.str.contains(".", literal=True))
    rounded_count = decimal_ids.str.contains(r"^\d\.\d+[Ee]\+\d+$").sum()
    if rounded_count:
        yield (
            f"{rounded_count:,} {role} ids look like numbers that a spreadsheet has rounded. "
            "Export that column as text."
        )
    sample_ids = ids.head(1000)
    long_ids = sample_ids.filter(sample_ids.str.contains(r"^\d{18,}$"))
    if len(long_ids) and all(int(float(long_id)) == int(long_id) for long_id in long_ids):
        yield f"The long {role} ids may have lost digits, as a spreadsheet's numbers do. Export that column as text."
    integer_forms = decimal_ids.filter(decimal_ids.str.ends_with(".0")).str.strip_suffix(".0")
    if len(integer_forms):
        variant_count = ids.is_in(integer_forms.implode()).sum()
        if variant_count:
            yield (
                f"{variant_count:,} {role} ids are written like 7 and like 7.0, and count as two. "
                "If not, spell them alike."
            )
    if len(side_table.ids):
        matched_count = int(ids.is_in(side_table.ids.implode()).sum())
        if matched_count < len(ids) / 2:
            yield (
                f"The {role}s file matches only {matched_count:,} of the log's {len(ids):,} {role}s. "
                "Check that both spell ids alike: 7 and 007 are two ids."
            )


def _describe_features(
    role: str,
    table: SourceTable,
    candidate_columns: Sequence[str],
    encoders: Sequence[FeatureEncoder],
    used_columns: Sequence[str],
) -> Iterator[str]:
    unused_columns = [name for name in candidate_columns if name not in used_columns]
    if unused_columns:
        yield f"These {role} columns are left out as constant, unique or nested: {format_name_list(unused_columns)}."
    encoder_by_column = {encoder.name: encoder for encoder in encoders}
    for name in candidate_columns:
        column = table.frame[name]
        if column.dtype != pl.String or isinstance(encoder_by_column.get(name), BinEncoder):
            continue
        numbers, is_non_numeric = parse_numbers(column)
        has_thousands_separator = column.str.contains(r"^\d+,\d{3}$").fill_null(False).to_numpy()
        text_count = (is_non_numeric & ~has_thousands_separator).sum()
        number_count = np.isfinite(numbers).sum() + has_thousands_separator.sum()
        if is_non_numeric.any() and text_count < number_count:
            yield (
                f"The {role} column {name!r} is taken for text, as {table.row_unit} "
                f"{table.row_numbers[is_non_numeric.argmax()]} holds no plain number. Write numbers like 1234.5."
            )
