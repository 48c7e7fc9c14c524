"""Number formats."""

import numpy as np
import polars as pl
import pytest

from longplay.logs.parsing.numbers import parse_numbers


@pytest.mark.parametrize(
    "cells",
    [
        ["1,250.5", "3"],
        ["1.250,5", "3"],
        ["1 250,5", "3,0"],
        ["$1,250.50", "$3.00"],
        ["1'250.5", " 3"],
        ["1250,5 €", "3 €"],
    ],
)
def test_locale_and_currency_formats_are_parsed(cells):
    numbers, _ = parse_numbers(pl.Series(cells))
    assert numbers.tolist() == [1250.5, 3]


@pytest.mark.parametrize("dash", ["-", "--", "\u2013", "\u2014"])
def test_dash_is_a_missing_value(dash):
    numbers, is_invalid = parse_numbers(pl.Series(["1.5", dash]))
    assert np.isnan(numbers).tolist() == [False, True]
    assert not is_invalid.any()
