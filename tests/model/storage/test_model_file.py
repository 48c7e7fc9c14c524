"""Saving and loading model directories."""

import dataclasses
import json
import os
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import longplay
from longplay import InputError
from longplay.model.storage import model_file

FIXTURE_DIRECTORIES = sorted(path.parent for path in Path(__file__).parents[1].glob("formats/*/*/lists.csv"))


@pytest.fixture
def model_directory(trained, tmp_path):
    trained("popularity").save(tmp_path / "model")
    return tmp_path / "model"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def truncate_half(content):
    return content[: len(content) // 2]


def truncate_all(content):
    return b""


def flip_bit(content):
    corrupted = bytearray(content)
    corrupted[-999] ^= 1
    return bytes(corrupted)


def test_every_format_version_has_fixtures():
    versions = {int(directory.parent.name) for directory in FIXTURE_DIRECTORIES}
    assert versions == set(range(1, model_file.FORMAT_VERSION + 1))


@pytest.mark.parametrize("directory", FIXTURE_DIRECTORIES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_stored_model_reproduces_its_recorded_lists(directory):
    expected = pl.read_csv(directory / "lists.csv", schema_overrides={"user": pl.String, "item": pl.String})
    model = longplay.load(directory)
    assert_frame_equal(model.recommend(expected["user"], k=3), expected, rel_tol=1e-3, abs_tol=1e-4)
    assert model.report["verdict"]["long_term"] in model.report.render_html()


@pytest.mark.parametrize(("owner", "function_name"), [(os, "fsync"), (Path, "replace")], ids=["fsync", "replace"])
def test_failed_save_leaves_previous_model_intact(trained, model_directory, monkeypatch, owner, function_name):
    expected_files = read_files(model_directory)
    other_model = trained("knn")

    def raise_disk_full(*_):
        raise OSError("disk full")

    monkeypatch.setattr(owner, function_name, raise_disk_full)
    with pytest.raises(OSError, match="disk full"):
        other_model.save(model_directory)
    assert read_files(model_directory) == expected_files


def test_save_replaces_only_files_that_longplay_wrote(trained, model_directory):
    notes_path = model_directory / "notes.txt"
    report_path = model_directory / "report.json"
    notes_path.write_text("unrelated")
    trained("knn").save(model_directory)
    assert notes_path.read_text() == "unrelated"
    assert json.loads(report_path.read_text())["chosen"] == "knn"
    assert longplay.load(model_directory).report["chosen"] == "knn"

    report_path.write_text('{"unrelated": true}')
    with pytest.raises(InputError, match=r"report\.json was not written by Longplay"):
        trained("popularity").save(model_directory)
    assert longplay.load(model_directory).report["chosen"] == "knn"
    with pytest.raises(InputError, match="not a directory"):
        trained("popularity").save(notes_path)


@pytest.mark.parametrize("corrupt", [truncate_half, truncate_all, flip_bit])
def test_corrupted_model_is_rejected(model_directory, corrupt):
    path = model_directory / model_file.MODEL_FILE
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match="is damaged"):
        longplay.load(model_directory)


def test_missing_model_is_rejected(model_directory):
    with pytest.raises(InputError, match="not a model directory"):
        longplay.load(model_directory / "missing")


def test_newer_format_version_is_rejected(model_directory, monkeypatch):
    monkeypatch.setattr(model_file, "FORMAT_VERSION", 0)
    with pytest.raises(InputError, match="Upgrade Longplay"):
        longplay.load(model_directory)


def test_model_with_nan_is_not_saved(trained, tmp_path):
    model = trained("popularity")
    diverged_agent = eqx.tree_at(lambda agent: agent.head.bias, model.agent, jnp.array(jnp.nan))
    with pytest.raises(RuntimeError, match="diverged"):
        dataclasses.replace(model, agent=diverged_agent).save(tmp_path)
    assert not list(tmp_path.iterdir())
