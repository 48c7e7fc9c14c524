"""Transactions and checkpoints on a SQLite file in WAL mode.

Most SQLite releases from 3.7.0 to 3.51.2 lose committed transactions if a writer resets the WAL while a checkpoint
is starting (https://sqlite.org/wal.html#the_wal_reset_bug). So automatic checkpoints are off, and each checkpoint
runs while a second connection has a transaction open. That transaction holds one of two kinds of read lock. Locks 1
and up stop any writer from resetting the WAL. Lock 0 stops the checkpoint from copying frames and from recording
progress. Both are file locks, which hold against other processes too.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc

MAX_WAL_BYTES = 64 * 2**20  # above this size, a commit is followed by a checkpoint that blocks writers
WAL_CHECK_SECONDS = 0.1  # the minimum interval between two checks of that size
CHECKPOINT_LOCK_SECONDS = 0.1  # how long a blocking checkpoint waits for the write lock
TRUNCATE_ATTEMPTS = 3


def _create_engine(url: URL, synchronous: str, lock_timeout: float, pool_timeout: float) -> Engine:
    """`synchronous` is the value of that pragma. Both timeouts are in seconds."""
    engine = create_engine(url, connect_args={"timeout": lock_timeout}, pool_timeout=pool_timeout, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA wal_autocheckpoint=0")
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA secure_delete=ON")
        connection.execute(f"PRAGMA synchronous={synchronous}")
        # A reset then truncates the file to this size, so a larger file has been filled since the last reset.
        connection.execute(f"PRAGMA journal_size_limit={MAX_WAL_BYTES}")

    return engine


class SqliteBackend:
    """The connections of one process to the file at `url`. `timeout` is the seconds to wait for a lock."""

    def __init__(self, url: URL, timeout: float) -> None:
        self._timeout = timeout
        self._wal_path = Path(f"{Path(str(url.database)).resolve()}-wal")
        self._durable_engine = _create_engine(url, "FULL", timeout, timeout)
        self._engine = _create_engine(url, "NORMAL", timeout, timeout)
        self._checkpoint_engine = _create_engine(url, "NORMAL", CHECKPOINT_LOCK_SECONDS, timeout)
        self.dialect = self._engine.dialect
        # SQLite makes a second writer sleep and retry, which takes longer than waiting for this lock.
        self._write_lock = threading.Lock()
        self._next_wal_check_time = 0.0

    def begin_read(self) -> Connection:
        """Returns a connection on which each statement sees the latest commit."""
        return self._engine.connect()

    @contextmanager
    def begin_write(self, *, durable: bool) -> Iterator[Connection]:
        """Yields a transaction. If `durable`, it takes the write lock at once, and its commit is synced to disk."""
        engine = self._durable_engine if durable else self._engine
        if not self._write_lock.acquire(timeout=self._timeout):
            raise exc.TimeoutError(f"Another thread held the SQLite write lock for {self._timeout} seconds.")
        try:
            with engine.begin() as connection:
                if durable:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
            if time.monotonic() >= self._next_wal_check_time:
                self._limit_wal_size()
        finally:
            self._write_lock.release()

    def begin_migration(self) -> AbstractContextManager[Connection]:
        """Returns a durable transaction, which needs no table to exist."""
        return self.begin_write(durable=True)

    def _limit_wal_size(self) -> None:
        """Runs a checkpoint that blocks writers if the WAL is over `MAX_WAL_BYTES`.

        Under constant writes a concurrent checkpoint never reaches the WAL's end, which a reset requires.
        """
        self._next_wal_check_time = time.monotonic() + WAL_CHECK_SECONDS
        with suppress(exc.SQLAlchemyError, OSError):  # the commit succeeded, and a later one retries
            if self._wal_path.stat().st_size > MAX_WAL_BYTES:
                self._run_checkpoint("PASSIVE", block_writers=True)

    def _run_checkpoint(self, mode: str, *, block_writers: bool = False) -> bool:
        """Runs a checkpoint in `mode`, and returns False if that could not get its locks.

        Every mode falls back to PASSIVE, so all need the second transaction that the module's docstring describes.
        If `block_writers`, that transaction also holds the write lock.
        """
        with self._checkpoint_engine.connect() as lock_connection, self._checkpoint_engine.connect() as connection:
            lock_connection.exec_driver_sql("BEGIN IMMEDIATE" if block_writers else "BEGIN")
            lock_connection.exec_driver_sql("PRAGMA schema_version").one()  # the first read takes the read lock
            connection.exec_driver_sql("PRAGMA busy_timeout=0")  # a waiting checkpoint would make writers wait too
            try:
                result = connection.exec_driver_sql(f"PRAGMA wal_checkpoint({mode})").one()
                return not result.busy
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout={round(1000 * CHECKPOINT_LOCK_SECONDS)}")

    def checkpoint_wal(self) -> None:
        """Copies the WAL into the database file while writers continue, so that a commit seldom has to."""
        self._run_checkpoint("PASSIVE")

    def truncate_wal(self) -> bool:
        """Truncates the WAL, which holds old versions of pages. Returns False if other connections prevented it."""
        self.checkpoint_wal()
        for _ in range(TRUNCATE_ATTEMPTS):
            # TRUNCATE succeeds only if all frames were copied before its second transaction took the read lock.
            try:
                self._run_checkpoint("PASSIVE", block_writers=True)
            except exc.OperationalError as error:
                error_name = getattr(error.orig, "sqlite_errorname", "")
                if not error_name.startswith("SQLITE_BUSY"):
                    raise
            if self._run_checkpoint("TRUNCATE"):
                return True
        return False

    def close(self) -> None:
        """Closes all connections. The file's last connection checkpoints under an exclusive lock, which is safe."""
        self._checkpoint_engine.dispose()
        self._durable_engine.dispose()
        self._engine.dispose()
