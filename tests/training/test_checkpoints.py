"""Resuming an interrupted training run."""

import polars as pl
import pytest

import longplay
from longplay.model.storage.model_file import serialize_contents
from longplay.training.checkpoints import CHECKPOINT_SUFFIX, clear_checkpoints


def test_an_interrupted_run_resumes_to_the_same_model(feed, fit_recorder, tmp_path):
    events, items = feed
    log = longplay.read_log(events, items=items)
    expected_bytes = serialize_contents(longplay.train(log, "mf").get_stored_fields())

    fit_recorder.fits.clear()
    fit_recorder.interrupt_index = 2
    with pytest.raises(fit_recorder.Interrupt):
        longplay.train(log, "mf", checkpoints=tmp_path)
    fit_recorder.interrupt_index = None
    resumed_model = longplay.train(log, "mf", checkpoints=tmp_path)

    assert serialize_contents(resumed_model.get_stored_fields()) == expected_bytes
    assert fit_recorder.fits == [("popularity", False), ("mf", False), ("mf", True)]


def test_checkpoints_of_another_job_and_corrupt_ones_are_not_used(feed, fit_recorder, tmp_path):
    events, _ = feed
    inverted_events = events.with_columns(reward=1 - pl.col("reward"))
    (tmp_path / "unrelated.txt").write_text("unrelated")
    longplay.train(events, "popularity", seed=0, budget=98, checkpoints=tmp_path)
    longplay.train(events, "popularity", seed=0, budget=99, checkpoints=tmp_path)
    longplay.train(events, "popularity", seed=1, budget=99, checkpoints=tmp_path)
    longplay.train(inverted_events, "popularity", seed=1, budget=99, checkpoints=tmp_path)
    checkpoint_paths = list(tmp_path.glob(f"*{CHECKPOINT_SUFFIX}"))
    assert len(checkpoint_paths) == 3

    for path in checkpoint_paths:
        path.write_bytes(path.read_bytes()[:-9])
    longplay.train(inverted_events, "popularity", seed=1, budget=99, checkpoints=tmp_path)
    assert len(fit_recorder.fits) == 10  # a fit and a refit in each of five runs

    clear_checkpoints(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["unrelated.txt"]
