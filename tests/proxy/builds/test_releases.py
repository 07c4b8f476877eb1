"""Which of llama.cpp's builds each machine gets."""

import re
from pathlib import Path

import pytest

from tapster.native import pinned
from tapster.proxy.builds.machine import Machine, read_nvidia_smi
from tapster.proxy.builds.releases import BUILDS, builds_for
from tests.support.llama_source import llama_source

ROOT = Path(__file__).parents[3]


def machine(system, smi="", *, processor="x64", vulkan=True):
    return Machine(system, processor, read_nvidia_smi(smi), vulkan)


@pytest.mark.parametrize(
    ("given", "wanted", "names"),
    [
        (machine("Windows", "621.05, 12.0\r\n"), "auto", "cuda-13.5 cuda-12.4 vulkan cpu"),
        (machine("Windows", "621.05, 8.6\n621.05, 6.1\n"), "auto", "cuda-12.4 vulkan cpu"),
        (machine("Windows", "551.61, 8.9"), "auto", "cuda-12.4 vulkan cpu"),
        (machine("Windows", "551.23, 8.9"), "auto", "vulkan cpu"),
        (machine("Windows", "NVIDIA-SMI has failed"), "auto", "vulkan cpu"),
        (machine("Windows", vulkan=False), "auto", "cpu"),
        (machine("Windows", processor="arm64"), "auto", "arm64-cpu"),
        (machine("Windows", "621.05, 12.0"), "vulkan", "vulkan cpu"),
        (machine("Windows", "621.05, 12.0"), "cpu", "cpu"),
        (machine("Windows", vulkan=False), "cuda", "cuda-12.4 cpu"),
        (machine("Linux", "570.124.06, 9.0"), "auto", "cuda-12.8 vulkan cpu"),
        (machine("Linux", "550.54.14, 9.0", vulkan=False), "auto", "cpu"),
        (machine("Darwin", processor="arm64"), "auto", "metal"),
        (machine("Darwin", processor="arm64"), "cpu", "metal"),
        (machine("Darwin"), "auto", "intel-cpu"),
        (machine("FreeBSD"), "auto", ""),
    ],
)
def test_the_best_build_comes_first(given, wanted, names):
    assert [build.name.partition("-")[2] for build in builds_for(given, wanted)] == names.split()


def test_every_archive_is_one_that_the_pinned_workflow_makes():
    workflow = (llama_source() / ".github/workflows/release.yml").read_text()
    made = re.findall(r"(?:tar -czvf|7z a(?: -snl)?) (\S*llama(?:\$\{\{.*?\}\}|\S)+)", workflow)
    # The release is put into a Windows archive's name only when it is published.
    patterns = [".+".join(map(re.escape, re.split(r"\$\{\{.*?\}\}", name))) for name in made]
    archives = [archive for build in BUILDS for archive in build.archives]

    assert len(archives) == len({archive.sha256 for archive in archives}) == 14
    for archive in archives:
        name = archive.file.replace(f"{pinned.RELEASE}-bin-win", "bin-win")
        assert any(re.fullmatch(pattern, name) for pattern in patterns), name
