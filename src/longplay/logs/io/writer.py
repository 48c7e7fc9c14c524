"""Writes tables as CSV, Parquet or xlsx, such that a spreadsheet evaluates no cell as a formula."""

from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import polars as pl
import polars.selectors as cs

from longplay.errors import InputError
from longplay.logs.io.formula_escaping import escape_formulas

MAX_SHEET_ROWS = 1_048_575  # Excel's limit, less the header


def validate_output_path(path: Path | None, command: str, is_command_output: Callable[[list[str]], bool]) -> None:
    """Checks, before any work is done, that writing `path` would replace no file other than an earlier output.

    Args:
        path: The output file, or None for standard output.
        command: The subcommand that will write it, for the message.
        is_command_output: Returns whether a file with the given column names was written by `command`.
    """
    if path is None:
        return
    if not path.absolute().parent.is_dir():
        raise InputError(
            f"Cannot write {path}: the directory {path.parent} does not exist. Create it, or choose another --out."
        )
    if not path.exists():
        return
    is_replaceable = path.is_file() and (path.stat().st_size == 0 or is_command_output(_read_column_names(path)))
    if not is_replaceable:
        raise InputError(
            f"{path} was not written by `longplay {command}`, and would be replaced. Choose another --out."
        )


def write_table(batches: Iterable[pl.DataFrame], file: IO[bytes], suffix: str, *, spreadsheet: bool = False) -> None:
    """Writes the frames in `batches` to `file`: as Parquet or xlsx if `suffix` says so, and otherwise as CSV.

    CSV cells and column names that could call a function are escaped. With `spreadsheet`, so is any other text that
    begins like a formula, and a byte-order mark declares the encoding.
    """
    if suffix.lower() == ".parquet":
        _write_parquet(batches, file)
    elif suffix.lower() == ".xlsx":
        _write_workbook(batches, file)
    else:
        _write_csv(batches, file, spreadsheet=spreadsheet)


def _read_column_names(path: Path) -> list[str]:
    suffix = path.suffix.lower()
    try:
        if suffix == ".xlsx":
            return pl.read_excel(path, read_options={"n_rows": 1}, drop_empty_cols=False).columns
        if suffix == ".parquet":
            return pl.scan_parquet(path, glob=False).collect_schema().names()
        return pl.scan_csv(path, glob=False).collect_schema().names()
    except Exception:  # an unreadable file is not an earlier output
        return []


def _join_list_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Formats lists as `a|b`, with floats rounded to three significant figures."""
    return frame.with_columns(
        pl.col(pl.List(pl.String)).list.join("|"),
        pl.col(pl.List(pl.Float64)).list.eval(pl.element().round_sig_figs(3).cast(pl.String)).list.join("|"),
    )


def _write_csv(batches: Iterable[pl.DataFrame], file: IO[bytes], *, spreadsheet: bool) -> None:
    escaped_text = escape_formulas(cs.string(include_categorical=True).cast(pl.String), escape_harmless=spreadsheet)
    for batch_index, batch in enumerate(map(_join_list_columns, batches)):
        if batch_index == 0:
            header = pl.DataFrame([batch.columns], orient="row").select(escaped_text)
            file.write(header.write_csv(include_header=False, include_bom=spreadsheet).encode())
        file.write(batch.with_columns(escaped_text).write_csv(include_header=False).encode())


def _write_parquet(batches: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    # Temporary files keep only one batch in memory at a time.
    with TemporaryDirectory() as directory:
        for batch_index, batch in enumerate(batches):
            batch.write_parquet(Path(directory, f"{batch_index:09}"))
        pl.scan_parquet(sorted(Path(directory).iterdir()), glob=False).sink_parquet(file)


def _write_workbook(batches: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    from xlsxwriter import Workbook

    with Workbook(file, {"constant_memory": True, "nan_inf_to_errors": True}) as workbook:
        sheet = workbook.add_worksheet()
        # The default handler writes `{=...}` as a formula, regardless of the workbook's options.
        sheet.add_write_handler(str, lambda worksheet, *arguments: worksheet.write_string(*arguments))
        row_count = 0
        for batch in map(_join_list_columns, batches):
            if row_count + batch.height > MAX_SHEET_ROWS:
                raise InputError(
                    f"The output is over the limit of {MAX_SHEET_ROWS:,} rows in a sheet. Write .csv or .parquet."
                )
            if row_count == 0:
                sheet.write_row(0, 0, batch.columns)
            for row in batch.with_columns(pl.col(pl.Datetime).dt.to_string("iso:strict")).iter_rows():
                row_count += 1
                sheet.write_row(row_count, 0, row)
