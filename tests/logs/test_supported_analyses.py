"""Which analyses a log supports."""

import polars as pl

from longplay.logs.reader import read_log


def get_supported_analyses(frame):
    capabilities = read_log(frame).summary()["supports"]
    return {name for name, capability in capabilities.items() if capability["supported"]}


def test_supported_analyses_depend_on_propensities_rewards_and_time_resolution(feed):
    frame, _ = feed
    all_analyses = {"next_item", "within_visits", "returns", "off_policy"}
    assert get_supported_analyses(frame.with_columns(propensity=0.1)) == all_analyses
    assert get_supported_analyses(frame) == all_analyses - {"off_policy"}
    assert get_supported_analyses(frame.drop("reward")) == {"next_item"}
    dates_only_frame = frame.with_columns(pl.from_epoch("timestamp").dt.date())
    assert get_supported_analyses(dates_only_frame) == {"next_item"}
