"""Keeps an HTTP worker's models up to date with the store, and compiles functions before requests need them."""

import threading
from collections import deque
from typing import NamedTuple

from longplay.model.catalogue_update import RESERVED_ROW_COUNT
from longplay.serving import telemetry
from longplay.serving.recommend.item_state_cache import ItemStateCache
from longplay.serving.recommend.model_cache import SERVING_BATCH_SIZES, ModelCache, ModelSnapshot, ModelVersion
from longplay.serving.schemas import MAX_K
from longplay.serving.store.database import Database
from longplay.serving.store.events import read_latest_seq

MODEL_POLL_SECONDS = 0.5
# The (batch size, list length) shapes that are compiled in the background once a model is live.
DEFERRED_WARMUP_SHAPES = tuple((batch_size, k) for k in (32, 1, MAX_K) for batch_size in SERVING_BATCH_SIZES)


class _WarmupTask(NamedTuple):
    snapshot: ModelSnapshot | None  # None: the snapshot that is live when the task runs
    shape: tuple[int, int]


class ModelWatcher:
    """Syncs `model_cache` and `item_state_cache` with `database`, and compiles one shape between two syncs."""

    def __init__(self, database: Database, model_cache: ModelCache, item_state_cache: ItemStateCache) -> None:
        self._item_state_cache = item_state_cache
        self._database = database
        self._model_cache = model_cache
        self._warmup_tasks: deque[_WarmupTask] = deque()
        self._last_live_version: ModelVersion | None = None
        self._last_grown_item_count = 0  # the catalogue size whose next size has been queued for warmup

    @property
    def _live_snapshot(self) -> ModelSnapshot:
        return self._model_cache.snapshots["live"]

    def poll_until_stopped(self, stop_event: threading.Event) -> None:
        """Polls the store until `stop_event` is set. Of consecutive failures, only the first is logged."""
        is_failing = False
        while not stop_event.wait(0 if self._warmup_tasks else MODEL_POLL_SECONDS):
            try:
                self._model_cache.sync_models()
                self.refresh_item_states()
                self._database.checkpoint_wal()
                self._queue_new_model_warmup()
                self._queue_catalogue_growth_warmup()
                self._run_next_warmup_task()
                is_failing = False
            except Exception:
                if not is_failing:
                    telemetry.log_failure("cannot follow the store's models")
                is_failing = True

    def refresh_item_states(self) -> None:
        """Does the work on the item states that is too slow for the request path."""
        with self._database.begin_read() as connection:
            snapshots = list(self._model_cache.snapshots.values())
            self._item_state_cache.refresh_in_background(connection, snapshots, read_latest_seq(connection))

    def _queue_new_model_warmup(self) -> None:
        version = self._live_snapshot.version
        if version is self._last_live_version:
            return
        telemetry.log_message("serving", model=version.number, agent=version.agent_name)
        self._warmup_tasks = deque(_WarmupTask(None, shape) for shape in DEFERRED_WARMUP_SHAPES)
        self._last_live_version = version

    def _queue_catalogue_growth_warmup(self) -> None:
        """Queues the shapes of the next catalogue size once new items have taken half of the reserved rows."""
        snapshot = self._live_snapshot
        item_count = snapshot.model.catalogue.n_items
        if snapshot.reserved_row_count >= RESERVED_ROW_COUNT // 2 or item_count == self._last_grown_item_count:
            return
        grown_snapshot = self._model_cache.grow_catalogue(snapshot)
        self._last_grown_item_count = item_count
        urgent_tasks = [_WarmupTask(grown_snapshot, shape) for shape in self._model_cache.warmup_shapes]
        self._warmup_tasks.extendleft(reversed(urgent_tasks))
        self._warmup_tasks.extend(_WarmupTask(grown_snapshot, shape) for shape in DEFERRED_WARMUP_SHAPES)

    def _run_next_warmup_task(self) -> None:
        if not self._warmup_tasks:
            return
        task = self._warmup_tasks.popleft()
        snapshot = task.snapshot or self._live_snapshot
        snapshot.precompile_shapes([task.shape], self._model_cache.has_holdout)
