"""Replaces files atomically. An existing file keeps its mode, and a new one with users' data is private."""

import glob
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

PRIVATE_MODE = 0o600
PUBLIC_MODE = 0o666  # reduced by the umask
START_TIME_PRECISION_SECONDS = 2.0  # of a process's start time, as the operating system reports it
_WRITER_PID_PATTERN = re.compile(r"\.(\d+)-[0-9a-f]{32}\.partial$")


def _has_live_writer(partial_path: Path) -> bool:
    import psutil

    match = _WRITER_PID_PATTERN.search(partial_path.name)
    if match is None:
        return False
    try:
        start_time = psutil.Process(int(match[1])).create_time()
    except psutil.NoSuchProcess:
        return False
    # A process that started after the last write has only inherited the writer's PID.
    return start_time <= partial_path.stat().st_mtime + START_TIME_PRECISION_SECONDS


def _remove_orphans(path: Path) -> None:
    """Deletes the partial files of `path` whose writers were killed."""
    uuid_pattern = "[0-9a-f]" * 32
    for partial_path in path.parent.glob(f".{glob.escape(path.name)}.*{uuid_pattern}.partial"):
        with suppress(FileNotFoundError):  # its writer has just finished
            if not _has_live_writer(partial_path):
                partial_path.unlink()


def _copy_permissions(source: Path, destination: Path) -> None:
    shutil.copymode(source, destination)
    group_id = source.stat().st_gid
    if destination.stat().st_gid == group_id:
        return
    try:
        os.chown(destination, -1, group_id)
    except PermissionError:  # the group's permissions must not pass to another group
        destination.chmod(destination.stat().st_mode & ~0o070)


@contextmanager
def open_atomically(path: Path, mode: int = PRIVATE_MODE) -> Iterator[IO[bytes]]:
    """Yields a file that replaces `path` atomically on exit. `mode` applies only if `path` does not exist."""
    _remove_orphans(path)
    partial_path = path.with_name(f".{path.name}.{os.getpid()}-{uuid.uuid4().hex}.partial")
    opener = partial(os.open, mode=PRIVATE_MODE if path.exists() else mode)
    try:
        with open(partial_path, "xb", opener=opener) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            _copy_permissions(path, partial_path)
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes, mode: int = PUBLIC_MODE) -> None:
    """Replaces `path` with `content` atomically. `mode` applies only if `path` does not exist."""
    with open_atomically(path, mode) as file:
        file.write(content)
