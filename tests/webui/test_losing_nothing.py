"""Attempts to lose work in Chromium: reloads, second tabs, double clicks and lost connections."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.page import (
    button,
    draft,
    drop_socket,
    last,
    save,
    second_tab,
    send,
    settle,
    start_chat,
)
from tests.support.site import OpenChat
from tests.support.waiting import until

pytestmark = pytest.mark.slow

STORAGE = "JSON.stringify([{...localStorage}, {...sessionStorage}])"


def played(page, server, stem="maren"):
    start_chat(page, stem)
    send(page, "One.")
    settle(page, 3)
    return OpenChat.at(server, page.url)


def editor(page):
    return page.get_by_label("Edit the message")


def test_no_suggestion_reload_or_second_tab_changes_a_draft(page, server):
    played(page, server).do("settings", max_tokens="3500")
    draft(page).fill("I say")
    button(page, "Impersonate").click()
    expect(page.locator("#suggestion")).to_contain_text(re.compile(r"I say \w"))
    draft(page).fill("I say no")
    other = second_tab(page)
    expect(other.locator("#suggestion")).to_contain_text(re.compile(r"I say \w"))
    draft(other).fill("Something else")
    page.reload()
    expect(page.locator("#suggestion")).to_contain_text(re.compile(r"I say \w"))
    button(page, "Stop").click()
    expect(button(other, "Dismiss")).to_be_visible()

    assert [draft(tab).input_value() for tab in (page, other)] == ["I say no", "Something else"]
    button(page, "Add to my message").click()
    expect(draft(page)).to_have_value(re.compile(r"^I say no \w"))
    page.keyboard.press("Control+z")
    expect(draft(page)).to_have_value("I say no")
    expect(other.locator("#suggestion p")).to_have_count(0)


def test_an_edit_outlasts_a_lost_connection_a_reload_and_its_message(page, server):
    chat = played(page, server)
    button(page.locator(".user"), "Edit").click()
    editor(page).fill("Half a thou")
    last(page).evaluate("text => text.id = 'old'")
    drop_socket(page)
    expect(page.locator("#old")).to_have_count(0)
    page.keyboard.type("ght")
    expect(editor(page)).to_have_value("Half a thought")
    page.reload()
    expect(editor(page)).to_have_value("Half a thought")

    chat.do(f"messages/{int(chat.last_id) - 1}/delete")
    page.reload()
    expect(page.locator(".editing")).to_contain_text("was deleted")
    expect(editor(page)).to_have_value("Half a thought")
    button(page, "Cancel").click()
    expect(editor(page)).to_have_count(0)
    assert "Half" not in page.evaluate(STORAGE)


def test_a_message_is_sent_once_and_leaves_the_draft_when_the_answer_is_lost(page, server):
    chat = played(page, server)

    def lose_the_answer(route):
        # It arrives twice, and the page hears of neither.
        assert [route.fetch().status for _ in range(2)] == [204, 204]
        route.abort()

    page.evaluate("socket.isDeaf = true")
    page.route("**/send", lose_the_answer)
    send(page, "Two.")
    expect(page.locator("#alert")).to_contain_text("does not answer")
    expect(draft(page)).to_have_value("Two.")
    page.reload()

    settle(page, 5)
    expect(draft(page)).to_have_value("")
    assert [row["mes"] for row in chat.rows if row["is_user"]] == ["One.", "Two."]


def test_an_edit_goes_to_the_version_that_was_opened_or_is_refused(page, server):
    chat = played(page, server)
    other = second_tab(page)
    button(page.locator(".line").last, "Edit").click()
    editor(page).fill("Mine.")
    button(other, "Next version").last.click()
    expect(last(other, ".place")).to_have_text("2 / 2")
    settle(other, 3)
    second = chat.rows[-1]["mes"]
    button(page, "Save").click()
    expect(last(page)).to_have_text("Mine.")
    assert chat.rows[-1]["swipes"] == ["Mine.", second]

    button(page.locator(".line").last, "Edit").click()
    editor(page).fill("Mine again.")
    button(other, "Continue").click()
    expect(last(other)).to_have_text(re.compile(r"Mine\.( \w+){12}"))
    settle(other, 3)
    page.reload()
    button(page, "Save").click()
    expect(page.locator("#alert")).to_contain_text("changed elsewhere")
    expect(editor(page)).to_have_value("Mine again.")
    assert chat.rows[-1]["mes"].startswith("Mine. ")
    button(page, "Save").click()
    expect(last(other)).to_have_text("Mine again.")


def test_an_edit_opens_though_its_message_was_replaced_on_the_way(page, server):
    chat, held = played(page, server), []
    page.route("**/edit/0", lambda route: held.append(route))
    with page.expect_request("**/edit/0"):
        button(page.locator(".line").last, "Edit").click()
    chat.do("continue")
    expect(last(page)).to_have_text(re.compile(r"\w+( \w+){23}"))

    held[0].continue_()

    expect(editor(page)).to_be_visible()


def test_two_tabs_forms_merge_and_a_clash_keeps_the_text(page, server):
    start_chat(page, "maren")
    for path, opener, one, two in (
        (page.url, "Settings", "Author's note", "Title"),
        ("/ui/characters/rambler/edit", None, "Personality", "Scenario"),
    ):
        first, second, third = tabs = [page.context.new_page() for _ in range(3)]

        def visit(tab, path=path, opener=opener):
            tab.goto(path)
            opener and button(tab, opener).click()

        for tab in tabs:
            visit(tab)
        first.get_by_label(one).fill("First's")
        save(first)
        second.get_by_label(two, exact=True).fill("Second's")
        save(second)
        third.get_by_label(one).fill("Third's")
        visit(third)
        expect(third.get_by_text("Not saved yet")).to_be_visible()
        button(third, "Save").click()
        expect(third.locator("#alert")).to_contain_text(f'"{one}" changed elsewhere')
        visit(first)
        expect(first.get_by_label(one)).to_have_value("First's")
        save(third)
        visit(third)
        expect(third.get_by_text("Not saved yet")).to_be_hidden()
        expect(third.get_by_label(one)).to_have_value("Third's")
        expect(third.get_by_role("textbox", name=two, exact=True)).to_have_value("Second's")
        for tab in tabs:
            tab.close()


def double_click(page, name, becomes):
    """The second click comes after the first has had its effect."""
    button(page, name).click()
    expect(button(page, becomes)).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)


def test_a_double_click_acts_once(page, server):
    def chats():
        return server.client.get("/ui/characters/rambler").text.count('href="/ui/chats/')

    before = chats()
    page.goto("/ui/characters/rambler")
    page.route("**/chats", lambda route: (route.fetch(), route.continue_()))
    button(page, "New chat").dblclick()
    page.wait_for_url("**/ui/chats/*")
    assert chats() == before + 1

    posts = []
    page.on("request", lambda asked: asked.method == "POST" and posts.append(asked.url[-4:]))
    draft(page).fill("Talk.")
    double_click(page, "Send", becomes="Stop")
    expect(page.locator(".line")).to_have_count(3)
    draft(page).fill("Half typed")
    double_click(page, "Stop", becomes="Send")
    settle(page, 3)

    assert posts == ["send", "stop"]
    expect(draft(page)).to_have_value("Half typed")


def test_regenerating_never_destroys_a_reply_or_the_greeting(page, server):
    start_chat(page, "rambler")
    chat = OpenChat.at(server, page.url)
    greetings = chat.rows[0]["swipes"]
    button(page, "Regenerate").click()
    expect(last(page, ".place")).to_have_text("3 / 3")
    page.keyboard.press("Escape")
    expect(button(page, "Send")).to_be_visible()
    expect(last(page, ".place")).to_have_text("3 / 3")

    button(page, "Regenerate").click()
    expect(last(page, ".place")).to_have_text("4 / 4")
    server.engines()[0].kill()
    expect(page.locator("#failure")).not_to_be_empty()
    expect(last(page, ".place")).to_have_text("3 / 4")
    assert chat.rows[0]["swipes"][:2] == greetings
    until(
        lambda: server.client.post("/completion", json={"prompt": "a", "n_predict": 1}).is_success
    )


def test_a_deleted_chat_leaves_nothing_in_any_tab_or_browser(page, open_page, server, folder):
    start_chat(page, "maren")
    send(page, "Gooseberry.")
    settle(page, 3)
    tab, elsewhere = second_tab(page), open_page(server)
    elsewhere.goto(page.url)
    for window in (page, tab, elsewhere):
        draft(window).fill("Gooseberry jam")
        assert "Gooseberry" in window.evaluate(STORAGE)
    elsewhere.goto("/ui/status")

    button(page, "Settings").click()
    save(page, "Delete chat")

    expect(tab.locator("#failure")).to_have_text("This chat has been deleted.")
    assert "Gooseberry" not in tab.content()
    elsewhere.goto("/")
    for window in (page, tab, elsewhere):
        until(lambda window=window: "Gooseberry" not in window.evaluate(STORAGE))
    assert "Gooseberry" not in server.client.get("/tapster/last-prompt").text
    assert not any(b"Gooseberry" in file.read_bytes() for file in folder.glob("chats.*"))
