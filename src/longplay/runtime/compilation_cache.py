"""Maintains JAX's persistent compilation cache, without importing JAX.

JAX writes an entry in place and never overwrites one, so an entry that a kill or a full disk truncated would fail to
load for ever. Its own size limit reads the whole directory at every write.
"""

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path

from longplay.runtime.atomic_files import replace_file

MAX_CACHE_BYTES = 512 * 2**20
MAX_CACHE_BYTES_VARIABLE = "LONGPLAY_CACHE_BYTES"
TRACED_DIRECTORY = "traced"  # holds the functions that `backend.jax_executor` exports
CACHE_INDEX_FILE = "verified.json"  # the size at which each entry was last decompressed
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def _is_intact(path: Path) -> bool:
    content = path.read_bytes()
    if not content.startswith(_ZSTD_MAGIC):
        with suppress(zlib.error):
            return bool(zlib.decompress(content))
        return False
    try:
        from compression import zstd
    except ImportError:  # Python was built without it, so the entry cannot be checked
        return True
    with suppress(zstd.ZstdError):
        return bool(zstd.decompress(content))
    return False


def _stat_entries(directory: Path) -> list[tuple[Path, os.stat_result]]:
    """Returns the entries, most recently used first. Other files in `directory` are never touched."""
    entries = []
    for path in (*directory.glob("*-cache"), *directory.glob(f"{TRACED_DIRECTORY}/*")):
        with suppress(OSError):
            entries.append((path, path.stat()))
    return sorted(entries, key=lambda entry: max(entry[1].st_atime, entry[1].st_mtime), reverse=True)


def _read_index(path: Path) -> dict[str, int]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError, TypeError, ValueError:
        return {}


def clean_compilation_cache() -> None:
    """Deletes the corrupt entries in `JAX_COMPILATION_CACHE_DIR`, and the least recently used above the size limit.

    Other processes may use the cache meanwhile: for them a deleted entry is a miss.
    """
    configured_directory = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if not configured_directory:
        return
    directory = Path(configured_directory)
    configured_bytes = os.environ.get(MAX_CACHE_BYTES_VARIABLE, "")
    remaining_bytes = int(configured_bytes) if configured_bytes.isdecimal() else MAX_CACHE_BYTES
    old_index = _read_index(directory / CACHE_INDEX_FILE)
    index = {}
    for path, status in _stat_entries(directory):
        with suppress(OSError):  # a read-only cache, or an entry that another process has just deleted
            is_verified = old_index.get(path.name) == status.st_size
            if status.st_size <= remaining_bytes and (is_verified or _is_intact(path)):
                index[path.name] = status.st_size
                remaining_bytes -= status.st_size
            else:
                path.unlink()
    if index != old_index:
        with suppress(OSError):
            replace_file(directory / CACHE_INDEX_FILE, json.dumps(index).encode())
