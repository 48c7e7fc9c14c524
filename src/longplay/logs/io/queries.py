"""Reads the result of a read-only SQL query as a table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longplay.errors import InputError
from longplay.logs.ids import convert_to_series
from longplay.logs.io.frames import build_frame, read_frame_table
from longplay.logs.io.table import ReadOptions, SourceTable, summarize_error

_SOURCE_NAME = "The query"
_FETCH_BATCH_SIZE = 100_000
_READ_ONLY_STATEMENTS = {"sqlite": "PRAGMA query_only=ON", "postgresql": "SET TRANSACTION READ ONLY"}


def read_query_table(database: str, query: str, options: ReadOptions) -> SourceTable:
    """Runs `query` on `database`, a SQLite path or a database URL, and reads the columns that `options` selects.

    On SQLite and PostgreSQL, the connection is read-only.
    """
    from sqlalchemy.exc import SQLAlchemyError

    try:
        column_names, rows = _execute_query(database, query)
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(f"The database driver {error.name} is missing. Run: pip install {error.name}") from None
    except (SQLAlchemyError, ValueError) as error:
        driver_error = getattr(error, "orig", None)
        cause = summarize_error(driver_error) if driver_error else type(error).__name__
        raise InputError(f"The query failed ({cause}). Check the database URL, and that --query is a SELECT.") from None

    columns = [convert_to_series([row[index] for row in rows], name) for index, name in enumerate(column_names)]
    return read_frame_table(build_frame(columns, _SOURCE_NAME), _SOURCE_NAME, options)


def _execute_query(database: str, query: str) -> tuple[list[str], list[Sequence[Any]]]:
    """Returns the column names and the rows of the result."""
    from sqlalchemy import URL, create_engine, make_url

    url = make_url(database) if "://" in database else URL.create("sqlite", database=database)
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and not Path(url.database or "").is_file():
        raise InputError(f"The database {url.database} does not exist. Pass a SQLite file or a database URL.")

    engine = create_engine(url)
    try:
        with engine.connect() as connection:
            connection.exec_driver_sql(_READ_ONLY_STATEMENTS.get(engine.name, "SELECT 1"))
            result = connection.exec_driver_sql(query, execution_options={"no_parameters": True})
            column_names = list(result.keys())
            rows: list[Sequence[Any]] = []
            for batch in result.partitions(_FETCH_BATCH_SIZE):
                rows.extend(batch)
            return column_names, rows
    finally:
        engine.dispose()
