"""Model files in the store.

Each blob is stored in parts, since one value is limited to 1 GB and a long write blocks all other writers.
"""

import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from sqlalchemy import Connection, delete, insert, select, update

from longplay.model.storage import model_file
from longplay.serving.store.database import Database
from longplay.serving.store.tables import blob_parts_table, blobs_table

BLOB_PART_BYTES = 8 * 2**20
STAGING_TIMEOUT_SECONDS = 600.0  # without a new part, after which a blob's writer is presumed dead
PART_TIMEOUT_SECONDS = 120  # for sending one part to PostgreSQL


def _iterate_part_rows(blob_name: str, file: IO[bytes]) -> Iterator[dict[str, Any]]:
    read_part = partial(file.read, BLOB_PART_BYTES)
    for part_number, content in enumerate(iter(read_part, b"")):
        yield {"name": blob_name, "number": part_number, "content": content}


def _update_staged_blob(connection: Connection, blob_name: str, **values: Any) -> None:
    """Sets the columns in `values`. Raises `RuntimeError` if `delete_orphaned_blobs` has claimed the blob."""
    statement = update(blobs_table).where(blobs_table.c.name == blob_name, blobs_table.c.until > 0).values(values)
    if connection.execute(statement).rowcount == 0:
        raise RuntimeError(
            f"The model upload stalled for over {STAGING_TIMEOUT_SECONDS:g} seconds and was aborted. Try again."
        )


@contextmanager
def _begin_part_transaction(database: Database) -> Iterator[Connection]:
    """Yields a transaction for one part, which the caller's next durable commit syncs to disk.

    On PostgreSQL it blocks no feedback. SQLite does not queue writers, so an equally long pause follows, in which the
    waiting ones can take the lock.
    """
    with database.begin_write_without_sync() as connection:
        start_time = time.monotonic()
        if not database.is_sqlite:  # the session counts as idle while a part is in transit over a slow link
            connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{PART_TIMEOUT_SECONDS}s'")
        yield connection
    if database.is_sqlite:
        time.sleep(time.monotonic() - start_time)


@contextmanager
def stage_blob(database: Database, file: IO[bytes]) -> Iterator[str]:
    """Uploads `file` to `database` one part at a time, and yields the blob's name.

    The blob is deleted on exit, unless `attach_blob` has been called with it.
    """
    blob_name = secrets.token_hex(8)
    with database.begin_write() as connection:
        row = {"name": blob_name, "kind": "model", "until": time.time() + STAGING_TIMEOUT_SECONDS}
        connection.execute(insert(blobs_table), row)
    try:
        for part_row in _iterate_part_rows(blob_name, file):
            with _begin_part_transaction(database) as connection:
                _update_staged_blob(connection, blob_name, until=time.time() + STAGING_TIMEOUT_SECONDS)
                connection.execute(insert(blob_parts_table), part_row)
        yield blob_name
    finally:
        with database.begin_write() as connection:
            connection.execute(update(blobs_table).where(blobs_table.c.name == blob_name).values(until=0))
        delete_orphaned_blobs(database)


def attach_blob(connection: Connection, blob_name: str, version: int) -> None:
    """Makes the staged blob `blob_name` the file of the model `version`, and detaches any file that it had."""
    connection.execute(
        update(blobs_table).where(blobs_table.c.version == version, blobs_table.c.kind == "model").values(version=None)
    )
    _update_staged_blob(connection, blob_name, version=version, until=0)


def write_online_weights(connection: Connection, version: int, file: IO[bytes]) -> None:
    """Replaces the online weights of the model `version` with the contents of `file`.

    They are small and change often, so they are written within the transaction of `connection`, without staging.
    """
    blob_name = f"{version} learned"
    connection.execute(delete(blob_parts_table).where(blob_parts_table.c.name == blob_name))
    connection.execute(delete(blobs_table).where(blobs_table.c.name == blob_name))
    connection.execute(insert(blobs_table), {"name": blob_name, "version": version, "kind": "learned", "until": 0})
    for part_row in _iterate_part_rows(blob_name, file):
        connection.execute(insert(blob_parts_table), part_row)


def detach_other_versions(connection: Connection, retained_versions: Collection[int]) -> None:
    """Detaches the blobs of every model that is not in `retained_versions`, for `delete_orphaned_blobs` to delete."""
    connection.execute(update(blobs_table).where(blobs_table.c.version.not_in(retained_versions)).values(version=None))


def delete_orphaned_blobs(database: Database) -> bool:
    """Deletes the blobs in `database` that have no model and are not being uploaded. Returns whether there were any."""
    is_orphaned = blobs_table.c.version.is_(None) & (blobs_table.c.until < time.time())
    with database.begin_read() as connection:
        if not connection.scalar(select(blobs_table.c.name).where(is_orphaned).limit(1)):
            return False

    with database.begin_write() as connection:
        # With `until` at 0, a stalled writer that resumes can neither add a part nor attach the blob.
        claim_statement = update(blobs_table).where(is_orphaned).values(until=0).returning(blobs_table.c.name)
        blob_names = connection.scalars(claim_statement).all()
        parts_query = select(blob_parts_table.c.name, blob_parts_table.c.number).where(
            blob_parts_table.c.name.in_(blob_names)
        )
        part_keys = connection.execute(parts_query).all()
    for blob_name, part_number in part_keys:
        delete_statement = delete(blob_parts_table).where(
            blob_parts_table.c.name == blob_name, blob_parts_table.c.number == part_number
        )
        with _begin_part_transaction(database) as connection:
            connection.execute(delete_statement)
    with database.begin_write() as connection:
        connection.execute(delete(blobs_table).where(blobs_table.c.name.in_(blob_names)))
    return True


def read_blob(connection: Connection, version: int, kind: str) -> Any:
    """Returns the decoded contents of a blob, or None if it does not exist.

    The parts are streamed to a temporary file, so the encoded blob is never in memory at once.

    Args:
        connection: A connection to the store.
        version: The model's version.
        kind: "model", or "learned" for its online weights.
    """
    name_query = select(blobs_table.c.name).where(blobs_table.c.version == version, blobs_table.c.kind == kind)
    # A single statement reads one snapshot, even if the blob is replaced meanwhile.
    parts_query = (
        select(blob_parts_table.c.content)
        .where(blob_parts_table.c.name == name_query.scalar_subquery())
        .order_by(blob_parts_table.c.number)
        .execution_options(yield_per=1)
    )
    # The file contains users' events. It has mode 0600 and no name, so a killed process leaves no copy behind.
    with TemporaryFile() as file:
        with connection.execute(parts_query) as part_rows:
            for part_row in part_rows:
                file.write(part_row.content)
        if file.tell() == 0:
            return None
        file.flush()
        return model_file.read_model_file(Path(f"/dev/fd/{file.fileno()}"))
