"""Synthetic rows in each publisher's format, and samples of public datasets."""

from datetime import datetime
from typing import NamedTuple

import polars as pl
import pytest
from sample_logs import decode_rows

from longplay.logs.reader import read_log


class PublisherCase(NamedTuple):
    log_name: str
    log_text: str
    expected_events: str  # as returned by `format_events`
    items_name: str | None = None
    items_text: str = ""


GENRE_FLAGS = "|0|1" + "|0" * 17
PUBLISHER_CASES = {
    "movielens-1m": PublisherCase(
        log_name="ratings.dat",
        log_text="1::8::5::978300760\n1::9::2::978300761\n",
        expected_events="1 8 5, 1 9 0",
        items_name="movies.dat",
        items_text='8::Up: "Más" (1995)::A|B\n',
    ),
    "movielens-100k": PublisherCase(
        log_name="u.data",
        log_text="1\t8\t4\t881250949\n",
        expected_events="1 8 4",
        items_name="u.item",
        items_text=f"8|Up (1995)|01-Jan-1995||http://x{GENRE_FLAGS}\n",
    ),
    "mind": PublisherCase(
        log_name="behaviors.tsv",
        log_text="1\tU1\t11/9/2019 1:05:00 PM\tN5 N6\tN8-0 N9-1\n2\tU2\t11/9/2019 9:05:00 AM\t\tN8-1\n",
        expected_events="U1 N8 0, U1 N9 1, U2 N8 1",
        items_name="news.tsv",
        items_text='N8\tsport\tgolf\tA title\t"An abstract\thttps://x\t[{"a": 1}]\t[]\n',
    ),
    "amazon": PublisherCase(
        log_name="reviews.json",
        log_text='{"reviewerID": "A1", "asin": "0123X", "helpful": [0, 0], "overall": 5.0, '
        '"unixReviewTime": 1400000000, "reviewTime": "05 3, 2014"}\n',
        expected_events="A1 0123X 5",
        items_name="meta.json",
        items_text='{"asin": "0123X", "title": "Up", "categories": [["Books", "Art"]]}\n',
    ),
    "amazon ratings": PublisherCase(
        log_name="ratings.csv",
        log_text="A39HTATAQ9V7YF,0205616461,2.0,1369699200\n",
        expected_events="A39HTATAQ9V7YF 0205616461 0",
    ),
    "retailrocket": PublisherCase(
        log_name="events.csv",
        log_text="timestamp,visitorid,event,itemid,transactionid\n1433221332117,1,view,8,\n1433221333117,1,transaction,9,4\n",
        expected_events="1 8 1, 1 9 1",
        items_name="item_properties_part1.csv",
        items_text="timestamp,itemid,property,value\n1,8,categoryid,3\n3,8,790,n1.0\n2,8,categoryid,4\n",
    ),
    "kuairec": PublisherCase(
        log_name="small_matrix.csv",
        log_text="user_id,video_id,play_duration,video_duration,time,date,timestamp,watch_ratio\n"
        "1,8,50,100,2020-07-05 05:27:48.378,20200705.0,1593898068.378,0.5\n1,9,50,100,,,,0.5\n",
        expected_events="1 8 0.5",
        items_name="item_categories.csv",
        items_text='video_id,feat\n8,"[27, 9]"\n',
    ),
    "recbole": PublisherCase(
        log_name="ml.inter",
        log_text="user_id:token\titem_id:token\trating:float\ttimestamp:float\n1\t8\t5\t881250949\n",
        expected_events="1 8 5",
        items_name="ml.item",
        items_text="item_id:token\tmovie_title:token_seq\tclass:token_seq\n8\tUp\tA B\n",
    ),
    "personalize": PublisherCase(
        log_name="interactions.csv",
        log_text="USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE,EVENT_VALUE,IMPRESSION\n1,8,1600000000,click,,7|8\n1,9,1600000060,watch,0.5,\n",
        expected_events="1 7 0, 1 8 1, 1 9 1",
        items_name="items.csv",
        items_text="ITEM_ID,GENRES\n8,A|B\n",
    ),
    "yoochoose": PublisherCase(
        log_name="clicks.dat",
        log_text="1,2014-04-07T10:51:09.277Z,214536502,0\n",
        expected_events="1 214536502 1",
    ),
    "taobao": PublisherCase(
        log_name="UserBehavior.csv",
        log_text="1,8,25,pv,1511544070\n",
        expected_events="1 8 1",
    ),
    "steam": PublisherCase(
        log_name="steam.csv",
        log_text='1,"Up, 2",play,27.5,0\n',
        expected_events="1 Up, 2 1",
    ),
    "last.fm": PublisherCase(
        log_name="plays.tsv",
        log_text='user_000001\t2009-05-04T23:08:57Z\t\tA\t\t"Up\n',
        expected_events='user_000001 "Up 1',
    ),
    "shopify": PublisherCase(
        log_name="orders_export.csv",
        log_text="Name,Email,Lineitem name,Lineitem sku\n#1,,Mug,\n#2,a@b.c,Pot,P1\n",
        expected_events="a@b.c Pot 1, visit:#1 Mug 1",
    ),
    "letterboxd": PublisherCase(
        log_name="ratings.csv",
        log_text="Name,Letterboxd URI,Rating\nUp,x,4.5\n",
        expected_events="anonymous Up 4.5",
    ),
    "coat": PublisherCase(
        log_name="train.ascii",
        log_text="0 5 0\n2 0 0\n",
        expected_events="0 1 5, 1 0 0",
        items_name="item_features.ascii",
        items_text="0 1\n1 1\n1 0\n",
    ),
}


def format_events(log):
    """Returns "user item reward" for each event, joined by commas."""
    return ", ".join(f"{user} {item} {reward:g}" for user, item, _, reward in decode_rows(log))


@pytest.mark.parametrize("publisher", PUBLISHER_CASES)
def test_publisher_files_are_read_without_options(tmp_path, publisher):
    case = PUBLISHER_CASES[publisher]
    log_path = tmp_path / case.log_name
    log_path.write_text(case.log_text, "cp1252")
    items_path = None
    if case.items_name:
        items_path = tmp_path / case.items_name
        items_path.write_text(case.items_text, "cp1252")

    log = read_log(log_path, items=items_path)
    assert format_events(log) == case.expected_events
    assert (log.settings.list_order == "shuffled") == (publisher == "mind")
    assert log.item_tags[log.events.item].any() == (items_path is not None)


def test_eb_nerd_impressions_are_exploded_and_marked_as_shuffled():
    row = {
        "impression_id": 1,
        "article_id": 3,
        "impression_time": datetime(2023, 5, 24),
        "read_time": 9.0,
        "user_id": 1,
        "session_id": 2,
        "article_ids_inview": [8, 9],
        "article_ids_clicked": [9],
        "device_type": 1,
    }
    log = read_log(pl.DataFrame([row]))
    assert format_events(log) == "1 8 0, 1 9 1"
    assert log.settings.list_order == "shuffled"


def test_eb_nerd_history_has_a_timestamp_for_each_item():
    times = [datetime(2023, 5, day) for day in (3, 1, 2)]
    frame = pl.DataFrame({"user_id": [1, 2], "article_id_fixed": [[8, 9, 8], []], "impression_time_fixed": [times, []]})
    assert format_events(read_log(frame)) == "1 9 1, 1 8 1, 1 8 1"


@pytest.mark.parametrize(
    ("log_path", "items_path", "expected_event_count", "expected_row_type"),
    [
        ("coat/train.ascii", "coat/user_item_features/item_features.ascii", 6960, "chosen"),
        ("movielens-small/ratings.csv", "movielens-small/movies.csv", 100_836, "chosen"),
        ("open-bandit/bts_all.csv.gz", "open-bandit/item_context.csv", 10_000, "shown"),
        ("kuairec/watch_ratio_sample.csv.gz", "kuairec/item_categories.csv", 117_113, "shown"),
    ],
)
def test_public_datasets_are_read_without_options(
    shared_data, log_path, items_path, expected_event_count, expected_row_type
):
    summary = read_log(shared_data / log_path, items=shared_data / items_path).summary()
    assert summary["kept"] == expected_event_count
    assert summary["rows"] == expected_row_type
    assert "matches only" not in str(summary["notes"])
