"""Groups, branches, search, personas, stories and a chat's own settings, in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.page import button, draft, last, prompt, save, send, settle, start_chat
from tests.support.site import OpenChat, chat_file, submit

pytestmark = pytest.mark.slow


def speakers(page):
    return page.locator(".line header b").all_inner_texts()


def test_a_group_takes_turns_each_with_their_own_card_and_preset(page, server):
    page.goto("/ui/new-group")
    for name in ("Maren", "Tobias"):
        page.get_by_label(name, exact=True).check()
    save(page, "Start")
    send(page, "Good evening.")
    settle(page, 5)

    assert speakers(page)[:2] == speakers(page)[3:] == ["Maren", "Tobias"]
    expect(last(page)).to_have_text("net net net")
    assert len(page.locator(".said").nth(3).inner_text().split()) == 12
    text = prompt(page)
    assert "mends nets" in text and "keeps the ferry" not in text
    assert "Maren: " in text and text.endswith("Tobias:")

    send(page, "And you, tobias?")
    settle(page, 8)
    button(page, "Mute Tobias").click()
    expect(button(page, "Unmute Tobias")).to_be_visible()
    send(page, "Tobias?")
    settle(page, 10)
    draft(page).fill("Speak up.")
    button(page, "Let Tobias answer").click()
    settle(page, 12)
    expect(draft(page)).to_have_value("")
    assert [name for name in speakers(page)[5:] if name in ("Maren", "Tobias")] == [
        *("Tobias", "Maren"),
        "Maren",
        "Tobias",
    ]
    page.keyboard.press("ArrowRight")
    expect(last(page, ".place")).to_have_text("2 / 2")
    settle(page, 12)
    expect(last(page)).to_have_text("net net net")
    assert OpenChat.at(server, page.url).evaluated <= 1

    button(page, "Unmute Tobias").click()
    button(page, "Settings").click()
    page.get_by_label("Speaker 1").select_option(label="Tobias")
    page.get_by_label("Speaker 2").select_option(label="Maren")
    page.get_by_label("Who answers").select_option(label="One at a time")
    save(page)
    expect(page.locator("h1")).to_have_text("Tobias, Maren")
    for count in (13, 14):
        button(page, "Send").click()
        settle(page, count)
    assert speakers(page)[-2:] == ["Maren", "Tobias"]


def test_a_message_is_found_far_back_and_a_branch_goes_on_from_it(page, server):
    texts = [f"Day {n}." for n in range(200)]
    texts[31] = "The ÉCLAIR sank at <b>noon</b>."
    chat = OpenChat.start(server, "maren", chat_file(texts))
    page.goto("/ui/search")
    page.get_by_label("Search the chats").fill('éclair "sank at"')
    page.keyboard.press("Enter")
    expect(page.locator(".chats p")).to_have_text(texts[31])
    page.locator(".chats a").click()
    expect(page.locator(".line:target")).to_be_in_viewport()
    for count in (152, 192, 200):
        button(page, "Later messages").click()
        expect(page.locator(".line")).to_have_count(count)
    assert page.locator(".said").all_inner_texts() == texts

    with page.expect_navigation():
        button(page.locator(".line:target"), "Branch").click()
    send(page, "Raise her.")
    settle(page, 34)

    assert "ÉCLAIR" in prompt(page) and "Day 32" not in prompt(page)
    assert len(chat.rows) == 200
    button(page, "Settings").click()
    expect(page.get_by_role("link", name="old", exact=True)).to_have_attribute("href", chat.url)
    chat.do("delete")
    assert len(OpenChat.at(server, page.url).rows) == 34


def test_a_chat_has_its_own_persona_and_samplers_and_keeps_them_through_an_export(
    page, server, folder
):
    file = (folder / "characters/maren.toml").read_bytes()
    # The first persona becomes the usual one, and is named in the greeting.
    for name in ("Robin", "Ash", "Wren"):
        page.goto("/ui/you")
        new = page.get_by_role("region", name="New persona")
        new.get_by_label("Your name").fill(name)
        new.get_by_label("Your persona").fill(f"{name} draws maps.")
        with page.expect_navigation():
            button(new, "Save").click()
    start_chat(page, "maren")
    expect(draft(page)).to_be_focused()
    for key in ["Tab"] * 6 + ["Enter"]:
        page.keyboard.press(key)
    page.get_by_label("Persona").select_option(label="Wren")
    page.get_by_label("Title").fill("Wren's night")
    page.get_by_label("Model").select_option(index=1)
    page.get_by_text("Samplers and thinking").click()
    page.get_by_label("Reply length").fill("0")
    button(page, "Save").click()
    expect(page.locator("#alert")).to_contain_text("Reply length must be at least 1")
    page.get_by_label("Reply length").fill("2")
    save(page)
    send(page, "{{char}}, I am {{user}}.")
    settle(page, 3)

    expect(page.locator(".user .said")).to_have_text("Maren, I am Wren.")
    assert len(last(page).inner_text().split()) == 2
    assert "Wren draws maps." in prompt(page) and "Ash" not in prompt(page)
    assert (folder / "characters/maren.toml").read_bytes() == file

    def next_prompt():
        send(page, "Again.")
        settle(page, 5)
        return prompt(page), len(last(page).inner_text().split())

    exported = server.client.get(f"{page.url}/export").content
    original = next_prompt()
    page.goto("/")
    page.get_by_label("Import").set_input_files(
        {"name": "a.jsonl", "mimeType": "text/plain", "buffer": exported}
    )
    expect(page.locator("#imported")).to_contain_text("added a chat with Maren")
    page.get_by_role("link", name="Open").click()
    expect(page.locator("#who")).to_contain_text("Wren's night")
    assert page.locator("[name=model]").input_value() != ""
    assert next_prompt() == original


def test_a_chat_with_no_character_and_a_story(page):
    page.goto("/")
    save(page, "Chat with no character")
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Answer briefly.")
    save(page)
    send(page, "Why?")
    settle(page, 2)
    assert prompt(page).startswith("<|im_start|>system\nAnswer briefly.")
    assert "fictional" not in prompt(page)

    page.goto("/")
    save(page, "New story")
    button(page, "Settings").click()
    page.get_by_label("Memory").fill("A sea tale.")
    save(page)
    send(page, "Maren saw the")
    settle(page, 2)
    written = last(page).inner_text()
    send(page, "and then")
    settle(page, 4)
    assert prompt(page) == f"A sea tale.\n\nMaren saw the {written} and then"


def test_a_groups_file_finds_its_speakers_and_names_those_who_are_missing(server):
    rows = [{"name": name, "mes": "Hi"} for name in ("Tobias", "Nobody", "Maren")]
    files = [("files", (name, "\n".join(map(json.dumps, rows)))) for name in ("a.jsonl", "b.txt")]

    report = submit(server, "/ui/import", files, how="keep_both").text

    assert report.count("added a group chat with Tobias, Maren") == 2
    assert "No character here is called Nobody" in report
