"""Stores that earlier releases wrote, and schema migrations. `formats/README.md` describes the fixtures."""

import gzip
import io
import json
import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
from sqlalchemy import MetaData, create_engine, insert, inspect, select, update
from starlette.testclient import TestClient

from longplay import InputError
from longplay.model.catalogue_update import CatalogueUpdater
from longplay.serving.api import service
from longplay.serving.api.app import create_app
from longplay.serving.api.auth import AuthMiddleware
from longplay.serving.recommend.model_cache import ModelCache
from longplay.serving.store import migrations
from longplay.serving.store.database import Database
from longplay.serving.store.export import export_feedback
from longplay.serving.store.tables import events_table, sql_metadata
from longplay.settings import ServerSettings

RELEASED_PROXY_ITEM = 25  # the index of the item whose parameters "added" had in 2-drn.jsonl
FORMATS_DIRECTORY = Path(__file__).parent / "formats"
on_both_backends = pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)


def restore_sql_dump(schema_version, sqlite_path):
    dump_path = FORMATS_DIRECTORY / f"{schema_version}.sql.gz"
    with closing(sqlite3.connect(sqlite_path)) as connection:
        connection.executescript(gzip.decompress(dump_path.read_bytes()).decode())


def copy_to_postgres(sqlite_path, postgres_url):
    source_engine = create_engine(f"sqlite:///{sqlite_path}")
    target_engine = create_engine(postgres_url.replace(":", "+psycopg:", 1))
    source_metadata = MetaData()
    with source_engine.connect() as source_connection, target_engine.begin() as target_connection:
        source_metadata.reflect(source_connection)
        for table in source_metadata.tables.values():
            rows = [dict(row) for row in source_connection.execute(select(table)).mappings()]
            for column in table.columns:
                column.type = column.type.as_generic()
            table.create(target_connection)
            target_connection.execute(insert(table), rows)
    source_engine.dispose()
    target_engine.dispose()


def assert_columns_match_latest_schema(database):
    expected_columns = {}
    for table_name, table in sql_metadata.tables.items():
        expected_columns[table_name] = {(column.name, column.nullable) for column in table.columns}
    actual_columns = {}
    with database.begin_read() as connection:
        for (_, table_name), columns in inspect(connection).get_multi_columns().items():
            actual_columns[table_name] = {(column["name"], column["nullable"]) for column in columns}
    assert actual_columns == expected_columns


@on_both_backends
@pytest.mark.parametrize("schema_version", range(1, migrations.get_latest_schema_version() + 1))
def test_store_of_each_schema_version_opens_with_all_its_data(db, schema_version, tmp_path):
    sqlite_path = tmp_path / "store.sqlite"
    restore_sql_dump(schema_version, sqlite_path)
    if db != str(sqlite_path):
        copy_to_postgres(sqlite_path, db)
    expected_export = pl.read_csv(FORMATS_DIRECTORY / f"{schema_version}.csv")
    assert expected_export.height == 3

    with closing(Database(db)) as database:
        model_cache = ModelCache(database)
        model_cache.sync_models()
        assert model_cache.snapshots["live"].item_ids[-1] == "added"
        export_csv = pl.concat(export_feedback(database)).write_csv()
        actual_export = pl.read_csv(io.StringIO(export_csv))
        assert actual_export.select(expected_export.columns).equals(expected_export)
        assert_columns_match_latest_schema(database)


def test_released_store_with_online_weights_gives_the_same_lists_and_export(db, monkeypatch):
    """The stored weights must give the release's scores from the release's inputs, so two newer inputs are fixed.

    The release read the counters that are stored with the online weights, and copied a new item from a single proxy.
    """
    monkeypatch.setattr("longplay.agents.rankers.ranker.Ranker.reads_item_states", False)
    monkeypatch.setattr(CatalogueUpdater, "_find_similar_items", lambda *_: RELEASED_PROXY_ITEM)
    Path(db).write_bytes(lzma.decompress((FORMATS_DIRECTORY / "2-drn.sqlite.xz").read_bytes()))
    exchanges = [json.loads(line) for line in (FORMATS_DIRECTORY / "2-drn.jsonl").read_text().splitlines()]
    monkeypatch.setattr(service, "INITIAL_WARMUP_SHAPES", ())
    monkeypatch.setattr("longplay.serving.api.model_watcher.DEFERRED_WARMUP_SHAPES", ())
    api_service = service.ApiService(Database(db), ServerSettings(explore=0, holdout=0))
    app = create_app(api_service, AuthMiddleware(b"", b""))

    with TestClient(app, base_url="http://127.0.0.1") as client:
        assert_columns_match_latest_schema(api_service.database)
        assert api_service.live_snapshot.online_weights.revision == 6
        assert api_service.live_snapshot.item_ids[-1] == "added"
        assert client.get("/users/2/events").json() == {"events": []}
        export_csv = pl.concat(export_feedback(api_service.database)).write_csv()
        assert export_csv == (FORMATS_DIRECTORY / "2-drn.csv").read_text()

        for exchange in exchanges:
            expected = exchange["response"]
            actual = client.post("/recommend", json=exchange["request"]).json()
            assert actual["source"] == expected["source"]
            assert actual["model"] == expected["model"]
            for actual_slot, expected_slot in zip(actual["items"], expected["items"], strict=True):
                assert actual_slot == pytest.approx(expected_slot, abs=1e-5)


@on_both_backends
def test_older_store_is_migrated_and_newer_store_is_rejected(serve, db, monkeypatch):
    worker = serve()
    worker.send_feedback({"user": "new", "item": 1, "reward": 1})

    def overwrite_event_items(connection):
        connection.execute(update(events_table).values(item="2"))

    future_version = migrations.get_latest_schema_version() + 1
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "SCHEMA_MIGRATIONS", (*migrations.SCHEMA_MIGRATIONS, overwrite_event_items))
        Database(db).close()
    assert worker.request_json("GET", "/users/new/events")["events"][0]["item"] == "2"

    with pytest.raises(InputError, match=f"schema version {future_version}"):
        Database(db)
