"""Infers the scale of a column of ratings: which values are likes, and which value means "not rated"."""

from dataclasses import replace

import numpy as np
import polars as pl

from longplay.logs.parsing.numbers import parse_numbers
from longplay.logs.parsing.rewards import RewardRule
from longplay.logs.schema.column_names import get_event_kind, get_name_keys, get_standard_names, list_inferred_names
from longplay.logs.schema.reward_columns import RewardColumnFinder, list_event_types
from longplay.settings import Settings

LIKED_RATING_FRACTION = 0.7  # a rating above this fraction of the scale's maximum is a like
_COMMON_SCALE_MAXIMA = (3, 5, 10, 100)


def find_user_rating_column(finder: RewardColumnFinder) -> str | None:
    """Returns the rating column that `finder` finds, unless it contains items' average ratings.

    Averages are values like 4.3 that barely vary among an item's rows. An explicit column is not checked.
    """
    rating_column = finder.find_column("rating")
    if not rating_column or finder.has_explicit_column("rating"):
        return rating_column
    sample = finder.table.frame.select(item=finder.item_column, rating=rating_column).head(200_000).drop_nulls()
    repeat_count = sample.height - sample["item"].n_unique()
    if repeat_count < 20:
        return rating_column

    differs_within_item = pl.col("rating") != pl.col("rating").first().over("item")
    differing_count = sample.select(differs_within_item.sum()).item()
    ratings, _ = parse_numbers(sample["rating"])
    is_between_half_stars = ratings % 0.5 > 1e-6
    is_average = np.mean(is_between_half_stars) > 0.2 and differing_count < 0.1 * repeat_count
    return None if is_average else rating_column


def add_rating_threshold(rule: RewardRule, finder: RewardColumnFinder, settings: Settings) -> RewardRule:
    """Returns `rule` with a threshold below which a rating has reward 0, if its reward is a rating.

    Args:
        rule: The rule so far. If it has event types, the threshold applies only to events of the kind "rating".
        finder: The log and its columns.
        settings: `liked_from` overrides the threshold, and `rows="shown"` disables it.
    """
    rating_column, rated_rows = _find_rated_cells(rule, finder, settings)
    if not rating_column or settings.rows == "shown":
        return rule
    ratings, _ = parse_numbers(finder.table.frame[rating_column])
    ratings = ratings[rated_rows]
    ratings = ratings[np.isfinite(ratings)]

    min_rating, max_rating = _estimate_rating_range(ratings)
    if not settings.liked_from and (min_rating < -1 or max_rating <= 1):  # the sign already identifies the likes
        return rule
    scale_maximum = next((maximum for maximum in _COMMON_SCALE_MAXIMA if maximum >= max_rating), max_rating)
    threshold = settings.liked_from or float(np.nextafter(LIKED_RATING_FRACTION * scale_maximum + 1e-9, np.inf))
    unrated_value = _infer_unrated_value(ratings, min_rating, max_rating, scale_maximum)

    rule = replace(rule, rating_column=rating_column, min_liked_rating=threshold, unrated_value=unrated_value)
    if rule.event_column:
        return rule
    return replace(rule, missing_value=round(threshold, 6), is_implicit=True)


def _find_rated_cells(
    rule: RewardRule, finder: RewardColumnFinder, settings: Settings
) -> tuple[str | None, np.ndarray | slice]:
    """Returns the column of ratings, or None if the reward is not a rating, and an index of the rated rows."""
    table = finder.table
    all_rows = slice(None)
    if rule.event_column:
        if rule.column_weights or "rating" not in map(get_event_kind, list_event_types(table, rule.event_column)):
            return None, all_rows
        rating_column = finder.find_column("rating") or table.find_column("event_value")
        type_rule = RewardRule({}, rule.event_column, None)
        row_rewards = type_rule.read_row_rewards(table, table.read_categorical(finder.item_column))
        return rating_column, row_rewards.mark_event_kinds("rating")

    if len(rule.column_weights) != 1 or rule.is_watch_ratio:
        return None, all_rows
    [reward_column] = rule.column_weights
    if _is_rating_name(reward_column) or finder.has_explicit_column("rating") or settings.liked_from:
        return reward_column, all_rows
    return None, all_rows


def _is_rating_name(name: str) -> bool:
    return bool(get_name_keys(name) & get_standard_names("rating") or list_inferred_names([name], "rating"))


def _estimate_rating_range(ratings: np.ndarray) -> tuple[float, float]:
    """Returns the minimum and the 99th percentile, which ignores a few values above the scale."""
    if not len(ratings):
        return 0, 0
    return ratings.min(), np.quantile(ratings, 0.99, method="higher" if len(ratings) < 50 else "lower")


def _infer_unrated_value(
    ratings: np.ndarray, min_rating: float, max_rating: float, scale_maximum: float
) -> float | None:
    """Returns the sentinel for an item that was chosen but not rated, or None.

    Sites use -1, or 0. A 0 is a sentinel beside 1 to 5 whole stars, or if it is far more frequent than low ratings.
    """
    if min_rating == -1:
        return float(min_rating)
    if min_rating != 0:
        return None
    is_five_star_scale = max_rating == 5 and not (ratings % 1).any()
    low_rating_count = np.sum((ratings > 0) & (ratings <= scale_maximum / 5))
    has_many_zeros = np.sum(ratings == 0) > max(3 * low_rating_count, 0.3 * len(ratings), 10)
    return float(min_rating) if is_five_star_scale or has_many_zeros else None
