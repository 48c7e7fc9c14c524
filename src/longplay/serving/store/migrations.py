"""Creates the event store's tables, or migrates them from an earlier schema version."""

from collections.abc import Callable

from sqlalchemy import Connection, LargeBinary, insert, inspect, select, update

from longplay.errors import InputError
from longplay.serving.store.tables import counters_table, sql_metadata


def _migrate_to_version_2(connection: Connection) -> None:
    """Converts each blob to a single part, and adds the erasure columns, with no deletion applied to any model."""
    # The SQL is literal, since the definitions in `tables` follow the latest version.
    binary_type = LargeBinary().compile(connection.dialect)
    blob_name = "version || ' ' || kind"
    statements = (
        f"CREATE TABLE longplay_parts (name TEXT NOT NULL, number INTEGER NOT NULL, content {binary_type} NOT NULL,"
        " PRIMARY KEY (name, number))",
        f"INSERT INTO longplay_parts SELECT {blob_name}, 0, content FROM longplay_blobs",
        f"CREATE TEMPORARY TABLE longplay_moved AS SELECT {blob_name} AS name, version, kind FROM longplay_blobs",
        "DROP TABLE longplay_blobs",
        "CREATE TABLE longplay_blobs (name TEXT NOT NULL, version INTEGER, kind TEXT NOT NULL,"
        " until DOUBLE PRECISION NOT NULL, PRIMARY KEY (name))",
        "INSERT INTO longplay_blobs SELECT name, version, kind, 0 FROM longplay_moved",
        "DROP TABLE longplay_moved",
        "ALTER TABLE longplay_users ADD COLUMN forgotten_at DOUBLE PRECISION",
        "ALTER TABLE longplay_models ADD COLUMN scrubbed BIGINT NOT NULL DEFAULT 0",
    )
    for statement in statements:
        connection.exec_driver_sql(statement)


# The step at index i migrates version i + 1 to version i + 2.
SCHEMA_MIGRATIONS: tuple[Callable[[Connection], None], ...] = (_migrate_to_version_2,)


def get_latest_schema_version() -> int:
    """Returns the schema version that this release writes."""
    return len(SCHEMA_MIGRATIONS) + 1


def create_or_migrate_tables(connection: Connection, *, create: bool) -> None:
    """Brings the store to the latest schema version, within the transaction of `connection`.

    Raises:
        InputError: The store has a later version, or it has no tables and `create` is false.
    """
    latest_version = get_latest_schema_version()
    if not inspect(connection).has_table(counters_table.name):
        if not create:
            raise InputError(
                f"The database is not a Longplay event store: it has no table {counters_table.name}. "
                "Set --db to the one that `longplay serve` uses."
            )
        sql_metadata.create_all(connection)
        connection.execute(insert(counters_table).values(schema=latest_version))

    stored_version = connection.execute(select(counters_table.c.schema)).scalar_one()
    if stored_version > latest_version:
        raise InputError(
            f"The event store has schema version {stored_version}, and this Longplay reads up to {latest_version}. "
            "Upgrade Longplay."
        )
    if stored_version < latest_version:
        for migrate in SCHEMA_MIGRATIONS[stored_version - 1 :]:
            migrate(connection)
        connection.execute(update(counters_table).values(schema=latest_version))
