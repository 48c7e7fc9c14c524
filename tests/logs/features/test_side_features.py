"""Selecting and encoding the features in the items and users files."""

import polars as pl
import pytest
from sample_logs import join_notes, parse_frame

from longplay.errors import InputError
from longplay.logs.reader import read_log


def test_response_aggregates_are_features_only_if_requested():
    aggregate_names = ["total_inviews", "total_read_time", "average_rating", "play_cnt", "viewCount", "likes", "ctr"]
    attribute_names = ["num_pages", "read_time", "sale_price", "total_episodes"]
    items = pl.DataFrame({"item": ["a", "b"]} | {name: [1, 2] for name in aggregate_names + attribute_names})
    users = parse_frame("user,age,lifetime_orders,last_login; u,20,1,2026-01-01; v,30,2,2026-02-01")
    frame = parse_frame("user,item; u,a")

    log = read_log(frame, items=items, users=users)
    assert log.ingestion_stats.item_feature_names == tuple(attribute_names)
    assert log.ingestion_stats.user_feature_names == ("age",)
    for name in [*aggregate_names, "last_login"]:
        assert repr(name) in join_notes(log)

    log = read_log(frame, items=items, columns={"feature": "likes"})
    assert "likes" in log.ingestion_stats.item_feature_names
    with pytest.raises(InputError, match="feature=loves names no column"):
        read_log(frame, items=items, columns={"feature": "loves"})


def test_category_values_are_normalized_but_ids_are_not():
    items = pl.DataFrame(
        {"item": range(5), "city": ["Köln", "köln", "Ko\u0308ln.", "Rome", "Rome"], "shop_id": list("aaAAb")}
    )
    log = read_log(items.select("item"), items=items)
    assert log.item_codes[1:].T.tolist() == [[1, 1, 1, 2, 2], [2, 2, 1, 1, 0]]
