"""Identifying the user of a row that has no user id."""

import polars as pl
from sample_logs import decode_events, parse_frame, parse_timed_frame

from longplay.logs.reader import read_log


def test_anonymous_rows_are_assigned_to_the_user_who_logs_in():
    frame = parse_timed_frame(
        "user_id,anonymous_id,session_id,item,time; NULL,d1,s1,a,0; u,d1,s1,b,5; ,d1,s2,c,9000; ,d2,s3,a,0; "
        ",,s4,b,0; ,,,c,0; v,d3,s5,a,0; w,d3,s6,a,1; ,d3,s7,b,2"
    )
    log = read_log(frame)
    user_item_pairs = [user + item for user, item, _ in decode_events(log)]
    assert user_item_pairs == ["d2a", "d3b", "ua", "ub", "uc", "va", "visit:s4b", "wa"]
    assert log.ingestion_stats.dropped_counts == {"no user": 1}


def test_placeholder_id_is_neither_a_user_nor_a_visit():
    log = read_log(parse_frame("user_id,device_id,session_id,item; ann,d1,-1,a; ,d2,-1,b; guest,d3,7,c; bob,d4,7,d"))
    assert [user for user, _, _ in decode_events(log)] == ["ann", "bob", "d2", "d3"]

    orders = pl.DataFrame({"customer_id": [0] * 30 + [1, 2], "order_id": range(32), "item": 1})
    assert read_log(orders).summary()["users"] == 32
