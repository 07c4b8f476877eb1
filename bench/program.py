"""Takes a built program from its first start to a reply, in Chromium, and counts the clicks.

Name the command that starts it, such as dist/Tapster/Tapster, or wine and its Tapster.exe. A hub on
loopback offers SmolLM2-135M under the catalogue's first name. llama.cpp is not downloaded.
"""

import argparse
import tempfile
import time
import tomllib
from pathlib import Path

from playwright.sync_api import expect

from tests.support.llama_source import llama_library
from tests.support.models import smol_model
from tests.support.page import DESKTOP, button, chromium, last, send, settle
from tests.support.server import ServerProcess, no_downloads
from tests.support.stand_in_hub import StandInHub

_CATALOGUE = Path(__file__).parents[1] / "proxy/models/catalogue.toml"


def _first_chat(server: ServerProcess, name: str) -> None:
    with chromium() as browser:
        page = browser.new_page(viewport=DESKTOP)
        page.goto(f"{server.url}/ui/models")
        clicks = (
            page.get_by_role("button", name=name),
            button(page.locator(".recommended"), "Download"),
            button(page, "Chat"),
        )
        for control in clicks:
            control.click(timeout=180_000)
        send(page, "What is the capital of France?")
        settle(page, 2)
        print(f"After {len(clicks)} clicks it said: {last(page).inner_text()[:80]!r}")
        page.goto(f"{server.url}/ui/status")
        page.on("dialog", lambda dialog: dialog.accept())
        button(page, "Quit Tapster").click()
        expect(page.locator("h1")).to_have_text("Tapster has stopped")
    print(f"It quit with the code {server.process.wait(60)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    command, hub = parser.parse_args().command, StandInHub()
    first = tomllib.loads(_CATALOGUE.read_text("utf-8"))["models"][0]
    hub.repos[first["repo"]] = {"SmolLM2-135M-Q8_0.gguf": smol_model().read_bytes()}
    llama_library()
    with tempfile.TemporaryDirectory() as scratch:
        folder, began = Path(scratch), time.perf_counter()
        flags = ["--data-dir", folder / "data", *no_downloads()]
        # The benchmark's own browser stands in for the one that the program opens.
        environment = hub.environment(folder / "hub") | {"BROWSER": "true"}
        with ServerProcess([*command, *flags], folder, environment, health="/ui/models") as server:
            print(f"The Models screen was up after {time.perf_counter() - began:.1f} s.")
            _first_chat(server, first["name"])


if __name__ == "__main__":
    main()
