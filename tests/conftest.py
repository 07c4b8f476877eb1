from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.llama_source import llama_library
from tests.support.rig import Rig
from tests.support.tiny_models import LAYERS, write_tiny_model


def pytest_sessionstart():
    # Before anything is captured, so that a first run shows the compiler's progress.
    llama_library()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")

    @cache
    def write(kind="llama", layers=LAYERS):
        return write_tiny_model(kind, folder / f"{kind}-{layers}.gguf", layers)

    return write


@pytest.fixture
def rig(tiny_model):
    """Opens engines on a tiny model, given by its kind, or on a model's path."""
    with ExitStack() as stack:

        def open_rig(model="llama", *, layers=LAYERS, **settings):
            path = tiny_model(model, layers) if isinstance(model, str) else model
            # A second thread only slows a model this small.
            settings = {
                "ctx_size": 2048,
                "threads": 1 if isinstance(model, str) else None,
                **settings,
            }
            return stack.enter_context(Rig(path, **settings))

        yield open_rig
