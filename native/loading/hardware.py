"""Defaults that depend on the machine: threads, GPU layers and the RAM budget."""

import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

MIB = 2**20
# Left on each GPU for the compute buffers, the driver and the desktop.
_GPU_MARGIN = 1024 * MIB
_MOST_DEFAULT_RAM = 8192 * MIB
_GPU_TOOLS = {"nvidia-smi": "an NVIDIA GPU", "rocm-smi": "an AMD GPU", "amd-smi": "an AMD GPU"}
_PCI_VENDORS = {"0x10de": "an NVIDIA GPU", "0x1002": "an AMD GPU"}
_WINDOWS_AMD_DRIVER = Path("C:/Windows/System32/atiadlxx.dll")


@dataclass(frozen=True)
class Footprint:
    layers: int
    weight_bytes: int
    kv_bytes: int


def layers_that_fit(model: Footprint, free_bytes: list[int]) -> int:
    """llama.cpp counts the output layer as one more, and places it first."""
    total = model.layers + 1
    room = sum(max(0, free - _GPU_MARGIN) for free in free_bytes)
    return min(total, room * total // (model.weight_bytes + model.kv_bytes))


def default_threads() -> int:
    process = psutil.Process()
    usable = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
    logical = len(usable) if usable else psutil.cpu_count() or 1
    # On all but the smallest machines a core's second thread only gets in the way.
    return logical if logical <= 4 else min(logical, psutil.cpu_count(logical=False) or logical)


def default_ram_budget() -> int:
    return min(_MOST_DEFAULT_RAM, psutil.virtual_memory().total // 4)


def installed_gpu() -> str | None:
    """Looks without llama.cpp's help, since a CPU-only build sees no GPU."""
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        return "an Apple GPU"
    if _WINDOWS_AMD_DRIVER.exists():
        return "an AMD GPU"
    vendors = Path("/sys/class/drm").glob("card?/device/vendor")
    found = [name for tool, name in _GPU_TOOLS.items() if shutil.which(tool)]
    found += filter(None, (_PCI_VENDORS.get(file.read_text().strip()) for file in vendors))
    return next(iter(found), None)
