"""The way from no llama.cpp to one that works, against a mirror on loopback."""

import io
import re
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tapster.native.errors import StartupError
from tapster.proxy.api import open_model
from tapster.proxy.builds import choice, releases, source
from tapster.proxy.builds.archives import unpack
from tapster.proxy.builds.errors import BuildFailed
from tapster.proxy.builds.machine import Machine
from tapster.proxy.builds.releases import Build
from tapster.proxy.config import load_config
from tests.support.llama_source import llama_library
from tests.support.release import Mirror, listing, release_archive
from tests.support.server import free_port


@pytest.fixture(scope="module")
def real():
    return release_archive().read_bytes()


class Setup:
    def __init__(self, mirror, folder, builds):
        self.mirror, self.folder, self._builds = mirror, folder, builds

    def offer(self, backend, *contents, sent=None):
        names = [
            f"{backend}{number}.{'zip' if data[:2] == b'PK' else 'tar.gz'}"
            for number, data in enumerate(contents)
        ]
        self.mirror.files |= {
            name: sent or data for name, data in zip(names, contents, strict=True)
        }
        archives = tuple(map(listing, names, contents))
        self._builds.append(
            Build(name=backend, system="Linux", processor="x64", backend=backend, archives=archives)
        )

    def find(self, **flags):
        return choice.find_library(load_config(None, {"llama_mirror": self.mirror.url, **flags}))


@pytest.fixture
def setup(tmp_path, monkeypatch):
    """A machine with a GPU for Vulkan, no compiler and no build yet."""
    for name in ("LLAMA_CPP_LIB_PATH", "CMAKE_ARGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(releases, "BUILDS", [])
    monkeypatch.setattr(choice, "default_folder", lambda: tmp_path / "builds")
    monkeypatch.setattr(choice, "this_machine", lambda: Machine("Linux", "x64", has_vulkan=True))
    monkeypatch.setattr(source, "has_compiler", lambda: False)
    with Mirror() as mirror:
        yield Setup(mirror, tmp_path / "builds", releases.BUILDS)


def tar_of(*members):
    """Each is a name and its bytes, or a name and the text of its link."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def zip_of(*members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in members:
            archive.writestr(name, content)
    return packed.getvalue()


def test_a_build_is_fetched_once_for_every_data_folder_and_answers(
    setup, real, tiny_model, tmp_path
):
    setup.offer("cpu", real)

    for data in ("one", "two"):
        with open_model(
            tiny_model(), llama_mirror=setup.mirror.url, data_dir=tmp_path / data
        ) as model:
            answer = model.create_completion("Hi", max_tokens=3, ignore_eos=True)
        assert answer["usage"]["completion_tokens"] == 3

    assert setup.mirror.requests == [("cpu0.tar.gz", 0)]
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
    setup.offer("cpu", real, zip_of(("cudart.dll", b"runtime")))
    setup.folder.mkdir()
    (setup.folder / "cpu0.tar.gz").write_bytes(b"spoilt")
    (setup.folder / "cpu1.zip").write_bytes(setup.mirror.files.pop("cpu1.zip"))

    assert (setup.find() / "cudart.dll").read_bytes() == b"runtime"
    assert setup.mirror.requests == [("cpu0.tar.gz", 6), ("cpu0.tar.gz", 0)]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("sum", "its SHA-256 differs"),
        ("missing", "answered 404"),
        ("layout", "holds no llama library"),
        ("library", "libggml-base.so did not load"),
        ("driver", "libggml-vulkan.so did not load: .*vendor's driver"),
        ("device", "Its vulkan back end found no device"),
    ],
)
def test_a_gpu_build_that_fails_says_why_and_the_next_best_is_taken(
    setup, real, caplog, fault, said
):
    contents = {
        "layout": [tar_of(("top/bin/libllama.so", b"x"))],
        "library": [
            tar_of(*((f"top/lib{name}.so", b"x") for name in ("llama", "ggml", "ggml-base")))
        ],
        "driver": [real, tar_of(("top/libggml-vulkan.so", b"x"))],
    }.get(fault, [real])
    setup.offer("vulkan", *contents, sent=b"something else" if fault == "sum" else None)
    if fault == "missing":
        setup.mirror.files.clear()
    setup.offer("cpu", real)

    assert setup.find() == setup.folder / "cpu"
    asked = len(setup.mirror.requests)
    assert re.search(f"The vulkan build of llama.cpp cannot be used.*{said}", caplog.text)
    assert setup.find() == setup.folder / "cpu" and len(setup.mirror.requests) == asked


def test_a_build_that_is_asked_for_by_name_is_tried_again_at_once(setup, real):
    setup.offer("vulkan", real, sent=b"something else")
    setup.offer("cpu", real)
    setup.find()

    setup.find(llama_build="vulkan")

    assert [name for name, _ in setup.mirror.requests].count("vulkan0.tar.gz") == 2


def test_with_no_connection_the_source_is_compiled_or_every_remedy_is_named(setup, real, caplog):
    setup.offer("vulkan", real)
    setup.offer("cpu", real)
    offline = f"http://127.0.0.1:{free_port()}"

    with pytest.raises(
        StartupError, match=r"(?s)no C\+\+ compiler.*Check the connection.*vulkan0.tar.gz"
    ):
        setup.find(llama_mirror=offline)
    assert caplog.text.count("cannot be reached") == 1

    # The tests' own build was compiled by the same code.
    (setup.folder / "compiled").symlink_to(llama_library())
    assert setup.find(llama_mirror=offline) == setup.folder / "compiled"
    assert caplog.text.count("cannot be reached") == 1


def test_a_build_of_ones_own_comes_before_any_download(setup, real, tmp_path, monkeypatch, caplog):
    setup.offer("cpu", real)
    built, site = llama_library(), tmp_path / "site"
    for place in ("clone/build/bin", "site/llama_cpp/lib"):
        (tmp_path / place).parent.mkdir(parents=True)
        (tmp_path / place).symlink_to(built)
    monkeypatch.delenv("LLAMA_CPP_LIB_PATH", raising=False)
    monkeypatch.setattr(
        "tapster.proxy.builds.store.compile_into",
        lambda target, _, options: (
            target.symlink_to(built) or (tmp_path / "options").write_text(options)
        ),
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


@pytest.mark.parametrize(
    "data",
    [
        tar_of(("top/../../escaped", b"x")),
        tar_of(("/escaped", b"x")),
        tar_of(("top/link", ".."), ("top/link/escaped", b"x")),
        tar_of(("top/link", "/tmp")),
        zip_of(("../escaped", b"x")),
        zip_of(("..\\escaped", b"x")),
        zip_of(("C:escaped", b"x")),
        tar_of(("top/cut", bytes(range(256)) * 999))[:-40],
    ],
    ids=range(8),
)
def test_an_archive_that_reaches_outside_its_folder_or_is_cut_is_refused(tmp_path, data):
    archive = tmp_path / ("a.zip" if data[:2] == b"PK" else "a.tar.gz")
    archive.write_bytes(data)

    with pytest.raises(BuildFailed):
        unpack(archive, tmp_path / "deep/inside")
    assert not list(tmp_path.rglob("*escaped"))
