"""Looks at the hardware without llama.cpp's help, to choose a build of it."""

import os
import platform
import re
import struct
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_PROCESSORS = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64"}
# NVIDIA, AMD and Intel.
_VULKAN_VENDORS = ("0x10de", "0x1002", "0x8086")
_SMI_SECONDS = 10
# In a DLL, its version follows these bytes.
_FIXED_FILE_INFO = bytes.fromhex("bd04effe00000100")


@dataclass(frozen=True)
class NvidiaGpu:
    driver: tuple[int, ...]
    # The compute capability of the oldest card.
    capability: float


@dataclass(frozen=True)
class Machine:
    system: str
    # Python's, since a library must match the program that loads it.
    processor: str
    nvidia: NvidiaGpu | None = None
    has_vulkan: bool = False
    # The version of the Visual C++ runtime or of glibc. None where it does not matter.
    runtime: tuple[int, ...] | None = None
    # An x64 Python on an Arm processor.
    is_emulated: bool = False


def this_machine() -> Machine:
    system, hardware = platform.system(), platform.machine().lower()
    # On Windows, `platform` names the hardware. On a Mac it names what Rosetta pretends to be.
    own = sysconfig.get_platform().rpartition("-")[2] if system == "Windows" else hardware
    processor = _PROCESSORS.get(own, own)
    is_arm = _PROCESSORS.get(hardware) == "arm64" or (
        system == "Darwin" and "ARM64" in platform.version()
    )
    is_emulated = is_arm and processor == "x64"
    return Machine(system, processor, _nvidia(), _has_vulkan(system), _runtime(system), is_emulated)


def dll_version(file: Path) -> tuple[int, ...]:
    _, found, rest = file.read_bytes().rpartition(_FIXED_FILE_INFO)
    return struct.unpack_from("<HH", rest)[::-1] if found else ()


def _system_folder() -> Path:
    return Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32")


def _runtime(system: str) -> tuple[int, ...] | None:
    if system == "Windows":
        # In the order in which Windows looks.
        for folder in (Path(sys.base_prefix), _system_folder()):
            with suppress(OSError):
                return dll_version(folder / "msvcp140.dll")
        return ()
    name, version = platform.libc_ver()
    return tuple(map(int, re.findall(r"\d+", version))) if name == "glibc" else None


def read_nvidia_smi(output: str) -> NvidiaGpu | None:
    cards = re.findall(r"(?m)^(\d+(?:\.\d+)*), *(\d+\.\d+)\s*$", output)
    if not cards:
        return None
    driver = tuple(map(int, cards[0][0].split(".")))
    return NvidiaGpu(driver, min(float(capability) for _, capability in cards))


def _nvidia() -> NvidiaGpu | None:
    command = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    with suppress(OSError, subprocess.TimeoutExpired):
        ran = subprocess.run(
            command,
            capture_output=True,
            timeout=_SMI_SECONDS,
            check=False,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        return read_nvidia_smi(ran.stdout.decode(errors="replace"))
    return None


def _has_vulkan(system: str) -> bool:
    if system == "Windows":
        # A GPU's driver installs it.
        return (_system_folder() / "vulkan-1.dll").exists()
    vendors = Path("/sys/class/drm").glob("card?/device/vendor")
    return any(file.read_text().strip() in _VULKAN_VENDORS for file in vendors)
