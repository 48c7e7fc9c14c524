"""`/health` while the store is locked, full or failing."""

import sqlite3
from contextlib import closing

import psycopg
import pytest
from sqlalchemy.exc import OperationalError

from longplay.serving.api import health
from longplay.serving.store import events


@pytest.fixture(autouse=True)
def _disable_probe_interval(monkeypatch):
    monkeypatch.setattr(health, "PROBE_INTERVAL_SECONDS", 0)


@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_health_fails_while_store_is_locked(serve, db, monkeypatch):
    worker = serve("popularity")
    connect = psycopg.connect if "://" in db else sqlite3.connect
    with closing(connect(db)) as connection, monkeypatch.context() as patch:
        patch.setattr(health, "PROBE_TIMEOUT_SECONDS", 0.2)
        connection.execute("UPDATE longplay_meta SET seq = seq")
        response = worker.get("/health")
        assert response.status_code == 503
        assert "locked" in response.text
    assert worker.get("/health").json() == {"status": "ok", "model": 1}


def test_health_fails_while_store_is_full_even_without_traffic(serve):
    worker = serve("popularity")
    for max_page_count, expected_status in ((1, 503), (10**6, 200)):
        with worker.service.database.begin_write() as connection:
            connection.exec_driver_sql(f"PRAGMA max_page_count={max_page_count}")
        assert worker.get("/health").status_code == expected_status


def test_health_fails_while_requests_fail_even_if_probe_succeeds(serve, monkeypatch):
    worker = serve("popularity")
    event = {"user": 1, "item": 1, "reward": 1}

    def raise_disk_full(*_):
        raise OperationalError("INSERT", None, OSError("No space left on device"))

    with monkeypatch.context() as patch:
        patch.setattr(events, "add_events", raise_disk_full)
        assert worker.post("/feedback", json=event).status_code == 503
        assert worker.get("/health").status_code == 503
    assert worker.post("/feedback", json=event).status_code == 200
    assert worker.get("/health").status_code == 200
