"""The way from no llama.cpp to one that works, against a mirror on loopback."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tapster.native.errors import StartupError
from tapster.proxy.api import open_model
from tapster.proxy.builds import source
from tests.support.archives import tar_of, zip_of
from tests.support.llama_source import llama_library
from tests.support.server import free_port

# A release is laid out otherwise than the tests' own build, so one is compiled.
pytestmark = pytest.mark.slow
NO_LIBRARIES = tar_of(*((f"top/lib{name}.so", b"x") for name in ("llama", "ggml", "ggml-base")))


def test_a_build_is_fetched_once_for_every_data_folder_and_answers(
    setup, real, tiny_model, tmp_path
):
    (name,) = setup.offer("cpu", real)

    for data in ("one", "two"):
        with open_model(
            tiny_model(), llama_mirror=setup.mirror.url, data_dir=tmp_path / data
        ) as model:
            answer = model.create_completion("Hi", max_tokens=3, ignore_eos=True)
        assert answer["usage"]["completion_tokens"] == 3

    assert setup.mirror.requests == [(name, 0)]
    assert {path.name for path in setup.folder.iterdir()} <= {"cpu", "lock"}


def test_two_starts_at_once_fetch_it_once(setup, real):
    setup.offer("cpu", real)

    with ThreadPoolExecutor() as threads:
        assert set(threads.map(lambda _: setup.find(), range(3))) == {setup.folder / "cpu"}
    assert len(setup.mirror.requests) == 1


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped_even_after_a_restart(setup, real, takes_ranges):
    setup.offer("cpu", real)
    setup.mirror.cuts, setup.mirror.takes_ranges = [1000, 5000, 0, 0], takes_ranges

    with pytest.raises(StartupError, match=r"no llama\.cpp to run"):
        setup.find()
    assert not (setup.folder / "cpu").exists()

    assert setup.find() == setup.folder / "cpu"
    assert [start for _, start in setup.mirror.requests] == (
        [0, 1000, 6000, 6000, 6000] if takes_ranges else [0] * 5
    )


def test_a_spoilt_part_is_fetched_afresh_and_a_file_put_there_by_hand_is_used(setup, real):
    name, _ = setup.offer("cpu", real, zip_of(("cudart.dll", b"runtime")))
    setup.folder.mkdir()
    (setup.folder / name).write_bytes(b"spoilt")
    (setup.folder / "cpu1.zip").write_bytes(setup.mirror.files.pop("cpu1.zip"))

    assert (setup.find() / "cudart.dll").read_bytes() == b"runtime"
    assert setup.mirror.requests == [(name, 6), (name, 0)]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("sum", "its SHA-256 differs"),
        ("missing", "answered 404"),
        ("layout", "holds no llama library"),
        ("library", "libggml-base.so did not load"),
        ("driver", "libggml-vulkan.so did not load"),
        ("device", "Its vulkan back end found no device"),
    ],
)
def test_a_gpu_build_that_fails_says_why_and_the_next_best_is_taken(
    setup, real, caplog, fault, said
):
    contents = {
        "layout": [tar_of(("top/bin/libllama.so", b"x"))],
        "library": [NO_LIBRARIES],
        "driver": [real, tar_of(("top/libggml-vulkan.so", b"x"))],
    }.get(fault, [real])
    setup.offer("vulkan", *contents, sent=b"something else" if fault == "sum" else None)
    if fault == "missing":
        setup.mirror.files.clear()
    setup.offer("cpu", real)

    assert setup.find() == setup.folder / "cpu"
    asked = len(setup.mirror.requests)
    assert re.search(f"Tapster cannot use the vulkan build.*{said}", caplog.text)
    assert setup.find() == setup.folder / "cpu" and len(setup.mirror.requests) == asked


def test_a_build_that_is_asked_for_by_name_is_tried_again_at_once(setup, real):
    (vulkan,) = setup.offer("vulkan", real, sent=b"something else")
    setup.offer("cpu", real)
    setup.find()

    setup.find(llama_build="vulkan")

    assert [name for name, _ in setup.mirror.requests].count(vulkan) == 2


def test_with_no_connection_the_source_is_compiled_or_every_remedy_is_named(setup, real, caplog):
    setup.offer("vulkan", real)
    setup.offer("cpu", real)
    offline = f"http://127.0.0.1:{free_port()}"

    with pytest.raises(
        StartupError, match=r"(?s)Check your connection.*No C\+\+ compiler.*fetch vulkan0"
    ):
        setup.find(llama_mirror=offline)
    assert caplog.text.count("cannot be reached") == 1

    # The tests' own build was compiled by the same code.
    shutil.copytree(llama_library().folder, setup.folder / "compiled", symlinks=True)
    assert setup.find(llama_mirror=offline) == setup.folder / "compiled"
    assert caplog.text.count("cannot be reached") == 1


def test_a_build_of_ones_own_comes_before_any_download(setup, real, tmp_path, monkeypatch, caplog):
    setup.offer("cpu", real)
    built, site = llama_library().folder, tmp_path / "site"
    for place in ("clone/build/bin", "site/llama_cpp/lib"):
        shutil.copytree(built, tmp_path / place, symlinks=True)
    monkeypatch.delenv("LLAMA_CPP_LIB_PATH", raising=False)
    monkeypatch.setattr(
        source,
        "compile_in",
        lambda _, options: (tmp_path / "options").write_text(options) and built,
    )

    assert setup.find(llama_dir=tmp_path / "clone") == tmp_path / "clone/build/bin"
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_HIP=ON")
    assert (
        setup.find().name.startswith("compiled-")
        and (tmp_path / "options").read_text() == "-DGGML_HIP=ON"
    )
    (site / "llama_cpp_python-0.3.38.dist-info").mkdir()
    (site / "llama_cpp_python-0.3.38.dist-info/METADATA").write_text(
        "Name: llama_cpp_python\nVersion: 0.3.38\n"
    )
    monkeypatch.syspath_prepend(site)
    assert setup.find() == site / "llama_cpp/lib"
    assert setup.mirror.requests == []
    assert setup.find(llama_build="cpu") == setup.folder / "cpu"


@pytest.mark.parametrize("loads", [True, False])
def test_an_old_runtime_costs_only_the_small_download_and_is_named(setup, real, caplog, loads):
    setup.machine = replace(setup.machine, system="Windows", runtime=(14, 29))
    setup.offer("vulkan", real, min_runtime=(14, 40))
    small = setup.offer("cpu", real if loads else NO_LIBRARIES, min_runtime=(14, 40))
    said = r"version 14\.40 of the Microsoft Visual C\+\+ Redistributable, and this PC has 14\.29"

    if loads:
        assert setup.find() == setup.folder / "cpu" and re.search(said, caplog.text)
    else:
        with pytest.raises(StartupError, match=f"The cpu build: It needs {said}") as caught:
            setup.find()
        assert "compiler" not in str(caught.value)
    assert [name for name, _ in setup.mirror.requests] == small


def test_a_build_that_was_half_unpacked_is_unpacked_again(setup, real):
    (name,) = setup.offer("cpu", real)
    (setup.folder / "cpu").mkdir(parents=True)
    (setup.folder / "cpu.unfinished").touch()
    (setup.folder / name).write_bytes(real)

    assert setup.find() == setup.folder / "cpu" and setup.mirror.requests == []
    assert {path.name for path in setup.folder.iterdir()} <= {"cpu", "lock"}


def test_asking_for_the_source_with_no_compiler_downloads_nothing(setup, real):
    setup.offer("cpu", real)

    with pytest.raises(StartupError, match=r"No C\+\+ compiler"):
        setup.find(llama_build="source")
    assert setup.mirror.requests == []
