"""Who is who, and what can be had back."""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from tapster.cli.main import main
from tapster.presets.files.errors import BadFile
from tapster.presets.importing.outcome import OnClash
from tapster.presets.managing import characters, lore_editing, stored
from tapster.presets.managing.exporting import export_character
from tapster.presets.managing.lore_editing import EntryForm
from tapster.presets.managing.undoing import undo
from tapster.webui.chats.mentions import first_mentions
from tapster.webui.chats.records import Chat, Line, Swipe
from tapster.webui.chats.search import search
from tapster.webui.chats.signing import sign_earlier_messages
from tests.support.data_folder import DataFolder

LUNA = {"name": "Luna", "nickname": "Lu", "description": "One.", "first_mes": "Hi."}


@pytest.fixture
def home(tmp_path):
    return DataFolder(tmp_path)


def test_a_new_file_never_takes_anothers_id(home):
    home.write("characters/maren.toml", "")
    home.write("characters/कमला.toml", "")
    first = {stem: person.id for stem, person in home.people.items()}
    characters.rename(home.library, first["maren"], "Nora")

    home.write("characters/maren.toml", "")
    home.write("characters/कमल.toml", "")
    shutil.copy(home.path / "characters/nora.toml", home.path / "characters/copy.toml")

    ids = {stem: person.id for stem, person in DataFolder(home.path).people.items()}
    assert (ids["nora"], ids["कमला"]) == (first["maren"], first["कमला"]) and len(
        {*ids.values()}
    ) == 5


def test_a_deleted_card_is_not_served_for_a_later_file_of_its_name(home):
    (report,) = home.take({"luna.json": LUNA})
    assert home.library.preset(["luna"]).card
    characters.delete(home.library, report.character)

    home.write("characters/luna.toml", 'card = "luna"')

    with pytest.raises(BadFile, match="there is no 'luna'"):
        home.library.preset(["luna"])
    assert home.people["luna"].id != report.character


def test_an_edit_in_a_large_library_is_seen(home):
    for number in range(120):
        home.write(f"characters/c{number}.toml", "")
        os.utime(home.path / "characters", (1, 1))
    assert len(home.people) == 120

    home.write("characters/c77.toml", 'name = "Vera"')

    assert "Vera" in [home.people["c77"].name for _ in range(4)]


def test_released_messages_get_the_names_that_they_were_shown_under(tmp_path):
    home = DataFolder(Path(shutil.copytree(Path(__file__).parents[1] / "released/53b55e5/data", tmp_path / "d")))  # fmt: skip

    def names():
        chats = [chat for chat in home.store.chats() if not chat.is_story]
        return [
            home.cast(c).name_of(line) for c in chats for line in home.store.lines.forwards(c.id)
        ]

    shown = names()
    sign_earlier_messages(home.store, home.library)
    for persona in home.store.personas.all():
        home.store.personas.delete(persona.id)
    characters.rename(home.library, home.people["maren"].id, "Nora")

    assert names() == shown and len(set(shown)) > 2


def test_replace_names_its_loss_and_can_be_undone(home):
    luna = home.take({"luna.json": LUNA})[0].character
    lore_editing.save_entry(home.library, f"card:{luna}", EntryForm("", {"content": "Mine."}))
    before, other = home.character(luna), {"luna.json": LUNA | {"description": "Two."}}

    assert "lose the description, 1 lore entry" in home.take(other)[0].text
    (replaced,) = home.take(other, OnClash.REPLACE)
    assert home.character(luna) != before
    undo(home.library, *replaced.undo)

    assert home.character(luna) == before


def test_a_deletion_is_undone_beside_whoever_took_the_name(home):
    home.take({"river.json": [{"key": ["a"], "content": "Wet."}]})
    luna = home.take({"luna.json": LUNA})[0].character
    stored.attach(home.library, "lorebooks", "river", ["luna"])
    before = home.character(luna)
    undo(home.library, stored.delete(home.library, "lorebooks", "river"))

    deletion = characters.delete(home.library, luna)
    second = home.take({"luna.json": LUNA | {"description": "Two."}})[0].character
    undo(home.library, deletion)

    assert home.character(luna) == before and home.character(second)[1].description == "Two."


def test_a_deleted_character_comes_back_to_her_chats_from_her_own_exports(home):
    luna = home.take({"luna.json": LUNA})[0].character
    characters.rename(home.library, luna, "Selene")
    before = home.character(luna)
    exports = [export_character(home.library, luna, form) for form in ("png", "toml")]
    characters.delete(home.library, luna)

    home.take({export.file_name: export.data for export in exports})

    assert home.character(luna) == before and before[1].nickname == "Lu"


def test_a_foreign_chat_keeps_its_names_and_is_imported_once(home):
    rows = '{"name": "Lu", "mes": "Hi", "swipes": ["Hi", "I am {{char}}"]}\n{"name": "Vex", "is_user": true, "mes": "a"}\n{"name": "Sir Tom", "is_user": true, "mes": "b"}'
    report, card = home.take({"chat.jsonl": rows, "luna.json": LUNA})

    lines = list(home.store.lines.forwards(report.chat))

    assert [(x.speaker, x.character) for x in lines] == [("Lu", card.character), ("Vex", ""), ("Sir Tom", "")]  # fmt: skip
    assert lines[0].swipes[1].text == "I am Lu"
    assert home.take({"again.jsonl": rows})[0].choices and len(home.store.chats()) == 1


def test_keys_with_commas_stay_whole_and_other_scripts_commas_split(home):
    home.take({"b.json": [{"key": ["Smith, John"], "content": "x"}]})
    (form,) = lore_editing.read_entries(home.library, "b")

    typed = form.values | {"keys": form.values["keys"] + ", 龙，魔王"}
    lore_editing.save_entry(home.library, "b", EntryForm(form.uid, typed, form.version))

    books = home.library.lorebooks
    assert books.read(books.paths()["b"])[0].keys == ("Smith, John", "龙", "魔王")


@pytest.mark.parametrize(
    ("names", "said", "called"),
    [
        (["Lady Iris", "Lady Mara"], "Lady Mara, will you dance?", "Lady Mara"),
        (["Bo", "Ann Lee"], "Ann?", "Ann Lee"),
        (["Ann", "Ann Lee"], "Ann Lee and Ann", "Ann Lee"),
        (["Bo", "Élodie"], "e\u0301lodie!", "Élodie"),
        (["Bo", "The Ferryman"], "The boat, Bo", "Bo"),
        (["Bo", "小明"], "你好小明你在吗", "小明"),
    ],
)
def test_a_message_calls_whom_it_names(names, said, called):
    assert min(names, key=first_mentions(names, said).get) == called


@pytest.mark.parametrize("query", ["“the walrus”", "don't", "cafe\u0301", '"very old friend"'])
def test_search_finds_text_as_it_reads(home, query):
    text = "Don’t feed the walrus in the café, my *very* old\nfriend."
    home.store.create(Chat(), [Line("user", (Swipe(text),)), Line("user", (Swipe("walrus the"),))])

    assert len(list(search(home.store, query))) == 1


def test_the_command_writes_a_backup_and_never_overwrites_one(home, tmp_path_factory):
    home.take({"luna.json": LUNA})
    file, other = tmp_path_factory.mktemp("out") / "b.zip", tmp_path_factory.mktemp("other")
    command = ["backup", str(file), "--data-dir", str(home.path)]

    assert (main(command), main(command)) == (0, 1)

    assert main(["import", str(file), "--data-dir", str(other)]) == 0
    assert DataFolder(other).people["luna"].id == home.people["luna"].id


def test_a_zip_cannot_write_outside_the_data_folder(tmp_path):
    item = {
        "kind": "samplers",
        "stem": "../../out",
        "name": "",
        "id": "",
        "card_stem": "",
        "files": [],
    }
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("tapster/contents.json", json.dumps({"items": [item]}))
        archive.writestr("tapster/samplers/../../out/file", "top_k = 1")
    (tmp_path / "data").mkdir()

    (report,) = DataFolder(tmp_path / "data").take({"a.zip": file.getvalue()})

    assert report.failed and not list(tmp_path.rglob("*.toml"))
