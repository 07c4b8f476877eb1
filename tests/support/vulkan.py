"""Builds llama.cpp's Vulkan back end, and runs a command with Mesa's software driver as its GPU.

That is a device with its own memory, whose steps cannot be broken off. It says nothing of speed.
It needs micromamba, and Debian's glslc, which skips the shaders that this driver cannot run.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tapster.native import pinned
from tapster.proxy.builds.source import compile_in
from tapster.proxy.builds.store import default_folder
from tests.support.llama_source import llama_library
from tests.support.work_folder import WORK_DIR, made_once

# Debian 12's headers are too old for llama.cpp.
_PACKAGES = ("mesalib", "libvulkan-headers", "libvulkan-loader", "spirv-headers")
_SDK = WORK_DIR / "vulkan-sdk"
# As in llama.cpp's own tests of this driver.
_SWITCHES = {
    "GGML_VK_VISIBLE_DEVICES": "0",
    "GGML_VK_DISABLE_F16": "1",
    "GGML_VK_DISABLE_COOPMAT": "1",
}


def _build(folder: Path) -> None:
    channel = ("--override-channels", "--channel", "conda-forge")
    subprocess.run(["micromamba", "create", "-yq", "-p", _SDK, *channel, *_PACKAGES], check=True)
    options = ["-DGGML_VULKAN=ON", f"-DCMAKE_PREFIX_PATH={_SDK}", "-DCMAKE_CXX_FLAGS_RELEASE=-O1"]
    work = default_folder() / "vulkan-work"
    shutil.copytree(compile_in(work, shlex.join(options), "ggml"), folder, symlinks=True)
    # Only ggml differs from the tests' own build.
    own = llama_library().folder
    for file in (*own.glob("libllama.*"), *own.glob("libmtmd.*"), *_SDK.glob("lib/libvulkan.so*")):
        shutil.copy(file, folder, follow_symlinks=False)
    shutil.rmtree(work)


if __name__ == "__main__":
    build = made_once(f"vulkan-{pinned.RELEASE}", _build)
    (driver,) = _SDK.glob("share/vulkan/icd.d/lvp_icd*.json")
    found = {"LLAMA_CPP_LIB_PATH": str(build), "VK_DRIVER_FILES": str(driver)}
    sys.exit(subprocess.run(sys.argv[1:], env=os.environ | _SWITCHES | found).returncode)
