"""Attributes rows to earlier rows: a response to its impression, and a return to its purchase.

All functions take rows in event order: `row_keys`, and the aligned `item` indices and `row_rewards`. `gap_seconds` is
the maximum delay from an impression to its response, or None if the rows have no timestamps.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from longplay.logs.events.ordering import RowKeys
from longplay.logs.parsing.rewards import RewardRule, RowRewards

MERGE_DETECTION_ROWS = 100_000  # the number of leading rows that `detect_response_rows` examines
MAX_CLOCK_SKEW_SECONDS = 2.0  # how far a response's timestamp may precede its impression's
# The fraction of responses that must follow a row without reward for such rows to count as impressions.
MIN_ATTRIBUTED_FRACTION = 0.8
_MIN_CLICK_AFTER_VIEW_FRACTION = 0.5
_MIN_RESPONSE_COUNT = 5
_CONTROL_ROW_INTERVAL = 7
_MIN_UNATTRIBUTED_CONTROL_FRACTION = 0.3


class MergeResult(NamedTuple):
    """The result of `merge_rows`, by row."""

    reward: np.ndarray
    is_return: np.ndarray  # merged into its purchase
    is_response: np.ndarray  # merged into its impression

    @property
    def is_event(self) -> np.ndarray:
        """A mask of the rows that were not merged into another row."""
        return ~self.is_return & ~self.is_response


def merge_rows(
    rule: RewardRule, row_keys: RowKeys, item: np.ndarray, row_rewards: RowRewards, gap_seconds: float | None
) -> MergeResult:
    """Cancels returned purchases and, if `rule` has response rows, merges responses into their impressions."""
    reward = row_rewards.reward.copy()
    is_return = np.zeros(len(item), bool)
    is_response = np.zeros(len(item), bool)
    if row_rewards.quantity is not None:
        is_return = cancel_returns(row_keys, item, reward, row_rewards.quantity)
    if rule.has_response_rows and len(item):
        kept_rows = np.flatnonzero(~is_return)
        # This uses the original rewards, because a cancelled purchase has reward 0 but is not an impression.
        is_impression = _mark_impressions(rule, row_rewards)[kept_rows]
        kept_rewards = row_rewards._replace(reward=reward).take(kept_rows)
        is_response[kept_rows] = merge_responses(
            rule, row_keys.take(kept_rows), item[kept_rows], kept_rewards, is_impression, gap_seconds
        )
        reward[kept_rows] = kept_rewards.reward
    return MergeResult(reward, is_return, is_response)


def find_impression_rows(
    row_keys: RowKeys, item: np.ndarray, is_impression: np.ndarray, gap_seconds: float | None
) -> np.ndarray:
    """Returns, for each row outside `is_impression`, the index of the latest impression of its user and item, or -1.

    The impression must share the row's request or, without request labels, be at most `gap_seconds` earlier. A response
    within `MAX_CLOCK_SKEW_SECONDS` of an impression counts as following it, whichever was logged first.
    """
    pair_keys = row_keys.user.astype(np.int64) << 32 | item
    sort_keys = {"pair": pair_keys}
    if gap_seconds:
        sort_keys["time"] = row_keys.time - MAX_CLOCK_SKEW_SECONDS * is_impression
        sort_keys["is_response"] = ~is_impression
    sort_expression = pl.arg_sort_by(list(sort_keys), maintain_order=True)
    order = pl.DataFrame(sort_keys).select(sort_expression).to_series().to_numpy()
    latest_impression_ranks = np.maximum.accumulate(np.where(is_impression[order], np.arange(len(order)), 0))
    candidate_rows = np.empty(len(order), np.int64)
    candidate_rows[order] = order[latest_impression_ranks]
    follows_impression = ~is_impression & is_impression[candidate_rows] & (pair_keys == pair_keys[candidate_rows])
    is_attributable = np.ones(len(order), bool)
    if gap_seconds:
        is_attributable = row_keys.time - row_keys.time[candidate_rows] <= gap_seconds
    if row_keys.request is not None:
        candidate_requests = row_keys.request[candidate_rows]
        is_same_request = row_keys.request == candidate_requests
        # If no response shares its label with an impression, the labels identify rows and not requests.
        if (is_same_request & follows_impression).any():
            has_both_labels = (row_keys.request > 0) & (candidate_requests > 0)
            is_attributable = np.where(has_both_labels, is_same_request, is_attributable)
    return np.where(follows_impression & is_attributable, candidate_rows, -1)


def _mark_impressions(rule: RewardRule, row_rewards: RowRewards) -> np.ndarray:
    has_impression_type = row_rewards.mark_event_kinds(*rule.impression_kinds)
    if has_impression_type.any() or (rule.type_weights is None and rule.event_column):
        return has_impression_type | (row_rewards.is_untyped & (row_rewards.reward <= 0))
    return row_rewards.reward <= 0


def detect_response_rows(
    rule: RewardRule, row_keys: RowKeys, item: np.ndarray, row_rewards: RowRewards, gap_seconds: float | None
) -> RewardRule:
    """Returns `rule`, with `has_response_rows` set if responses are logged as separate rows after impressions."""
    if rule.has_response_rows or rule.rating_column:
        return rule
    if rule.event_column and rule.type_weights is None:
        # A view is a response, unless clicks follow views.
        is_view = row_rewards.mark_event_kinds("view")
        is_click = row_rewards.mark_event_kinds("click")
        if _has_attributable_responses(row_keys, item, is_view, is_click, gap_seconds, _MIN_CLICK_AFTER_VIEW_FRACTION):
            return replace(rule, has_response_rows=True, is_view_impression=True, is_implicit=False)
        return rule
    if not gap_seconds:
        return rule
    has_response_rows = _has_attributable_responses(
        row_keys, item, row_rewards.reward <= 0, row_rewards.reward > 0, gap_seconds, MIN_ATTRIBUTED_FRACTION
    )
    return replace(rule, has_response_rows=has_response_rows)


def _has_attributable_responses(
    row_keys: RowKeys,
    item: np.ndarray,
    is_impression: np.ndarray,
    is_response: np.ndarray,
    gap_seconds: float | None,
    min_fraction: float,
) -> bool:
    """Returns whether over `min_fraction` of the responses follow an impression, after correcting for coincidence.

    Where items repeat often, any row follows an impression of its item. A sample of the impressions is therefore
    attributed in the same way, as a control.
    """
    row_keys = row_keys.take(slice(MERGE_DETECTION_ROWS))
    item = item[:MERGE_DETECTION_ROWS]
    is_impression = is_impression[:MERGE_DETECTION_ROWS]
    is_response = is_response[:MERGE_DETECTION_ROWS]
    if is_response.sum() < _MIN_RESPONSE_COUNT or not is_impression.any():
        return False
    is_control = is_impression & (np.cumsum(is_impression) % _CONTROL_ROW_INTERVAL == 1)
    response_targets = find_impression_rows(row_keys, item, is_impression, gap_seconds)[is_response]
    control_targets = find_impression_rows(row_keys, item, is_impression & ~is_control, gap_seconds)[is_control]
    unattributed_fraction = np.mean(response_targets < 0)
    unattributed_control_fraction = np.mean(control_targets < 0)
    if unattributed_control_fraction <= _MIN_UNATTRIBUTED_CONTROL_FRACTION:
        return False
    return bool(unattributed_fraction < (1 - min_fraction) * unattributed_control_fraction)


def merge_responses(
    rule: RewardRule,
    row_keys: RowKeys,
    item: np.ndarray,
    row_rewards: RowRewards,
    is_impression: np.ndarray,
    gap_seconds: float | None,
) -> np.ndarray:
    """Adds each response's reward to its impression's in `row_rewards`, in place, once per event type.

    If `rule` has event types without weights, an impression gains at most 1.

    Returns:
        A mask of the responses that were merged into a row of `is_impression`.
    """
    impression_rows = find_impression_rows(row_keys, item, is_impression, gap_seconds)
    is_merged = impression_rows >= 0
    reward = row_rewards.reward
    type_keys = row_rewards.event_types.indices if row_rewards.event_types else reward
    responses = pl.DataFrame([impression_rows[is_merged], type_keys[is_merged]])
    is_first_of_type = responses.select(pl.struct(pl.all()).is_first_distinct()).to_series().to_numpy()
    counted_rows = np.flatnonzero(is_merged)[is_first_of_type]
    # An untyped row among typed ones is the total of an impression's responses, which the typed rows may repeat.
    is_untyped = row_rewards.is_untyped[counted_rows]
    typed_rows = counted_rows[~is_untyped]
    untyped_rows = counted_rows[is_untyped]
    typed_sums = np.bincount(impression_rows[typed_rows], reward[typed_rows], len(reward))
    untyped_sums = np.bincount(impression_rows[untyped_rows], reward[untyped_rows], len(reward))
    increments = np.where(np.abs(untyped_sums) > np.abs(typed_sums), untyped_sums, typed_sums)
    if rule.event_column and rule.type_weights is None:
        increments = increments.clip(max=1)
    reward += increments
    return is_merged


def cancel_returns(row_keys: RowKeys, item: np.ndarray, reward: np.ndarray, quantity: np.ndarray) -> np.ndarray:
    """Sets `reward` to 0, in place, for returns and fully returned purchases. A return has a negative `quantity`.

    Returns:
        A mask of the returns that follow a purchase of the same `item` by the same user.
    """
    transaction_rows = np.flatnonzero(quantity)
    transactions = pl.DataFrame(
        {
            "row": transaction_rows,
            "user": row_keys.user[transaction_rows],
            "item": item[transaction_rows],
            "time": row_keys.time[transaction_rows],
            "quantity": quantity[transaction_rows],
        }
    )
    is_return = pl.col("quantity") < 0
    follows_purchase = (pl.col("quantity") > 0).cum_max()
    balance = pl.col("quantity").cum_sum()
    is_balance_exhausted = balance <= balance.cum_min().clip(upper_bound=0)
    tie_breaker = is_return if row_keys.time.any() else "row"  # at equal timestamps, purchases come first
    transactions = transactions.sort("time", tie_breaker, "row").select(
        "row",
        is_cancelled=(is_balance_exhausted.cum_max(reverse=True) | is_return).over(["user", "item"]),
        is_matched_return=(is_return & follows_purchase).over(["user", "item"]),
    )
    reward[transactions.filter("is_cancelled")["row"].to_numpy()] = 0
    is_matched_return = np.zeros(len(item), bool)
    is_matched_return[transactions.filter("is_matched_return")["row"].to_numpy()] = True
    return is_matched_return
