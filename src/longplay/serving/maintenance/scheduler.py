"""Runs periodic tasks, with pauses that limit their share of the CPU."""

import time
from collections.abc import Callable

from sqlalchemy.exc import SQLAlchemyError

from longplay.serving import telemetry
from longplay.serving.maintenance.lease import LeaseLostError

MAX_PAUSE_SECONDS = 600
FAILURE_PAUSE_SECONDS = 60


class TaskScheduler:
    """Tracks when each task is next due. Every task is due at first."""

    def __init__(self) -> None:
        self._due_time_by_label: dict[str, float] = {}  # by `time.monotonic`

    def run_if_due(
        self, task: Callable[[], bool | None], label: str, *, min_pause_seconds: float, pause_ratio: float
    ) -> None:
        """Runs `task` if it is due. A lost lease or a store error propagates, and any other error is logged.

        Args:
            task: It returns True if it has more work, and is then due again at once.
            label: The task's name in `longplay_failures_total`.
            min_pause_seconds: The minimum time before the next run.
            pause_ratio: The time before the next run as a multiple of this run's duration, up to `MAX_PAUSE_SECONDS`.
        """
        started_at = time.monotonic()
        if started_at < self._due_time_by_label.get(label, 0):
            return
        failure_kind = f"the steward could not {label}"  # one of `telemetry.FAILURE_KINDS`
        try:
            if task():
                return
        except LeaseLostError:
            raise
        except SQLAlchemyError:
            telemetry.count_failure(failure_kind)
            self._due_time_by_label[label] = time.monotonic() + min_pause_seconds  # so that later tasks can run
            raise
        except Exception:
            telemetry.log_failure(failure_kind)
            min_pause_seconds = FAILURE_PAUSE_SECONDS
        pause_seconds = min(pause_ratio * (time.monotonic() - started_at), MAX_PAUSE_SECONDS)
        self._due_time_by_label[label] = time.monotonic() + max(min_pause_seconds, pause_seconds)
