"""The page in Chromium, against the real engine."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.apis import ask
from tests.support.page import (
    PHONE,
    button,
    draft,
    drop_socket,
    last,
    save,
    send,
    settle,
    start_chat,
)
from tests.support.site import OpenChat, chat_file
from tests.support.waiting import until

pytestmark = pytest.mark.slow

HOSTILE = (
    '<img src=x onerror="alert(1)"><script>alert(2)</script><b hx-post="/ui/you" hx-trigger="load">'
    "![x](http://127.0.0.1:9/a.png) [y](javascript:alert(3)) </textarea>{{7*7}}"
)


def rows(server, page):
    return OpenChat.at(server, page.url).rows


def test_an_evenings_chat_by_keyboard(page, server):
    page.goto("/ui/you")
    page.get_by_label("Your name").fill("Robin")
    page.get_by_label("Your persona").fill("Robin cannot swim.")
    save(page)
    start_chat(page, "maren")
    expect(last(page, "em")).to_have_text("She waves.")
    expect(last(page)).to_contain_text("Hello, Robin.")
    expect(page.get_by_label("Your message")).to_be_focused()

    page.keyboard.press("ArrowRight")
    expect(last(page)).to_have_text("Go away.")
    page.keyboard.type('"Is that an otter?"')
    page.keyboard.press("Enter")
    settle(page, 3)
    expect(page.locator(".user .speech").nth(1)).to_have_text("Is that an otter?")
    expect(page.get_by_label("Your message")).to_have_value("")
    expect(last(page, ".cost")).to_contain_text(re.compile(r"s to first token.*tokens/s", re.S))

    first = last(page).inner_text()
    page.keyboard.press("ArrowRight")
    expect(last(page, ".place")).to_have_text("2 / 2")
    settle(page, 3)
    assert last(page).inner_text() != first
    page.keyboard.press("ArrowLeft")
    expect(last(page, ".place")).to_have_text("1 / 2")
    assert last(page).inner_text() == first

    last(page, ".cost").click()
    prompt = page.locator("pre.prompt").inner_text()
    assert all(text in prompt for text in ("Robin cannot swim.", "Go away.", "They bite."))
    assert "She waves" not in prompt
    expect(page.locator(".lore summary")).to_have_text("Otters")
    page.keyboard.press("Escape")
    expect(last(page, ".cost")).to_be_focused()


def test_continue_regenerate_impersonate_edit_delete_and_the_note(page, server):
    start_chat(page, "maren")
    send(page, "One.")
    settle(page, 3)

    def after(name):
        before = rows(server, page)[-1]["mes"]
        button(page, name).click()
        until(
            lambda: (
                rows(server, page)[-1]["mes"] != before
                and server.client.get("/api/extra/perf").json()["idle"]
            )
        )
        settle(page, 3)
        return rows(server, page)[-1]["mes"].startswith(before), len(
            rows(server, page)[-1]["swipes"]
        )

    assert [after("Continue"), after("Regenerate")] == [(True, 1), (False, 2)]

    page.get_by_label("Your message").fill("Mine")
    button(page, "Impersonate").click()
    button(page, "Add to my message").click()
    expect(draft(page)).to_have_value(re.compile(r"^Mine( [a-z]{4}){12}$"))
    assert server.client.get("/tapster/last-prompt").json()["prompt"].endswith("Mine")
    settle(page, 3)

    page.locator(".user").get_by_role("button", name="Edit").click()
    expect(page.get_by_label("Edit the message")).to_be_focused()
    page.get_by_label("Edit the message").fill("Two.")
    page.locator(".editing").get_by_role("button", name="Save").click()
    expect(page.locator(".user .said")).to_have_text("Two.")
    expect(page.locator(".user").get_by_role("button", name="Edit")).to_be_focused()
    page.locator(".line").first.get_by_role("button", name="Delete").click()
    expect(page.locator(".line")).to_have_count(2)

    button(page, "Settings").click()
    page.get_by_label("Author's note").fill("It rains.")
    page.get_by_label("Messages after the note").fill("soon")
    button(page, "Save").click()
    expect(page.locator("#alert")).to_contain_text("after the note must be a whole number")
    page.get_by_label("Messages after the note").fill("1")
    with page.expect_navigation():
        button(page, "Save").click()
    send(page, "Three.")
    settle(page, 4)
    last(page, ".cost").click()
    prompt = page.locator("pre.prompt").inner_text()
    assert re.findall(r"One\.|Two\.|It rains|Three\.|She waves", prompt) == [
        "Two.",
        "It rains",
        "Three.",
    ]


def test_a_reload_a_dropped_socket_and_a_second_tab_rejoin_the_reply_and_stop_keeps_it(
    page, open_page, server
):
    def grows(tab):
        length = len(last(tab, ".said").text_content())
        until(lambda: len(last(tab, ".said").text_content()) > length)

    start_chat(page, "rambler")
    send(page, "Talk.")
    expect(page.locator(".line")).to_have_count(3)
    page.reload()
    grows(page)
    drop_socket(page)
    grows(page)
    other = open_page(server)
    other.goto(page.url)
    grows(other)

    send(other, "Too early")
    expect(other.locator("#alert")).to_contain_text("still being written")
    expect(other.get_by_label("Your message")).to_have_value("Too early")
    button(other, "Stop").click()
    settle(page, 3)
    settle(other, 3)
    assert last(page).inner_text() == last(other).inner_text() != ""
    assert "(cancelled)" in server.log.splitlines()[-1]


def test_killing_the_server_keeps_the_message_the_partial_reply_and_the_draft(
    serve, open_page, tmp_path
):
    with serve(tmp_path) as server:
        page = open_page(server)
        start_chat(page, "rambler")
        send(page, "Remember me.")
        expect(page.locator(".line")).to_have_count(3)
        until(lambda: len(last(page).text_content()) > 40)
        seen = last(page).text_content()
        server.process.kill()
        expect(page.locator("#alert")).to_contain_text("connection to Tapster is lost")
        send(page, "Unsent")
        expect(page.locator("#alert")).to_contain_text(re.compile("does not answer|is lost"))

    with serve(tmp_path, port=server.port) as server:
        expect(button(page, "Send")).to_be_visible()
        page.reload()
        expect(page.get_by_label("Your message")).to_have_value("Unsent")
        assert rows(server, page)[1]["mes"] == "Remember me."
        assert len(last(page).text_content()) >= len(seen) - 4


def test_the_wait_shows_as_a_bar_and_a_failure_in_plain_words(serve, open_page, tmp_path):
    with serve(tmp_path, "-b", 32, "--unload-after", 0.2) as server:
        chat = OpenChat.start(
            server, "maren", chat_file([f"Line {n} of a long tale." for n in range(250)])
        )
        until(lambda: not server.engines())
        page, frames = open_page(server), []
        page.on("websocket", lambda socket: socket.on("framereceived", frames.append))
        page.goto(chat.url)
        send(page, "Go on.")
        expect(page.get_by_role("progressbar", name="Loading one-layer")).to_be_visible()
        settle(page, 42)
        assert any(
            re.search(r'Reading the prompt.*<progress[^>]*value="0\.[1-9]', f, re.S) for f in frames
        )

        button(page, "Earlier messages").click()
        expect(page.locator(".line")).to_have_count(82)
        send(page, "word " * 5000)
        expect(page.locator("#failure")).to_contain_text(re.compile("no room for a reply.*Shorten"))
        assert chat.rows[-1]["mes"].startswith("word word")


def test_a_dropped_card_and_what_is_said_stay_text(page, server):
    fields = ("name", "description", "personality", "first_mes")
    page.goto("/")
    dropped = page.evaluate_handle(
        "text => { const d = new DataTransfer(); d.items.add(new File([text], '<i>.json')); return d; }",
        json.dumps(dict.fromkeys(fields, HOSTILE)),
    )
    page.dispatch_event("h1", "drop", {"dataTransfer": dropped})
    expect(page.locator("#imported")).to_contain_text(re.compile("<i>.json: .*V1 card"))
    page.locator(".gallery a", has_text="onerror").click()
    expect(page.locator("h1")).to_have_text(HOSTILE)
    page.get_by_role("link", name="Edit").click()
    expect(page.get_by_label("Description")).to_have_value(HOSTILE)
    page.get_by_label("Reply length").fill("4")
    button(page, "Save").click()
    button(page, "New chat").click()
    page.wait_for_url("**/ui/chats/*")
    send(page, HOSTILE)
    expect(page.locator(".user .said")).to_contain_text("<script>alert(2)</script>")

    assert page.locator("#log :is(img, script, b[hx-post], a[href^=javascript])").count() == 0
    assert "script-src 'self'" in server.client.get("/").headers["content-security-policy"]


def test_a_character_made_in_the_form_is_the_one_that_the_apis_serve(page, server, folder):
    page.goto("/ui/new-character")
    page.get_by_label("Name", exact=True).fill("Tobias Ørn")
    page.get_by_label("Description").fill("{{char}} mends nets.")
    page.get_by_label("Portrait").set_input_files(
        {"name": "t.png", "mimeType": "image/png", "buffer": page.screenshot()}
    )
    page.get_by_label("Min-p").fill("7")
    button(page, "Save").click()
    expect(page.locator("#alert")).to_contain_text("Min-p")
    page.get_by_label("Min-p").fill("0,1")
    page.get_by_label("Reply length").fill("3")
    button(page, "Save").click()
    expect(page.locator("h1")).to_have_text("Tobias Ørn")
    until(lambda: page.locator("img.portrait").evaluate("image => image.naturalWidth"))

    answer = ask(server, "chat", "Well", model="character/tobias-ørn", ignore_eos=True)
    assert answer.timings["predicted_n"] == 3
    assert "Tobias Ørn mends nets." in server.client.get("/tapster/last-prompt").json()["prompt"]


def test_the_key_is_asked_for_once_and_prompts_show_only_when_switched_on(
    serve, open_page, page, server, tmp_path
):
    assert server.client.post("/completion", json={"prompt": "word " * 5000}).status_code == 400
    ask(server, "kobold", "A secret recipe", max_length=2)
    page.goto("/ui/status")
    expect(page.locator(".requests li").nth(1)).to_contain_text("leaves no room")
    expect(page.locator(".requests .reason").first).to_contain_text(re.compile(r"Preset: .*\. \w"))
    expect(page.locator(".requests li").first).to_contain_text("/api/v1/generate")
    expect(page.locator(".requests li").first.get_by_role("img")).to_have_attribute(
        "aria-label", re.compile("read")
    )
    expect(page.locator("dd code").nth(1)).to_have_text(f"{server.url}/v1")
    assert "secret" not in page.content() and button(page, "Prompt").count() == 0

    with serve(tmp_path, "--api-key", "sésame", "--show-prompts") as guarded:
        page = open_page(guarded)
        page.goto("/")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#alert")).to_contain_text("not the key")
        page.get_by_label("API key").fill("sésame")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("Characters")
        start_chat(page, "maren")
        send(page, "A secret recipe")
        settle(page, 3)
        page.goto("/ui/status")
        button(page, "Prompt").click()
        expect(page.locator("pre.prompt")).to_contain_text("A secret recipe")
        page.goto("/ui/you")
        button(page, "Sign out").click()
        expect(page.get_by_label("API key")).to_be_visible()


def test_on_a_phone_nothing_spills_over_and_every_control_has_a_name(open_page, server):
    row = {
        "mes": "x" * 300 + "\n\n|a|b|\n|-|-|\n|" + "y" * 200 + "|z|",
        "extra": {"reasoning": "Hmm."},
    }
    chat = OpenChat.start(server, "maren", json.dumps(row).encode())
    page = open_page(server, viewport=PHONE, color_scheme="dark", is_mobile=True, has_touch=True)
    for path in (
        "/",
        "/ui/you",
        "/ui/status",
        "/ui/search?q=x",
        "/ui/library",
        "/ui/library/samplers/balanced",
        "/ui/lorebooks/card:maren",
        "/ui/new-group",
        "/ui/characters/maren",
        "/ui/characters/maren/edit",
        chat.url,
    ):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], path
        unnamed = re.findall(
            r"- (?:button|link|textbox|combobox|checkbox)(?! \")",
            page.locator("body").aria_snapshot(),
        )
        assert unnamed == [], path
        heights = page.locator(":is(button, .button):visible").evaluate_all(
            "buttons => buttons.map(button => button.offsetHeight)"
        )
        assert min(heights, default=44) >= 44, path

    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(25, 22, 20)"
    expect(page.get_by_text("Hmm.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Hmm.")).to_be_visible()
    drop_socket(page)
    send(page, "One line")
    expect(draft(page)).to_have_value("One line\n")
    button(page, "Send").tap()
    settle(page, 3)
    expect(page.get_by_text("Hmm.")).to_be_visible()
