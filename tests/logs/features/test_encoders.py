"""Encoding of feature columns as integer codes."""

import numpy as np
import polars as pl

from longplay import read_log


def test_many_distinct_numbers_get_quantile_bins():
    row_indices = np.arange(320)
    frame = pl.DataFrame({"item": row_indices, "size": row_indices**2.0, "rare": np.maximum(row_indices - 280, 0)})
    codes = read_log(frame, columns={"context": ["size", "rare"]}).events.context
    assert np.bincount(codes[:, 0]).tolist() == [0] + [10] * 32
    assert codes[280, 1] < codes[281, 1]
    assert codes[281, 1] < codes[319, 1]
