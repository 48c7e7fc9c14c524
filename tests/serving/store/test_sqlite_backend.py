"""Checkpoints of SQLite's WAL."""

import sqlite3
import stat
from contextlib import closing, suppress
from pathlib import Path

import pytest
from sqlalchemy import Engine, event

from longplay.serving.store import sqlite_backend
from longplay.serving.store.database import increment_counter


def read_wal_salt(database_path):
    """Returns the bytes of the WAL's header that a reset changes."""
    return Path(f"{database_path}-wal").read_bytes()[16:24]


@pytest.mark.parametrize("operation", ["checkpoint_wal", "truncate_wal", "commit"])
def test_checkpoint_records_no_progress_in_wal_that_was_reset_at_its_start(db, open_database, monkeypatch, operation):
    """That interleaving is SQLite's WAL-reset bug. Another connection commits at the start of each checkpoint."""
    database = open_database(db)
    other_connection = sqlite3.connect(db, timeout=0, isolation_level=None)
    checkpoint_results = []

    def commit_before_checkpoint(connection, cursor, statement, *_):
        if "wal_checkpoint" not in statement:
            return
        salt_before = read_wal_salt(db)
        with suppress(sqlite3.OperationalError):
            other_connection.execute("UPDATE longplay_meta SET stock = stock + 1")
        was_reset = read_wal_salt(db) != salt_before
        with closing(cursor.connection.execute(statement)) as result:
            copied_frame_count = result.fetchone()[2]
        checkpoint_results.append((was_reset, copied_frame_count))

    database.checkpoint_wal()  # all frames are copied, so the next commit resets the WAL
    monkeypatch.setattr(sqlite_backend, "MAX_WAL_BYTES", 0)
    monkeypatch.setattr(database._backend, "_next_wal_check_time", 0)
    event.listen(Engine, "before_cursor_execute", commit_before_checkpoint)
    try:
        if operation == "commit":
            with database.begin_write() as connection:
                increment_counter(connection, "seq")
        else:
            getattr(database, operation)()
    finally:
        event.remove(Engine, "before_cursor_execute", commit_before_checkpoint)
        other_connection.close()

    assert checkpoint_results
    for was_reset, copied_frame_count in checkpoint_results:
        if was_reset:
            assert copied_frame_count == 0


def test_wal_stays_bounded_and_private_without_automatic_checkpoints(db, open_database, monkeypatch):
    monkeypatch.setattr(sqlite_backend, "MAX_WAL_BYTES", 200_000)
    monkeypatch.setattr(sqlite_backend, "WAL_CHECK_SECONDS", 0)
    database = open_database(db)
    for begin_transaction in (database.begin_read, database.begin_write, database.begin_write_without_sync):
        with begin_transaction() as connection:
            assert connection.exec_driver_sql("PRAGMA wal_autocheckpoint").scalar() == 0

    wal_path = Path(f"{db}-wal")
    for index in range(100):
        with database.begin_write_without_sync() as connection:
            database.set_metadata(connection, str(index), "x" * 20_000)
        assert wal_path.stat().st_size < 300_000

    file_modes = {stat.S_IMODE(path.stat().st_mode) for path in wal_path.parent.glob("store.sqlite*")}
    assert file_modes == {0o600}
    assert database.truncate_wal()
    assert wal_path.stat().st_size == 0
