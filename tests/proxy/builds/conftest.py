import platform

import pytest

from tapster.proxy import download
from tapster.proxy.builds import choice, releases, source, store
from tapster.proxy.builds.machine import Machine
from tapster.proxy.builds.releases import Build
from tapster.proxy.config import load_config
from tests.support.release import Mirror, archive_name, listing, packed, release_build


@pytest.fixture(scope="module")
def real():
    return packed(release_build())


class Setup:
    def __init__(self, mirror, folder):
        self.mirror, self.folder = mirror, folder
        self.machine = Machine(platform.system(), "x64", has_vulkan=True)

    def offer(self, backend, *contents, sent=None, **needs):
        """Gives the archives' names."""
        files = {archive_name(f"{backend}{n}", data): data for n, data in enumerate(contents)}
        self.mirror.files |= {name: sent or data for name, data in files.items()}
        archives = tuple(map(listing, files, contents))
        own = {"system": self.machine.system, "processor": "x64", "archives": archives}
        releases.BUILDS.append(Build(name=backend, backend=backend, **own, **needs))
        return [*files]

    def start(self, **flags):
        """Chooses as a new process would."""
        choice.search.cache_clear()
        config = load_config(None, {"llama_mirror": self.mirror.url, "threads": 1, **flags})
        return choice.find_library(config, config.models[0])

    def find(self, **flags):
        return self.start(**flags).folder


@pytest.fixture
def setup(tmp_path, monkeypatch):
    """A machine with a GPU for Vulkan, no compiler and no build yet."""
    for name in ("LLAMA_CPP_LIB_PATH", "CMAKE_ARGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(releases, "BUILDS", [])
    monkeypatch.setattr(download, "PAUSES", (0,))
    monkeypatch.setattr(store, "default_folder", lambda: tmp_path / "builds")
    monkeypatch.setattr(source, "has_compiler", lambda: False)
    with Mirror() as mirror:
        made = Setup(mirror, tmp_path / "builds")
        monkeypatch.setattr(choice, "this_machine", lambda: made.machine)
        yield made
    choice.search.cache_clear()
