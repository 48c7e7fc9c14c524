"""Infers the reward rule for a column of watch times or watch ratios, including their units."""

from dataclasses import replace

import numpy as np

from longplay.errors import InputError
from longplay.logs.features.encoders import read_numeric_column
from longplay.logs.features.side_tables import SideTable
from longplay.logs.ids import Vocabulary
from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.rewards import ItemDurations, RewardRule
from longplay.logs.schema.column_names import SECONDS_PER_DURATION_UNIT, split_name_words
from longplay.logs.schema.reward_columns import RewardColumnFinder
from longplay.logs.schema.roles import find_standard_column

# A median watch ratio outside this range indicates that the watch time and the duration have different units.
_MIN_MEDIAN_WATCH_RATIO = 0.02
_MAX_MEDIAN_WATCH_RATIO = 10


def infer_watch_ratio_rule(table: SourceTable, ratio_column: str) -> RewardRule:
    """Returns the rule for `ratio_column` of `table`, which may contain fractions or percentages."""
    ratios = read_numeric_column(table, ratio_column)
    if {"percent", "pct"} & set(split_name_words(ratio_column)):
        is_percentage = np.nanmax(ratios, initial=0) > 2
    else:
        is_percentage = np.mean(ratios > 5) > np.mean(ratios > 0) / 2
    return RewardRule({ratio_column: 0.01 if is_percentage else 1.0}, None, None, is_watch_ratio=True)


def infer_watch_time_rule(finder: RewardColumnFinder, watch_time_column: str, items: SideTable) -> RewardRule:
    """Returns the rule that divides `watch_time_column` by the item's duration.

    The duration is a column that `finder` finds in the log, or else a column of `items`. If neither has one, the
    reward is the watch time itself.
    """
    rule = RewardRule({watch_time_column: 1.0}, None, None)
    duration_column = finder.find_column("duration")
    if duration_column:
        rule = replace(rule, duration_column=duration_column, is_watch_ratio=True)
    else:
        duration_column = find_standard_column(items.table, "duration")
        if not duration_column:
            return rule
        rule = replace(rule, item_durations=_read_item_durations(items, duration_column), is_watch_ratio=True)

    for unit_factor in _list_unit_factors(watch_time_column, duration_column):
        scaled_rule = replace(rule, column_weights={watch_time_column: unit_factor})
        median_ratio = _compute_median_watch_ratio(finder.table, finder.item_column, scaled_rule)
        if _MIN_MEDIAN_WATCH_RATIO < median_ratio < _MAX_MEDIAN_WATCH_RATIO:
            return scaled_rule
    raise InputError(
        f"{finder.table.name}: {watch_time_column!r} and {duration_column!r} do not seem to have one unit. "
        "End their names in _ms, _s or _min, or use the watch time itself as the reward with "
        f"--column reward={watch_time_column}."
    )


def _read_item_durations(items: SideTable, duration_column: str) -> ItemDurations:
    """Reads the durations, with their median for unknown items and empty cells."""
    vocabulary = Vocabulary.from_columns(items.ids)
    row_durations = read_numeric_column(items.table, duration_column)
    median_duration = np.nanmedian(row_durations)
    durations = np.full(len(items.ids) + 1, median_duration)
    durations[vocabulary.encode_exact(items.ids)] = np.nan_to_num(row_durations, nan=median_duration)
    return ItemDurations(vocabulary, durations)


def _list_unit_factors(watch_time_column: str, duration_column: str) -> list[float]:
    """Lists the factors that may convert the watch time to the unit of the duration, in order of priority."""
    watch_time_unit = _get_seconds_per_unit(watch_time_column)
    duration_unit = _get_seconds_per_unit(duration_column)
    if watch_time_unit is not None and duration_unit is not None:
        return [watch_time_unit / duration_unit]
    # A column whose name has no unit has the other column's unit, or else is in seconds.
    factor_if_seconds = (watch_time_unit or 1) / (duration_unit or 1)
    return [1.0] if factor_if_seconds == 1 else [1.0, factor_if_seconds]


def _get_seconds_per_unit(column_name: str) -> float | None:
    for word in split_name_words(column_name):
        if word in SECONDS_PER_DURATION_UNIT:
            return SECONDS_PER_DURATION_UNIT[word]
    return None


def _compute_median_watch_ratio(table: SourceTable, item_column: str, rule: RewardRule) -> float:
    """Returns the median of the positive, unclipped ratios, or 1 if there are none."""
    unclipped_rule = replace(rule, is_watch_ratio=False)
    ratios = unclipped_rule.read_row_rewards(table, table.read_categorical(item_column)).reward
    positive_ratios = ratios[ratios > 0]
    if not len(positive_ratios):
        return 1.0
    return float(np.quantile(positive_ratios, 0.5, method="lower"))
