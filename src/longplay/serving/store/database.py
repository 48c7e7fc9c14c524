"""Connections to the event store, on SQLite or PostgreSQL."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Table, bindparam, func, make_url, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError

from longplay.errors import InputError
from longplay.serving.store.migrations import create_or_migrate_tables
from longplay.serving.store.postgres_backend import PostgresBackend
from longplay.serving.store.sqlite_backend import SqliteBackend
from longplay.serving.store.tables import counters_table, metadata_table

DATABASE_TIMEOUT_SECONDS = 5.0  # for a connection or a lock
_INCREMENT_STATEMENTS = {
    column.key: update(counters_table).values({column: column + bindparam("amount")}).returning(column)
    for column in (counters_table.c.seq, counters_table.c.item_revision, counters_table.c.model_revision)
}


def get_default_database_path(model_directory: Path) -> str:
    """Returns the path of the SQLite file beside `model_directory`, which is the default for `--db`."""
    return f"{model_directory.resolve()}.sqlite"


def _parse_database_url(database_url: str) -> URL:
    try:
        url = make_url(database_url) if "://" in database_url else URL.create("sqlite", database=database_url)
    except ArgumentError, ValueError:
        # The message omits the value, which may contain a password.
        raise InputError("Cannot parse --db. Give a file path, or postgresql://USER:PASSWORD@HOST/DATABASE.") from None
    backend_name = url.get_backend_name()
    if backend_name in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if backend_name != "sqlite":
        raise InputError(f"--db must be a SQLite file or a PostgreSQL database, got the scheme {backend_name!r}.")
    if url.database in (None, "", ":memory:"):
        raise InputError(f"--db must be a SQLite file or a PostgreSQL database, got the in-memory {database_url!r}.")
    return url


class Database:
    """One process's connections to an event store. Opening a store migrates it to the latest schema version.

    Args:
        database_url: A SQLite file's path, or a SQLite or PostgreSQL URL.
        create: Whether to create the store if it does not exist.

    Raises:
        InputError: The store cannot be opened.
    """

    def __init__(self, database_url: str, *, create: bool = False) -> None:
        self.url = _parse_database_url(database_url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.build_upsert = cache(self._build_upsert)
        self._get_compiled_statement = cache(self._compile_statement)
        if self.is_sqlite and not create and not Path(str(self.url.database)).is_file():
            raise InputError(
                f"There is no event store at {self.url.database}. Set --db to the one that `longplay serve` uses."
            )
        try:
            with ExitStack() as on_failure:
                self._backend = self._open_backend(create=create)
                on_failure.callback(self._backend.close)
                # Several workers may start at once, and only one may create the tables.
                with self._backend.begin_migration() as connection:
                    create_or_migrate_tables(connection, create=create)
                on_failure.pop_all()
        except ModuleNotFoundError:
            raise InputError("PostgreSQL needs a driver. Run: pip install 'longplay[postgres]'") from None
        except (DBAPIError, OSError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise InputError(f"Cannot open the event store {self.url}: {cause}. Check --db.") from None

    def _open_backend(self, *, create: bool) -> SqliteBackend | PostgresBackend:
        if not self.is_sqlite:
            return PostgresBackend(self.url, DATABASE_TIMEOUT_SECONDS)
        if create:
            Path(str(self.url.database)).touch(0o600)  # SQLite gives its -wal and -shm files the same mode
        return SqliteBackend(self.url, DATABASE_TIMEOUT_SECONDS)

    def begin_read(self) -> Connection:
        """Returns a connection on which each statement sees the latest commit."""
        return self._backend.begin_read()

    def begin_write(self) -> AbstractContextManager[Connection]:
        """Returns a transaction that is on disk once it commits. No two such transactions run at the same time.

        PostgreSQL terminates it after `postgres_backend.STALL_TIMEOUT_SECONDS` without a statement, so do any long
        computation outside it.
        """
        return self._backend.begin_write(durable=True)

    def begin_write_without_sync(self) -> AbstractContextManager[Connection]:
        """Returns a transaction whose commit survives a crash of the process, but may be lost in a power failure."""
        return self._backend.begin_write(durable=False)

    def checkpoint_wal(self) -> None:
        """Copies SQLite's WAL into the database file while writers continue, so that a commit seldom has to."""
        if isinstance(self._backend, SqliteBackend):
            self._backend.checkpoint_wal()

    def truncate_wal(self) -> bool:
        """Truncates SQLite's WAL, which holds old versions of pages. Returns False if it was in use."""
        if isinstance(self._backend, SqliteBackend):
            return self._backend.truncate_wal()
        return True

    def _build_upsert(
        self, table: Table, *updated_columns: str, set_if_null: tuple[str, ...] = (), match_column: str | None = None
    ) -> Any:
        """Returns an INSERT that updates a row whose primary key exists. Call it through the cached `build_upsert`.

        Args:
            table: The table to write.
            updated_columns: The columns to overwrite in an existing row.
            set_if_null: The columns to set in an existing row only where they are NULL.
            match_column: A column whose stored value must equal the new one. Otherwise the row is left unchanged.
        """
        dialect = sqlite if self.is_sqlite else postgresql
        statement = dialect.insert(table)
        new_values: dict[str, Any] = {name: statement.excluded[name] for name in updated_columns}
        for name in set_if_null:
            new_values[name] = func.coalesce(table.c[name], statement.excluded[name])
        condition = None
        if match_column is not None:
            condition = table.c[match_column] == statement.excluded[match_column]
        return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=new_values, where=condition)

    def _compile_statement(self, statement: Any, column_names: tuple[str, ...]) -> tuple[str, Callable[[dict], Any]]:
        """Returns the SQL of `statement`, and a function that converts a row to the driver's parameters."""
        compiled = statement.compile(dialect=self._backend.dialect, column_keys=column_names)
        get_parameters = itemgetter(*compiled.positiontup) if compiled.positional else dict
        return str(compiled), get_parameters

    def insert_raw_rows(self, connection: Connection, statement: Any, rows: list[dict[str, Any]]) -> int:
        """Executes an INSERT through the driver, at a third of the cost of `connection.execute`.

        Args:
            connection: A write transaction.
            statement: The INSERT or upsert.
            rows: Rows with the same keys, which need no column default and no type conversion.

        Returns:
            The number of rows inserted or updated.
        """
        if not rows:
            return 0
        sql, get_parameters = self._get_compiled_statement(statement, tuple(rows[0]))
        return connection.exec_driver_sql(sql, list(map(get_parameters, rows))).rowcount

    def get_metadata(self, name: str) -> Any:
        """Returns the JSON value stored under `name`, or None if there is none."""
        with self.begin_read() as connection:
            return connection.scalar(select(metadata_table.c.value).where(metadata_table.c.name == name))

    def set_metadata(self, connection: Connection, name: str, value: Any) -> None:
        """Stores `value` as JSON under `name`, within the transaction of `connection`."""
        connection.execute(self.build_upsert(metadata_table, "value"), {"name": name, "value": value})

    def close(self) -> None:
        """Closes all connections."""
        self._backend.close()


def increment_counter(connection: Connection, counter_name: str, amount: int = 1) -> int:
    """Adds `amount` to the column `counter_name` of `counters_table` on `connection`, and returns its new value."""
    return connection.execute(_INCREMENT_STATEMENTS[counter_name], {"amount": amount}).scalar_one()
