"""Passes requests to a thread in batches, so that concurrent ones share one compiled call or one commit."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

QUEUE_TIMEOUT_SECONDS = 10.0  # after this long in the queue, the client has probably timed out
PERIODIC_TASK_INTERVAL_SECONDS = 1


class OverloadedError(Exception):
    """The queue is full, or a job waited in it for over `QUEUE_TIMEOUT_SECONDS`."""


class _Job(NamedTuple):
    payload: Any
    exclusion_key: Hashable
    submitted_at: float  # by `time.monotonic`
    future: asyncio.Future


def _resolve_futures(jobs: list[_Job], results: list[Any]) -> None:
    for job, result in zip(jobs, results, strict=True):
        if job.future.done():  # it was cancelled
            continue
        if isinstance(result, Exception):
            job.future.set_exception(result)
        else:
            job.future.set_result(result)


class Batcher:
    """A queue of jobs from one event loop, and the thread that processes them in batches.

    Args:
        process_batch: Takes a list of payloads, and returns a result or an exception for each.
        max_batch_size: The maximum number of payloads in one call of `process_batch`.
        max_queue_size: The maximum number of waiting jobs.
        periodic_task: Runs on the same thread between batches, about every `PERIODIC_TASK_INTERVAL_SECONDS`.
    """

    def __init__(
        self,
        process_batch: Callable[[list], list],
        max_batch_size: int,
        max_queue_size: int,
        periodic_task: Callable[[], None] | None = None,
    ) -> None:
        self._process_batch = process_batch
        self._max_batch_size = max_batch_size
        self._max_queue_size = max_queue_size
        self._periodic_task = periodic_task
        self._queue: deque[_Job] = deque()
        self._wake_event = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._process_queue, daemon=True)
        self._thread.start()

    def submit(self, payload: Any, exclusion_key: Hashable = None) -> asyncio.Future:
        """Queues `payload`, and returns the future of its result. Raises `OverloadedError` if the queue is full.

        Two jobs with the same `exclusion_key`, other than None, are never in one batch.
        """
        if len(self._queue) >= self._max_queue_size:
            raise OverloadedError
        future = asyncio.get_running_loop().create_future()
        self._queue.append(_Job(payload, exclusion_key, time.monotonic(), future))
        self._wake_event.set()
        return future

    def _take_batch(self) -> tuple[list[_Job], list[_Job]]:
        """Removes and returns the next batch, and the jobs that have timed out."""
        batch: list[_Job] = []
        expired_jobs: list[_Job] = []
        deferred_jobs: list[_Job] = []
        seen_keys = set()
        while self._queue and len(batch) < self._max_batch_size:
            job = self._queue.popleft()
            if time.monotonic() - job.submitted_at > QUEUE_TIMEOUT_SECONDS:
                expired_jobs.append(job)
            elif job.exclusion_key is not None and job.exclusion_key in seen_keys:
                deferred_jobs.append(job)
            else:
                batch.append(job)
            seen_keys.add(job.exclusion_key)
        self._queue.extendleft(reversed(deferred_jobs))
        return batch, expired_jobs

    def _process_next_batch(self) -> None:
        batch, expired_jobs = self._take_batch()
        results = []
        if batch:
            try:
                results = self._process_batch([job.payload for job in batch])
            except Exception as error:
                results = [error] * len(batch)
        finished_jobs = batch + expired_jobs
        if finished_jobs:
            timeout_errors = [OverloadedError()] * len(expired_jobs)
            event_loop = finished_jobs[0].future.get_loop()
            event_loop.call_soon_threadsafe(_resolve_futures, finished_jobs, results + timeout_errors)

    def _process_queue(self) -> None:
        last_task_time = time.monotonic()
        while not self._is_closed or self._queue:
            self._wake_event.wait(0 if self._queue else PERIODIC_TASK_INTERVAL_SECONDS)
            self._wake_event.clear()
            self._process_next_batch()
            if self._periodic_task and time.monotonic() - last_task_time > PERIODIC_TASK_INTERVAL_SECONDS:
                self._periodic_task()
                last_task_time = time.monotonic()

    def close(self) -> None:
        """Processes the queued jobs, and then stops the thread."""
        self._is_closed = True
        self._wake_event.set()
        self._thread.join()
