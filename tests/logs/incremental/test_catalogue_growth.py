"""Merging new files into a log gives the same log as reading all the files at once."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_logs import build_events_frame

from longplay import InputError, read_log
from longplay.logs.incremental.catalogue_growth import merge_new_data

START_TIME = 1_767_225_600
OLD_ROWS = build_events_frame([("u", "a", START_TIME, 1), ("u", "b", START_TIME + 9, 0), ("w", "c", START_TIME + 5, 1)])
NEW_ROWS = build_events_frame([("v", "d", START_TIME + 99, 1), ("u", "c", START_TIME + 9000, 0)])
# The user, the item, the seconds since the previous row, and the reward.
STEPS = st.tuples(st.sampled_from("uvw"), st.sampled_from("abcde"), st.sampled_from((7, 5000)), st.sampled_from((0, 1)))


def list_events(log):
    events = log.events
    user_ids = log.users.decode(events.user)
    item_ids = log.items.decode(events.item)
    return list(zip(user_ids, item_ids, events.reward, events.time, events.is_visit_start, strict=True))


def get_item_index(log, item_id):
    return log.items.encode_exact([item_id]).item()


def get_item_tags(log, item_id):
    tag_indices = log.item_tags[get_item_index(log, item_id)]
    return set(log.tags.decode(tag_indices).drop_nulls())


def get_item_codes(log, item_id):
    return log.item_codes[get_item_index(log, item_id)].tolist()


@given(st.lists(STEPS, min_size=2), st.data())
def test_any_split_and_overlap_equals_a_full_read(steps, data):
    rows = build_events_frame(steps).with_columns(pl.col("timestamp").cum_sum() + START_TIME)
    split_index = data.draw(st.integers(1, len(rows) - 1))
    overlap_start = data.draw(st.integers(0, split_index))
    log, is_new_event = merge_new_data(read_log(rows[:split_index]), rows[overlap_start:])
    assert list_events(log) == list_events(read_log(rows))
    assert sorted(log.events.time[is_new_event]) == rows["timestamp"][split_index:].to_list()


def test_an_items_file_overwrites_only_the_columns_that_it_has():
    items = pl.DataFrame(
        {
            "item_id": list("abc"),
            "tags": list("xxy"),
            "size": [1, 2, 3],
            "available_from": [START_TIME + 500, None, None],
        }
    )
    old_log = read_log(OLD_ROWS, items=items)

    availability_update = pl.DataFrame({"item_id": ["a"], "available_until": [START_TIME + 900]})
    log = merge_new_data(old_log, NEW_ROWS, availability_update).log
    assert get_item_tags(log, "a") == {"x"}
    assert log.availability_windows[get_item_index(log, "a")].tolist() == [START_TIME + 500, START_TIME + 900]
    assert get_item_codes(log, "a") == [1]

    feature_update = pl.DataFrame({"item_id": list("bde"), "tags": ["z|y", "z", None], "size": [3, 2, None]})
    log = merge_new_data(old_log, NEW_ROWS, feature_update).log
    assert [get_item_tags(log, item_id) for item_id in "abde"] == [{"x"}, {"y", "z"}, {"z"}, set()]
    assert [get_item_codes(log, item_id) for item_id in "abde"] == [[1], [3], [2], [0]]

    log = merge_new_data(read_log(OLD_ROWS), NEW_ROWS, items).log
    assert get_item_tags(log, "c") == {"y"}


def test_a_users_file_adds_features_of_new_users_with_or_without_events():
    old_log = read_log(OLD_ROWS, users=pl.DataFrame({"user_id": list("uw"), "age": [20, 60]}))
    new_users = pl.DataFrame({"user_id": list("va"), "age": [61, 21]})
    log = merge_new_data(old_log, NEW_ROWS, users=new_users).log
    user_indices = log.users.encode_exact(list("auvw"))
    assert log.user_codes[user_indices, 0].tolist() == [1, 1, 2, 2]


def test_watch_time_of_a_new_item_is_divided_by_its_duration():
    old_rows = OLD_ROWS.drop("reward").with_columns(watch_time=pl.Series([50, 20, 90]))
    old_log = read_log(old_rows, items=pl.DataFrame({"item_id": list("abc"), "duration": [100, 110, 120]}))
    new_rows = NEW_ROWS.drop("reward").with_columns(watch_time=pl.Series([5, 30]))
    new_items = pl.DataFrame({"item_id": ["d"], "duration": [10]})
    log, is_new_event = merge_new_data(old_log, new_rows, new_items)
    assert log.events.reward[is_new_event].tolist() == [0.25, 0.5]


def test_a_late_click_in_an_overlapping_file_is_merged_into_its_impression():
    records = [
        ("u", "a", 0, "impression"),
        ("u", "a", 5, "click"),
        ("u", "b", 9, "impression"),
        ("u", "b", 20, "click"),
        ("v", "a", 30, "impression"),
    ]
    rows = pl.DataFrame(records, ["user_id", "item_id", "timestamp", "event"], orient="row")
    old_log = read_log(rows[:3])
    log = merge_new_data(old_log, rows[2:]).log
    assert log.events.reward.tolist() == [1, 1, 0]
    assert old_log.events.reward.tolist() == [1, 0]


def test_repeats_without_timestamps_are_new_unless_the_file_contains_the_whole_log():
    old_rows = pl.DataFrame({"user_id": "u", "item_id": list("abab"), "visit_id": "abab"})
    new_rows = pl.DataFrame({"user_id": "u", "item_id": list("ab"), "visit_id": "ab"})
    for source in (new_rows, pl.concat([old_rows, new_rows])):
        log = merge_new_data(read_log(old_rows), source).log
        assert "".join(log.items.decode(log.events.item)) == "ababab"
    log = merge_new_data(log, new_rows.with_columns(visit_id=pl.lit("third"))).log
    assert np.flatnonzero(log.events.is_visit_start).tolist() == [0, 4, 6]


def test_propensities_are_appended():
    old_rows = OLD_ROWS.with_columns(propensity=0.5, request_id="timestamp")
    new_rows = NEW_ROWS.with_columns(propensity=0.25, request_id="timestamp")
    log, is_new_event = merge_new_data(read_log(old_rows), new_rows)
    assert log.impressions.propensity.tolist() == np.where(is_new_event, 0.25, 0.5).tolist()
    assert log.impressions.is_request_start.all()


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [(NEW_ROWS.rename({"timestamp": "x"}), "timestamp"), (read_log(NEW_ROWS), "not a Log")],
)
def test_incompatible_sources_are_rejected(source, expected_message):
    with pytest.raises(InputError, match=expected_message):
        merge_new_data(read_log(OLD_ROWS), source)


def test_an_items_file_applies_to_new_rows_with_list_columns():
    pages = pl.DataFrame(
        {
            "user_id": "u",
            "item_id": [["a"], ["c"]],
            "impressions": [["a", "b"], ["b", "c"]],
            "timestamp": [START_TIME, START_TIME + 9],
        }
    )
    new_items = pl.DataFrame({"item_id": ["c"], "tags": ["x"]})
    log = merge_new_data(read_log(pages[:1]), pages[1:], new_items).log
    assert log.events.reward.tolist() == [1, 0, 0, 1]
    assert get_item_tags(log, "c") == {"x"}
