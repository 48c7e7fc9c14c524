"""The lease that lets only one maintenance worker write to a store, however many servers share it."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sqlalchemy import Connection, select

from longplay.serving.store.database import Database
from longplay.serving.store.tables import metadata_table

LEASE_SECONDS = 12.0
LEASE_METADATA_KEY = "lease"


class LeaseLostError(Exception):
    """A write was refused because its worker is not the owner of the lease."""


class LeaseRecord(NamedTuple):
    """The stored lease. The defaults describe a store whose lease was never acquired."""

    owner_id: str = ""
    expires_at: float = 0.0  # in seconds since 1970


def read_lease_record(connection: Connection) -> LeaseRecord:
    """Returns the lease as `connection` sees it."""
    stored_value = connection.scalar(select(metadata_table.c.value).where(metadata_table.c.name == LEASE_METADATA_KEY))
    return LeaseRecord(*stored_value) if stored_value else LeaseRecord()


class Lease:
    """One worker's handle on the lease of `database`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._owner_id = secrets.token_hex(8)

    def acquire_or_renew(self, duration_seconds: float) -> bool:
        """Holds the lease for `duration_seconds` from now, unless another worker holds it. Returns whether it did."""
        with self._database.begin_write() as connection:
            record = read_lease_record(connection)
            is_available = record.owner_id == self._owner_id or record.expires_at < time.time()
            if is_available:
                expires_at = time.time() + duration_seconds
                self._database.set_metadata(connection, LEASE_METADATA_KEY, (self._owner_id, expires_at))
        return is_available

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Opens a write transaction, or raises `LeaseLostError` if this worker is not the owner."""
        with self._database.begin_write() as connection:
            owner_id = read_lease_record(connection).owner_id
            if owner_id != self._owner_id:
                raise LeaseLostError(f"The lease has owner_id={owner_id!r}, and this worker is {self._owner_id!r}.")
            yield connection

    def write_metadata(self, name: str, value: object) -> None:
        """Stores `value` under `name`, or raises `LeaseLostError` if this worker is not the owner."""
        with self.begin_write() as connection:
            self._database.set_metadata(connection, name, value)
