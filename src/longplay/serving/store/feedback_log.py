"""Reads stored feedback as log rows, with the skips that it implies and each row's position and propensity.

The rows depend on which events are stored, and not on the order in which they arrived.
"""

import itertools
import json
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypedDict

import numpy as np
from sqlalchemy import Connection, CursorResult, bindparam, func, select

from longplay.logs.events.attribution import cancel_returns
from longplay.logs.events.ordering import RowKeys
from longplay.logs.schema.column_names import PROPENSITY_KIND_COLUMN, get_event_kind
from longplay.serving.store.tables import counters_table, events_table, requests_table

# A row of `events_table`. That of a logged request also has `model_version` and `arm`, and may have a propensity kind,
# `credit` and `revision`.
FeedbackRow = dict[str, Any]

INFERRED_EVENT_TYPE = "inferred"
INFERRED_SKIP_OFFSET_SECONDS = 1e-3  # between an inferred skip and the next slot
QUERY_CHUNK_SIZE = 500  # values in one IN clause
MAX_CLIENT_SKEW_SECONDS = 60  # by which a client's clock may be ahead of the server's

# These are built once, since building a statement takes longer than executing it.
_CHUNK_PARAMETER: Any = bindparam("chunk", expanding=True)
_EVENTS_QUERY = select(events_table).where(
    events_table.c.seq > bindparam("after_seq"), events_table.c.seq <= bindparam("until_seq")
)
_USER_EVENTS_QUERY = _EVENTS_QUERY.where(events_table.c.key.in_(_CHUNK_PARAMETER))
_EARLIER_EVENTS_QUERY = select(events_table).where(
    events_table.c.request.in_(_CHUNK_PARAMETER), events_table.c.seq <= bindparam("after_seq")
)
_REQUESTS_QUERY = select(requests_table).where(requests_table.c.id.in_(_CHUNK_PARAMETER))


class RequestDetail(TypedDict, total=False):
    """The JSON in the `detail` column of a logged request."""

    items: list[str]  # in the order shown
    propensities: list[float]  # of each slot
    candidates: list[str]  # the items among which the agent chose
    eligible: int  # the number of items from which an exploratory slot was drawn
    page: bool  # whether all items were shown at once
    visit: str
    context: dict[str, Any]
    credit: list[float]  # of each slot, for the explorer of `revision`
    revision: int  # of the online weights
    shadow: list[str]  # in shadow mode, the model's own list


def iterate_query_chunks(values: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """Yields `values` in chunks that are small enough for one IN clause."""
    return itertools.batched(values, QUERY_CHUNK_SIZE, strict=False)


def _fetch_rows(result: CursorResult) -> list[FeedbackRow]:
    column_names = list(result.keys())
    return [dict(zip(column_names, row, strict=True)) for row in result.all()]


def is_impression(row: FeedbackRow) -> bool:
    """Returns whether `row` only records that its item was shown."""
    return row["event"] is not None and row["reward"] <= 0 and get_event_kind(row["event"]) == "impression"


def _get_sort_key(row: FeedbackRow) -> tuple:
    return row["user"], row["time"], row["request"] or "", row["position"] or 0, row["item"], row["reward"]


def _infer_skips(event_rows: list[FeedbackRow], slot_by_item: dict[str, int], is_page: bool) -> list[FeedbackRow]:
    """Returns a row for each item of one list that has no event, but that the user must have seen.

    On a feed, those are the items above one that has an event. On a page, they are all the others.

    Args:
        event_rows: The stored events of the list's request.
        slot_by_item: The index of each item in the list.
        is_page: Whether all items were shown at once.
    """
    listed_rows = [row for row in event_rows if row["item"] in slot_by_item]
    items_with_events = {row["item"] for row in event_rows}
    skip_rows = []
    for item, slot in slot_by_item.items():
        if item in items_with_events:
            continue
        evidence_rows = [row for row in listed_rows if is_page or slot_by_item[row["item"]] > slot]
        if not evidence_rows:
            continue
        first_row = min(evidence_rows, key=lambda row: (row["time"], slot_by_item[row["item"]]))
        slot_distance = slot_by_item[first_row["item"]] - slot
        skip_fields = {
            "item": item,
            "reward": 0.0,
            "event": INFERRED_EVENT_TYPE,
            "propensity": None,
            "seq": min(row["seq"] for row in evidence_rows),
            "time": first_row["time"] - INFERRED_SKIP_OFFSET_SECONDS * slot_distance,
        }
        skip_rows.append(first_row | skip_fields)
    return skip_rows


def _build_request_rows(event_rows: list[FeedbackRow], request: Any) -> list[FeedbackRow]:
    """Returns `event_rows` and their inferred skips, joined with `request`, their row of `requests_table`."""
    detail: RequestDetail = json.loads(request.detail)
    slot_by_item = {item: slot for slot, item in enumerate(detail["items"])}
    # A response to an item replaces its impression.
    items_with_responses = {row["item"] for row in event_rows if not is_impression(row)}
    rows = [row for row in event_rows if not is_impression(row) or row["item"] not in items_with_responses]
    rows += _infer_skips(event_rows, slot_by_item, detail.get("page", False))

    for row in rows:
        row["model_version"] = request.model
        row["arm"] = request.arm
        row["visit"] = row["visit"] or detail.get("visit")
        row["context"] = detail.get("context", {}) | (row["context"] or {})
        slot = slot_by_item.get(row["item"])
        if slot is None:
            continue
        row["position"] = slot + 1
        if "propensities" in detail:
            row["propensity"] = detail["propensities"][slot]
            row[PROPENSITY_KIND_COLUMN] = "conditional"
        if "credit" in detail:
            row["credit"] = detail["credit"][slot]
            row["revision"] = detail["revision"]
    return rows


def _read_event_rows(
    connection: Connection, after_seq: int, until_seq: int, user_keys: Collection[str] | None
) -> list[FeedbackRow]:
    seq_range = {"after_seq": after_seq, "until_seq": until_seq}
    if user_keys is None:
        return _fetch_rows(connection.execute(_EVENTS_QUERY, seq_range))
    event_rows = []
    for key_chunk in iterate_query_chunks(user_keys):
        event_rows += _fetch_rows(connection.execute(_USER_EVENTS_QUERY, seq_range | {"chunk": key_chunk}))
    return event_rows


def read_feedback_rows(
    connection: Connection, after_seq: int, until_seq: int, user_keys: Collection[str] | None = None
) -> list[FeedbackRow]:
    """Returns the stored events in a range of sequence numbers and the skips that they imply, by user and time.

    Args:
        connection: A connection to the store.
        after_seq: The exclusive start of the range.
        until_seq: The inclusive end of the range.
        user_keys: The keys of the users to read. None reads all users.
    """
    # The user's key is part of the group, so that feedback cannot join another user's request.
    events_by_request = defaultdict(list)
    for row in _read_event_rows(connection, after_seq, until_seq, user_keys):
        events_by_request[row["request"], row["key"]].append(row)

    rows = []
    request_ids = {request_id for request_id, _ in events_by_request if request_id}
    for id_chunk in iterate_query_chunks(request_ids):
        if after_seq:
            # A request's earlier events determine which of its skips are new.
            earlier_events = connection.execute(_EARLIER_EVENTS_QUERY, {"chunk": id_chunk, "after_seq": after_seq})
            for row in _fetch_rows(earlier_events):
                if (row["request"], row["key"]) in events_by_request:
                    events_by_request[row["request"], row["key"]].append(row)
        for request in connection.execute(_REQUESTS_QUERY, {"chunk": id_chunk}):
            event_rows = events_by_request.pop((request.id, request.key), None)
            if event_rows:
                rows += _build_request_rows(event_rows, request)
    for event_rows in events_by_request.values():  # those that have no logged request
        rows += event_rows
    return sorted((row for row in rows if row["seq"] > after_seq), key=_get_sort_key)


def find_settled_seq(connection: Connection, after_seq: int, settle_seconds: float) -> int:
    """Returns the sequence number up to which events are old enough to learn from.

    A newer impression may yet be followed by a click, which would replace its skip.

    Args:
        connection: A connection to the store.
        after_seq: A sequence number up to which events are known to have settled.
        settle_seconds: The minimum time since an event arrived.
    """
    latest_seq = connection.execute(select(counters_table.c.seq)).scalar_one()
    last_settled_query = (
        select(events_table.c.seq)
        .where(events_table.c.seq > after_seq, events_table.c.received <= time.time() - settle_seconds)
        .order_by(events_table.c.seq.desc())
        .limit(1)
    )
    last_settled_seq = connection.scalar(last_settled_query) or after_seq
    # Deletions take sequence numbers too, so the result extends to just before the next event.
    next_event_seq = connection.scalar(
        select(func.min(events_table.c.seq)).where(events_table.c.seq > last_settled_seq)
    )
    if next_event_seq is None:
        return latest_seq
    return min(next_event_seq - 1, latest_seq)


def clamp_times(rows: list[FeedbackRow], tolerance_seconds: float = MAX_CLIENT_SKEW_SECONDS) -> list[FeedbackRow]:
    """Returns `rows`, with each time that is over `tolerance_seconds` after its row's arrival moved back.

    Such a time becomes the arrival time plus `MAX_CLIENT_SKEW_SECONDS`. Otherwise one wrong client clock would move the
    end of the log for every user.
    """
    if all(row["time"] <= row["received"] + tolerance_seconds for row in rows):
        return rows
    clamped_rows = []
    for row in rows:
        if row["time"] > row["received"] + tolerance_seconds:
            clamped_rows.append(row | {"time": row["received"] + MAX_CLIENT_SKEW_SECONDS})
        else:
            clamped_rows.append(row)
    return sorted(clamped_rows, key=_get_sort_key)


def is_refund(row: FeedbackRow) -> bool:
    """Returns whether `row` is a product return to which the model's reward rule gave no weight."""
    return row["event"] is not None and row["reward"] == 0 and get_event_kind(row["event"]) == "return"


def cancel_refunds(rows: list[FeedbackRow]) -> list[FeedbackRow]:
    """Returns `rows` without the refunds that follow a purchase. That purchase gets reward 0, as in a log file."""
    refunded_pairs = {(row["key"], row["item"]) for row in rows if is_refund(row)}
    if not refunded_pairs:
        return rows
    # Index 0 is every (user, item) pair that has no refund.
    index_by_pair = {pair: index for index, pair in enumerate(refunded_pairs, 1)}
    pair_indices = np.array([index_by_pair.get((row["key"], row["item"]), 0) for row in rows])
    is_purchase = np.array([get_event_kind(row["event"] or "") == "purchase" for row in rows])
    refund_mask = np.array([is_refund(row) for row in rows])
    quantities = np.where(refund_mask, -1, is_purchase & (pair_indices > 0))
    rewards = np.array([row["reward"] for row in rows])
    times = np.array([row["time"] for row in rows])
    row_keys = RowKeys(pair_indices, times, None, None, None)
    applied_refund_mask = cancel_returns(row_keys, pair_indices, rewards, quantities)  # updates `rewards` in place

    remaining_rows = []
    for row, reward, is_applied_refund in zip(rows, rewards.tolist(), applied_refund_mask, strict=True):
        if not is_applied_refund:
            remaining_rows.append(row | {"reward": reward})
    return remaining_rows


def prepare_training_rows(rows: list[FeedbackRow], like_threshold: float | None) -> list[FeedbackRow]:
    """Returns `rows` with their times clamped. Unless `like_threshold` is None, only rewards above it are kept."""
    return clamp_times([row for row in rows if like_threshold is None or row["reward"] > like_threshold])
