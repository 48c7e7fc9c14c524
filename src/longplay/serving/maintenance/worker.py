"""The maintenance worker: the process that learns, evaluates canaries, deletes old data and computes statistics.

Each server starts one beside its API workers. Only the one that holds the store's lease runs tasks.
"""

import io
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress

import jax
from sqlalchemy import Connection, delete, exists, func, select, update
from sqlalchemy.exc import SQLAlchemyError

from longplay.arrays import SECONDS_PER_DAY
from longplay.model.model import Model
from longplay.model.storage import model_file
from longplay.runtime.compilation_cache import clean_compilation_cache
from longplay.serving import telemetry
from longplay.serving.maintenance.canary import decide_canary_outcome
from longplay.serving.maintenance.daily_stats import DailyStatsAggregator
from longplay.serving.maintenance.dashboard_stats import summarise_requests
from longplay.serving.maintenance.erasure import build_erased_model_file
from longplay.serving.maintenance.holdout import compute_holdout_look
from longplay.serving.maintenance.lease import LEASE_SECONDS, Lease, LeaseLostError
from longplay.serving.maintenance.online_update import OnlineUpdater
from longplay.serving.maintenance.refit import build_refit_log, refit_model
from longplay.serving.maintenance.scheduler import TaskScheduler
from longplay.serving.recommend.model_cache import ModelCache, ModelSnapshot
from longplay.serving.recommend.online_agent import OnlineWeights
from longplay.serving.store import blobs, registry
from longplay.serving.store.database import Database, increment_counter
from longplay.serving.store.events import get_deletions_since
from longplay.serving.store.feedback_log import find_settled_seq
from longplay.serving.store.tables import (
    counters_table,
    events_table,
    format_request_id_prefix,
    models_table,
    requests_table,
)
from longplay.settings import ServerSettings
from longplay.training.memory_estimate import check_memory

SERVER_CONFIG_VARIABLE = "LONGPLAY_SERVER"  # the environment variable that passes a server's settings to its processes
TASK_POLL_SECONDS = 0.25
ONLINE_REFIT_INTERVAL_FACTOR = 24  # multiplies `refit_minutes` for an agent that learns online
PRUNE_BATCH_SIZE = 20_000  # requests


class MaintenanceWorker:
    """The maintenance tasks of `database` under `settings`. Each write of a model or of metadata checks the lease."""

    def __init__(self, database: Database, settings: ServerSettings) -> None:
        self.database = database
        self.settings = settings
        self.lease = Lease(database)
        self.scheduler = TaskScheduler()
        self.model_cache = ModelCache(database)
        self.online_updater: OnlineUpdater | None = None
        self._last_pruned_request_id = ""
        self._summarised_position: object = None  # the latest event's seq and request's id in the stored summary
        self._is_wal_truncated = False  # until it is, SQLite's WAL can hold deleted data
        self._daily_stats: DailyStatsAggregator | None = None
        self._learner_lock = threading.Lock()  # held while the online learner runs, or its models are replaced

    def renew_lease(self, duration_seconds: float = LEASE_SECONDS) -> bool:
        """Acquires or renews the lease for `duration_seconds`, where 0 releases it. Returns whether it succeeded."""
        return self.lease.acquire_or_renew(duration_seconds)

    @property
    def _live_snapshot(self) -> ModelSnapshot:
        return self.model_cache.snapshots["live"]

    @property
    def _max_reward(self) -> float:
        return self._live_snapshot.version.trained_model.log.reward_outlier_threshold

    def evaluate_canary(self) -> None:
        """Compares any canary with the live model, and promotes or rejects it once the result is clear."""
        last_look = self.database.get_metadata("trial")
        with self.database.begin_read() as connection:
            canary_row = registry.get_model_by_status(connection, "canary")
            if not canary_row:
                return
            if last_look and last_look["model"] != canary_row.version:
                last_look = None
            decision, look = decide_canary_outcome(
                connection, canary_row, last_look, time.time(), self.settings, self._max_reward
            )
        if look:
            self.lease.write_metadata("trial", look | {"model": canary_row.version})
        if not decision:
            return
        with self.lease.begin_write() as connection:
            # A concurrent deployment or rollback changes the row.
            if registry.get_model_by_status(connection, "canary") == canary_row:
                if decision.is_promoted:
                    registry.promote_canary(connection, decision.reason)
                else:
                    registry.reject_canary(connection, decision.reason)
        message = "promoted" if decision.is_promoted else "rolled back"
        telemetry.log_message(message, model=canary_row.version, reason=decision.reason)

    def update_dashboard_stats(self) -> None:
        """Stores a new holdout comparison if one is due, and a new summary if there are new events or requests."""
        last_look = self.database.get_metadata("holdout")
        latest_request_id = select(func.max(requests_table.c.id)).scalar_subquery()
        with self.database.begin_read() as connection:
            look = compute_holdout_look(connection, last_look, self.settings.holdout, time.time(), self._max_reward)
            position = connection.execute(select(counters_table.c.seq, latest_request_id)).one()
        if look:
            self.lease.write_metadata("holdout", look)
        if position != self._summarised_position:
            self._update_summary(position.seq)
            self._summarised_position = position

    def _update_summary(self, until_seq: int) -> None:
        gap_seconds = 60 * self._live_snapshot.model.log.settings.visit_gap_minutes
        max_reward = self._max_reward
        daily_stats = self._daily_stats
        if daily_stats is None or daily_stats.gap_seconds != gap_seconds or daily_stats.max_reward != max_reward:
            daily_stats = DailyStatsAggregator(gap_seconds, max_reward)
        self._daily_stats = None  # a failed update leaves it inconsistent
        with self.database.begin_read() as connection:
            summary = daily_stats.update_stats(connection, until_seq) | summarise_requests(connection)
        self._daily_stats = daily_stats
        self.lease.write_metadata("summary", summary)

    def prune_store(self) -> None:
        """Deletes the files of models that are no longer retained, and a batch of requests beyond `retention_days`.

        A request with feedback is kept, since it holds that feedback's skips and propensities.
        """
        if blobs.delete_orphaned_blobs(self.database):
            self._is_wal_truncated = False
        request_id = requests_table.c.id
        cutoff_id = format_request_id_prefix(time.time() - SECONDS_PER_DAY * self.settings.retention_days)
        query = select(request_id).where(request_id < cutoff_id, request_id > self._last_pruned_request_id)
        with self.database.begin_read() as connection:
            expired_ids = connection.scalars(query.order_by(request_id).limit(PRUNE_BATCH_SIZE)).all()
        if not expired_ids:
            return
        is_expired = request_id.between(expired_ids[0], expired_ids[-1])
        has_feedback = exists().where(events_table.c.request == request_id)
        with self.database.begin_write_without_sync() as connection:
            connection.execute(delete(requests_table).where(is_expired, ~has_feedback))
        self._last_pruned_request_id = expired_ids[-1]

    def erase_deleted_users(self) -> None:
        """Removes newly deleted users from each stored model file. The models in memory do not change."""
        loaded_models = {
            snapshot.version.number: snapshot.version.trained_model for snapshot in self.model_cache.snapshots.values()
        }
        for status in registry.RETAINED_STATUSES:
            self._erase_from_model(status, loaded_models)  # one call each, so that one file at a time is in memory
        if not self._is_wal_truncated:
            self._is_wal_truncated = self.database.truncate_wal()

    def _erase_from_model(self, status: str, loaded_models: dict[int, Model]) -> None:
        with self.database.begin_read() as connection:
            model_row = registry.get_model_by_status(connection, status)
            if not model_row:
                return
            deleted_users = get_deletions_since(connection, max(model_row.absorbed, model_row.scrubbed))
            if not deleted_users:
                return
            loaded_model = loaded_models.get(model_row.version)
            erased_file = build_erased_model_file(connection, model_row.version, deleted_users, loaded_model)
        self._is_wal_truncated = False
        update_if_retained = update(models_table).where(
            models_table.c.version == model_row.version, models_table.c.status.in_(registry.RETAINED_STATUSES)
        )
        staging = blobs.stage_blob(self.database, erased_file) if erased_file else nullcontext()
        with staging as blob_name, self.lease.begin_write() as connection:
            result = connection.execute(update_if_retained.values(scrubbed=max(deleted_users.values())))
            if result.rowcount and blob_name:
                blobs.attach_blob(connection, blob_name, model_row.version)

    def run_online_update(self) -> bool:
        """Trains a live `OnlineAgent` on a batch of new events. Returns whether more events are waiting."""
        snapshot = self._live_snapshot
        updater = self.online_updater
        self.online_updater = None  # until its weights are stored, it is ahead of the store
        if not snapshot.version.is_online:
            return False
        with self.database.begin_read() as connection:
            model_row = registry.get_model_by_status(connection, "live")
            settled_seq = find_settled_seq(connection, model_row.learned, self.settings.settle_seconds)
            if model_row.version != snapshot.version.number or model_row.revision != snapshot.online_revision:
                return False  # the model cache is stale
            if updater is None or not updater.can_continue_with(snapshot):
                updater = OnlineUpdater(connection, snapshot, model_row.learned)
            weights = updater.process_new_events(connection, snapshot, settled_seq)
        if weights:
            self._store_online_weights(model_row.version, weights, updater.cursor)
        self.online_updater = updater
        return updater.cursor < settled_seq

    def _store_online_weights(self, version_number: int, weights: OnlineWeights, cursor: int) -> None:
        """Stores `weights` and `cursor` in one transaction, if model `version_number` is still live."""
        weights_file = io.BytesIO(model_file.serialize_contents(tuple(weights)))
        update_if_live = update(models_table).where(
            models_table.c.version == version_number, models_table.c.status == "live"
        )
        with self.lease.begin_write() as connection:
            result = connection.execute(update_if_live.values(learned=cursor, revision=weights.revision))
            if result.rowcount:
                blobs.write_online_weights(connection, version_number, weights_file)
                increment_counter(connection, "model_revision")

    def refit_live_model(self) -> None:
        """If a refit is due, trains the live agent again with the new events, and registers it as the canary."""
        snapshot = self._live_snapshot
        last_attempt_time = self.database.get_metadata("refit") or 0.0
        with self.database.begin_read() as connection:
            until_seq = self._find_due_refit_seq(connection, snapshot, last_attempt_time)
            if until_seq is None:
                return
            log = build_refit_log(connection, snapshot, until_seq)
        self.lease.write_metadata("refit", time.time())
        telemetry.log_message("refitting", model=snapshot.version.number, events=log.events.row_count)
        # Under a memory limit, the kernel could kill an API worker instead, and systemd would stop the whole unit.
        check_memory(log, snapshot.version.trained_model.report["agent"])
        model = refit_model(log, snapshot.version.trained_model, self.settings.refit_seconds)
        self._register_refit(model, snapshot, until_seq)

    def _find_due_refit_seq(
        self, connection: Connection, snapshot: ModelSnapshot, last_attempt_time: float
    ) -> int | None:
        """Returns the sequence number up to which to refit the live `snapshot`, or None if no refit is due."""
        model_row = registry.get_model_by_status(connection, "live")
        if "canary" in self.model_cache.snapshots or model_row.version != snapshot.version.number:
            return None
        interval_seconds = 60 * self.settings.refit_minutes
        if snapshot.version.is_online:
            interval_seconds *= ONLINE_REFIT_INTERVAL_FACTOR
        if time.time() < max(last_attempt_time, model_row.since) + interval_seconds:
            return None
        settled_seq = find_settled_seq(connection, model_row.absorbed, self.settings.settle_seconds)
        has_enough_events = settled_seq - model_row.absorbed >= self.settings.refit_events
        if has_enough_events or get_deletions_since(connection, model_row.absorbed):
            return settled_seq
        return None

    def _register_refit(self, model: Model, live_snapshot: ModelSnapshot, last_trained_seq: int) -> None:
        """Registers `model` as the canary, and rejects it at once if only `live_snapshot` beats popularity."""
        refit_file = io.BytesIO(model_file.serialize_contents(registry.get_validated_model_fields(model)))
        with self._learner_lock:
            jax.clear_caches()  # each refit has new shapes, so compiled functions would accumulate
        clean_compilation_cache()
        with blobs.stage_blob(self.database, refit_file) as blob_name, self.lease.begin_write() as connection:
            has_canary = registry.get_model_by_status(connection, "canary") is not None
            if has_canary or registry.get_model_by_status(connection, "live").version != live_snapshot.version.number:
                return  # a model was deployed during the refit
            registry.register_canary(connection, blob_name, model.report["chosen"], "learned", last_trained_seq)
            if not _beats_popularity(model) and _beats_popularity(live_snapshot.model):
                registry.reject_canary(connection, "It lost to popularity on held-out events.")

    def run_due_tasks(self) -> None:
        """Runs the tasks that are due, except online learning. A refit or an erasure can take minutes."""
        with self._learner_lock:
            self.model_cache.sync_models()
        self.scheduler.run_if_due(self.evaluate_canary, "judge_trial", min_pause_seconds=0.5, pause_ratio=10)
        self.scheduler.run_if_due(self.update_dashboard_stats, "report", min_pause_seconds=2, pause_ratio=20)
        self.scheduler.run_if_due(self.prune_store, "prune", min_pause_seconds=10, pause_ratio=10)
        self.scheduler.run_if_due(self.erase_deleted_users, "scrub", min_pause_seconds=10, pause_ratio=20)
        if self.settings.learn:
            self.scheduler.run_if_due(self.refit_live_model, "refit", min_pause_seconds=1, pause_ratio=0)

    def run_learner_if_due(self) -> None:
        """Runs online learning if it is due. It has its own thread, so that `run_due_tasks` never delays it."""
        with self._learner_lock:
            self.model_cache.sync_models()
            self.scheduler.run_if_due(self.run_online_update, "follow", min_pause_seconds=0, pause_ratio=1)


def _beats_popularity(model: Model) -> bool:
    return model.report["response_head"]["beats_popularity"]


def _repeat_while_leader(step: Callable[[], None], is_leader: threading.Event) -> None:
    """Calls `step` for ever, and blocks whenever `is_leader` is not set."""
    while is_leader.wait():
        try:
            step()
        except LeaseLostError:
            is_leader.clear()
        except SQLAlchemyError:
            telemetry.log_failure("the store is unavailable")
            time.sleep(2)
        except Exception:
            telemetry.log_failure("cannot follow the store's models")
            time.sleep(10)
        time.sleep(TASK_POLL_SECONDS)


def _run_heartbeat(worker: MaintenanceWorker, is_leader: threading.Event) -> None:
    """Renews the lease for ever, and keeps `is_leader` set while `worker` holds it."""
    while True:
        with suppress(SQLAlchemyError):
            if worker.renew_lease():
                is_leader.set()
            else:
                is_leader.clear()
        time.sleep(LEASE_SECONDS / 4)


def _release_lease_and_exit(worker: MaintenanceWorker) -> None:
    with suppress(SQLAlchemyError):
        worker.renew_lease(0)
    os._exit(0)  # the next worker repeats any work that was not stored


def _exit_when_stdin_closes(worker: MaintenanceWorker) -> None:
    """The server holds the other end of standard input, so this process cannot outlive it."""
    sys.stdin.read()
    _release_lease_and_exit(worker)


def main() -> None:
    """Runs a worker with the configuration in `SERVER_CONFIG_VARIABLE`, until SIGTERM or the end of standard input."""
    telemetry.forward_failures()
    config = json.loads(os.environ[SERVER_CONFIG_VARIABLE])
    worker = MaintenanceWorker(Database(config["db"]), ServerSettings(**config["settings"]))
    is_leader = threading.Event()

    def handle_sigterm(*_: object) -> None:
        # In a new thread, since the interrupted one may be inside a write transaction.
        threading.Thread(target=_release_lease_and_exit, args=(worker,)).start()

    signal.signal(signal.SIGTERM, handle_sigterm)
    threading.Thread(target=_run_heartbeat, args=(worker, is_leader), daemon=True).start()
    threading.Thread(target=_exit_when_stdin_closes, args=(worker,), daemon=True).start()
    if worker.settings.learn:
        threading.Thread(target=_repeat_while_leader, args=(worker.run_learner_if_due, is_leader), daemon=True).start()
    _repeat_while_leader(worker.run_due_tasks, is_leader)


if __name__ == "__main__":
    main()
