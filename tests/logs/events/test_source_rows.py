"""The label hashes that are stored with a log's source rows."""

import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from longplay.logs.events.source_rows import hash_labels

LABELS = st.text("a0é€\0", max_size=30).map("x{}".format)


def compute_reference_hash(label):
    label_bytes = label.encode()
    label_hash = 0
    for start in range(0, len(label_bytes), 8):
        word = int.from_bytes(label_bytes[start : start + 8], "little")
        label_hash = (label_hash ^ word) * 0x9E3779B97F4A7C15 % 2**64
        label_hash ^= label_hash >> 32
    return label_hash


@given(st.lists(LABELS, min_size=1))
def test_label_hashes_match_the_stored_definition(labels):
    expected_hashes = [compute_reference_hash(label) for label in labels]
    hashes = hash_labels(pl.Series([*labels, None, "NULL"]))
    assert hashes.tolist() == [*expected_hashes, 0, 0]
