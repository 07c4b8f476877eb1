import logging
import os
from contextlib import ExitStack
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from tapster.proxy.builds import choice
from tests.support import quick_suite
from tests.support.ahead_rig import AheadRig
from tests.support.llama_source import llama_library
from tests.support.rig import Rig
from tests.support.server import COUNTING_FLAGS, common_flags, no_downloads
from tests.support.tiny_models import LAYERS, write_tiny_model

# The same cases in every run. `--hypothesis-profile thorough` tries new ones, and many more.
settings.register_profile(
    "tapster",
    max_examples=300,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("tapster"), max_examples=6000, derandomize=False
)
settings.load_profile("tapster")


def pytest_addoption(parser):
    parser.addoption(
        "--slow",
        action="store_true",
        help="also run the tests that take long or need a compiler, npm, Chromium or micromamba",
    )


def pytest_report_header(config):
    return [] if config.option.slow else ["The slow tests are left out. --slow runs them too."]


def pytest_collection_modifyitems(config, items):
    if not config.option.slow:
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    quick_suite.is_running = not item.get_closest_marker("slow")


def pytest_sessionstart():
    common_flags.extend(COUNTING_FLAGS)
    # The tests share the cores, and a thread that spins would keep its partner off them.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Before anything is captured, so that a first run shows the compiler's progress.
    log, terminal = logging.getLogger("tapster.proxy"), logging.StreamHandler()
    log.addHandler(terminal)
    log.setLevel(logging.INFO)
    llama_library()
    # From here on, no test in this process may fetch a build from the real release.
    choice.RELEASE_URL = no_downloads()[1]
    log.removeHandler(terminal)
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")

    @cache
    def write(kind, layers):
        return write_tiny_model(kind, folder / f"{kind}-{layers}.gguf", layers)

    return lambda kind="llama", layers=LAYERS: write(kind, layers)


@pytest.fixture
def rig(tiny_model):
    """Opens engines on a tiny model, given by its kind, or on a model's path.

    With `ahead`, it also guesses and writes spare swipes.
    """
    with ExitStack() as stack:

        def open_rig(model="llama", *, layers=LAYERS, ahead=False, **settings):
            path = tiny_model(model, layers) if isinstance(model, str) else model
            # Other tests have the other cores.
            settings = {"ctx_size": 2048, "threads": 1, **settings}
            return stack.enter_context((AheadRig if ahead else Rig)(path, **settings))

        yield open_rig
