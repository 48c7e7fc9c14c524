"""Computes the reward of each feedback event, by the reward rule of the model's training log."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.ids import CategoricalColumn, Vocabulary
from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.rewards import RewardRule
from longplay.logs.schema.column_names import get_event_kind, is_known_event_type, normalize_name
from longplay.model.model import Model
from longplay.serving.schemas import FeedbackRequest

FEEDBACK_REWARD_COLUMN = "reward"


def _is_accepted_event_type(rule: RewardRule, event_type: str) -> bool:
    if rule.event_column and rule.logged_types is None:  # format versions 1 to 4 do not store the log's types
        return True
    if is_known_event_type(event_type):
        return True
    normalized_type = normalize_name(event_type)
    return normalized_type in (rule.logged_types or ()) or normalized_type in (rule.type_weights or ())


def _get_event_type_reward(model: Model, event_type: str) -> float:
    """Returns the reward of an event that has `event_type` and no `reward` field."""
    rule = model.log.parser_state.reward_rule
    normalized_type = normalize_name(event_type)
    column_weights = {normalize_name(name): weight for name, weight in rule.column_weights.items()}
    if len(column_weights) > 1 and normalized_type in column_weights:
        return column_weights[normalized_type]
    if not _is_accepted_event_type(rule, event_type):
        raise InputError(
            f"event={event_type!r} is neither a type in the model's log nor a common one such as impression, click, "
            "like, purchase or dislike. Correct it, or send its `reward` too."
        )
    if rule.rating_column and get_event_kind(event_type) == "rating":
        raise InputError(f"event={event_type!r} needs the rating itself. Send it as `reward`.")
    if rule.event_column:
        return rule.get_type_weight(event_type)
    return rule.get_type_weight(event_type) * model.predictor.median_like_reward


def _get_unconverted_reward(model: Model, feedback: FeedbackRequest) -> float:
    """Returns the reward of `feedback`, before any conversion by `_convert_rewards`."""
    rule = model.log.parser_state.reward_rule
    event_type = feedback.event or ""
    if feedback.reward is None:
        return _get_event_type_reward(model, event_type)
    if rule.rating_column and rule.event_column and get_event_kind(event_type) == "rating":
        is_like = feedback.reward >= rule.min_liked_rating
        return rule.get_type_weight(event_type) if is_like else 0.0
    return feedback.reward


def _needs_conversion(rule: RewardRule, feedback: FeedbackRequest) -> bool:
    """Returns whether the `reward` of `feedback` is a watch ratio or a rating. Any other is stored as sent."""
    if feedback.reward is None:
        return False
    is_rating = feedback.event is None or get_event_kind(feedback.event) == "rating"
    return rule.is_watch_ratio or (is_rating and rule.rating_column in rule.column_weights)


def _convert_rewards(rule: RewardRule, values: list[float]) -> list[float]:
    """Converts `values`, which are watch ratios or ratings, to rewards as `rule` does for a log's rows."""
    row_count = len(values)
    table = SourceTable(pl.DataFrame({FEEDBACK_REWARD_COLUMN: values}), "The feedback", np.arange(row_count))
    empty_vocabulary = Vocabulary(pl.Series([], dtype=pl.String))
    unknown_items = CategoricalColumn(empty_vocabulary, np.zeros(row_count, np.int32))
    column_rule = rule.adapt_to_reward_column(FEEDBACK_REWARD_COLUMN)
    rewards = column_rule.read_row_rewards(table, unknown_items).reward
    # Through decimal text, since 4.3 as a 32-bit float widens to 4.300000190734863.
    return rewards.astype(str).astype(float).tolist()


def compute_feedback_rewards(model: Model, batch: Sequence[FeedbackRequest]) -> list[float]:
    """Returns the reward of each event of `batch` under the reward rule of `model`.

    Raises:
        InputError: An event has no `reward`, and its type is unknown or is a rating.
    """
    rule = model.log.parser_state.reward_rule
    rewards = [_get_unconverted_reward(model, feedback) for feedback in batch]
    indices = [index for index, feedback in enumerate(batch) if _needs_conversion(rule, feedback)]
    if indices:
        converted_rewards = _convert_rewards(rule, [rewards[index] for index in indices])
        for index, reward in zip(indices, converted_rewards, strict=True):
            rewards[index] = reward
    return rewards
