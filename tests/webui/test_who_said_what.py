"""In the browser: messages keep their speakers, and typed text and errors behave."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.page import (
    button,
    draft,
    last,
    prompt,
    save,
    second_tab,
    send,
    settle,
    start_chat,
)

pytestmark = pytest.mark.slow


def add_persona(page, name):
    page.goto("/ui/you")
    form = page.get_by_label("New persona")
    form.get_by_label("Your name").fill(name)
    with page.expect_navigation():
        button(form, "Save").click()


def change_settings(page, **choices):
    button(page, "Settings").click()
    page.locator("#settings details").evaluate_all("all => all.forEach(fold => fold.open = true)")
    for label, choice in choices.items():
        page.get_by_label(re.compile(rf"^\s*{label.replace('_', ' ')}")).select_option(label=choice)
    save(page)


def test_a_greeting_follows_the_persona_and_later_messages_keep_their_speakers(
    open_page, serve, tmp_path
):
    with serve(tmp_path) as server:
        page = open_page(server)
        add_persona(page, "Vex")
        add_persona(page, "Tom")
        start_chat(page, "maren")

        change_settings(page, Persona="Tom")
        expect(last(page)).to_have_text("She waves. Hello, Tom.")
        send(page, "One.")
        settle(page, 3)
        change_settings(page, Persona="Vex", Speaker_1="Tobias")
        send(page, "Two.")
        settle(page, 5)

        expect(page.locator(".line header b")).to_have_text(
            ["Maren", "Tom", "Maren", "Vex", "Tobias"]
        )
        assert all(
            text in prompt(page) for text in ("Maren: *She waves.* Hello, Tom.", "Tom: One.")
        )
        expect(page.locator("#gauge")).to_contain_text(re.compile(r"[1-9]\d+ of 4,096 tokens"))


def test_a_branch_has_the_variables_of_its_moment_and_a_name_of_its_own(page):
    start_chat(page, "tobias")
    for count, value in ((3, 10), (5, 0)):
        send(page, f"{{{{setvar::gold::{value}}}}}Go.")
        settle(page, count)
    original, titles = page.url, set()

    for _ in range(2):
        page.goto(original)
        with page.expect_navigation():
            button(page.locator(".line").nth(2), "Branch").click()
        titles.add(page.locator("#who small").inner_text())
    send(page, "{{getvar::gold}} coins")

    expect(page.locator(".said").nth(3)).to_have_text("10 coins")
    assert len(titles) == 2


def test_macros_are_filled_in_in_an_edit_and_in_a_story_with_its_lore(page, folder):
    start_chat(page, "tobias")
    button(page, "Edit").click()
    page.get_by_label("Edit the message").fill("I am {{char}}.")
    button(page.locator(".editing"), "Save").click()
    expect(last(page)).to_have_text("I am Tobias.")

    (folder / "lorebooks").mkdir(exist_ok=True)
    book = {"entries": [{"keys": ["walrus"], "content": "Walruses sing."}]}
    (folder / "lorebooks/ice.json").write_text(json.dumps(book))
    page.goto("/")
    save(page, "New story")
    button(page, "Settings").click()
    page.get_by_label("Memory").fill("A tale of {{user}}.")
    page.get_by_text("own lorebooks").click()
    page.get_by_label("ice", exact=True).check()
    save(page)
    send(page, "A walrus met {{user}}")
    settle(page, 2)

    assert "{{" not in prompt(page) and "Walruses sing." in prompt(page)
    (folder / "lorebooks/ice.json").unlink()


def test_a_second_tab_drops_what_the_first_has_sent(page):
    start_chat(page, "tobias")
    draft(page).fill("Only once.")
    tab = second_tab(page)
    expect(draft(tab)).to_have_value("Only once.")

    draft(page).press("Enter")

    expect(draft(tab)).to_have_value("")


def test_an_unsaved_note_shows_and_an_error_goes_with_its_cause(page):
    start_chat(page, "rambler")
    button(page, "Settings").click()
    page.get_by_label("Author's note").fill("Rain.")
    page.keyboard.press("Escape")
    expect(page.get_by_text("not in force")).to_be_visible()

    send(page, "Talk.")
    expect(button(page, "Stop")).to_be_visible()
    send(page, "More.")
    expect(page.locator("#alert")).to_contain_text("still being written")
    page.request.post(f"{page.url}/stop")

    expect(page.locator("#alert")).to_have_text("")


def test_typed_text_follows_a_rename_and_a_deletion_is_undone(page):
    page.goto("/ui/library/samplers/precise")
    save(page, "Duplicate")
    page.get_by_label("The file").fill("top_k = 7")
    button(page, "Rename").click()
    page.get_by_label("New name").fill("Seven")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.get_by_label("The file")).to_have_value("top_k = 7")

    save(page, "Delete")
    save(page, "Undo")

    expect(page.get_by_role("link", name="seven")).to_be_visible()


def test_the_gallery_has_pages_search_and_tags_and_a_backup_comes_back(open_page, serve, tmp_path):
    cards = [{"name": f"Elf {n}", "first_mes": "Hi", "tags": ["Odd" if n % 2 else "Even"]} for n in range(70)]  # fmt: skip
    files = [{"name": f"{n}.json", "mimeType": "text/plain", "buffer": json.dumps(c).encode()} for n, c in enumerate(cards)]  # fmt: skip
    with serve(tmp_path) as server:
        page = open_page(server)
        page.goto("/")
        page.set_input_files("[data-takes-drops]", files)
        tiles = page.locator("#gallery li")
        expect(tiles).to_have_count(60)
        page.get_by_role("link", name="Next").click()
        expect(tiles).to_have_count(14)
        page.get_by_role("link", name="odd").click()
        expect(tiles).to_have_count(35)
        page.get_by_label("Search the characters").fill("ELF 69")
        page.keyboard.press("Enter")
        expect(tiles).to_have_count(1)

        page.goto("/ui/library")
        with page.expect_download() as backup:
            page.get_by_role("link", name="Download a backup").click()
        (tmp_path / "characters/elf-69.toml").unlink()
        page.set_input_files("[data-takes-drops]", backup.value.path())

        expect(page.locator("#imported")).to_contain_text("It is a backup. Stored: 1 character.")
