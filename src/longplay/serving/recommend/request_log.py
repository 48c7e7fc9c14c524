"""The store's side of a request: reads the user's row, and logs the request unless the user has been deleted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, insert, select

from longplay.logs.ids import Vocabulary
from longplay.serving.recommend.state_cache import UserRecord
from longplay.serving.store.database import Database
from longplay.serving.store.tables import hash_user_id, requests_table, users_table

# Building a statement takes longer than running it.
_SELECT_USERS = select(
    users_table.c.key, users_table.c.seq, users_table.c.deletion_seq, users_table.c.returned, users_table.c.deleted_at
).where(users_table.c.key.in_(bindparam("keys", expanding=True)))
_INSERT_REQUESTS = insert(requests_table)


class RequestLogEntry(NamedTuple):
    """The rows that one request writes."""

    request_row: dict[str, Any]
    user_row: dict[str, Any]  # its "deletion_seq" is the value that was read, and its "key" may be None


def _find_alias_key(trained_user_ids: Vocabulary, user_id: str | None) -> str | None:
    """Returns the key of another spelling of `user_id`, such as 7.0 for 7, if the caller or the model uses one."""
    if user_id is None or (user_id.isdigit() and trained_user_ids.canonicalize_id(user_id) == user_id):
        return None
    variants = trained_user_ids.list_variants(user_id)
    return hash_user_id(variants[1]) if len(variants) > 1 else None


def read_user_records(
    connection: Connection, trained_user_ids: Vocabulary, user_ids: Sequence[str | None]
) -> tuple[list[UserRecord], dict[str | None, float]]:
    """Reads the rows of `user_ids` in one query.

    Args:
        connection: A connection to the store.
        trained_user_ids: The live model's user ids, which determine the other spellings of an id.
        user_ids: Each request's user id, or None.

    Returns:
        A record for each of `user_ids`, and by key the time of each deleted user's latest deletion.
    """
    keys = [hash_user_id(user_id) if user_id else None for user_id in user_ids]
    alias_keys = [_find_alias_key(trained_user_ids, user_id) for user_id in user_ids]
    query_keys = [key for key in keys + alias_keys if key]
    fields_by_key = {}
    deletion_time_by_key = {}
    for key, seq, deletion_seq, returned_json, deleted_at in connection.execute(_SELECT_USERS, {"keys": query_keys}):
        fields_by_key[key] = (seq, deletion_seq, returned_json)
        if deleted_at:
            deletion_time_by_key[key] = deleted_at
    records = []
    for user_id, key, alias_key in zip(user_ids, keys, alias_keys, strict=True):
        record = UserRecord(user_id, key, *fields_by_key.get(key, ()))
        if alias_key in fields_by_key:
            record = record._replace(alias=UserRecord(None, alias_key, *fields_by_key[alias_key]))
        records.append(record)
    return records, deletion_time_by_key


def write_request_log(database: Database, entries: list[RequestLogEntry]) -> None:
    """Writes `entries` to `database` in one transaction, except those of users deleted since their rows were read."""
    user_rows = [entry.user_row for entry in entries if entry.user_row["key"]]
    user_rows.sort(key=lambda user_row: user_row["key"])  # one lock order, so that two API workers cannot deadlock
    upsert_users = database.build_upsert(
        users_table, "returned", set_if_null=("enrolled", "held_out"), match_column="deletion_seq"
    )
    with database.begin_write_without_sync() as connection:
        # This locks the users' rows, so a later deletion waits for the commit and then finds these requests.
        written_count = database.insert_raw_rows(connection, upsert_users, user_rows)
        if written_count != len(user_rows):
            stored_rows = connection.execute(_SELECT_USERS, {"keys": [user_row["key"] for user_row in user_rows]})
            deletion_seq_by_key = {stored_row.key: stored_row.deletion_seq for stored_row in stored_rows}
            entries = [
                entry
                for entry in entries
                if deletion_seq_by_key.get(entry.user_row["key"], 0) == entry.user_row["deletion_seq"]
            ]
        database.insert_raw_rows(connection, _INSERT_REQUESTS, [entry.request_row for entry in entries])
