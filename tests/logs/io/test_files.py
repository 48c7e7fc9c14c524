"""File formats, encodings and compression, and the errors for malformed files."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from datetime import UTC, datetime

import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_logs import (
    CSV_BODY,
    CSV_HEADER,
    CSV_ROWS,
    CSV_TEXT,
    decode_rows,
)

from longplay.errors import InputError
from longplay.logs.reader import read_log


def build_zip(texts_by_name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in texts_by_name.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def format_lines(template, text, start=0):
    """Applies `template` to each `line` of `text` and its `index`."""
    return "".join(template.format(line=line, index=index) for index, line in enumerate(text.splitlines(), start))


def format_json_lines(build_record, line_separator="\n"):
    return line_separator.join(json.dumps(build_record(*row)) for row in CSV_ROWS)


FILE_VARIANTS = {
    "plain": CSV_TEXT,
    "gzip": gzip.compress(CSV_TEXT.encode(), mtime=0),
    "tabs": CSV_TEXT.replace(",", "\t"),
    "semicolons": CSV_TEXT.replace(",", ";").replace("0.5", "0,5"),
    "bom and crlf": "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
    "space after comma": CSV_TEXT.replace(",", ", "),
    "header case": f"User ID,ItemId, TIMESTAMP ,Reward\n{CSV_BODY}",
    "title": f"Item, export of events\n\n{CSV_TEXT}",
    "padded title": f"Events,,,\n,,,\n{CSV_TEXT}",
    "empty rows": "\n" + CSV_TEXT.replace("\n", "\n\n,,,\n,\n"),
    "quoted cells": "\n".join('"' + line.replace(",", '","') + '"' for line in CSV_TEXT.splitlines()),
    "pandas index": f",{CSV_HEADER}\n" + format_lines("{index},{line}\n", CSV_BODY, start=1),
    "repeated header": CSV_TEXT.replace("u2", f"{CSV_HEADER}\nu2"),
    "cp1252": CSV_TEXT.encode("cp1252"),
    "utf-16": CSV_TEXT.replace(",", "\t").encode("utf-16"),
    "cr line endings": CSV_TEXT.replace("\n", "\r"),
    "bzip2": bz2.compress(CSV_TEXT.encode()),
    "xz": lzma.compress(CSV_TEXT.encode()),
    "zip": build_zip({"__MACOSX/._a.csv": "", "a.csv": CSV_TEXT}),
    "space separated": CSV_TEXT.replace(",", "  "),
    "separator line": "sep=;\n" + CSV_TEXT.replace(",", ";"),
    "total footer": CSV_TEXT + "Total,,,1.5\n",
    "row count footer": CSV_TEXT + "(3 rows)\n",
    "underlined header": CSV_TEXT.replace("\n", "\n----,----,----,----\n", 1),
    "r row names": CSV_HEADER + format_lines("\n{index},{line}", CSV_BODY, start=1),
    "nested lists": format_json_lines(
        lambda user, item, timestamp, reward: {
            "user": user,
            "events": [{"aid": item, "ts": timestamp, "reward": reward}],
        }
    ),
    "inch marks": format_lines('{line},12" {index}\n', CSV_TEXT),
    "quoted words": format_lines('{line}\t"Up" {index}\n', CSV_TEXT.replace(",", "\t")),
    "json lines": format_json_lines(
        lambda user, item, timestamp, reward: {
            "userId": user,
            "props": {"sku": item},
            "ts": timestamp,
            "reward": reward,
        }
    ),
    "json": json.dumps([dict(zip(CSV_HEADER.split(","), row, strict=True)) for row in CSV_ROWS], indent=1),
    "double colons": CSV_TEXT.replace(",", "::"),
    "json lines with nan": format_json_lines(
        lambda user, item, timestamp, reward: {
            "user": user,
            "item": item,
            "ts": timestamp,
            "reward": reward,
            "price": float("nan"),
        },
        line_separator="\r",
    ),
    "json in a cell": "user,ts,properties\n"
    + "".join(
        f'{user},{timestamp},"{{""sku"": ""{item}"", ""reward"": {reward}}}"\n'
        for user, item, timestamp, reward in CSV_ROWS
    ),
    "boolean words": CSV_TEXT.replace(",1\n", ",TRUE\n").replace(",0\n", ",no\n"),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_all_file_variants_give_the_same_rows(write_file, variant):
    path = write_file(FILE_VARIANTS[variant], "log [1].csv")
    assert decode_rows(read_log(path)) == CSV_ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CSV_HEADER, "is empty"),
        (CSV_BODY, "no item column.*--column item="),
        (CSV_TEXT + "u3,8,1700009000,1,2\n", "line 5.*4 cells, not 5"),
        (CSV_TEXT + "u3,8,1\n", "line 5.*4 cells, not 3"),
        (CSV_TEXT + 'u3,"8,1700009000,1\n', "line 5: a quote is never closed"),
        (CSV_TEXT + 'u3,"8,1700009000,1\nu3,9",1700009000,1\n', "line 5: a quote is never closed"),
        (
            f'Title\n\n{CSV_TEXT}\nu3,"a\nb",1700009000,1\nu3,9,1700009000,lots\n',
            "line 10, column 'reward': 'lots'",
        ),
        (CSV_TEXT + "u3,8,1700009000,inf\n", "line 5.*'inf' is not a finite number"),
        (CSV_TEXT + "u3,8,1700009000,1e39\n", "line 5.*not a finite number"),
        ('item,reward\na,"1,234"\nb,2\n', "line 2.*'1,234'"),
        (f"{CSV_HEADER}\nu3,,1700009000,1\n", r"no usable row: no item \(1 rows"),
        (CSV_TEXT + "u3,8,soon,1\n", "line 5.*'soon' is not a time"),
        ("item,time\na,46095.4\n", "spreadsheet.*time_format=%s"),
        ("item,item\n1,2\n", "more than one column named 'item'"),
        (bytes(range(256)), "is not text"),
        ('{"item": 1}\n\n{"item": 2\n', "line 3.*not a JSON object"),
        ('{"item": 1, "reward": 1}\n\n{"item": 2, "reward": "lots"}\n', "line 3.*'lots'"),
        pytest.param(
            "".join(f'{{"item": 1, "f{index}": 1}}\n' for index in range(5000)), "5,001 columns", id="many fields"
        ),
        pytest.param('{"item": 1, "x": ' + '{"a": [' * 20 + "]}" * 20 + "}", "nested over 32 deep", id="deep nesting"),
        pytest.param(CSV_TEXT + "," * 9_000_000, "line 5: the line is over the limit", id="long line"),
        (b"SQLite format 3\0", "--query"),
        pytest.param(f"{CSV_TEXT}u3,{'x' * 1_000_001},1,1\n", "line 5.*limit of 1,000,000 bytes", id="long cell"),
        pytest.param(",".join(f"c{index}" for index in range(5000)) + ",item\n", "5,001 columns", id="many columns"),
        pytest.param(
            gzip.compress(b"item\n" + b"1\n" * 2**22, mtime=0) * 20,
            "decompresses to over 128 MB",
            id="decompression bomb",
        ),
        (gzip.compress(CSV_TEXT.encode(), mtime=0)[:-20], "cannot be read"),
        (b"PAR1 and no more", "cannot be read"),
    ],
)
def test_malformed_file_error_names_cause_and_location(write_file, content, message):
    with pytest.raises(InputError, match=message) as error_info:
        read_log(write_file(content))
    assert "log.csv" in str(error_info.value)


def test_workbook_with_title_dates_and_several_sheets(tmp_path):
    path = tmp_path / "shop.xlsx"
    rows = [*CSV_ROWS[:2], ("u2", 7, 1700009000, False)]
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy hh:mm"}) as workbook:
        workbook.add_worksheet("Read me").write(0, 0, "Exported on Monday")
        sheet = workbook.add_worksheet("Events")
        sheet.write(1, 1, "Events of March")
        sheet.write_row(3, 1, CSV_HEADER.split(","))
        for row_index, (user, item, timestamp, reward) in enumerate(rows, start=4):
            naive_datetime = datetime.fromtimestamp(timestamp, UTC).replace(tzinfo=None)
            sheet.write_row(row_index, 1, [user, item, naive_datetime, reward])
        workbook.add_worksheet("Items").write_column(0, 0, ["item_id", "007"])

    with pytest.raises(InputError, match=r"shop.xlsx#SHEET"):
        read_log(path)
    log = read_log(f"{path}#Events", items=f"{path}#Items")
    assert decode_rows(log) == CSV_ROWS


def test_encoding_setting_overrides_detection(write_file):
    path = write_file("item\nЁж\n".encode("cp1251"))
    assert "--set encoding" in read_log(path).summary()["notes"][0]
    log = read_log(path, settings={"encoding": "windows-1251"})
    assert log.items.names.to_list() == ["Ёж"]


@given(st.binary(max_size=40), st.integers(0, len(CSV_TEXT)), st.sampled_from(list(FILE_VARIANTS)))
@settings(max_examples=150)
def test_corrupt_file_gives_a_consistent_log_or_an_input_error(tmp_path_factory, random_bytes, offset, variant):
    content = FILE_VARIANTS[variant]
    if isinstance(content, str):
        content = content.encode()
    path = tmp_path_factory.getbasetemp() / "corrupt.csv"
    path.write_bytes(content[:offset] + random_bytes + content[offset + 3 :])
    try:
        summary = read_log(path).summary()
    except InputError:
        return
    assert summary["events"] == summary["kept"] + sum(summary["dropped"].values())
