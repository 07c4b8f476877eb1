"""The limits that a container or a service manager has set on Linux."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

ROOT = Path("/")


def read_or_empty(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""


def _cgroups(root: Path, controller: str) -> list[Path]:
    """This process's group and those above it, in either version of cgroups."""
    groups = []
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / controllers, PurePosixPath(path.lstrip("/"))
            groups += [mount / part for part in (own, *own.parents)]
    return groups


def cpu_quota(root: Path = ROOT) -> int | None:
    quotas = []
    for group in _cgroups(root, "cpu"):
        older = " ".join(
            read_or_empty(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        )
        if found := re.fullmatch(r"(\d+) (\d+)", read_or_empty(group / "cpu.max") or older):
            quotas.append(max(1, int(found[1]) // int(found[2])))
    return min(quotas, default=None)


def ram_limit(root: Path = ROOT) -> int:
    groups = _cgroups(root, "memory")
    limits = [
        read_or_empty(g / name) for g in groups for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([psutil.virtual_memory().total, *(int(text) for text in limits if text.isdigit())])
