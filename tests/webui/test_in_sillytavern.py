"""What the page exports is loaded into a real SillyTavern, and played on there."""

import base64
import io
import os
import zipfile

import pytest

from tests.support.sillytavern import Tavern, missing_tools
from tests.support.site import OpenChat, submit
from tests.support.tiny_projector import noise
from tests.support.waiting import until

pytestmark = pytest.mark.slow

IMPORT_CHAT = """
const form = new FormData(), character = script.characters[script.this_chid];
form.append('avatar', new File([Uint8Array.from(atob(args.data), c => c.charCodeAt(0))], 'a.jsonl'));
const fields = {file_type: 'jsonl', avatar_url: character.avatar, character_name: character.name, user_name: 'User'};
for (const [name, value] of Object.entries(fields)) form.append(name, value);
const [file] = await script.importCharacterChat(form, {refresh: false});
await script.openCharacterChat(file.replace(/\\.jsonl$/, ''));
"""
OPEN_GROUP = """
await context.getCharacters();
const groups = await import('/scripts/group-chats.js');
await groups.openGroupById(groups.groups[0].id);
return groups.groups[0];
"""
NOTE = "return [script.chat_metadata.note_prompt, script.chat_metadata.note_depth];"


@pytest.fixture(scope="module")
def tavern(tmp_path_factory, server):
    if (reason := missing_tools()) and not os.environ.get("CI"):
        pytest.skip(reason)
    with Tavern(tmp_path_factory.mktemp("tavern")) as running:
        running.connect("text-koboldcpp", server.url)
        yield running


def play(chat, action, messages, **fields):
    chat.do(action, **fields)
    until(lambda: len(chat.rows) == messages and 'data-busy="yes"' not in chat.page)


def export(server, path):
    return server.client.get(path).raise_for_status().content


def said(rows):
    return [(row["name"], row["is_user"], row["mes"]) for row in rows]


def test_a_card_and_its_chat(tavern, server):
    chat = OpenChat.start(server, "maren")
    chat.do("settings", note="It rains.", note_depth="2")
    submit(server, f"{chat.url}/pictures", {"pictures": ("otter.png", noise(0))})
    play(chat, "send", 3, text="Is that an otter? 🦦")
    play(chat, f"messages/{chat.last_id}/show/1", 3)

    card = tavern.import_card(export(server, "/ui/characters/maren/export/png"), "png", opens=True)
    tavern._run(IMPORT_CHAT, data=base64.b64encode(export(server, f"{chat.url}/export")).decode())

    loaded = tavern.chat()
    assert (card["name"], card["alternate_greetings"]) == ("Maren", ["Go away."])
    assert card["character_book"]["entries"][0]["content"] == "They bite."
    assert [(line.name, line.is_user, line.text) for line in loaded] == said(chat.rows)
    assert loaded[-1].swipes == chat.rows[-1]["swipes"] and len(loaded[-1].swipes) == 2
    assert tavern._run(NOTE) == ["It rains.", 2]
    tavern.page.wait_for_function("() => $('#chat .mes_img').get().some(img => img.naturalWidth)")
    assert not [toast for toast in tavern.take_toasts() if toast.kind == "error"]


def test_a_group_with_its_cards(tavern, server):
    started = submit(server, "/ui/new-group", members=["maren", "tobias"], title="The crossing")
    chat = OpenChat(server, started.headers["hx-redirect"])
    play(chat, "send", 5, text="Good evening.")
    chat.do("mute", member="maren")

    with zipfile.ZipFile(io.BytesIO(export(server, f"{chat.url}/export?as=group"))) as archive:
        archive.extractall(tavern.user_folder)
    group = tavern._run(OPEN_GROUP)
    loaded = tavern.chat()
    tavern.send("Who is there?")

    assert group["name"] == "The crossing"
    assert [(line.name, line.is_user, line.text) for line in loaded] == said(chat.rows)
    assert [line.name for line in tavern.chat()[5:]] == ["User", "Tobias"]
    assert "mends nets" in server.client.get("/tapster/last-prompt").text
    assert not [toast for toast in tavern.take_toasts() if toast.kind == "error"]
