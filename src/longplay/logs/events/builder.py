"""Orders, filters and merges a table's rows into events. Both the first read and incremental reads use this."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from longplay.arrays import Impressions, get_positions_in_group
from longplay.logs.events.attribution import detect_response_rows, merge_rows
from longplay.logs.events.bots import detect_bot_users, mark_flagged_bots
from longplay.logs.events.ordering import (
    RowKeys,
    argsort_unique_rows,
    get_previous_row_keys,
    mark_same_request,
    read_row_keys,
)
from longplay.logs.events.outliers import REASON_OUTLYING_TIME, find_time_limit
from longplay.logs.ids import CategoricalColumn
from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.numbers import parse_numbers
from longplay.logs.parsing.rewards import RewardRule, RowRewards
from longplay.logs.schema.column_names import PROPENSITY_KIND_COLUMN
from longplay.settings import Settings

# Drop reasons, which are keys of "dropped" in `Log.summary`.
REASON_BOT = "bot"
REASON_MERGED_RESPONSE = "response, merged into its impression"
REASON_MERGED_RETURN = "return, set against its purchase"
REASON_TRAINED_ON = "trained on"  # a new row that the log already contains

_MAX_POSITION = 2**15 - 1  # positions are stored as int16


class UnmergedRows(NamedTuple):
    """The attributes of an `EventBuilder` before `merge_feedback`."""

    row_indices: np.ndarray
    row_keys: RowKeys
    item: np.ndarray
    row_rewards: RowRewards


class EventBuilder:
    """The remaining rows of a table in event order, with counts of the rows that were dropped or merged.

    Attributes:
        row_indices: The index in `table` of each remaining row. `row_keys`, `item` and `row_rewards` align with it.
        item_column: The item of every row of `table`.
        dropped_counts: The number of dropped rows, by reason.
        first_dropped_rows: The index in `table` of the first dropped row, by reason.
    """

    def __init__(
        self,
        table: SourceTable,
        roles: Mapping[str, str],
        reward_rule: RewardRule,
        user: np.ndarray,
        item_column: CategoricalColumn,
        time: np.ndarray,
        context_columns: Sequence[str],
    ) -> None:
        """Sorts the rows of `table`, and drops duplicates and rows that lack a user, item, time or reward.

        Args:
            table: The source rows.
            roles: The column name of each role.
            reward_rule: The rule that computes each row's reward.
            user: The user index of each row, or 0 if missing.
            item_column: The item of each row, with index 0 if missing.
            time: The time of each row in seconds since 1970, or NaN if missing.
            context_columns: Further columns that must be equal for two rows to be duplicates.
        """
        self.table = table
        self.roles = roles
        self.reward_rule = reward_rule
        self.item_column = item_column
        self.dropped_counts = dict(table.dropped_counts)
        self.first_dropped_rows: dict[str, int] = {}
        self._unmerged_rows: UnmergedRows | None = None

        row_rewards = reward_rule.read_row_rewards(table, item_column)
        is_time_missing = np.isnan(time)
        missing_masks = {
            "no item": item_column.indices == 0,
            "no user": user == 0,
            "no time": is_time_missing,
            "no reward": np.isnan(row_rewards.reward),
        }
        if is_time_missing.any():
            time = np.nan_to_num(time)
        row_keys = read_row_keys(table, roles, user, time)
        extra_columns = [table.frame[name] for name in (*context_columns, roles.get("propensity")) if name]
        compared_columns = [item_column.indices, *row_rewards.components, *extra_columns]
        unique_rows = argsort_unique_rows(row_keys, compared_columns, has_timestamps="time" in roles)

        is_incomplete = np.zeros(table.row_count, bool)
        for reason, is_missing in missing_masks.items():
            self._record_dropped_rows(reason, np.flatnonzero(is_missing & ~is_incomplete))
            is_incomplete |= is_missing
        self.row_indices = unique_rows
        if is_incomplete.any():
            self.row_indices = unique_rows[~is_incomplete[unique_rows]]
        if len(unique_rows) < table.row_count:
            is_duplicate = ~is_incomplete
            is_duplicate[self.row_indices] = False
            self._record_dropped_rows("duplicate", np.flatnonzero(is_duplicate))
        self.row_keys = row_keys.take(self.row_indices)
        self.item = item_column.indices[self.row_indices]
        self.row_rewards = row_rewards.take(self.row_indices)

    def _record_dropped_rows(self, reason: str, row_indices: np.ndarray) -> None:
        if len(row_indices):
            self.dropped_counts[reason] = self.dropped_counts.get(reason, 0) + len(row_indices)
            self.first_dropped_rows[reason] = int(row_indices.min())

    def format_dropped_counts(self) -> str:
        """Formats `dropped_counts` for an error message."""
        return ", ".join(f"{reason} ({count:,} rows)" for reason, count in self.dropped_counts.items())

    def drop_rows(self, reason: str, mask: np.ndarray) -> None:
        """Drops the remaining rows that `mask` marks, and counts them under `reason`."""
        if not mask.any():
            return
        self._record_dropped_rows(reason, self.row_indices[mask])
        kept_rows = np.flatnonzero(~mask)
        self.row_indices = self.row_indices[kept_rows]
        self.item = self.item[kept_rows]
        self.row_keys = self.row_keys.take(kept_rows)
        self.row_rewards = self.row_rewards.take(kept_rows)

    def drop_bots(self, settings: Settings, *, by_behaviour: bool) -> None:
        """Drops flagged bots and, if `by_behaviour`, users with bot-like activity, unless `settings` keep bots."""
        if settings.bots == "keep":
            return
        if "bot" in self.roles:
            is_flagged = mark_flagged_bots(self.table, self.roles["bot"])
            self.drop_rows(REASON_BOT, is_flagged[self.row_indices])
        if by_behaviour and len(self.row_indices):
            # People rate items that they already know as fast as they can click, so speed is no evidence in ratings.
            check_speed = not self.reward_rule.rating_column
            is_bot = detect_bot_users(self.row_keys.user, self.row_keys.time, check_speed=check_speed)
            self.drop_rows(REASON_BOT, is_bot[self.row_keys.user])

    def drop_outlying_times(self, settings: Settings) -> None:
        """Drops the few rows that are dated far after all others, unless `settings` keep outliers."""
        if "time" in self.roles and settings.outliers != "keep":
            time_limit = find_time_limit(self.row_keys.time, self.row_keys.user)
            self.drop_rows(REASON_OUTLYING_TIME, self.row_keys.time > time_limit)

    @property
    def unmerged_rows(self) -> UnmergedRows:
        """The rows as they were before `merge_feedback`."""
        if self._unmerged_rows is not None:
            return self._unmerged_rows
        return UnmergedRows(self.row_indices, self.row_keys, self.item, self.row_rewards)

    def finalize_reward_rule(self, settings: Settings) -> None:
        """On a log's first read, records its event types and detects response rows within the gap of `settings`."""
        self.reward_rule = self.reward_rule.record_logged_types(self.row_rewards.event_types)
        if PROPENSITY_KIND_COLUMN in self.table.column_names:
            return
        was_view_impression = self.reward_rule.is_view_impression
        gap_seconds = get_visit_gap_seconds(settings, has_timestamps="time" in self.roles)
        self.reward_rule = detect_response_rows(
            self.reward_rule, self.row_keys, self.item, self.row_rewards, gap_seconds
        )
        if self.reward_rule.is_view_impression != was_view_impression:
            table_rewards = self.reward_rule.read_row_rewards(self.table, self.item_column)
            self.row_rewards = table_rewards.take(self.row_indices)

    def merge_feedback(self, settings: Settings) -> None:
        """Merges returns into their purchases, and responses into impressions within the visit gap of `settings`."""
        if self.row_rewards.quantity is None and not self.reward_rule.has_response_rows:
            return
        self._unmerged_rows = self.unmerged_rows
        gap_seconds = get_visit_gap_seconds(settings, has_timestamps="time" in self.roles)
        merge_result = merge_rows(self.reward_rule, self.row_keys, self.item, self.row_rewards, gap_seconds)
        self.row_rewards = self.row_rewards._replace(reward=merge_result.reward)
        self.drop_rows(REASON_MERGED_RETURN, merge_result.is_return)
        self.drop_rows(REASON_MERGED_RESPONSE, merge_result.is_response[~merge_result.is_return])

    def has_impressions(self, settings: Settings) -> bool:
        """Returns whether `settings` or the columns define requests, positions or propensities."""
        return settings.surface == "page" or any(role in self.roles for role in ("request", "position", "propensity"))

    def has_marginal_propensities(self, settings: Settings) -> bool:
        """Returns whether propensities are independent of earlier positions, by `settings` or else by the columns."""
        if settings.propensities != "auto":
            return settings.propensities == "marginal"
        if PROPENSITY_KIND_COLUMN in self.table.frame.columns:
            propensity_kinds = self.table.frame[PROPENSITY_KIND_COLUMN].cast(pl.String)
            return bool((propensity_kinds == "marginal").any())
        return self.row_keys.request is None

    def read_propensities(self) -> np.ndarray:
        """Returns the propensity of every row of `table`, or NaN where it is missing or outside (0, 1]."""
        if "propensity" not in self.roles:
            return np.full(self.table.row_count, np.nan, np.float32)
        numbers, _ = parse_numbers(self.table.frame[self.roles["propensity"]])
        propensities = numbers.astype(np.float32)
        is_valid = (propensities > 0) & (propensities <= 1)
        propensities[~is_valid] = np.nan
        return propensities

    def get_impressions(self, is_visit_start: np.ndarray, settings: Settings) -> Impressions | None:
        """Returns `build_impressions` of the remaining rows and `is_visit_start`, or None without `has_impressions`."""
        if not self.has_impressions(settings):
            return None
        return build_impressions(
            self.row_keys,
            is_visit_start,
            self.read_propensities()[self.row_indices],
            is_page=settings.surface == "page",
            is_marginal=self.has_marginal_propensities(settings),
        )


def get_visit_gap_seconds(settings: Settings, *, has_timestamps: bool) -> float | None:
    """Returns the idle time that ends a visit under `settings`, or None if `has_timestamps` is false."""
    return 60 * settings.visit_gap_minutes if has_timestamps else None


def build_impressions(
    row_keys: RowKeys, is_visit_start: np.ndarray, propensities: np.ndarray, *, is_page: bool, is_marginal: bool
) -> Impressions:
    """Assigns a request index and a zero-based position to each row.

    Args:
        row_keys: The keys of the rows, in event order.
        is_visit_start: Marks the rows that start a visit.
        propensities: The propensity of each row, or NaN.
        is_page: Whether the surface is a page. On a feed without request labels, each row is one request.
        is_marginal: Whether `propensities` are independent of earlier positions.
    """
    if is_page or row_keys.request is not None:
        is_request_start = is_visit_start | ~mark_same_request(get_previous_row_keys(row_keys), row_keys)
    else:
        is_request_start = np.ones(len(is_visit_start), bool)
    positions = get_positions_in_group(is_request_start)
    request_indices = np.cumsum(is_request_start, dtype=np.int32)
    if row_keys.request is not None:  # a click can be logged after the next request has started
        frame = pl.DataFrame({"user": row_keys.user, "label": row_keys.request, "index": request_indices})
        first_index = pl.col("index").min().over("user", "label")
        request_index = pl.when(pl.col("label") > 0).then(first_index).otherwise("index")
        request_indices = frame.select(request_index).to_series().to_numpy()
    if row_keys.position is not None and np.isfinite(row_keys.position).any():
        top_position = min(np.nanmin(row_keys.position), 1)
        positions = np.where(np.isfinite(row_keys.position), row_keys.position - top_position, positions)
    return Impressions(request_indices, positions.clip(0, _MAX_POSITION).astype(np.int16), propensities, is_marginal)
