"""The CPU and memory limits that Linux control groups, v1 or v2, put on this process.

A container's limit is at the root of its mount. A systemd unit's is further down, and its slice may have another.
"""

import math
from collections.abc import Iterator
from pathlib import Path

PROC_SELF = Path("/proc/self")
_MEMORY_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def _read_fields(path: Path) -> list[list[str]]:
    """Returns each line's whitespace-separated fields. A file that is missing or unreadable has none."""
    try:
        return [line.split() for line in path.read_text(errors="replace").splitlines()]
    except OSError:
        return []


def _find_directories(controller: str) -> Iterator[Path]:
    """Yields the directories of this process's cgroup and of its visible ancestors, in each hierarchy."""
    group_paths: dict[str, Path] = {}  # by v1 controller, and under "" for v2
    for fields in _read_fields(PROC_SELF / "cgroup"):
        _, controllers, group_path = " ".join(fields).split(":", 2)
        group_paths |= dict.fromkeys(controllers.split(","), Path(group_path))
    for fields in _read_fields(PROC_SELF / "mountinfo"):
        filesystem_type = fields[-3]
        mount_options = fields[-1].split(",")
        if filesystem_type == "cgroup2":
            group = group_paths.get("")
        elif filesystem_type == "cgroup" and controller in mount_options:
            group = group_paths.get(controller)
        else:
            continue
        mount_root = Path(fields[3])
        mount_point = Path(fields[4])
        relative_path = group.relative_to(mount_root) if group and group.is_relative_to(mount_root) else Path()
        yield from (mount_point / ancestor for ancestor in (relative_path, *relative_path.parents))


def _read_limit(path: Path, index: int = 0) -> float:
    """Returns the number at `index` in the file, or infinity for "max", -1 or a missing file."""
    lines = _read_fields(path)
    return int(lines[0][index]) if lines and lines[0][index].isdecimal() else math.inf


def get_cpu_quota() -> float:
    """Returns the lowest CPU quota that applies, in cores, or infinity."""
    quotas = [math.inf]
    for directory in _find_directories("cpu"):
        v2_quota = _read_limit(directory / "cpu.max")
        if math.isfinite(v2_quota):
            quotas.append(v2_quota / _read_limit(directory / "cpu.max", index=1))
        v1_quota = _read_limit(directory / "cpu.cfs_quota_us")
        if math.isfinite(v1_quota):
            quotas.append(v1_quota / _read_limit(directory / "cpu.cfs_period_us"))
    return min(quotas)


def get_memory_headroom(process_bytes: int) -> float:
    """Returns the bytes available under the tightest memory limit, or infinity.

    All of a group's processes count against its limit. The page cache does not, since the kernel reclaims it.

    Args:
        process_bytes: This process's resident memory, which is used where a group has no statistics.
    """
    headroom = math.inf
    for directory in _find_directories("memory"):
        limit = min(_read_limit(directory / name) for name in _MEMORY_LIMIT_FILES)
        statistics = {fields[0]: int(fields[1]) for fields in _read_fields(directory / "memory.stat")}
        if not statistics:
            used_bytes = process_bytes
        elif "total_rss" in statistics:  # v1
            used_bytes = statistics["total_rss"] + statistics.get("total_shmem", 0)
            limit = min(limit, statistics.get("hierarchical_memory_limit", math.inf))
        else:
            used_bytes = statistics.get("anon", 0) + statistics.get("shmem", 0)
        headroom = min(headroom, limit - used_bytes)
    return max(headroom, 0)
