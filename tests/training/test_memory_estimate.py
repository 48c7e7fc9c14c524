"""Rejecting work that would not fit in memory."""

import pytest

import longplay
from longplay import InputError
from longplay.training import memory_estimate


def test_a_job_that_is_too_large_is_rejected_before_it_starts(feed, fit_recorder, monkeypatch):
    events, _ = feed
    log = longplay.read_log(events)
    required_bytes = memory_estimate.estimate_training_bytes(log, "auto")
    monkeypatch.setattr(memory_estimate, "get_available_memory", lambda: required_bytes - 1)
    with pytest.raises(InputError, match=r"takes about 0\.\d GB.*--agent knn"):
        longplay.train(log)
    assert not fit_recorder.fits
    assert longplay.train(log, "popularity").report["chosen"] == "popularity"


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_a_file_that_is_too_large_is_rejected_before_it_is_read(feed, tmp_path, monkeypatch, file_format):
    events, _ = feed
    write_file = getattr(events, f"write_{file_format}")
    write_file(tmp_path / "events")
    monkeypatch.setattr("longplay.logs.io.files.TEXT_MEMORY_FACTOR", 10**5)
    monkeypatch.setattr("longplay.logs.io.files.PARQUET_MEMORY_PER_ROW", 10**6)
    monkeypatch.setattr("longplay.logs.io.files.get_available_memory", lambda: 10**8)
    with pytest.raises(InputError, match=r"0\.1 GB is free"):
        longplay.read_log(tmp_path / "events")
