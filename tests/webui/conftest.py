import json
import os
import shutil

import pytest

from tests.support.models import one_layer_model
from tests.support.page import DESKTOP, EXPOSE_SOCKET, chromium
from tests.support.server import tapster

CARD = {
    "name": "Maren",
    "description": "{{char}} keeps the ferry.",
    "first_mes": "*She waves.* Hello, {{user}}.",
    "alternate_greetings": ["Go away."],
    "character_book": {"entries": [{"keys": ["otter"], "name": "Otters", "content": "They bite."}]},
}
TOBIAS = {"name": "Tobias", "description": "{{char}} mends nets.", "first_mes": "Evening."}
WORDS = ["tide", "rope", "gull", "boat", "salt", "wind"]


def sampling(words, tokens):
    """Left alone, the one-layer model writes only spaces."""
    biases = json.dumps([[f" {word}", 1e4] for word in words])
    return f"[sampling]\nlogit_bias = {biases}\nmin_p = 0\ntop_k = {len(words)}\ntemperature = 100\nmax_tokens = {tokens}\n"


@pytest.fixture(scope="package")
def serve():
    """Maren answers in 12 tokens, Tobias says "net net net", and Rambler has to be stopped."""

    def start(folder, *flags, **options):
        (folder / "cards").mkdir(parents=True, exist_ok=True)
        (folder / "characters").mkdir(exist_ok=True)
        (folder / "cards/maren.json").write_text(json.dumps(CARD))
        (folder / "cards/tobias.json").write_text(json.dumps(TOBIAS))
        (folder / "characters/default.toml").write_text(sampling(WORDS, 12))
        for stem, card, settings in (
            ("maren", "maren", sampling(WORDS, 12)),
            ("rambler", "maren", sampling(WORDS, 3500)),
            ("tobias", "tobias", sampling(["net"], 3)),
        ):
            text = f'name = "{stem.title()}"\ncard = "{card}"\n{settings}'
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

    def watch(page, server):
        page.on("pageerror", faults.append)
        page.on(
            "dialog",
            lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog),
        )
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on(
            "request", lambda asked: asked.url.startswith(server.url) or faults.append(asked.url)
        )

    def new_page(server, **options):
        """In a browser of its own. `page.context.new_page()` gives a second tab of that one."""
        context = browser.new_context(base_url=server.url, **{"viewport": DESKTOP, **options})
        contexts.append(context)
        context.add_init_script(EXPOSE_SOCKET)
        context.on("page", lambda page: watch(page, server))
        return context.new_page()

    yield new_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(open_page, server):
    return open_page(server)
