"""Defaults that depend on the machine: the number of threads, the RAM, and whether it has a GPU."""

import platform
import re
import shutil
from pathlib import Path

import psutil

from tapster.native.libllama.cores import performance_cores
from tapster.native.loading.cgroups import ROOT, cpu_quota, ram_limit, read_or_empty
from tapster.native.memory import MIB

_MOST_DEFAULT_RAM = 8192 * MIB
# A core with less than this share of the fastest one's capacity holds the others up.
_FAST_SHARE = 0.7
_GPU_TOOLS = {"nvidia-smi": "an NVIDIA GPU", "rocm-smi": "an AMD GPU", "amd-smi": "an AMD GPU"}
_PCI_VENDORS = {"0x10de": "an NVIDIA GPU", "0x1002": "an AMD GPU"}
_WINDOWS_AMD_DRIVER = Path("C:/Windows/System32/atiadlxx.dll")


def _cpu_list(text: str) -> set[int]:
    """Reads "0-3,8"."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _fast_linux_cores(usable: set[int], root: Path) -> int:
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in usable}
    # Intel lists its efficiency cores, and Arm gives each core a capacity.
    fast = usable - _cpu_list(read_or_empty(root / "sys/devices/cpu_atom/cpus")) or usable
    capacities = {cpu: int(read_or_empty(folders[cpu] / "cpu_capacity") or 1) for cpu in fast}
    fast = {cpu for cpu in fast if capacities[cpu] >= _FAST_SHARE * max(capacities.values())}
    return len(
        {read_or_empty(folders[cpu] / "topology/thread_siblings_list") or cpu for cpu in fast}
    )


def threads_for(usable: set[int], root: Path = ROOT) -> int:
    """Every thread waits for the slowest, so efficiency cores and second threads are left out."""
    if len(usable) <= 4:
        threads = len(usable)
    elif (root / "sys/devices/system/cpu").is_dir():
        threads = _fast_linux_cores(usable, root)
    else:
        threads = performance_cores() or psutil.cpu_count(logical=False) or len(usable)
    return min(threads, len(usable), cpu_quota(root) or threads)


def default_threads() -> int:
    process = psutil.Process()
    usable = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
    return threads_for(set(usable or range(psutil.cpu_count() or 1)))


def free_ram() -> int:
    return min(psutil.virtual_memory().available, ram_limit())


def default_ram_budget() -> int:
    return min(_MOST_DEFAULT_RAM, ram_limit() // 4)


def installed_gpu() -> str | None:
    """Looks without llama.cpp's help, since a build for the CPU sees no GPU."""
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        return "an Apple GPU"
    if _WINDOWS_AMD_DRIVER.exists():
        return "an AMD GPU"
    vendors = Path("/sys/class/drm").glob("card?/device/vendor")
    found = [name for tool, name in _GPU_TOOLS.items() if shutil.which(tool)]
    found += filter(None, (_PCI_VENDORS.get(read_or_empty(file)) for file in vendors))
    return next(iter(found), None)
