"""Writes and reads what clients send: feedback events, user deletions and item updates."""

import itertools
import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool
from sqlalchemy import Connection, bindparam, delete, insert, select

from longplay.logs.ids import Vocabulary
from longplay.model.catalogue_update import ItemUpdate
from longplay.serving.store.database import Database, increment_counter
from longplay.serving.store.feedback_log import iterate_query_chunks
from longplay.serving.store.tables import (
    counters_table,
    events_table,
    hash_user_id,
    items_table,
    requests_table,
    users_table,
)

EVENT_API_FIELDS = ("item", "reward", "time", "event", "id", "request", "visit", "position", "propensity", "context")
ID_LOOKUP_CHUNK_SIZE = 100  # events; the query matches every combination of a chunk's users and ids

_INSERT_EVENTS_STATEMENT = insert(events_table)
_EVENTS_BY_ID_QUERY = select(events_table).where(
    events_table.c.key.in_(bindparam("keys", expanding=True)), events_table.c.id.in_(bindparam("ids", expanding=True))
)

type _EventRow = dict[str, Any]
type _Fingerprints = dict[tuple[str, str], tuple]  # by user key and event id


class EventIdConflictError(Exception):
    """An event's id already belongs to a different event of the same user."""


def _get_fingerprint(row: Any) -> tuple:
    """Returns the fields that a retry of an event must repeat.

    Its time may come from the server's clock, and the reward of its event type from a later model.
    """
    return row["item"], row["event"] or row["reward"]


def _read_stored_fingerprints(connection: Connection, rows: list[_EventRow]) -> _Fingerprints:
    """Returns the fingerprints of the stored events whose ids `rows` may repeat."""
    fingerprints = {}
    for chunk in itertools.batched(rows, ID_LOOKUP_CHUNK_SIZE, strict=False):
        user_keys = list({row["key"] for row in chunk})
        event_ids = list({row["id"] for row in chunk})
        for stored_row in connection.execute(_EVENTS_BY_ID_QUERY, {"keys": user_keys, "ids": event_ids}).mappings():
            fingerprints[stored_row["key"], stored_row["id"]] = _get_fingerprint(stored_row)
    return fingerprints


def _deduplicate_batch(
    batch: list[_EventRow], known_fingerprints: _Fingerprints
) -> tuple[list[_EventRow], _Fingerprints]:
    """Returns the events of `batch` that are not in `known_fingerprints` or earlier in it, and their fingerprints.

    Raises:
        EventIdConflictError: An event repeats an id with a different fingerprint.
    """
    new_rows = []
    new_fingerprints: _Fingerprints = {}
    for row in batch:
        if row["id"] is None:
            new_rows.append(row)
            continue
        event_key = (row["key"], row["id"])
        fingerprint = _get_fingerprint(row)
        earlier_fingerprint = known_fingerprints.get(event_key) or new_fingerprints.get(event_key)
        if earlier_fingerprint is None:
            new_fingerprints[event_key] = fingerprint
            new_rows.append(row)
        elif earlier_fingerprint != fingerprint:
            raise EventIdConflictError(
                f"id={row['id']!r} belongs to a different event of this user, so nothing was stored. Use a new id."
            )
    return new_rows, new_fingerprints


def _insert_events(database: Database, connection: Connection, rows: list[_EventRow]) -> None:
    """Inserts `rows` with consecutive sequence numbers, and records each user's latest one."""
    last_seq = increment_counter(connection, "seq", len(rows))
    first_seq = last_seq - len(rows) + 1
    numbered_rows = [row | {"seq": seq} for seq, row in enumerate(rows, first_seq)]
    connection.execute(_INSERT_EVENTS_STATEMENT, numbered_rows)
    latest_seq_by_key = {row["key"]: row["seq"] for row in numbered_rows}
    # All writers lock users' rows in key order, which prevents deadlocks.
    user_rows = [{"key": key, "seq": latest_seq_by_key[key]} for key in sorted(latest_seq_by_key)]
    connection.execute(database.build_upsert(users_table, "seq"), user_rows)


def add_events(database: Database, batches: Sequence[list[_EventRow]]) -> list[int | EventIdConflictError]:
    """Stores each batch of events atomically, and all batches in one durable commit.

    Args:
        database: The store.
        batches: For each request, rows of `events_table` without `seq`.

    Returns:
        For each batch, the number of its events that were new, or the error for which none was stored.
    """
    rows_with_ids = [row for row in itertools.chain.from_iterable(batches) if row["id"] is not None]
    results: list[int | EventIdConflictError] = []
    rows_to_insert = []
    with database.begin_write() as connection:
        known_fingerprints = _read_stored_fingerprints(connection, rows_with_ids)
        for batch in batches:
            try:
                new_rows, new_fingerprints = _deduplicate_batch(batch, known_fingerprints)
            except EventIdConflictError as error:
                results.append(error)
                continue
            known_fingerprints |= new_fingerprints
            rows_to_insert += new_rows
            results.append(len(new_rows))
        if rows_to_insert:
            _insert_events(database, connection, rows_to_insert)
    return results


def list_stored_events(connection: Connection, user_ids: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the `EVENT_API_FIELDS` of the events of `user_ids` in the store of `connection`, oldest first."""
    user_keys = [hash_user_id(user_id) for user_id in user_ids]
    columns = [events_table.c[name] for name in EVENT_API_FIELDS]
    query = select(*columns).where(events_table.c.key.in_(user_keys)).order_by(events_table.c.time, events_table.c.seq)
    return [dict(row) for row in connection.execute(query).mappings()]


def delete_stored_users(database: Database, *user_ids: str) -> int:
    """Deletes the events and requests of `user_ids` from `database`, and returns the number of events deleted.

    Each user's row becomes a tombstone, which hides their history in models that were trained earlier.
    """
    user_keys = sorted({hash_user_id(user_id) for user_id in user_ids})
    with database.begin_write() as connection:
        seq = increment_counter(connection, "seq")
        tombstone = {
            "seq": seq,
            "deletion_seq": seq,
            "deleted_at": time.time(),
            "returned": None,
            "enrolled": None,
            "held_out": None,
        }
        # The tombstone is written first: it waits for a worker that is logging a request of these users, and stops any
        # later one.
        user_rows = [{"key": key} | tombstone for key in user_keys]
        connection.execute(database.build_upsert(users_table, *tombstone), user_rows)
        connection.execute(delete(requests_table).where(requests_table.c.key.in_(user_keys)))
        return connection.execute(delete(events_table).where(events_table.c.key.in_(user_keys))).rowcount


def get_deletions(connection: Connection, user_keys: Collection[str]) -> dict[str, int]:
    """Returns the sequence number of the latest deletion of each of `user_keys` that has been deleted."""
    deletion_seqs: dict[str, int] = {}
    for key_chunk in iterate_query_chunks(user_keys):
        query = select(users_table.c.key, users_table.c.deletion_seq).where(
            users_table.c.key.in_(key_chunk), users_table.c.deletion_seq > 0
        )
        deletion_seqs |= dict(connection.execute(query).all())
    return deletion_seqs


def get_deletions_since(connection: Connection, after_seq: int) -> dict[str, int]:
    """Returns the sequence number of the latest deletion of each user deleted after `after_seq`, by user key."""
    query = select(users_table.c.key, users_table.c.deletion_seq).where(users_table.c.deletion_seq > after_seq)
    return dict(connection.execute(query).all())


def mark_deleted_users(user_ids: Vocabulary, deleted_keys: Collection[str]) -> Bool[np.ndarray, " users"]:
    """Returns a mask over `user_ids.names` of the users whose key is in `deleted_keys`.

    The key of a variant of an id, such as 7.0 for 7, counts too, unless that variant is another user's id.
    """
    if not deleted_keys:
        return np.zeros(len(user_ids.names), bool)
    is_deleted = []
    for user_id in user_ids.names:
        is_deleted.append(any(hash_user_id(variant) in deleted_keys for variant in user_ids.list_variants(user_id)))
    return np.array(is_deleted, bool)


def upsert_item(database: Database, id_variants: Sequence[str], changes: dict[str, Any]) -> ItemUpdate:
    """Adds or updates an item, and returns all of its stored fields.

    Args:
        database: The store.
        id_variants: The equivalent forms of the item's id. A new item is stored under the first.
        changes: New values for fields of `ItemUpdate`. A field or a feature that it omits keeps its value.
    """
    item_query = (
        select(items_table.c.id, items_table.c.listing)
        .where(items_table.c.id.in_(id_variants))
        .order_by(items_table.c.first.desc())
    )
    with database.begin_write() as connection:
        item_revision = increment_counter(connection, "item_revision")
        stored_row = connection.execute(item_query).first()
        if stored_row is None:
            item_id = id_variants[0]
            old_fields: dict[str, Any] = {"added": time.time()}
        else:
            item_id, old_fields = stored_row
        new_fields = old_fields | changes
        if old_fields.get("features") and changes.get("features") is not None:
            new_fields["features"] = old_fields["features"] | changes["features"]
        row = {"id": item_id, "first": item_revision, "latest": item_revision, "listing": new_fields}
        connection.execute(database.build_upsert(items_table, "latest", "listing"), row)
    return ItemUpdate(item_id, **new_fields)


def get_item_updates_since(connection: Connection, item_revision: int) -> list[ItemUpdate]:
    """Returns the items that changed after `item_revision`, in the order in which they were first stored."""
    query = (
        select(items_table.c.id, items_table.c.listing)
        .where(items_table.c.latest > item_revision)
        .order_by(items_table.c.first)
    )
    return [ItemUpdate(item_id, **fields) for item_id, fields in connection.execute(query)]


def read_latest_seq(connection: Connection) -> int:
    """Returns the sequence number of the latest event or deletion that `connection` sees."""
    return connection.execute(select(counters_table.c.seq)).scalar_one()
