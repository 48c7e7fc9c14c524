"""Computes each row's reward: a weighted sum of columns, plus a weight for its event type."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from longplay.logs.features.encoders import read_numeric_column
from longplay.logs.ids import CategoricalColumn, Vocabulary
from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.list_columns import IS_CHOSEN_COLUMN
from longplay.logs.parsing.numbers import parse_numbers
from longplay.logs.schema.column_names import ZERO_REWARD_KINDS, get_event_kind, normalize_name
from longplay.settings import Settings

MAX_REWARD_WEIGHT = float(np.finfo(np.float32).max)
MAX_WATCH_RATIO = 2.0  # of watch time to duration. Above it, the item was probably playing unattended


class ItemDurations(NamedTuple):
    """The durations in the items file."""

    items: Vocabulary
    durations: np.ndarray  # indexed like `items`. Index 0 is the default for unknown items


class RowRewards(NamedTuple):
    """The reward of each row of a table, and the values from which it was computed."""

    reward: np.ndarray  # NaN where it is missing
    components: list[np.ndarray]  # the inputs to `reward`, which distinguish otherwise duplicate rows
    event_types: CategoricalColumn | None
    quantity: np.ndarray | None  # negative for a return

    def take(self, row_indices: np.ndarray) -> RowRewards:
        """Returns the rows at `row_indices`, without `components`, which only deduplication needs."""
        event_types = None
        if self.event_types is not None:
            event_types = CategoricalColumn(self.event_types.vocabulary, self.event_types.indices[row_indices])
        quantity = None if self.quantity is None else self.quantity[row_indices]
        return RowRewards(self.reward[row_indices], [], event_types, quantity)

    @property
    def is_untyped(self) -> np.ndarray:
        """A mask of the rows that have no event type."""
        if self.event_types is None:
            return np.ones(len(self.reward), bool)
        return self.event_types.indices == 0

    def mark_event_kinds(self, *kinds: str) -> np.ndarray:
        """Returns a mask of the rows whose event type has one of `kinds`, as defined in event_types.toml."""
        if self.event_types is None:
            return np.zeros(len(self.reward), bool)
        type_matches = [get_event_kind(name) in kinds for name in self.event_types.vocabulary.names]
        return np.array([False, *type_matches])[self.event_types.indices]


@dataclass(frozen=True)
class RewardRule:
    """How a log's rewards are computed. With neither `column_weights` nor `event_column`, every reward is 1.

    Attributes:
        column_weights: The weight of each column in the sum.
        event_column: The column of event types.
        type_weights: The weight of each normalized event type, or None for the default weights.
        missing_value: The value of an empty cell, or None to drop its row.
        rating_column: A row's reward is 0 if this column is below `min_liked_rating`.
        min_liked_rating: The lowest rating that is a positive.
        unrated_value: The sentinel value for no rating.
        duration_column: The column of item durations, by which the sum, a watch time, is divided.
        item_durations: The same durations, if they are in the items file instead.
        is_watch_ratio: Whether the sum is a watch ratio, and is clipped to `MAX_WATCH_RATIO`.
        quantity_column: The column of quantities, which are negative for returns.
        has_response_rows: Whether a response is a separate row that follows its impression.
        is_view_impression: Whether events of the kind "view" are impressions.
        is_implicit: Whether users chose every row's item, so that a reward of 0 is a dislike and not a skip.
        offset: Added to the sum, so that a column of skips gives 1 - skipped.
        logged_types: The normalized event types that occur in the log.
    """

    column_weights: dict[str, float]
    event_column: str | None
    type_weights: dict[str, float] | None
    missing_value: float | None = None
    rating_column: str | None = None
    min_liked_rating: float = 0.0
    unrated_value: float | None = None
    duration_column: str | None = None
    item_durations: ItemDurations | None = None
    is_watch_ratio: bool = False
    quantity_column: str | None = None
    has_response_rows: bool = False
    is_view_impression: bool = False
    is_implicit: bool = False
    offset: float = 0.0
    logged_types: tuple[str, ...] | None = None

    def get_role_columns(self) -> dict[str, str | tuple[str, ...]]:
        """Returns the column of each reward role in use. The role "reward" has a tuple if it sums several."""
        reward_columns = tuple(self.column_weights)
        columns_by_role: dict[str, str | tuple[str, ...] | None] = {
            "reward": reward_columns[0] if len(reward_columns) == 1 else reward_columns,
            "event": self.event_column,
            "rating": None if self.rating_column in reward_columns else self.rating_column,
            "duration": self.duration_column,
            "quantity": self.quantity_column,
        }
        return {role: column for role, column in columns_by_role.items() if column}

    @property
    def column_names(self) -> list[str]:
        """The names of all columns that the rule reads."""
        optional_columns = (self.event_column, self.rating_column, self.duration_column, self.quantity_column)
        return [*self.column_weights, *filter(None, optional_columns)]

    @property
    def impression_kinds(self) -> tuple[str, ...]:
        """The event kinds that count as impressions."""
        return ("impression", "view") if self.is_view_impression else ("impression",)

    def get_min_clip_limit(self, settings: Settings) -> float:
        """Returns the magnitude up to which no reward is an outlier: the sum of the absolute weights.

        It is infinite if `settings.outliers` is "keep".
        """
        if settings.outliers == "keep":
            return np.inf
        if self.is_watch_ratio:
            return MAX_WATCH_RATIO
        weight_sum = sum(map(abs, self.column_weights.values()))
        if self.type_weights:
            weight_sum += sum(map(abs, self.type_weights.values()))
        elif self.event_column:
            weight_sum += 1.0
        return weight_sum or 1.0

    def adapt_to_reward_column(self, name: str) -> RewardRule:
        """Returns the rule for a column `name` that contains each event's reward, as feedback's `reward` does.

        If the log's reward is a rating, the column is read as a rating. A watch ratio is still clipped.
        """
        if self.rating_column and self.rating_column in self.column_weights:
            return replace(
                self,
                column_weights={name: self.column_weights[self.rating_column]},
                rating_column=name,
                quantity_column=None,
                unrated_value=None,
            )
        missing_value = None if self.column_weights or self.event_column else 1.0
        return RewardRule({name: 1.0}, None, None, missing_value=missing_value, is_watch_ratio=self.is_watch_ratio)

    def record_logged_types(self, event_types: CategoricalColumn | None) -> RewardRule:
        """Returns the rule with `logged_types` set from the vocabulary of `event_types`, unless that is None."""
        if event_types is None:
            return self
        normalized_types = {normalize_name(name) for name in event_types.vocabulary.names}
        return replace(self, logged_types=tuple(sorted(normalized_types)))

    def get_type_weight(self, event_type: str) -> float:
        """Returns the weight of `event_type`. The default is 1, or 0 for impressions and `ZERO_REWARD_KINDS`."""
        if self.type_weights is None:
            return float(get_event_kind(event_type) not in (*ZERO_REWARD_KINDS, *self.impression_kinds))
        return self.type_weights.get(normalize_name(event_type), 0.0)

    def read_row_rewards(self, table: SourceTable, items: CategoricalColumn) -> RowRewards:
        """Computes the float32 reward of each row of `table`. `items` has each row's item, to look up durations."""
        reward, components = self._sum_weighted_columns(table)
        if self.offset:
            reward = np.maximum(reward + np.float32(self.offset), 0)
        if self.duration_column or self.item_durations:
            durations = self._read_durations(table, items)
            reward = (reward / np.where(durations > 0, durations, np.nan)).astype(np.float32)
        if self.is_watch_ratio:
            reward = reward.clip(0, MAX_WATCH_RATIO)

        event_types = None
        if self.event_column:
            event_column = table.require_column(self.event_column, "the event type")
            event_types = table.read_categorical(event_column).mask_missing_ids()
            components.append(event_types.indices)
            untyped_weight = 0 if self.column_weights else np.nan
            weights = np.array([untyped_weight, *map(self.get_type_weight, event_types.vocabulary.names)], np.float32)
            reward += weights[event_types.indices]

        ratings = _read_optional_column(table, self.rating_column)
        if ratings is not None:
            components.append(ratings)
            if event_types is None:
                is_rated = ratings != self.unrated_value
            else:
                is_rated = RowRewards(reward, [], event_types, None).mark_event_kinds("rating")
            reward[(ratings < self.min_liked_rating) & is_rated] = 0

        if IS_CHOSEN_COLUMN in table.frame.columns:
            reward = np.where(table.frame[IS_CHOSEN_COLUMN].to_numpy(), reward, np.float32(0))
            components.append(reward)

        quantities = _read_optional_column(table, self.quantity_column)
        if quantities is not None:
            components.append(np.nan_to_num(quantities, nan=1))
        row_rewards = RowRewards(reward, components, event_types, None)
        return row_rewards._replace(quantity=self.get_signed_quantities(row_rewards, quantities))

    def get_signed_quantities(self, row_rewards: RowRewards, quantities: np.ndarray | None) -> np.ndarray | None:
        """Returns each row's quantity, negative for a return, or None if no row can cancel another.

        Args:
            row_rewards: The rows. Of those with an event type, only purchases and returns have a non-zero quantity.
            quantities: The values of the quantity column, or None if there is none. The default quantity is 1.
        """
        if self.type_weights and any(get_event_kind(name) == "return" for name in self.type_weights):
            return None  # the caller gave returns an explicit weight
        is_return = row_rewards.mark_event_kinds("return")
        if quantities is None and not is_return.any():
            return None
        quantities = np.ones(len(is_return)) if quantities is None else np.nan_to_num(quantities, nan=1)
        is_purchase = row_rewards.mark_event_kinds("purchase") | row_rewards.is_untyped
        if row_rewards.event_types is not None:
            is_purchase &= ~row_rewards.is_untyped | (row_rewards.reward > 0)
        purchased_quantities = np.where(is_purchase, quantities, 0)
        return np.where(is_return, -np.abs(quantities), purchased_quantities)

    def _sum_weighted_columns(self, table: SourceTable) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns the weighted sum of the reward columns, and the unweighted values of each."""
        initial_reward = 0 if self.column_weights or self.event_column else 1
        reward = np.full(table.row_count, initial_reward, np.float32)
        components = []
        for name, weight in self.column_weights.items():
            column = table.require_column(name, "the reward")
            numbers, is_invalid = parse_numbers(table.frame[column])
            with np.errstate(over="ignore", invalid="ignore"):
                components.append(numbers.astype(np.float32))
                if self.unrated_value is not None:
                    numbers = np.where(numbers == self.unrated_value, np.nan, numbers)
                if self.missing_value is not None:
                    numbers = np.where(np.isnan(numbers), self.missing_value, numbers)
                reward += numbers if weight == 1 else weight * numbers
            advice = "Write rewards like 0, 1 or 1234.5; for named events, use --column event=NAME."
            table.validate_cells(column, is_invalid | np.isinf(reward), "is not a finite number", advice)
        return reward, components

    def _read_durations(self, table: SourceTable, items: CategoricalColumn) -> np.ndarray:
        if self.item_durations:
            duration_indices = np.r_[0, self.item_durations.items.encode(items.vocabulary.names)]
            return self.item_durations.durations[duration_indices][items.indices]
        return read_numeric_column(table, table.require_column(self.duration_column or "", "the item's duration"))


def _read_optional_column(table: SourceTable, name: str | None) -> np.ndarray | None:
    column = table.find_column(name) if name else None
    return read_numeric_column(table, column) if column else None
