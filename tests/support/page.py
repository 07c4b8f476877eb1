"""Tapster's own page in headless Chromium."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Page, expect, sync_playwright

from tests.support.sillytavern import CHROMIUM_ARGS

DESKTOP = {"width": 1100, "height": 760}
PHONE = {"width": 375, "height": 700}
expect.set_options(timeout=30_000)


@contextmanager
def chromium() -> Iterator[Browser]:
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
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def send(page: Page, text: str) -> None:
    page.get_by_label("Your message").fill(text)
    page.keyboard.press("Enter")
