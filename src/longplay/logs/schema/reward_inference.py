"""Infers a log's reward rule: from the caller's choices, then from the names and values of its columns."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from longplay.errors import InputError
from longplay.logs.features.side_tables import SideTable
from longplay.logs.io.table import SourceTable, format_name_list
from longplay.logs.parsing.numbers import parse_numbers
from longplay.logs.parsing.rewards import MAX_REWARD_WEIGHT, RewardRule
from longplay.logs.schema.column_names import get_event_kind, has_name_pattern, normalize_name
from longplay.logs.schema.rating_inference import add_rating_threshold, find_user_rating_column
from longplay.logs.schema.reward_columns import RewardColumnFinder, list_event_types
from longplay.logs.schema.roles import find_standard_column
from longplay.logs.schema.watch_time_inference import infer_watch_ratio_rule, infer_watch_time_rule
from longplay.settings import Settings


def infer_reward_rule(
    table: SourceTable,
    explicit_roles: Mapping[str, str],
    weights: Mapping[str, Any] | None,
    roles: Mapping[str, str],
    context_columns: Sequence[str],
    items: SideTable,
    settings: Settings,
) -> RewardRule:
    """Infers how to compute the rewards of a log.

    Args:
        table: The log, with one row for each event.
        explicit_roles: The column that the caller or a preset gave each role, or "" if the role is disabled.
        weights: The caller's weight for each column or event type, if any.
        roles: The column of each structural role.
        context_columns: The context columns, which are not used as rewards.
        items: The items file, which may contain durations.
        settings: Its `liked_from` and `rows` control the threshold for ratings.
    """
    used_columns = [*roles.values(), *context_columns, *explicit_roles.values()]
    finder = RewardColumnFinder(table, explicit_roles, roles["item"], used_columns)
    if weights:
        rule = _build_weighted_rule(finder, weights)
    else:
        rule = _infer_base_rule(finder, items)
        has_reward_signal = (
            rule.column_weights
            or "reward" in explicit_roles
            or "shown" in roles
            or len(list_event_types(table, rule.event_column)) > 1
        )
        if not has_reward_signal:
            rule = _infer_outcome_rule(finder) or rule

    rule = add_rating_threshold(rule, finder, settings)
    if rule.column_weights and rule.missing_value is None and _is_missing_value_zero(rule, table):
        rule = replace(rule, missing_value=0.0)
    rule = _add_quantity_column(rule, finder)

    event_column = rule.event_column
    if rule.column_weights and not event_column:
        event_column = find_standard_column(table, "event", used_columns)
    event_types = list_event_types(table, event_column)
    has_response_rows = "impression" in map(get_event_kind, event_types)
    is_implicit = "shown" not in roles and _is_implicit_feedback(rule, table, event_types)
    return replace(rule, has_response_rows=has_response_rows, is_implicit=is_implicit)


def _build_weighted_rule(finder: RewardColumnFinder, weights: Mapping[str, Any]) -> RewardRule:
    """Builds the rule for the caller's `weights`, each of whose keys is a column or an event type."""
    table = finder.table
    # A key that is both a column and an event type refers to the type, if any other key is not a column.
    type_keys: set[str] = set()
    event_column = None
    event_types = []
    if not all(table.find_column(str(name)) for name in weights):
        event_column = finder.find_column("event")
        event_types = list_event_types(table, event_column)
        type_keys = set(map(normalize_name, event_types))

    reward_column = finder.explicit_roles.get("reward")
    column_weights = {reward_column: 1.0} if reward_column else {}
    type_weights = {}
    for name, weight in weights.items():
        column = table.find_column(str(name))
        if column and normalize_name(str(name)) not in type_keys:
            column_weights[column] = _parse_weight(name, weight)
        else:
            type_weights[str(name)] = _parse_weight(name, weight)
    if not type_weights:
        return RewardRule(column_weights, None, None)

    for name in type_weights:
        if normalize_name(name) not in type_keys:
            raise _build_unknown_weight_error(table, name, event_column, event_types)
    normalized_weights = {normalize_name(name): weight for name, weight in type_weights.items()}
    return RewardRule(column_weights, event_column, normalized_weights)


def _parse_weight(name: str, value: Any) -> float:
    with suppress(TypeError, ValueError):
        weight = float(value)
        if abs(weight) <= MAX_REWARD_WEIGHT:
            return weight
    raise InputError(f"The weight of {name!r} must be a finite number, got {value!r}. For example: --reward {name}=1.")


def _build_unknown_weight_error(
    table: SourceTable, name: str, event_column: str | None, event_types: list[str]
) -> InputError:
    if event_column:
        event_hint = f"event types are {format_name_list(event_types)}"
    else:
        event_hint = "event column can be named with --column event=NAME"
    return InputError(
        f"--reward {name} names no column or event type of {table.name}. Its columns are "
        f"{format_name_list(table.column_names)}, and its {event_hint}. Correct the name."
    )


def _infer_base_rule(finder: RewardColumnFinder, items: SideTable) -> RewardRule:
    """Uses the first of: a reward column, several event types, ratings, watch ratios, watch times, or a constant 1."""
    if finder.has_explicit_column("event", "rating", "watched"):
        reward_column = finder.explicit_roles.get("reward")
    else:
        reward_column = finder.find_column("reward")
    if reward_column:
        return RewardRule({reward_column: 1.0}, None, None)

    event_column = finder.find_column("event")
    event_type_rule = RewardRule({}, event_column, None)
    has_explicit_measure = finder.has_explicit_column("rating", "watched")
    if not has_explicit_measure:
        if "reward" in finder.explicit_roles or finder.has_explicit_column("event"):
            return event_type_rule
        if len(list_event_types(finder.table, event_column)) > 1:
            return event_type_rule

    if not finder.has_explicit_column("watched"):
        rating_column = find_user_rating_column(finder)
        if rating_column:
            return RewardRule({rating_column: 1.0}, None, None)
    if not has_explicit_measure and "watched" not in finder.explicit_roles:
        ratio_column = finder.find_column("share")
        if ratio_column:
            return infer_watch_ratio_rule(finder.table, ratio_column)
    watch_time_column = finder.find_column("watched")
    if watch_time_column:
        return infer_watch_time_rule(finder, watch_time_column, items)
    return event_type_rule


def _infer_outcome_rule(finder: RewardColumnFinder) -> RewardRule | None:
    """Uses a column such as `liked`, `weight` or `skipped`, which shows that not every row is a positive."""
    reward_column = finder.infer_column("reward")
    if reward_column:
        return RewardRule({reward_column: 1.0}, None, None)
    skip_column = finder.infer_column("skip")
    if skip_column:
        return RewardRule({skip_column: -1.0}, None, None, missing_value=0.0, offset=1.0)
    return None


def _is_missing_value_zero(rule: RewardRule, table: SourceTable) -> bool:
    """Returns whether an empty cell means 0: in a sum of outcomes, or in a column with only positive values."""
    if len(rule.column_weights) > 1 or rule.event_column:
        return True
    [reward_column] = rule.column_weights
    numbers, _ = parse_numbers(table.frame[reward_column])
    return bool(np.isnan(numbers).mean() > 0.05 and not (numbers <= 0).any())


def _add_quantity_column(rule: RewardRule, finder: RewardColumnFinder) -> RewardRule:
    """Adds the quantity column to `rule` if it has negative values, which are returns."""
    quantity_column = finder.find_column("quantity")
    if not quantity_column or quantity_column in rule.column_weights:
        return rule
    quantities, _ = parse_numbers(finder.table.frame[quantity_column])
    if not (quantities < 0).any():
        return rule
    return replace(rule, quantity_column=quantity_column)


def _is_implicit_feedback(rule: RewardRule, table: SourceTable, event_types: list[str]) -> bool:
    """Returns whether users chose the item of every row, so that the log has no skips."""
    if rule.column_weights:
        return rule.is_implicit or _has_amount_rewards(rule, table)
    unrewarded_types = [event_type for event_type in event_types if rule.get_type_weight(event_type) <= 0]
    return all(get_event_kind(event_type) in ("dislike", "return") for event_type in unrewarded_types)


def _has_amount_rewards(rule: RewardRule, table: SourceTable) -> bool:
    """Returns whether the rewards are amounts, such as play counts or revenue, and are nearly all positive."""
    if rule.event_column or rule.is_watch_ratio:
        return False
    if not all(has_name_pattern(name, "amount") for name in rule.column_weights):
        return False
    has_positive_term = np.zeros(table.row_count, bool)
    for name, weight in rule.column_weights.items():
        numbers, _ = parse_numbers(table.frame[name])
        has_positive_term |= weight * numbers > 0
    return bool(has_positive_term.mean() > 0.95)
