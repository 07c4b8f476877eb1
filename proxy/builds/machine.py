"""Looks at the hardware without llama.cpp's help, to choose a build of it."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_PROCESSORS = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64"}
# NVIDIA, AMD and Intel.
_VULKAN_VENDORS = ("0x10de", "0x1002", "0x8086")
_SMI_SECONDS = 10


@dataclass(frozen=True)
class NvidiaGpu:
    driver: tuple[int, ...]
    # The compute capability of the oldest card.
    capability: float


@dataclass(frozen=True)
class Machine:
    system: str
    processor: str
    nvidia: NvidiaGpu | None = None
    has_vulkan: bool = False


def this_machine() -> Machine:
    system, processor = platform.system(), platform.machine().lower()
    return Machine(system, _PROCESSORS.get(processor, processor), _nvidia(), _has_vulkan(system))


def read_nvidia_smi(output: str) -> NvidiaGpu | None:
    cards = re.findall(r"(?m)^(\d+(?:\.\d+)*), *(\d+\.\d+)\s*$", output)
    if not cards:
        return None
    driver = tuple(map(int, cards[0][0].split(".")))
    return NvidiaGpu(driver, min(float(capability) for _, capability in cards))


def _nvidia() -> NvidiaGpu | None:
    command = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    with suppress(OSError, subprocess.TimeoutExpired):
        ran = subprocess.run(command, capture_output=True, timeout=_SMI_SECONDS, check=False)
        return read_nvidia_smi(ran.stdout.decode(errors="replace"))
    return None


def _has_vulkan(system: str) -> bool:
    if system == "Windows":
        # A GPU's driver installs it.
        return Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32/vulkan-1.dll").exists()
    vendors = Path("/sys/class/drm").glob("card?/device/vendor")
    return any(file.read_text().strip() in _VULKAN_VENDORS for file in vendors)
