"""Writing tables: round trips, and the escaping of formulas."""

import codecs
import io
import zipfile

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_logs import decode_item_ids

from longplay.logs.io.files import read_file_tables
from longplay.logs.io.table import ReadOptions
from longplay.logs.io.writer import write_table
from longplay.logs.reader import read_log
from longplay.logs.schema.column_names import PROPENSITY_KIND_COLUMN

MIXED_IDS = [
    "007",
    "1e5",
    "043942089X",
    "1234567890123456789",
    "6f1c2a9e-0b1d-4c3e-9f00-5a5a5a5a5a5a",
    "7",
    "7.50",
    "=1+1",
]
INTEGER_IDS = [str(number) for number in range(3000)]
FORMULA_CELLS = ["=1+1", " @x", "+A1", "-2+3", "\t=1", "\uff1d1", "'=1", "-1|a"]
HARMLESS_CELLS = ["-3", "+1.5", "-1e+5", "-aB_x.9", "a=b", "'a", "{=A1}"]


def write_in_two_batches(frame, suffix, **options):
    buffer = io.BytesIO()
    write_table([frame[:2], frame[2:]], buffer, suffix, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx", ".jsonl"])
@pytest.mark.parametrize("item_ids", [MIXED_IDS, [*INTEGER_IDS, "007", "+1"], INTEGER_IDS], ids=len)
def test_ids_round_trip_exactly(write_file, suffix, item_ids):
    """In the long column of integers, the non-canonical ones follow the sampled lines."""
    frame = pl.DataFrame({"item": item_ids})
    content = frame.write_ndjson() if suffix == ".jsonl" else write_in_two_batches(frame, suffix)
    log = read_log(write_file(content, f"log{suffix}"))
    assert decode_item_ids(log) == item_ids


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize("spreadsheet", [False, True])
def test_csv_formulas_are_escaped(spreadsheet, dtype):
    frame = pl.DataFrame({"=item": pl.Series(FORMULA_CELLS + HARMLESS_CELLS, dtype=dtype), "score": -1.5})
    content = write_in_two_batches(frame, ".csv", spreadsheet=spreadsheet)

    expected_cells = [f"'{cell}" for cell in FORMULA_CELLS]
    for cell in HARMLESS_CELLS:
        is_escaped = spreadsheet and cell[0] in "+-"
        expected_cells.append(f"'{cell}" if is_escaped else cell)
    expected_lines = ["'=item,score", *(f"{cell},-1.5" for cell in expected_cells)]
    assert content.decode("utf-8-sig").splitlines() == expected_lines
    assert content.startswith(codecs.BOM_UTF8) == spreadsheet


def test_workbook_has_no_formulas_and_no_escapes(write_file):
    item_ids = ["=1+1", "{=A1}", "'=1"]
    content = write_in_two_batches(pl.DataFrame({"item": item_ids}), ".xlsx")
    sheet_xml = zipfile.ZipFile(io.BytesIO(content)).read("xl/worksheets/sheet1.xml")
    assert b"<f" not in sheet_xml
    assert decode_item_ids(read_log(write_file(content, "log.xlsx"))) == item_ids


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.text("'=+-@ \t\r\n,\"a1", min_size=1), min_size=1), st.booleans())
def test_reader_unescapes_formulas(cells, spreadsheet):
    frame = pl.DataFrame({"item": "i", "@text": cells, PROPENSITY_KIND_COLUMN: "given"})
    content = write_in_two_batches(frame, ".csv", spreadsheet=spreadsheet)
    [table] = read_file_tables(io.BytesIO(content), "export.csv", None, ReadOptions({"item"}))
    assert table.read_labels("@text").to_list() == cells
