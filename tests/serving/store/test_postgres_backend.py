"""Transactions on PostgreSQL under concurrency, with stalled clients, and with other session settings."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psycopg
import pytest
from postgres_server import find_pgbouncer
from sqlalchemy import Engine, event, func, insert, select
from sqlalchemy.exc import OperationalError

from longplay.serving.store import blobs, postgres_backend
from longplay.serving.store.database import Database, increment_counter
from longplay.serving.store.tables import counters_table, metadata_table

pytestmark = pytest.mark.parametrize("db", ["postgres"], indirect=True)


def increment_seq(database):
    with database.begin_write() as connection:
        return increment_counter(connection, "seq")


def assert_concurrent_writes_succeed(database):
    def insert_metadata_rows(transaction_index):
        rows = [{"name": f"{transaction_index} {row_index}", "value": row_index} for row_index in range(3)]
        with database.begin_write() as connection:
            connection.execute(insert(metadata_table), rows)
            return increment_counter(connection, "seq")

    with ThreadPoolExecutor(4) as executor:
        seqs = sorted(executor.map(insert_metadata_rows, range(60)))
    assert seqs == list(range(1, 61))
    with database.begin_read() as connection:
        assert connection.scalar(select(func.count()).select_from(metadata_table)) == 180
        streamed_rows = connection.execute(select(metadata_table).execution_options(yield_per=7)).all()
        assert len(streamed_rows) == 180


def test_writer_stalled_between_statements_delays_others_and_commits_nothing(db, open_database, monkeypatch):
    monkeypatch.setattr(postgres_backend, "STALL_TIMEOUT_SECONDS", 0.5)
    stalled_transaction = open_database(db).begin_write()
    stalled_connection = stalled_transaction.__enter__()
    increment_counter(stalled_connection, "seq", 100)

    assert increment_seq(open_database(db)) == 1
    with pytest.raises(Exception, match=r"idle-in-transaction|closed"):
        stalled_transaction.__exit__(None, None, None)


def test_writer_stalled_in_pipeline_is_terminated_and_foreign_writer_is_not(db, open_database, monkeypatch):
    monkeypatch.setattr(postgres_backend, "STALL_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr("longplay.serving.store.database.DATABASE_TIMEOUT_SECONDS", 0.7)
    database = open_database(db)
    with psycopg.connect(db) as foreign_connection:
        foreign_connection.execute("UPDATE longplay_meta SET seq = 10")
        with pytest.raises(OperationalError, match="lock timeout"):
            increment_seq(database)

    stalled_transaction = open_database(db).begin_write()
    stalled_connection = stalled_transaction.__enter__()
    libpq_connection = stalled_connection.connection.driver_connection.pgconn
    libpq_connection.enter_pipeline_mode()
    libpq_connection.send_query_params(b"UPDATE longplay_meta SET seq = 100", None)
    libpq_connection.flush()  # no Sync message follows
    with pytest.raises(OperationalError, match="lock timeout"):
        increment_seq(database)
    assert increment_seq(database) == 11

    libpq_connection.finish()
    with pytest.raises(OperationalError):
        stalled_transaction.__exit__(None, None, None)


def test_slow_model_upload_neither_blocks_feedback_nor_times_out(db, open_database, monkeypatch):
    monkeypatch.setattr(postgres_backend, "STALL_TIMEOUT_SECONDS", 0.5)
    database = open_database(db)

    def delay_part_insert(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO longplay_parts"):
            time.sleep(0.6)
            assert increment_seq(database) == 1

    event.listen(Engine, "before_cursor_execute", delay_part_insert)
    try:
        with blobs.stage_blob(database, io.BytesIO(b"weights")):
            assert increment_seq(database) == 2
    finally:
        event.remove(Engine, "before_cursor_execute", delay_part_insert)


def test_url_options_apply_but_cannot_make_feedback_asynchronous(db, open_database):
    with psycopg.connect(db) as connection:
        connection.execute("CREATE SCHEMA tenant")
    options = "-csearch_path%3Dtenant%20-clock_timeout%3D9s%20-csynchronous_commit%3Doff"
    database = open_database(f"{db}?options={options}")
    with database.begin_write() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM tenant.longplay_meta").scalar() == 1
        assert connection.exec_driver_sql("SHOW lock_timeout").scalar() == "9s"
        assert connection.exec_driver_sql("SHOW synchronous_commit").scalar() == "on"


@pytest.mark.parametrize("method_name", ["begin_read", "begin_write", "begin_write_without_sync"])
def test_first_transaction_succeeds_after_idle_connections_were_closed(db, open_database, method_name):
    database = open_database(db)
    with database.begin_read(), database.begin_read(), database.begin_write(), database.begin_write_without_sync():
        pass  # each pool now has two connections
    with psycopg.connect(db) as connection:
        terminated_backends = connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE datname = current_database() AND pid != pg_backend_pid()"
        ).fetchall()
    assert len(terminated_backends) >= 4

    begin_transaction = getattr(database, method_name)
    with begin_transaction() as connection:
        assert connection.scalar(select(counters_table.c.seq)) == 0


@pytest.mark.parametrize("isolation_level", ["repeatable read", "serializable"])
def test_concurrent_writes_succeed_under_any_default_isolation_level(db, open_database, isolation_level):
    database_name = Path(db).name
    with psycopg.connect(db) as connection:
        connection.execute(f"ALTER DATABASE {database_name} SET default_transaction_isolation = '{isolation_level}'")
    assert_concurrent_writes_succeed(open_database(db))


def test_transaction_that_raises_is_rolled_back(db, open_database):
    database = open_database(db)
    for begin_transaction in (database.begin_write, database.begin_write_without_sync):
        with suppress(KeyError), begin_transaction() as connection:
            increment_counter(connection, "seq")
            raise KeyError
    assert increment_seq(database) == 1


def test_pgbouncer_transaction_pooling_works_and_leaks_no_setting(db, postgres):
    if not find_pgbouncer():
        pytest.skip("needs pgbouncer")
    with postgres.run_pgbouncer(db) as pooled_url, closing(Database(pooled_url, create=True)) as database:
        assert_concurrent_writes_succeed(database)
        with psycopg.connect(pooled_url) as connection:
            assert connection.execute("SHOW lock_timeout").fetchone() == ("0",)
