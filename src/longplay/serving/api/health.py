"""Checks that the store accepts writes, for `/health`."""

import asyncio
import math
import secrets
import time

from sqlalchemy import delete
from sqlalchemy.exc import SQLAlchemyError

from longplay.serving.api.batching import Batcher, OverloadedError
from longplay.serving.store.database import Database
from longplay.serving.store.tables import metadata_table

PROBE_BYTES = 32_768  # about the size of the pages that one commit of feedback writes
PROBE_INTERVAL_SECONDS = 0.2  # the route needs no key, so callers share probes, at most one per interval
PROBE_TIMEOUT_SECONDS = 3.0
FAILURE_WINDOW_SECONDS = 5.0  # how long a request's store error counts, unless feedback is stored meanwhile
_PADDING_METADATA_KEY = "health padding"


class StoreHealth:
    """Probes the store with a write. A nearly full store may pass the probe, so the errors of requests count too.

    Args:
        database: The store to probe.
        max_queue_size: The maximum number of callers that wait for a probe.
    """

    def __init__(self, database: Database, max_queue_size: int) -> None:
        self._database = database
        self._last_failure_time = -math.inf
        self._last_probe_time = -math.inf
        self._probe_batcher = Batcher(self._run_probe, max_batch_size=max_queue_size, max_queue_size=max_queue_size)

    def record_failure(self) -> None:
        """Records that a request got an error from the store."""
        self._last_failure_time = time.monotonic()

    def record_success(self) -> None:
        """Records that new events were committed, which clears any earlier failure."""
        self._last_failure_time = -math.inf

    def _run_probe(self, payloads: list[None]) -> list[None]:
        """Commits one write for all waiting callers. `payloads` has a None for each."""
        delay_seconds = self._last_probe_time + PROBE_INTERVAL_SECONDS - time.monotonic()
        time.sleep(max(delay_seconds, 0))
        self._last_probe_time = time.monotonic()
        padding = secrets.token_urlsafe(PROBE_BYTES)[:PROBE_BYTES]
        with self._database.begin_write() as connection:
            self._database.set_metadata(connection, _PADDING_METADATA_KEY, padding)
            connection.execute(delete(metadata_table).where(metadata_table.c.name == _PADDING_METADATA_KEY))
            self._database.set_metadata(connection, "health", time.time())
        return payloads

    async def find_problem(self) -> str | None:
        """Returns why the store is unhealthy, or None if it is healthy."""
        if time.monotonic() - self._last_failure_time < FAILURE_WINDOW_SECONDS:
            return (
                f"The store failed a request within the last {FAILURE_WINDOW_SECONDS:g} seconds. "
                "The server's log has the cause."
            )
        try:
            await asyncio.wait_for(self._probe_batcher.submit(None), PROBE_TIMEOUT_SECONDS)
        except TimeoutError, OverloadedError:
            return f"The store did not commit a write within {PROBE_TIMEOUT_SECONDS:g} seconds. It may be locked."
        except SQLAlchemyError:
            return "The store rejected a write. It may be down, full or read-only."
        return None

    def close(self) -> None:
        """Waits for any running probe, and stops the probe thread."""
        self._probe_batcher.close()
