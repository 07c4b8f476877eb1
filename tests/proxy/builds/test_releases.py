"""Which of llama.cpp's builds each machine gets."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tapster.native import pinned
from tapster.proxy.builds.machine import Machine, read_nvidia_smi, this_machine
from tapster.proxy.builds.releases import BUILDS, advice_for, builds_for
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


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (
            machine("Windows", "580.10, 12.0"),
            "needs NVIDIA's driver 620, and this machine has 580.10",
        ),
        (machine("Linux", "550.54.14, 9.0"), "needs NVIDIA's driver 570.26"),
        (Machine("Darwin", "x64", is_emulated=True), "Python for arm64 to use the GPU"),
        (machine("Windows", "621.05, 12.0"), None),
        (machine("Windows", "580.10, 8.9"), None),
        (machine("Windows", "470.10, 3.5"), None),
    ],
)
def test_advice_is_given_only_where_it_would_bring_a_faster_build(given, said):
    assert said in advice_for(given) if said else advice_for(given) is None


@pytest.mark.parametrize(
    ("system", "hardware", "python", "kernel", "found"),
    [
        ("Windows", "ARM64", "win-amd64", "10.0", ("x64", True)),
        ("Windows", "ARM64", "win-arm64", "10.0", ("arm64", False)),
        ("Windows", "AMD64", "win-amd64", "10.0", ("x64", False)),
        ("Darwin", "x86_64", "macosx-11-universal2", "xnu/RELEASE_ARM64_T6000", ("x64", True)),
        ("Darwin", "x86_64", "macosx-11-universal2", "xnu/RELEASE_X86_64", ("x64", False)),
        ("Darwin", "arm64", "macosx-11-universal2", "xnu/RELEASE_ARM64_T6000", ("arm64", False)),
    ],
)
def test_the_build_is_for_pythons_own_processor(
    monkeypatch, system, hardware, python, kernel, found
):
    for name, value in (("system", system), ("machine", hardware), ("version", kernel)):
        monkeypatch.setattr(f"platform.{name}", lambda value=value: value)
    monkeypatch.setattr("sysconfig.get_platform", lambda: python)

    here = this_machine()

    assert (here.processor, here.is_emulated) == found


def test_an_older_linux_is_not_sent_the_large_cuda_archive():
    ubuntu_22 = replace(machine("Linux", "570.124.06, 9.0"), runtime=(2, 35))

    cuda, vulkan, cpu = (build.obstacle_on(ubuntu_22) for build in builds_for(ubuntu_22, "auto"))

    assert "needs glibc 2.38" in cuda and "GGML_CUDA" in cuda and vulkan is cpu is None


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has no such runtime")
def test_this_machines_runtime_is_read():
    assert ((14, 0) if sys.platform == "win32" else (2, 17)) < this_machine().runtime < (15, 0)
