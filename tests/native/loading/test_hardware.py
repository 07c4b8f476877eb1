"""Made-up /proc and /sys trees, and the records that Windows gives."""

import struct

import psutil
import pytest

from tapster.native.libllama.cores import fast_cores_in
from tapster.native.loading.cgroups import ram_limit
from tapster.native.loading.hardware import threads_for


def tree(root, files):
    (root / "sys/devices/system/cpu").mkdir(parents=True)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def cpu(number, name):
    return f"sys/devices/system/cpu/cpu{number}/{name}"


PAIRED = {
    cpu(n, "topology/thread_siblings_list"): f"{n // 2 * 2}-{n // 2 * 2 + 1}" for n in range(16)
}


@pytest.mark.parametrize(
    ("usable", "files", "threads"),
    [
        (range(16), PAIRED, 8),
        (range(4), PAIRED, 4),
        (range(32), PAIRED | {"sys/devices/cpu_atom/cpus": "16-31"}, 8),
        (range(16, 24), {"sys/devices/cpu_atom/cpus": "16-31"}, 8),
        (range(8), {cpu(n, "cpu_capacity"): 414 if n < 4 else 1024 - n for n in range(8)}, 4),
        (range(64), {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        (range(64), {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (range(64), {"proc/self/cgroup": "3:cpu,cpuacct:/docker/x", "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 200_000, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100_000}, 2),
        (range(6), {"proc/self/cgroup": "3:cpu:/", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100_000}, 6),
    ],
)  # fmt: skip
def test_threads_are_the_fast_cores_within_the_quota(tmp_path, usable, files, threads):
    assert threads_for(set(usable), tree(tmp_path, files)) == threads


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"proc/self/cgroup": "0::/a", "sys/fs/cgroup/a/memory.max": 2**28}, 2**28),
        (
            {
                "proc/self/cgroup": "4:memory:/x",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 2**27,
            },
            2**27,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, None),
        ({}, None),
    ],
)
def test_ram_is_the_least_of_the_machines_and_its_cgroups(tmp_path, files, limit):
    assert ram_limit(tree(tmp_path, files)) == (limit or psutil.virtual_memory().total)


def test_windows_cores_of_the_highest_class_are_counted():
    def records(*classes):
        return b"".join(struct.pack("<IIBB38x", 0, 48, 1, kind) for kind in classes)

    assert fast_cores_in(records(*[1] * 6, *[0] * 8)) == 6
    assert fast_cores_in(records(*[0] * 12)) == 12
