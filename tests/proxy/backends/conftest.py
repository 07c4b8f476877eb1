from contextlib import ExitStack

import pytest

from tapster.native.warn_once import warn_once
from tapster.proxy.api import open_model


@pytest.fixture
def stack():
    with ExitStack() as running:
        yield running


@pytest.fixture
def front(stack, tmp_path):
    """Tapster's service ahead of these servers, without a process of its own."""
    warn_once.cache_clear()

    def open_front(*servers, **settings):
        urls = [server.url for server in servers]
        return stack.enter_context(open_model(backend=urls, data_dir=tmp_path, **settings))

    return open_front
