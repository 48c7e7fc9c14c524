"""Writes a small event store of the latest schema version, with a row in each table, and its export.

Run it once for each new schema version.
"""

import gzip
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import polars as pl

from longplay.serving.api.ingestion import IngestionHandler
from longplay.serving.maintenance.worker import MaintenanceWorker
from longplay.serving.recommend.handler import QueuedRequest, RecommendHandler
from longplay.serving.recommend.model_cache import ModelCache
from longplay.serving.schemas import FeedbackRequest, RecommendRequest
from longplay.serving.store import events, registry
from longplay.serving.store.database import Database
from longplay.serving.store.export import export_feedback
from longplay.serving.store.migrations import get_latest_schema_version
from longplay.settings import ServerSettings

FORMATS_DIRECTORY = Path(__file__).parent
MODEL_DIRECTORY = FORMATS_DIRECTORY.parents[2] / "model/formats/1/ucb"
REQUEST_TIME = 1_768_600_000


def populate_store(database):
    """Adds an item, a request, a click, a deleted user and a lease to `database`."""
    settings = ServerSettings(holdout=0)
    model_cache = ModelCache(database)
    model_cache.sync_models()
    events.upsert_item(database, ["added"], {"tags": ["t1"]})

    request = RecommendRequest(user="1", k=3, time=REQUEST_TIME, context={"device": 1})
    recommend_handler = RecommendHandler(database, model_cache, settings)
    (response,) = recommend_handler.handle_requests([QueuedRequest(request, time.time())])
    click = FeedbackRequest(
        user="1", item=response["items"][2]["item"], event="click", request=response["request"], time=REQUEST_TIME + 9
    )
    event_rows = IngestionHandler(database, model_cache).build_event_rows([click])
    events.add_events(database, [event_rows])

    events.delete_stored_users(database, "2")
    MaintenanceWorker(database, settings).renew_lease(0)


def write_fixtures(output_directory):
    """Writes the dump and the export to `output_directory`."""
    schema_version = get_latest_schema_version()
    with tempfile.TemporaryDirectory() as temporary_directory:
        database_path = f"{temporary_directory}/store"
        registry.register_startup_model(MODEL_DIRECTORY, database_path)
        with closing(Database(database_path)) as database:
            populate_store(database)
            pl.concat(export_feedback(database)).write_csv(output_directory / f"{schema_version}.csv")
        with closing(sqlite3.connect(database_path)) as connection:
            sql_dump = "\n".join(connection.iterdump())
    (output_directory / f"{schema_version}.sql.gz").write_bytes(gzip.compress(sql_dump.encode(), mtime=0))


if __name__ == "__main__":
    write_fixtures(FORMATS_DIRECTORY)
