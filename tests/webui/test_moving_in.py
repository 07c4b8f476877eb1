"""A folder that a real SillyTavern wrote is imported, as a folder and as its backup zip."""

import base64
import os

import pytest

from tapster.cli.main import main
from tests.support.data_folder import DataFolder
from tests.support.sillytavern import Tavern, missing_tools
from tests.support.tiny_projector import noise

pytestmark = pytest.mark.slow

PERSONA = """
await (await import('/scripts/personas.js')).initPersona('user-default.png', 'Vex', 'A pedlar.', '');
script.setUserName('Vex');
"""
BACKUP = """
await script.saveSettings();
const answer = await fetch('/api/users/backup', {method: 'POST', headers: script.getRequestHeaders(), body: JSON.stringify({handle: 'default-user'})});
const reader = new FileReader();
reader.readAsDataURL(await answer.blob());
await until(() => reader.result);
return reader.result.split(',')[1];
"""


@pytest.fixture(scope="module")
def played(tmp_path_factory, server):
    if (reason := missing_tools()) and not os.environ.get("CI"):
        pytest.skip(reason)
    with Tavern(tmp_path_factory.mktemp("tavern")) as tavern:
        tavern.set_key("a-secret-key")
        tavern.connect("text-koboldcpp", server.url, response=8)
        tavern.run(PERSONA)
        tavern.use_lore([{"key": ["otter"], "content": "Otters bite."}])
        tavern.start_chat("Ida", "Ida rows.", "Hello, {{user}}.")
        tavern.set_note("Rain.", 2)
        tavern.attach(noise(0))
        tavern.send("An otter!")
        tavern.swipe()
        solo = tavern.chat()
        tavern.start_chat("Zoë 猫", "Steers.", "Hi.")
        tavern.start_group(["Ida", "Zoë 猫"])
        tavern.send("Both of you.")
        group = tavern.chat()
        return tavern.user_folder, base64.b64decode(tavern.run(BACKUP)), solo, group


@pytest.mark.parametrize("form", ["folder", "zip"])
def test_everything_moves_in_once_and_the_rest_is_named(played, form, tmp_path, capsys):
    folder, backup, solo, group = played
    (tmp_path / "backup.zip").write_bytes(backup)
    source = folder.parents[1] if form == "folder" else tmp_path / "backup.zip"
    command = ["import", str(source), "--data-dir", str(tmp_path / "data")]

    assert main(command) == 0

    report, home = capsys.readouterr().out, DataFolder(tmp_path / "data")
    ida, chats = home.people["ida"], home.store.chats()
    (own,) = (chat for chat in chats if chat.character == ida.id)
    (shared,) = (chat for chat in chats if chat.members)
    for chat, there in ((own, solo), (shared, group)):
        here = list(home.store.lines.forwards(chat.id))
        assert [(x.speaker, x.swipe.text) for x in here] == [(x.name, x.text) for x in there]
        assert all(x.character for x in here if x.role == "assistant")
    _, asked, answer = home.store.lines.forwards(own.id)
    assert asked.picture_ids and len(answer.swipes) == 2 and own.note == "Rain."
    assert home.cast(own).persona.description == "A pedlar." and home.cast(own).persona.picture
    assert len(home.cast(own).setup(ida).lorebooks) == 1 and len(shared.members) == 2
    assert home.people["seraphina"].card.lore and "chatml-imported" in home.library.formats.paths()
    assert "backgrounds (" in report and "themes (" in report
    stored = [path for path in home.path.rglob("*") if path.is_file()]
    assert not any(b"a-secret-key" in path.read_bytes() for path in stored)
    assert main(command) == 0 and "Nothing is new" in capsys.readouterr().out
