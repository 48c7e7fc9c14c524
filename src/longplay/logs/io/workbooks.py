"""Reads one sheet of an Excel workbook as a table."""

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.io.delimited import read_delimited
from longplay.logs.io.headers import MAX_HEADER_SEARCH_LINES
from longplay.logs.io.table import ReadOptions, SourceTable, format_name_list


def read_workbook_table(content: bytes, source_name: str, sheet_name: str | None, options: ReadOptions) -> SourceTable:
    """Reads a sheet by converting it to CSV, so that its header is detected as in a text file.

    Args:
        content: The bytes of an xls or xlsx file.
        source_name: The name of the file in messages.
        sheet_name: The sheet to read. None selects the only sheet with an id column, or else the only non-empty one.
        options: Identifies the header, and selects the columns to read.
    """
    import fastexcel

    workbook = fastexcel.read_excel(content)
    sheets = []
    for name in workbook.sheet_names:
        if sheet_name not in (None, name):
            continue
        sheet = pl.DataFrame(workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string"))
        if sheet.height:
            # A line break within a cell would shift the line numbers of later rows.
            sheets.append(sheet.select(pl.all().str.replace_all(r"[\r\n]+", " ")))

    candidate_sheets = [sheet for sheet in sheets if _has_id_column(sheet, options)] or sheets
    if len(candidate_sheets) != 1:
        raise InputError(
            f"{source_name} has the sheets {format_name_list(workbook.sheet_names)}. "
            f"Name one with rows, as in {source_name}#SHEET."
        )
    csv_content = candidate_sheets[0].write_csv(include_header=False).encode()
    return read_delimited(csv_content, source_name, options, unescape=False)


def _has_id_column(sheet: pl.DataFrame, options: ReadOptions) -> bool:
    cells = np.ravel(sheet.head(MAX_HEADER_SEARCH_LINES).rows())
    return any(options.is_id_column(cell) for cell in cells if cell)
