"""Transactions on PostgreSQL, directly or through a connection pooler.

Nothing is set at startup or for the session, which a pooler would reject or lose. The driver runs in autocommit mode,
and each transaction begins with one round trip that holds BEGIN and all of its settings.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event, exc

from longplay.serving.store.tables import counters_table

STALL_TIMEOUT_SECONDS = 3  # a write transaction whose client is silent for this long is terminated
MIGRATION_LOCK_ID = 7562  # an exclusive advisory lock
WRITER_LOCK_ID = 7563  # a shared advisory lock, which identifies Longplay's write transactions in pg_locks
LOCK_NOT_AVAILABLE = "55P03"  # the SQLSTATE of lock_timeout
# idle_in_transaction_session_timeout misses a client that freezes within a statement or a pipeline.
_TERMINATE_STALLED_WRITERS_SQL = f"""
SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN pg_locks USING (pid)
WHERE locktype = 'advisory' AND classid = 0 AND objid = {WRITER_LOCK_ID} AND datname = current_database()
    AND wait_event_type = 'Client' AND state_change < now() - make_interval(secs => %s)
"""


class PostgresBackend:
    """The connections of one process to `url`. `timeout` is the seconds to wait for a connection or a lock."""

    def __init__(self, url: URL, timeout: float) -> None:
        self._timeout = timeout
        default_timeouts = {"connect_timeout": round(timeout), "tcp_user_timeout": round(1000 * timeout)}
        connect_args = {name: value for name, value in default_timeouts.items() if name not in url.query}
        connect_args["autocommit"] = True
        # A rollback, which ends each read, discards a connection's prepared statements, so writes use another pool.
        self._read_engine = create_engine(url, connect_args=connect_args, pool_timeout=timeout, hide_parameters=True)
        self._write_engine = create_engine(url, connect_args=connect_args, pool_timeout=timeout, hide_parameters=True)
        self.dialect = self._read_engine.dialect
        event.listen(self._read_engine, "connect", self._configure_connection, insert=True)
        event.listen(self._write_engine, "connect", self._configure_connection, insert=True)

    def _configure_connection(self, connection: Any, pool_record: Any) -> None:
        """Stores the statement that begins each kind of transaction. A timeout in the URL's `options` is kept."""
        backend_pid, synchronous_commit, client_settings = connection.execute(
            "SELECT pg_backend_pid(), current_setting('synchronous_commit'),"
            " ARRAY(SELECT name FROM pg_settings WHERE source = 'client')"
        ).fetchone()
        if backend_pid != connection.info.backend_pid:
            connection.prepare_threshold = None  # a pooler may run the next transaction on another backend

        def format_default_timeout(name: str, seconds: float) -> str:
            if name in client_settings:
                return ""
            return f"SET LOCAL {name} = {round(1000 * seconds)};"

        # Writers queue on one row, and must see the commit that they waited for.
        read_sql = "BEGIN ISOLATION LEVEL READ COMMITTED;" + format_default_timeout("lock_timeout", self._timeout)
        write_sql = read_sql + format_default_timeout("idle_in_transaction_session_timeout", STALL_TIMEOUT_SECONDS)
        write_sql += f"SELECT pg_advisory_xact_lock_shared({WRITER_LOCK_ID});"
        durable_sql = write_sql
        if synchronous_commit != "remote_apply":  # the only level that is stricter than "on"
            durable_sql += "SET LOCAL synchronous_commit = on;"
        pool_record.info["read"] = read_sql
        pool_record.info["asynchronous"] = write_sql + "SET LOCAL synchronous_commit = off"
        pool_record.info["durable"] = durable_sql + f"UPDATE {counters_table.name} SET seq = seq"
        pool_record.info["migration"] = durable_sql + f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK_ID})"

    def _begin_transaction(self, kind: str, *, retry: bool = True) -> Connection:
        """Returns a connection in a transaction of `kind`: read, asynchronous, durable or migration.

        A pooled connection may have been closed while idle. Nothing has been written yet, so one `retry` is safe.
        """
        engine = self._read_engine if kind == "read" else self._write_engine
        connection = engine.connect()
        try:
            connection.exec_driver_sql(connection.info[kind])
        except BaseException as error:
            connection.close()
            if retry and isinstance(error, exc.DBAPIError) and error.connection_invalidated:
                # SQLAlchemy has discarded the pool's other connections too.
                return self._begin_transaction(kind, retry=False)
            raise
        return connection

    @contextmanager
    def _run_transaction(self, kind: str) -> Iterator[Connection]:
        """Yields a transaction of `kind`, and commits it. After a lock timeout, it terminates stalled writers."""
        try:
            with self._begin_transaction(kind) as connection:
                yield connection
                connection.commit()
        except exc.DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) == LOCK_NOT_AVAILABLE:
                with suppress(exc.SQLAlchemyError), self.begin_read() as connection:
                    connection.exec_driver_sql(_TERMINATE_STALLED_WRITERS_SQL, (STALL_TIMEOUT_SECONDS,))
            raise

    def begin_read(self) -> Connection:
        """Returns a connection on which each statement sees the latest commit."""
        return self._begin_transaction("read")

    def begin_write(self, *, durable: bool) -> AbstractContextManager[Connection]:
        """Returns a transaction. If `durable`, it locks the counter row at once, and its commit is synced to disk."""
        return self._run_transaction("durable" if durable else "asynchronous")

    def begin_migration(self) -> AbstractContextManager[Connection]:
        """Returns a durable transaction, which needs no table to exist and excludes other migrations."""
        return self._run_transaction("migration")

    def close(self) -> None:
        """Closes all connections."""
        self._read_engine.dispose()
        self._write_engine.dispose()
