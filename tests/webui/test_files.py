"""Characters, lorebooks and presets in Chromium: importing, renaming, exporting and deleting."""

import io
import json
import random

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.page import PHONE, button, prompt, save, send, settle, start_chat
from tests.support.site import chat_file, submit

pytestmark = pytest.mark.slow


def choose(page, label, **files):
    page.get_by_label(label).set_input_files(
        [{"name": name, "mimeType": "text/plain", "buffer": data} for name, data in files.items()]
    )


def import_luna(page, description):
    page.goto("/")
    card = {"name": "Luna", "description": description, "first_mes": "Hello."}
    choose(page, "Import", **{"luna.json": json.dumps(card).encode()})
    expect(page.locator("#imported .report")).to_be_in_viewport()


def rename(page, name):
    button(page, "Rename").click()
    page.get_by_label("New name").fill(name)
    with page.expect_navigation():
        button(page.get_by_role("dialog"), "Save").click()


def downloaded(page, link):
    with page.expect_download() as download:
        page.get_by_role("link", name=link, exact=True).click()
    return download.value.path().read_bytes()


def test_a_character_keeps_her_chats_through_a_rename_and_a_namesake_gets_none(open_page, server):
    page = open_page(server, viewport=PHONE)
    import_luna(page, "The first.")
    page.get_by_role("link", name="Open").click()
    home = page.url
    choose(page, "Import chats", **{"a.jsonl": chat_file(["Ay"]), "b.jsonl": chat_file(["Bee"])})
    expect(page.locator(".report")).to_have_count(2)
    rename(page, "Selene")
    expect(page.locator(".chats li")).to_have_count(2)
    chat = page.locator(".chats a").first.get_attribute("href")

    import_luna(page, "The second.")
    import_luna(page, "The third.")
    button(page, "Replace").click()
    expect(page.locator("#imported")).to_contain_text("eplaced")
    page.get_by_role("link", name="Open").click()
    expect(page.locator(".blurb")).to_have_text("The third.")
    expect(page.locator(".chats li")).to_have_count(0)

    page.goto(home)
    button(page, "Export").click()
    card = json.loads(downloaded(page, "JSON card"))["data"]
    assert (card["name"], card["description"]) == ("Selene", "The first.")
    page.keyboard.press("Escape")
    save(page, "Duplicate")
    assert page.url != home
    save(page, "New chat")
    copys_chat = page.url
    page.locator("#who").click()
    button(page, "Delete").click()
    page.get_by_label("Also delete the chat").check()
    save(page, "Delete character")
    assert server.client.get(copys_chat).status_code == 404

    page.goto(home)
    button(page, "Delete").click()
    save(page, "Delete character")
    page.goto(chat)
    expect(page.locator(".line b")).to_have_text("Luna")
    send(page, "Hello?")
    expect(page.locator("#alert")).to_contain_text("no longer here")
    button(page, "Settings").click()
    page.get_by_label("Speaker 1").select_option(label="Tobias")
    save(page)
    button(page, "Send").click()
    settle(page, 3)
    assert "mends nets" in prompt(page)


def test_a_lorebook_is_written_tried_used_renamed_and_deleted(page, folder):
    page.goto("/ui/library")
    page.get_by_label("Name of a new lorebook").fill("Marsh")
    save(page, "Create")
    for title, keys, text in (
        ("Herons", "heron, bird", "They eat eels."),
        ("Eels", "eels", "Wet."),
    ):
        page.get_by_text("New entry").click()
        new = page.locator("#entry-")
        for label, value in (("Title", title), ("Keys", keys), ("Text", text)):
            new.get_by_role("textbox", name=label).first.fill(value)
        button(new, "Save").click()
        expect(page.locator(".entry summary b", has_text=title)).to_be_visible()
    expect(page.locator("#verdicts")).to_contain_text("2 would not")
    page.get_by_label("What would fire").fill("A bird!")
    expect(page.locator(".fires b")).to_have_text(["Herons", "Eels"])
    expect(page.locator(".fires").first).to_contain_text("bird")

    start_chat(page, "tobias")
    chat = page.url
    button(page, "Settings").click()
    page.get_by_text("This chat's own lorebooks").click()
    page.get_by_label("marsh").check()
    save(page)
    page.goto("/ui/lorebooks/marsh")
    rename(page, "Fen")
    assert b"They eat eels." in downloaded(page, "Export")
    page.locator(".entry summary b", has_text="Eels").click()
    button(page, "Delete entry").click()
    expect(page.locator(".entry")).to_have_count(2)
    page.goto(chat)
    send(page, "A heron.")
    settle(page, 3)
    assert "They eat eels." in prompt(page) and "Wet." not in prompt(page)

    page.goto("/ui/lorebooks/fen")
    save(page, "Delete")
    assert not list(folder.glob("lorebooks/*"))


def test_a_built_in_preset_is_duplicated_edited_and_deleted(page, folder):
    page.goto("/ui/library")
    page.get_by_role("link", name="precise").click()
    save(page, "Duplicate")
    rename(page, "Cold")
    page.get_by_label("The file").fill("temprature = 0.1")
    button(page, "Save").click()
    expect(page.locator("#alert")).to_contain_text("The nearest is temperature")
    page.get_by_label("The file").fill("temperature = 0.1")
    save(page)
    assert (folder / "samplers/cold.toml").read_text() == "temperature = 0.1\n"

    page.get_by_role("link", name="cold").click()
    save(page, "Delete")
    expect(page.get_by_role("link", name="cold")).to_have_count(0)


def test_the_gallery_names_a_broken_file_and_shows_a_photo_small(page, server, folder):
    photo = io.BytesIO()
    Image.frombytes("RGB", (1400, 1400), random.Random(0).randbytes(1400**2 * 3)).save(
        photo, "JPEG"
    )
    submit(server, "/ui/new-character", {"portrait": ("me.jpg", photo.getvalue())}, name="Photo")
    broken = folder / "characters/typo.toml"
    broken.write_text('nmae = "Typo"')

    page.goto("/")
    broken.unlink()

    expect(page.locator(".problem")).to_contain_text("typo.toml has a mistake: nmae")
    tile = page.locator(".gallery a", has_text="Photo").locator("img").get_attribute("src")
    assert len(server.client.get(tile).raise_for_status().content) < 150_000 < photo.tell()
