"""Headers, separators and quoting in delimited text."""

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_logs import CSV_BODY, CSV_ROWS, CSV_TEXT, decode_item_ids, decode_rows

from longplay.errors import InputError
from longplay.logs.incremental.reader import read_new_events
from longplay.logs.reader import read_log


def test_data_row_with_role_names_is_not_a_header(write_file):
    log = read_log(write_file("item_id,kind,what\n4,text,\n5,video,click\n6,video,click\n"))
    assert log.events.row_count == 3
    with pytest.raises(InputError, match=r"no item column.*'thing'"):
        read_log(write_file("uid,thing,kind\n1,5,video\n2,6,audio\n"))


ID_STRATEGY = st.text('01.eNA,;"\n\t|é ', min_size=1).map(str.strip).filter(lambda text: text not in ("", "NA"))


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(ID_STRATEGY, min_size=1), st.sampled_from(",;\t"))
def test_ids_are_read_verbatim(tmp_path_factory, item_ids, separator):
    path = tmp_path_factory.getbasetemp() / "ids.csv"
    pl.DataFrame({"user": "u", "item": item_ids}).write_csv(path, separator=separator)
    assert decode_item_ids(read_log(path)) == item_ids


@pytest.mark.parametrize(
    "tracks", [['"Open Road', "Five", 'Mix 12"'], ['"Blue" Morning', '"Open Road', "Five"], ['7"', "Five", '12"']]
)
def test_stray_quotes_in_tsv_are_literal(write_file, tracks):
    lines = ["user\ttrack", *(f"u\t{track}" for track in tracks), 'u\t"Say ""hi"""']
    log = read_log(write_file("\n".join(lines), "log.tsv"))
    assert decode_item_ids(log) == [*tracks, 'Say "hi"']


def test_double_colons_separate_cells_of_a_side_file_but_not_ids(write_file):
    users_path = write_file("u1::20::Oslo, NO\nu2::30::Rome\n", "users.dat")
    log = read_log(write_file(CSV_TEXT), users=users_path)
    assert log.user_codes[1:, 0].tolist() == [1, 2]

    log = read_log(write_file("item\nshop::1\nshop::2\n"))
    assert log.items.names.to_list() == ["shop::1", "shop::2"]


@pytest.mark.parametrize(
    ("preamble", "first_number"), [("", 1), ("Events of March\n\n", 1), ("who,what,when,worth\n", 1), ("0,1,2,3\n", 0)]
)
def test_numbered_columns_keep_every_row(write_file, preamble, first_number):
    text = preamble + CSV_BODY
    columns = {role: number for number, role in enumerate(["user", "item", "time", "reward"], first_number)}
    log = read_log(write_file(text), columns=columns)
    assert decode_rows(log) == CSV_ROWS

    new_events = read_new_events(log, write_file(text.replace("17000", "17001"))).events
    assert new_events.reward.tolist() == [0.5, 1, 0]


@pytest.mark.parametrize("text", ["ann,video\nbob,book\n", "1,2\n3,4\n", "u1,video,5\nu2,book,6\n"])
def test_ambiguous_first_row_is_data_if_columns_are_numbered(write_file, text):
    first_item_id = text.splitlines()[0].split(",")[1]
    items_path = write_file(f"{first_item_id},a|b\nother,b\n", "items.csv")
    log = read_log(write_file(text), items=items_path, columns={"user": 1, "item": 2, "tags": 2})
    assert log.events.row_count == 2
    assert log.item_tags[log.events.item[0]].tolist() == [1, 2]
