"""What is edited away or deleted on the page is gone from the reply, the server and the disk."""

import json
import re

import pytest

from tests.support.server import reading_ahead
from tests.support.site import OpenChat, chat_file, submit
from tests.support.waiting import until
from tests.webui.test_chats import TALE, answered

pytestmark = pytest.mark.slow


def ids(chat):
    return re.findall(r'<article id="m(\d+)"', chat.page)


def edit(chat, line_id):
    form = chat.server.client.get(f"{chat.url}/messages/{line_id}/edit/0").text
    version = re.search(r'name="version" value="([^"]*)"', form)[1].replace("&#34;", '"')
    chat.do(f"messages/{line_id}/edit/0", text="I like plums.", version=version)


def delete(chat, line_id):
    chat.do(f"messages/{line_id}/delete")


@pytest.mark.parametrize("change", [edit, delete])
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_search_of_the_data_folder_finds_nothing(serve, tmp_path, change, goes_on):
    secret = "marmalade with bergamot"
    with serve(tmp_path) as server:
        chat = answered(OpenChat.start(server, "maren", chat_file(TALE)), f"I like {secret}.")
        line_id = ids(chat)[-2]
        tokens = server.post("/tokenize", content=f" {secret}")["tokens"]
    forms = (secret.encode(), json.dumps(tokens, separators=",:")[1:-1].encode())

    def holding():
        files = [file for file in tmp_path.rglob("*") if file.is_file()]
        return {file.suffix for file in files if any(form in file.read_bytes() for form in forms)}

    assert holding() == {".kv", ".sqlite3"}
    with serve(tmp_path, "--show-prompts") as server:
        chat = answered(OpenChat(server, chat.url), "And you?")
        change(chat, line_id)

        assert not holding()
        for path in ("/tapster/last-prompt", "/ui/status/prompts/0"):
            assert server.client.get(path).status_code == 404
        if goes_on:
            answered(chat, "Well?")

    assert not holding()
    assert len(list(tmp_path.glob("cache/*.kv"))) == goes_on


@pytest.mark.parametrize(("change", "at"), [(edit, 1), (delete, 1), (edit, -3), (delete, -1)])
def test_the_new_text_is_read_as_soon_as_an_edit_is_saved(serve, tmp_path, change, at):
    with serve(tmp_path) as server:
        chat = answered(OpenChat.start(server, "maren", chat_file(TALE)), "Hello.")

        with reading_ahead(server):
            change(chat, ids(chat)[at])
        answered(chat, "Well?")

        assert chat.evaluated < 20 and " 0 moved" in chat.inspection.replace(">", " ")
        assert re.search(r"Changes: you (edited|deleted) a message: \d+ tokens", server.log)
        assert "Changes: you " in server.client.get("/ui/status").text


def test_a_paragraph_that_leaves_a_card_is_known_for_an_edit(serve, tmp_path):
    with serve(tmp_path) as server:
        card = tmp_path / "cards/maren.json"
        usual = json.loads(card.read_text())
        card.write_text(json.dumps(usual | {"description": f"{usual['description']}\nShe lies."}))
        chat = answered(OpenChat.start(server, "maren", chat_file(TALE)), "Hello.")
        assert "lore entered: " in answered(chat, "An otter!").inspection
        card.write_text(json.dumps(usual))

        assert "words changed in a card" in answered(chat, "Well?").inspection
        assert " 0 moved" in chat.inspection.replace(">", " ")


def test_a_reply_that_is_being_written_keeps_no_prompt_with_the_deleted_text(serve, tmp_path):
    with serve(tmp_path, "--show-prompts") as server:
        chat = OpenChat.start(server, "rambler", chat_file(["marmalade", *TALE[:4]]))
        chat.do("send", text="Go on.")
        delete(chat, ids(chat)[0])
        until(lambda: len(chat.rows) == 6)
        submit(server, f"{chat.url}/stop")
        until(lambda: 'data-busy="yes"' not in chat.page)

        assert "marmalade" not in chat.inspection + server.client.get("/ui/status/prompts/0").text
    assert not any(b"marmalade" in file.read_bytes() for file in tmp_path.glob("chats.*"))
    assert not list(tmp_path.glob("cache/*.kv"))
