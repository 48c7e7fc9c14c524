"""Polars, pandas and Arrow frames, and nested records."""

import json
import sys

import pandas as pd
import polars as pl
import pytest
from sample_logs import CSV_ROWS, CSV_TEXT, decode_item_rewards, decode_rows

from longplay.logs.reader import read_log


def test_frames_and_parquet_give_the_same_rows_as_csv(write_file, tmp_path):
    frame = pl.read_csv(write_file(CSV_TEXT), schema_overrides={"item_id": pl.String})
    parquet_path = tmp_path / "log.parquet"
    frame.write_parquet(parquet_path)
    sources = [
        frame,
        frame.lazy(),
        frame.cast({"user_id": pl.Categorical}),
        frame.to_arrow(),
        parquet_path,
        frame.to_pandas().set_index("user_id"),
    ]
    for source in sources:
        assert decode_rows(read_log(source)) == CSV_ROWS


def test_pandas_dtypes_are_read_without_pyarrow(monkeypatch):
    frame = pd.DataFrame(
        {
            "user": pd.Categorical(["a", "b"]),
            "item": pd.array([2**62 + 1, 5], dtype="Int64"),
            "time": pd.to_datetime(["1970-01-01 02:00", "1970-01-01 03:00"]).tz_localize("Etc/GMT-1"),
            "reward": pd.array([True, False], dtype="boolean"),
            "other": [{"a": 1}, [1, "b"]],
        }
    )
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert decode_rows(read_log(frame)) == [("a", str(2**62 + 1), 3600, 1), ("b", "5", 7200, 0)]


@pytest.mark.parametrize("indent", [None, 1])
def test_records_are_extracted_from_an_api_response(write_file, indent):
    response = {"response": {"game_count": 2, "games": [{"appid": 10}, {"appid": 20}]}}
    log = read_log(write_file(json.dumps(response, indent=indent), "games.json"))
    assert decode_item_rewards(log) == [("10", 1), ("20", 1)]
