"""Exports the store's feedback as a log, one batch of users at a time."""

import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
from sqlalchemy import Connection, func, select

from longplay.serving.store.database import Database
from longplay.serving.store.feedback_frame import (
    FEEDBACK_LOG_SCHEMA,
    build_feedback_frame,
    find_feedback_context_columns,
)
from longplay.serving.store.feedback_log import (
    MAX_CLIENT_SKEW_SECONDS,
    FeedbackRow,
    cancel_refunds,
    clamp_times,
    read_feedback_rows,
)
from longplay.serving.store.tables import counters_table, events_table

EXPORT_BATCH_SIZE = 10_000  # events; a batch also includes the rest of its last user's events


def _iterate_row_batches(connection: Connection, collation: str) -> Iterator[list[FeedbackRow]]:
    """Yields at least one batch. With a bytewise `collation`, all rows are in the order of `read_feedback_rows`."""
    latest_seq = connection.execute(select(counters_table.c.seq)).scalar_one()
    event_counts_query = (
        select(events_table.c.key, func.count())
        .where(events_table.c.seq <= latest_seq)
        .group_by(events_table.c.user, events_table.c.key)
        .order_by(events_table.c.user.collate(collation))
        .execution_options(yield_per=EXPORT_BATCH_SIZE)
    )
    user_keys: list[str] = []
    batch_event_count = 0
    for user_key, event_count in connection.execute(event_counts_query):
        if batch_event_count >= EXPORT_BATCH_SIZE:
            yield read_feedback_rows(connection, 0, latest_seq, user_keys)
            user_keys = []
            batch_event_count = 0
        user_keys.append(user_key)
        batch_event_count += event_count
    yield read_feedback_rows(connection, 0, latest_seq, user_keys)


def _get_temporary_column_name(normalized_name: str) -> str:
    """Returns a name for a context column that is the same in every batch, however its events write the field."""
    return f"context {normalized_name}"


def _write_batch_files(database: Database, directory: Path) -> tuple[list[Path], dict[str, str]]:
    """Writes each batch to `directory`. Returns the files, and all context columns by their normalised names."""
    batch_paths: list[Path] = []
    context_columns: dict[str, str] = {}
    future_event_count = 0
    collation = "BINARY" if database.is_sqlite else "C"
    with database.begin_read() as connection:
        for batch_index, stored_rows in enumerate(_iterate_row_batches(connection, collation)):
            future_event_count += sum(row["time"] > row["received"] + MAX_CLIENT_SKEW_SECONDS for row in stored_rows)
            rows = clamp_times(cancel_refunds(stored_rows))
            batch_columns = find_feedback_context_columns(rows)
            context_columns |= batch_columns
            temporary_columns = {name: _get_temporary_column_name(name) for name in batch_columns}
            batch_path = directory / str(batch_index)
            build_feedback_frame(rows, temporary_columns).write_parquet(batch_path, compression="lz4")
            batch_paths.append(batch_path)
    if future_event_count:
        note = f"Events dated after their arrival: {future_event_count:,}. They are exported as of their arrival."
        print(f"Note: {note}", file=sys.stderr)
    return batch_paths, context_columns


def _read_batch_file(batch_path: Path, context_columns: dict[str, str]) -> pl.DataFrame:
    """Returns the batch at `batch_path` with all of `context_columns`. Those that it lacks are null."""
    frame = pl.read_parquet(batch_path, glob=False)
    null_column = pl.Series("", [], pl.String).extend_constant(None, frame.height)
    columns = frame.get_columns()[: len(FEEDBACK_LOG_SCHEMA)]
    for normalized_name, column_name in sorted(context_columns.items()):
        column = frame.get_column(_get_temporary_column_name(normalized_name), default=null_column)
        columns.append(column.alias(column_name))
    return pl.DataFrame(columns)


def export_feedback(database: Database) -> Iterator[pl.DataFrame]:
    """Yields the feedback in `database` as frames with identical columns, ordered by user and time.

    The last event may add a context column, so the frames are buffered on disk until all have been read.
    """
    with TemporaryDirectory() as directory:
        batch_paths, context_columns = _write_batch_files(database, Path(directory))
        for batch_path in batch_paths:
            yield _read_batch_file(batch_path, context_columns)
