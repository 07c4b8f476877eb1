import json
import os
import shutil

import pytest

from tests.support.models import one_layer_model
from tests.support.page import DESKTOP, chromium
from tests.support.server import tapster

CARD = {
    "name": "Maren",
    "description": "{{char}} keeps the ferry.",
    "first_mes": "*She waves.* Hello, {{user}}.",
    "alternate_greetings": ["Go away."],
    "character_book": {"entries": [{"keys": ["otter"], "name": "Otters", "content": "They bite."}]},
}
# Left alone, the one-layer model writes only spaces.
WORDS = [[f" {word}", 1e4] for word in ("tide", "rope", "gull", "boat", "salt", "wind")]
SAMPLING = f"[sampling]\nlogit_bias = {json.dumps(WORDS)}\nmin_p = 0\ntop_k = 6\ntemperature = 100\nmax_tokens = {{}}\n"


@pytest.fixture(scope="package")
def serve():
    """Maren answers in 12 tokens, and Rambler goes on until she is stopped."""

    def start(folder, *flags, **options):
        (folder / "cards").mkdir(parents=True, exist_ok=True)
        (folder / "characters").mkdir(exist_ok=True)
        (folder / "cards/maren.json").write_text(json.dumps(CARD))
        for stem, tokens in (("maren", 12), ("rambler", 3500)):
            text = f'name = "{stem.title()}"\ncard = "maren"\n{SAMPLING.format(tokens)}'
            (folder / f"characters/{stem}.toml").write_text(text)
        return tapster(folder, "-m", one_layer_model(), "-c", 4096, "-t", 1, *flags, **options)

    return start


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="package")
def server(serve, folder):
    with serve(folder) as running:
        yield running
    assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") or os.environ.get("CI")):
        pytest.skip("Chromium is missing")
    with chromium() as running:
        yield running


@pytest.fixture
def open_page(browser):
    """No page may raise a script error, break its own policy or ask another host."""
    contexts, faults = [], []

    def new_page(server, **options):
        contexts.append(
            browser.new_context(base_url=server.url, **{"viewport": DESKTOP, **options})
        )
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on(
            "dialog",
            lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog),
        )
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on(
            "request", lambda asked: asked.url.startswith(server.url) or faults.append(asked.url)
        )
        return page

    yield new_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(open_page, server):
    return open_page(server)
