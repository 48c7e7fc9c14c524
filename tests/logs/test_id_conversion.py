"""Converting ids to strings, and encoding them with a vocabulary."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sample_logs import decode_events, parse_frame

from longplay.errors import InputError
from longplay.logs.ids import Vocabulary, convert_ids_to_text
from longplay.logs.incremental.reader import read_new_events
from longplay.logs.reader import read_log


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("007", ["007"]),
        (np.int64(7), ["7"]),
        ([1, "b", 2.0, 2.5, None], ["1", "b", "2", "2.5", None]),
        ([2.0, 10**18 + 1], ["2", str(10**18 + 1)]),
        ([10**40], [str(10**40)]),
        (np.array([1.0, np.nan]), ["1", None]),
        (np.array(["a", "b"]), ["a", "b"]),
        (pd.Series([1, "x", None]), ["1", "x", None]),
        (range(2), ["0", "1"]),
        ([], []),
    ],
)
def test_ids_are_converted_to_strings(values, expected):
    ids = convert_ids_to_text(values)
    assert ids.to_list() == expected
    assert ids.dtype == pl.String


@pytest.mark.parametrize("values", [[1e19], np.array([2e7], np.float32), [[1, 2]]])
def test_inexact_floats_and_lists_are_rejected_as_ids(values):
    with pytest.raises(InputError, match="text or integers"):
        convert_ids_to_text(values)


@pytest.mark.parametrize("repeat_count", [1, 500])
def test_vocabulary_encodes_and_decodes(repeat_count):
    vocabulary = Vocabulary.from_columns(pl.Series(["b", "10", "b"]), pl.Series(["2"]))
    assert vocabulary.size == 4
    indices = vocabulary.encode_exact([2, "b", "zz", "", None, 10.0] * repeat_count)
    assert indices.tolist() == [2, 3, 0, 0, 0, 1] * repeat_count
    assert vocabulary.decode([3, 0, 1]).to_list() == ["b", None, "10"]
    assert vocabulary.decode([]).to_list() == []
    assert Vocabulary(pl.Series(["b", "a"])).encode_exact("a").tolist() == [2]


@pytest.mark.parametrize(
    ("log_ids", "catalogue_ids", "expected_row_count"),
    [(["1", "2", "NA"], None, 2), (["FR", "DE", "NA"], None, 3), (["1", "2", "NA"], ["NA"], 3)],
)
def test_na_is_an_id_only_among_similar_ids_or_in_the_items_file(log_ids, catalogue_ids, expected_row_count):
    items = pl.DataFrame({"item": catalogue_ids}) if catalogue_ids else None
    log = read_log(pl.DataFrame({"item": log_ids}), items=items)
    assert log.events.row_count == expected_row_count


def test_integer_id_matches_with_or_without_a_decimal_point():
    log = read_log(parse_frame("user,item; 5.0,123"), items=parse_frame("item,tags; 123.0,a; 124.0,b"))
    assert log.items.names.to_list() == ["123", "124.0"]
    assert log.item_tags[1].tolist() == [1]

    new_events = read_new_events(log, pl.DataFrame({"user": [5], "item": [124.0]})).events
    assert decode_events(log, new_events) == [("5.0", "124.0", 1)]

    mixed_log = read_log(parse_frame("item; 7; 7.0"))
    assert "like 7 and like 7.0" in str(mixed_log.summary()["notes"])
