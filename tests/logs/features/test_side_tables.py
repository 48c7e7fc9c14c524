"""Tags, features and availability from the items and users files."""

import numpy as np
import polars as pl
import pytest

from longplay import InputError, read_log
from longplay.arrays import FeatureField

SINGLE_EVENT = pl.DataFrame({"item": [1]})


@pytest.mark.parametrize(
    "tags",
    [
        ["1|2", "2", None],
        ["1, 2", "2,2", "NA"],
        ["[1, 2]", "['2']", "[]"],
        [[1, 2], [2], []],
        [[1.0, 2.0], [2.0], None],
    ],
)
def test_tag_formats_are_equivalent(tags):
    items = pl.DataFrame({"id": list("abc"), "Genres": tags})
    log = read_log(pl.DataFrame({"item": ["d"]}), items=items)
    assert log.tags.names.to_list() == ["2", "1"]
    assert log.item_tags.tolist() == [[0, 0], [1, 2], [1, 0], [0, 0], [0, 0]]
    summary = log.summary()
    assert summary["items"] == 1
    assert "matches only 0 of" in str(summary["notes"])


def test_features_and_availability_are_encoded():
    items = pl.DataFrame(
        {
            "item_id": list("abcd"),
            "author_id": [9, 9, 5, None],
            "price": ["30", "4", "NA", "4"],
            "released": ["2021-01-01", "2020-01-01", None, "2022-01-01"],
            "same": 1,
            "title": list("wxyz"),
            "available_until": ["1970-01-02", None, None, None],
        }
    )
    users = pl.DataFrame({"user": list("uv"), "age": [40, 20]})
    log = read_log(pl.DataFrame({"user": ["u"], "item": ["a"]}), items=items, users=users)
    assert log.item_fields == (FeatureField(2, False), FeatureField(3, True), FeatureField(4, True))
    assert log.item_codes.tolist() == [[0, 0, 0], [1, 2, 2], [1, 1, 1], [0, 0, 0], [0, 1, 3]]
    assert log.availability_windows[:2].tolist() == [[-np.inf, np.inf], [-np.inf, 86400]]
    assert log.user_codes.tolist() == [[0], [2], [1]]


def test_text_in_a_numeric_column_is_reported():
    items = pl.DataFrame({"item": [1, 2, 3], "price": ["1", "2", "ask"]})
    log = read_log(SINGLE_EVENT, items=items)
    assert "'price' is taken for text, as row 2" in str(log.summary()["notes"])


@pytest.mark.parametrize(
    ("item_columns", "expected_message"),
    [
        ({"item": [1, 1, 1], "tags": list("aab")}, "row 2.*already has a row"),
        ({"name": ["x"]}, "no column of item ids"),
        ({"item": [1], "tags": [list(range(257))]}, "over 256 tags"),
        ({"item": [1], "available_from": ["soon"]}, "'soon' is not a time"),
        ({"item": [1], "available_from": [9], "available_until": [5]}, "is before"),
    ],
)
def test_invalid_items_files_are_rejected(item_columns, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_log(SINGLE_EVENT, items=pl.DataFrame(item_columns))
