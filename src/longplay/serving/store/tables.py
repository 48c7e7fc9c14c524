"""The event store's tables, and the formats of their keys.

The SQL names are part of the stored format. Any change to a table needs a step in `migrations`. All times are Unix
seconds, and a `seq` is the sequence number that orders events and user deletions.
"""

import hashlib

from sqlalchemy import JSON, BigInteger, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text

sql_metadata = MetaData()
NULLABLE_JSON = JSON(none_as_null=True)

# It has one row. Every durable write locks that row first, so writers are serialised and `seq` commits in order.
counters_table = Table(
    "longplay_meta",
    sql_metadata,
    Column("schema", Integer, nullable=False),  # the schema version
    Column("seq", BigInteger, nullable=False, default=0),  # of the latest event or deletion
    Column("stock", BigInteger, key="item_revision", nullable=False, default=0),  # counts changes to items
    Column("shelf", BigInteger, key="model_revision", nullable=False, default=0),  # counts changes to models
    Column("origin", Text),  # the checksum of the model with which a server was last started
)
events_table = Table(
    "longplay_events",
    sql_metadata,
    Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("key", Text, nullable=False),  # `hash_user_id` of `user`
    Column("user", Text, nullable=False),
    Column("id", Text),  # the client's idempotency key
    Column("item", Text, nullable=False),
    Column("reward", Double, nullable=False),
    Column("event", Text),  # the event type
    Column("time", Double, nullable=False),  # by the client's clock, if it sent one
    Column("received", Double, nullable=False),  # by the server's clock
    Column("request", Text),
    Column("visit", Text),
    Column("position", Integer),
    Column("propensity", Double),
    Column("context", NULLABLE_JSON),
    Index("longplay_events_of_user", "key", "id", unique=True),
    Index("longplay_events_of_request", "request"),
)
requests_table = Table(
    "longplay_requests",
    sql_metadata,
    Column("id", Text, primary_key=True),  # starts with `format_request_id_prefix` of `received`
    Column("key", Text),  # the user's key
    Column("time", Double, nullable=False),
    Column("received", Double, nullable=False),
    Column("milliseconds", Double, nullable=False),  # the latency
    Column("model", Integer, nullable=False),  # the model's version
    Column("arm", Text, nullable=False),  # live, canary, holdout or shadow
    Column("failed", Integer, nullable=False),  # 1 if the model failed, and the fallback was returned
    Column("detail", Text, nullable=False),  # JSON: `feedback_log.RequestDetail`
    Index("longplay_requests_of_user", "key"),
)
# The key is a hash, so that a deleted user's tombstone does not contain their id.
users_table = Table(
    "longplay_users",
    sql_metadata,
    Column("key", Text, primary_key=True),
    Column("seq", BigInteger, nullable=False, default=0),  # of the user's latest event or deletion
    Column("forgotten", BigInteger, key="deletion_seq", nullable=False, default=0),  # of the latest deletion, or 0
    Column("forgotten_at", Double, key="deleted_at"),  # the time of that deletion
    Column("returned", Text),  # JSON: the current visit, and the items returned in it
    Column("enrolled", Double),  # the time of the user's first request
    Column("held_out", Integer),  # 1 if the user was then in the holdout
    Index("longplay_users_forgotten", "deletion_seq"),
)
items_table = Table(
    "longplay_items",
    sql_metadata,
    Column("id", Text, primary_key=True),
    Column("first", BigInteger, nullable=False),  # the item revision of the first update
    Column("latest", BigInteger, nullable=False, index=True),  # the item revision of the latest update
    Column("listing", NULLABLE_JSON, nullable=False),  # the fields of an `ItemUpdate`
)
# `GET /status` returns these columns by name.
models_table = Table(
    "longplay_models",
    sql_metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("agent", Text, nullable=False),
    Column("origin", Text, nullable=False),  # "folder" (`serve`), "deployed" (`deploy`) or "learned" (a refit)
    Column("status", Text, nullable=False),  # live, canary, previous, retired or rejected
    Column("reason", Text, nullable=False),  # for that status
    Column("created", Double, nullable=False),
    Column("since", Double, nullable=False),  # the time at which it got that status
    Column("absorbed", BigInteger, nullable=False),  # the last `seq` in its training log
    Column("learned", BigInteger, nullable=False, default=0),  # the last `seq` applied to its online weights
    Column("revision", BigInteger, nullable=False, default=0),  # of those weights
    Column("scrubbed", BigInteger, nullable=False, default=0),  # the `seq` of the last deletion applied to its file
)
blobs_table = Table(
    "longplay_blobs",
    sql_metadata,
    Column("name", Text, primary_key=True),
    Column("version", Integer),  # of its model; NULL while the blob is being written or deleted
    Column("kind", Text, nullable=False),  # "model", or "learned" for online weights
    Column("until", Double, nullable=False),  # the time from which it may be deleted, if `version` is NULL
)
blob_parts_table = Table(
    "longplay_parts",
    sql_metadata,
    Column("name", Text, primary_key=True),  # of the blob
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("content", LargeBinary, nullable=False),
)
metadata_table = Table(
    "longplay_notes",
    sql_metadata,
    Column("name", Text, primary_key=True),
    Column("value", NULLABLE_JSON, nullable=False),
)


def hash_user_id(user_id: str) -> str:
    """Returns the key under which `user_id` is stored: 32 hexadecimal digits."""
    return hashlib.blake2b(user_id.encode(), digest_size=16).hexdigest()


def format_request_id_prefix(received_at: float) -> str:
    """Returns the start of the id of a request that arrived at `received_at`, in Unix seconds.

    Ids therefore sort by time: the index grows at its end, and a range of ids is a time interval.
    """
    return f"{int(received_at * 1000):012x}"
