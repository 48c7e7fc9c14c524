"""Measures the maintenance worker's lag from the store, so that a starved or dead worker is detected too."""

import time
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from longplay.serving.maintenance.lease import read_lease_record
from longplay.serving.store import registry
from longplay.serving.store.events import read_latest_seq
from longplay.serving.store.tables import events_table, models_table, users_table
from longplay.settings import ServerSettings

LAG_GRACE_SECONDS = 60  # beyond the delay that the settings imply


class MaintenanceLag(NamedTuple):
    """Each field is the gauge `longplay_FIELD`. With `learn=false`, the learner's fields are None."""

    steward_up: bool
    erasure_lag_seconds: float
    learner_lag_events: int | None = None
    learner_lag_seconds: float | None = None
    learner_behind: bool | None = None


LAG_METRIC_DESCRIPTIONS = {
    "steward_up": "1 if a maintenance worker holds the store's lease.",
    "erasure_lag_seconds": "The age of the oldest user deletion that has not been applied to every stored model.",
    "learner_lag_events": "Events that the live model has not learned from.",
    "learner_lag_seconds": "The time since the oldest of those events arrived.",
    "learner_behind": "1 if learning takes longer than the settings imply.",
}


def _get_arrival_time(connection: Connection, after_seq: int, offset: int = 0) -> float | None:
    """Returns when the event at `offset` among those above `after_seq` arrived, or None if there is none."""
    query = select(events_table.c.received).where(events_table.c.seq > after_seq).order_by(events_table.c.seq)
    return connection.scalar(query.offset(offset).limit(1))


def _compute_age_seconds(timestamp: float | None, now: float) -> float:
    return max(now - timestamp, 0) if timestamp else 0.0


def measure_lag(connection: Connection, settings: ServerSettings, *, is_online: bool) -> MaintenanceLag:
    """Returns the current lag.

    Args:
        connection: A connection to the store.
        settings: The server's settings.
        is_online: Whether the live model learns online, and not only by refits.
    """
    now = time.time()
    is_worker_up = read_lease_record(connection).expires_at > now
    model_query = select(models_table).where(models_table.c.status.in_(registry.RETAINED_STATUSES))
    model_rows = connection.execute(model_query).all()
    erased_seq = min(max(model_row.absorbed, model_row.scrubbed) for model_row in model_rows)
    deletion_query = select(func.min(users_table.c.deleted_at)).where(users_table.c.deletion_seq > erased_seq)
    erasure_lag_seconds = _compute_age_seconds(connection.scalar(deletion_query), now)
    if not settings.learn:
        return MaintenanceLag(is_worker_up, erasure_lag_seconds)

    live_row = next(model_row for model_row in model_rows if model_row.status == "live")
    oldest_arrival_time = _get_arrival_time(connection, live_row.learned)
    pending_event_count = 0
    if oldest_arrival_time:
        pending_event_count = read_latest_seq(connection) - live_row.learned
    allowed_seconds = settings.settle_seconds + LAG_GRACE_SECONDS
    if is_online:
        due_since = oldest_arrival_time
    else:
        allowed_seconds += 60 * (settings.refit_minutes + settings.canary_minutes) + settings.refit_seconds
        due_since = _get_arrival_time(connection, live_row.learned, settings.refit_events - 1)
    return MaintenanceLag(
        is_worker_up,
        erasure_lag_seconds,
        learner_lag_events=pending_event_count,
        learner_lag_seconds=_compute_age_seconds(oldest_arrival_time, now),
        learner_behind=due_since is not None and now - max(due_since, live_row.since) > allowed_seconds,
    )
