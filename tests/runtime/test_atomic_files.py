import os
import stat
import subprocess
import sys

import polars as pl
import pytest

import longplay
from longplay.runtime.atomic_files import open_atomically, replace_file

KILLED_WRITER_SCRIPT = """
import os, sys
from pathlib import Path
from longplay.runtime.atomic_files import open_atomically
with open_atomically(Path(sys.argv[1])) as file:
    os._exit(9)
"""


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def _set_default_umask():
    original_umask = os.umask(0o022)
    yield
    os.umask(original_umask)


def test_new_model_file_is_private_and_an_existing_file_keeps_its_mode(tmp_path):
    model_path = tmp_path / "model.safetensors"
    report_path = tmp_path / "report.html"
    events = pl.DataFrame({"user_id": [1, 2] * 5, "item_id": range(10)})
    model = longplay.train(events, "popularity", checkpoints=tmp_path / "checkpoints")
    model.save(tmp_path)
    assert {get_mode(path) for path in (model_path, *tmp_path.glob("checkpoints/*"))} == {0o600}
    assert get_mode(report_path) == 0o644

    model_path.chmod(0o640)
    report_path.chmod(0o600)
    model.save(tmp_path)
    assert get_mode(model_path) == 0o640
    assert get_mode(report_path) == 0o600


def test_partial_file_is_private_and_is_removed_only_after_its_writer_exits(tmp_path):
    path = tmp_path / "export[1].csv"
    subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, path], check=False)
    (orphan_path,) = tmp_path.iterdir()
    assert get_mode(orphan_path) == 0o600
    with open_atomically(path) as file:
        assert not orphan_path.exists()
        file.write(b"outer")
        replace_file(path, b"inner")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"outer"
