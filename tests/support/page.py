"""Tapster's own page in headless Chromium."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from tests.support import quick_suite
from tests.support.sillytavern import CHROMIUM_ARGS

DESKTOP = {"width": 1100, "height": 760}
PHONE = {"width": 375, "height": 700}
EXPOSE_SOCKET = """window.WebSocket = class extends WebSocket {
    constructor(...given) {
        super(...given);
        window.socket = this;
        this.addEventListener("message", event => this.isDeaf && event.stopImmediatePropagation());
    }
};"""
expect.set_options(timeout=30_000)


@contextmanager
def chromium() -> Iterator[Browser]:
    quick_suite.refuse("Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_ARGS
        )
        yield browser
        browser.close()


def start_chat(page: Page, stem: str) -> None:
    page.goto(f"/ui/characters/{stem}")
    page.get_by_role("button", name="New chat").click()
    page.wait_for_url("**/ui/chats/*")


def settle(page: Page, messages: int) -> None:
    """Waits until the chat has this many messages and the last one is finished."""
    expect(page.locator(".line")).to_have_count(messages)
    expect(page.locator(".line:last-child .cost")).to_be_visible()
    expect(button(page, "Send")).to_be_visible()


def send(page: Page, text: str) -> None:
    draft(page).fill(text)
    page.keyboard.press("Enter")


def draft(page: Page) -> Locator:
    return page.get_by_label("Your message")


def last(page: Page, selector: str = ".said") -> Locator:
    return page.locator(f"#log > :last-child {selector}")


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def second_tab(page: Page) -> Page:
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def drop_socket(page: Page) -> None:
    """As a lost connection does. Returns once the page has connected again."""
    page.evaluate("""async () => {
        while (!window.socket) await new Promise(wake => setTimeout(wake, 10));
        const old = socket, lost = old.onclose;
        old.onclose = null; old.close(); lost({code: 1006});
        while (socket === old || socket.readyState !== 1) await new Promise(wake => setTimeout(wake, 10));
    }""")


def save(page: Page, name: str = "Save") -> None:
    """Presses a button that leads to a new page."""
    with page.expect_navigation():
        button(page, name).click()


def prompt(page: Page) -> str:
    """The last reply's."""
    last(page, ".cost").click()
    text = page.locator("#inspector[open] pre.prompt").inner_text()
    page.keyboard.press("Escape")
    return text
