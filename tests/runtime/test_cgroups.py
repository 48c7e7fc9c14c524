"""The limits of control groups, and their effect on `resources`."""

import math
import os

import pytest

from longplay.runtime import cgroups, resources

GB = 10**9
V2_MOUNT = "30 25 0:26 {root} {base}/unified rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "31 25 0:27 {root} {base}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 25 0:28 {root} {base}/cpu rw shared:5 - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 {root} {base}/memory rw - cgroup cgroup rw,memory\n"
)
UNIT = "system.slice/longplay.service"
# Each layout has /proc/self/cgroup, the mounts, their root, the limit files, and the expected cores and bytes.
LAYOUTS = {
    "no cgroups": ("", "", "/", {}, math.inf, math.inf),
    "v2 without limits": ("0::/", V2_MOUNT, "/", {"unified/cpu.max": "max 100000"}, math.inf, math.inf),
    "v2 container": (
        "0::/",
        V2_MOUNT,
        "/",
        {"unified/cpu.max": "150000 100000", "unified/memory.max": 4 * GB},
        1.5,
        3 * GB,
    ),
    "v2 systemd unit under a tighter slice": (
        f"0::/{UNIT}",
        V2_MOUNT,
        "/",
        {
            f"unified/{UNIT}/cpu.max": "400000 100000",
            "unified/system.slice/cpu.max": "25000 50000",
            f"unified/{UNIT}/memory.max": "max",
            f"unified/{UNIT}/memory.high": 8 * GB,
            f"unified/{UNIT}/memory.stat": f"anon {2 * GB}\nfile {5 * GB}\nshmem {GB}",
        },
        0.5,
        5 * GB,
    ),
    "v1 systemd unit": (
        f"4:memory:/{UNIT}\n3:cpuset:/\n2:cpu,cpuacct:/{UNIT}\n0::/{UNIT}",
        V1_MOUNTS + V2_MOUNT,
        "/",
        {
            "cpu/cpu.cfs_quota_us": -1,
            f"cpu/{UNIT}/cpu.cfs_quota_us": 200000,
            f"cpu/{UNIT}/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 9223372036854771712,
            f"memory/{UNIT}/memory.limit_in_bytes": 6 * GB,
            f"memory/{UNIT}/memory.stat": f"rss 5\ntotal_rss {2 * GB}\ntotal_cache {3 * GB}",
        },
        2,
        4 * GB,
    ),
    "v1 container": (
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        V1_MOUNTS,
        "/docker/abc",
        {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 2 * GB},
        0.5,
        GB,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cpu_and_memory_limits_follow_the_cgroup_files(layout, tmp_path, monkeypatch):
    membership, mounts, root, limit_files, expected_cores, expected_bytes = LAYOUTS[layout]
    proc_files = {"cgroup": membership, "mountinfo": mounts.format(base=tmp_path, root=root)}
    for name, content in (limit_files | proc_files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(cgroups, "PROC_SELF", tmp_path)
    monkeypatch.setattr(resources, "_get_cpu_quota", cgroups.get_cpu_quota)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert cgroups.get_cpu_quota() == expected_cores
    assert cgroups.get_memory_headroom(process_bytes=GB) == expected_bytes
    assert resources.get_cpu_count() == math.ceil(min(expected_cores, 64))
    assert resources.get_available_memory() < expected_bytes + GB
