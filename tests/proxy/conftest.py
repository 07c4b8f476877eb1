import pytest

from tests.support.server import tapster


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    flags = ("--model", tiny_model(), "--alias", "tiny", "--ctx-size", 512, "--threads", 1)
    with tapster(tmp_path_factory.mktemp("data"), *flags) as running:
        yield running
