"""The columns that a log stores about its unmerged rows, so that new rows can be merged with them."""

from dataclasses import replace
from typing import Literal, TypedDict

import numpy as np
import polars as pl
from jaxtyping import Bool, Float, Int

from longplay.arrays import Events, mark_group_starts
from longplay.logs.events.builder import EventBuilder
from longplay.logs.events.ordering import compute_label_keys
from longplay.logs.ids import CategoricalColumn, Vocabulary
from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.numbers import parse_numbers
from longplay.logs.schema.roles import find_standard_column

HASH_WORD_BYTES = 8
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, as in Fibonacci hashing


class SourceRows(TypedDict, total=False):
    """Columns by unmerged row, in event order. A column is omitted if the log lacks it or its events imply it."""

    is_event: Bool[np.ndarray, " rows"]  # false for a response or a return that was merged into an earlier row
    merged: Events  # the rows that are not events
    reward: Float[np.ndarray, " rows"]  # before merging and clipping
    types: CategoricalColumn
    quantity: Float[np.ndarray, " rows"]
    position: Float[np.ndarray, " rows"]
    visit: Int[np.ndarray, " rows"]  # from `hash_labels`
    request: Int[np.ndarray, " rows"]  # from `hash_labels`
    device: Int[np.ndarray, " rows"]  # from `hash_labels`
    is_anonymous: Bool[np.ndarray, " rows"]  # the row's user id is derived from its visit or device


def hash_labels(labels: pl.Series) -> Int[np.ndarray, " n"]:
    """Returns a 64-bit hash of each of the text `labels`, or 0 for a missing label.

    The hashes are stored, so they must not change. Polars' hashes differ between releases, and hashlib needs one call
    per label.
    """
    padding = "\0" * (HASH_WORD_BYTES - 1)
    padded_labels = (labels.fill_null("") + padding).cast(pl.Binary)
    word_counts = padded_labels.bin.size().to_numpy() // HASH_WORD_BYTES
    hashes = np.zeros(len(labels), np.uint64)
    for word_index in range(word_counts.max(initial=0)):
        rows = np.flatnonzero(word_counts > word_index)
        word_bytes = padded_labels[rows].bin.slice(word_index * HASH_WORD_BYTES, HASH_WORD_BYTES)
        words = word_bytes.bin.reinterpret(dtype=pl.UInt64).to_numpy()
        products = (hashes[rows] ^ words) * HASH_MULTIPLIER
        hashes[rows] = products ^ (products >> np.uint64(32))
    return np.where(compute_label_keys(labels) > 0, hashes, np.uint64(0))


def _read_labels_at_rows(table: SourceTable, column: str, row_indices: np.ndarray) -> pl.Series:
    subtable = replace(table, frame=table.frame.select(column)[row_indices], row_numbers=table.row_numbers[row_indices])
    return subtable.read_labels(column)


def _hash_column(table: SourceTable, column: str, row_indices: np.ndarray, label_keys: np.ndarray | None) -> np.ndarray:
    """Returns `hash_labels` of `column` at `row_indices`. With `label_keys`, a run of equal labels is hashed once."""
    if label_keys is None:
        return hash_labels(table.read_labels(column))[row_indices]
    is_run_start = mark_group_starts(label_keys)
    run_hashes = hash_labels(_read_labels_at_rows(table, column, row_indices[is_run_start]))
    return run_hashes[np.cumsum(is_run_start) - 1]


def find_quantity_column(builder: EventBuilder) -> str | None:
    """Returns the quantity column of `builder.table`, even if no return has occurred in it yet."""
    rule = builder.reward_rule
    if rule.quantity_column:
        column = builder.table.find_column(rule.quantity_column)
        if column:
            return column
    return find_standard_column(builder.table, "quantity", [*rule.column_names, *builder.roles.values()])


def extract_source_columns(builder: EventBuilder, users: Vocabulary) -> SourceRows:
    """Returns the columns of `builder.unmerged_rows` that `Events` lacks. `users` decodes their user indices."""
    table = builder.table
    roles = builder.roles
    row_indices, row_keys, _, row_rewards = builder.unmerged_rows
    source_rows: SourceRows = {}
    if row_rewards.event_types:
        source_rows["types"] = row_rewards.event_types
    if row_keys.position is not None:
        source_rows["position"] = row_keys.position.astype(np.float32)
    quantity_column = find_quantity_column(builder)
    if quantity_column:
        quantities, _ = parse_numbers(table.frame[quantity_column])
        source_rows["quantity"] = quantities[row_indices].astype(np.float32)
    if "request" in roles:
        source_rows["request"] = _hash_column(table, roles["request"], row_indices, row_keys.request)

    is_first_row = mark_group_starts(row_keys.user)
    user_ids = users.decode(row_keys.user[is_first_row])
    is_anonymous_user = np.zeros(len(user_ids), bool)
    # The device column has no role while every row has a user id, but a new row may lack one.
    device_column = roles.get("device") or find_standard_column(table, "device", list(roles.values()))
    fallback_columns: dict[Literal["visit", "device"], str | None] = {
        "visit": roles.get("visit"),
        "device": device_column,
    }
    for role, column in fallback_columns.items():
        if not column:
            continue
        label_keys = row_keys.visit if role == "visit" else None
        source_rows[role] = _hash_column(table, column, row_indices, label_keys)
        first_labels = _read_labels_at_rows(table, column, row_indices[is_first_row])
        is_anonymous_user |= user_ids.eq_missing(f"{role}:" + first_labels).to_numpy()
        if role == "device":
            is_anonymous_user |= user_ids.eq_missing(first_labels).to_numpy()
    if "user" in roles and is_anonymous_user.any():
        source_rows["is_anonymous"] = is_anonymous_user[np.cumsum(is_first_row) - 1]
    return source_rows


def extract_merge_columns(unmerged_rows: Events, is_event: Bool[np.ndarray, " rows"], events: Events) -> SourceRows:
    """Returns the columns that restore `unmerged_rows` from `events`, which are the rows that `is_event` marks."""
    if is_event.all() and np.array_equal(unmerged_rows.reward, events.reward):
        return {}
    return {"is_event": is_event, "merged": unmerged_rows.take(~is_event), "reward": unmerged_rows.reward}
