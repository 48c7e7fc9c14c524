"""Directories, glob patterns, standard input and queries."""

import gzip
import io
import sqlite3
import sys
from contextlib import closing

import polars as pl
import pytest
from sample_logs import CSV_BODY, CSV_HEADER, CSV_ROWS, CSV_TEXT, decode_rows

from longplay.errors import InputError
from longplay.logs.reader import read_log


def test_invalid_sources_are_rejected(tmp_path):
    invalid_query = pl.LazyFrame({"a": [1]}).select("b")
    for source, message in [
        (tmp_path / "no.csv", "does not exist"),
        (tmp_path, "contains no table"),
        (7, "Give a path"),
        (invalid_query, "collected"),
    ]:
        with pytest.raises(InputError, match=message):
            read_log(source)


def test_daily_files_are_concatenated_from_a_directory_or_glob(write_file, tmp_path):
    lines = CSV_BODY.splitlines()
    write_file(f"{CSV_HEADER}\n{lines[0]}\n", "day 9.csv")
    semicolon_text = f"{CSV_HEADER.upper()}\n{lines[1]}".replace(",", ";")
    write_file(gzip.compress(semicolon_text.encode()), "day 10.csv.gz")
    write_file(CSV_HEADER, "day 11.csv")
    write_file("not a table", "README.txt")
    last_row = pl.DataFrame({"reward": [0], "item_id": 7, "timestamp": 1700009000, "user_id": "u2"})
    last_row.write_parquet(tmp_path / "day 12.parquet")
    assert decode_rows(read_log(tmp_path)) == CSV_ROWS
    assert decode_rows(read_log(tmp_path / "day*")) == CSV_ROWS

    write_file(f"{CSV_HEADER}\n\n{lines[2]}x\n", "day 13.csv")
    with pytest.raises(InputError, match=r"day 13.csv, line 3, column 'reward'"):
        read_log(tmp_path)

    write_file("user_id,item_id,timestamp\nu,i,1700000000\n", "day 13.csv")
    with pytest.raises(InputError, match=r"day 13.csv has no column 'reward'"):
        read_log(tmp_path)


@pytest.mark.parametrize(
    ("impressions_path", "clicks_path"),
    [("event=impression/a.csv", "event=click/a.csv"), ("impressions.csv", "clicks.csv")],
)
def test_file_path_gives_the_event_type(tmp_path, impressions_path, clicks_path):
    texts_by_path = {impressions_path: "item,time\na,1\nb,1", clicks_path: "item,time\nb,5", "empty.csv": ""}
    for relative_path, text in texts_by_path.items():
        path = tmp_path / relative_path
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    assert read_log(tmp_path).events.reward.tolist() == [0, 1]


def test_compressed_standard_input_is_read(monkeypatch):
    content = gzip.compress(CSV_TEXT.encode(), mtime=0)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert decode_rows(read_log("-")) == CSV_ROWS


def test_query_is_read_only(tmp_path):
    path = tmp_path / "shop.db"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"CREATE TABLE events ({CSV_HEADER})")
        connection.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", [*CSV_ROWS[:2], ("u2", 7, 1700009000, 0)])

    for query, message in (("DROP TABLE events", "readonly"), ("SELECT * FROM absent", "no such table")):
        with pytest.raises(InputError, match=message):
            read_log(path, query=query)
    for source in (path, f"sqlite:///{path}"):
        log = read_log(source, query="SELECT * FROM events WHERE user_id LIKE 'u%'")
        assert decode_rows(log) == CSV_ROWS
