import os
import subprocess
import sys
import zlib

from longplay.runtime.compilation_cache import CACHE_INDEX_FILE, clean_compilation_cache

COMPILING_SCRIPT = """
from longplay.runtime.resources import enable_compilation_cache
enable_compilation_cache()
import jax
jax.jit(lambda value: value + 1)(1)
"""


def test_least_recently_used_entries_are_evicted_and_other_files_are_preserved(tmp_path, monkeypatch):
    content = zlib.compress(b"executable")
    (tmp_path / "traced").mkdir()
    for age, name in enumerate(["new-cache", "traced/function", "old-cache", "traced/oldest", "notes.txt"]):
        (tmp_path / name).write_bytes(content)
        os.utime(tmp_path / name, (1000 - age, 0))
    (tmp_path / "empty-cache").touch()
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("LONGPLAY_CACHE_BYTES", str(2 * len(content) + 1))
    clean_compilation_cache()
    remaining_names = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert remaining_names == {"new-cache", "function", "notes.txt", CACHE_INDEX_FILE}


def test_truncated_entry_is_replaced_by_the_next_process(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    command = [sys.executable, "-c", COMPILING_SCRIPT]
    subprocess.run(command, check=True)
    clean_compilation_cache()
    (entry_path,) = tmp_path.glob("*-cache")
    truncated_size = entry_path.stat().st_size // 2
    os.truncate(entry_path, truncated_size)
    process = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "Error reading persistent compilation cache" not in process.stderr
    assert entry_path.stat().st_size > truncated_size
