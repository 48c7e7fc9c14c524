"""Output primitives: lines, JSON, terminal tables and table files."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars as pl
    from rich.console import Console

WIDE_TABLE_COLUMNS = 200


def print_line(text: str) -> None:
    """Prints `text` without wrapping it."""
    _create_console().print(text, soft_wrap=True)


def print_json(value: Any) -> None:
    """Prints `value` as indented JSON."""
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, wide: bool = False) -> None:
    """Prints `rows` under `header`. In a file or a pipe, it wraps at 80 columns, or at 200 if `wide` is true."""
    from rich import box
    from rich.table import Table

    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*row)
    console = _create_console()
    if wide and not console.is_terminal:
        console.width = WIDE_TABLE_COLUMNS
    console.print(table)


def write_frames(frames: Iterable[pl.DataFrame], output_path: Path | None, *, spreadsheet: bool) -> None:
    """Writes one table.

    Args:
        frames: The table's chunks, in order.
        output_path: The file, whose suffix selects the format. With None, CSV goes to standard output.
        spreadsheet: Whether to format CSV for a spreadsheet.
    """
    from longplay.logs.io.writer import write_table
    from longplay.runtime.atomic_files import open_atomically

    if output_path is None:
        write_table(frames, sys.stdout.buffer, "", spreadsheet=spreadsheet)
        return
    with open_atomically(output_path) as file:
        write_table(frames, file, output_path.suffix, spreadsheet=spreadsheet)


def _create_console() -> Console:
    from rich.console import Console

    # Markup is off, so that a column or a tag with a name like [red] is printed literally.
    return Console(markup=False, highlight=False, emoji=False)
