"""The state of one HTTP worker process: its models, request handlers and background threads."""

import threading
from contextlib import suppress
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from longplay.serving import telemetry
from longplay.serving.api.batching import Batcher
from longplay.serving.api.health import StoreHealth
from longplay.serving.api.ingestion import IngestionHandler
from longplay.serving.api.model_watcher import ModelWatcher
from longplay.serving.api.user_data import UserDataHandler
from longplay.serving.maintenance.lag import MaintenanceLag, measure_lag
from longplay.serving.recommend.handler import RecommendHandler
from longplay.serving.recommend.model_cache import SERVING_BATCH_SIZES, ModelCache, ModelSnapshot
from longplay.serving.store import events
from longplay.serving.store.database import Database
from longplay.settings import ServerSettings

RECOMMEND_BATCH_SIZE = 48  # requests
FEEDBACK_REQUESTS_PER_COMMIT = 256
# The (batch size, list length) shapes that are compiled before a model serves its first request.
INITIAL_WARMUP_SHAPES = tuple((batch_size, 10) for batch_size in SERVING_BATCH_SIZES)


class ApiService:
    """Loads the models in `database`, and starts the threads that serve them with `settings`."""

    def __init__(self, database: Database, settings: ServerSettings) -> None:
        self.database = database
        self.settings = settings
        self.model_cache = ModelCache(database, INITIAL_WARMUP_SHAPES, has_holdout=settings.holdout > 0)
        self.model_cache.sync_models()

        self.recommend_handler = RecommendHandler(database, self.model_cache, settings)
        self.ingestion_handler = IngestionHandler(database, self.model_cache)
        self.user_data_handler = UserDataHandler(database, self.model_cache)
        self.recommend_batcher = Batcher(
            self.recommend_handler.handle_requests,
            RECOMMEND_BATCH_SIZE,
            settings.queue,
            periodic_task=self._evict_deleted_users,
        )
        self.feedback_batcher = Batcher(self._store_feedback, FEEDBACK_REQUESTS_PER_COMMIT, settings.queue)
        self.health = StoreHealth(database, settings.queue)
        telemetry.initialize_failure_counters()

        self._stop_event = threading.Event()
        self.watcher = ModelWatcher(database, self.model_cache, self.recommend_handler.item_state_cache)
        self.watcher.refresh_item_states()
        self._watcher_thread = threading.Thread(target=self._watch_models, daemon=True)
        self._watcher_thread.start()

    @property
    def live_snapshot(self) -> ModelSnapshot:
        """The live model, with its current items and online weights."""
        return self.model_cache.snapshots["live"]

    def measure_lag(self) -> MaintenanceLag:
        """Returns how far the store's maintenance worker is behind."""
        with self.database.begin_read() as connection:
            return measure_lag(connection, self.settings, is_online=self.live_snapshot.version.is_online)

    def _store_feedback(self, batches: list[list[dict[str, Any]]]) -> list[int | events.EventIdConflictError]:
        return events.add_events(self.database, batches)

    def _evict_deleted_users(self) -> None:
        with suppress(SQLAlchemyError):  # the next request reports it
            self.recommend_handler.evict_deleted_users()

    def _watch_models(self) -> None:
        self.watcher.poll_until_stopped(self._stop_event)

    def close(self) -> None:
        """Finishes the queued requests, stops the threads and closes the database."""
        self._stop_event.set()
        self.recommend_batcher.close()
        self.feedback_batcher.close()
        self.health.close()
        self._watcher_thread.join()
        self.database.close()
