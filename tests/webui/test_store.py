"""The file that holds the chats: its released versions, and its failures."""

import shutil
import sqlite3
import threading
from pathlib import Path

import pytest

from tapster.native.errors import Unavailable
from tapster.webui.chats.database import FILE_NAME, Database
from tapster.webui.chats.migrations import MIGRATIONS
from tapster.webui.chats.records import Chat, Line, Member, Persona, Swipe
from tapster.webui.chats.store import ChatStore

HERE = Path(__file__).parent
RELEASED = HERE.with_name("released") / "0.1.0/data/chats.sqlite3"


def opened(file, folder):
    shutil.copy(file, folder / FILE_NAME)
    return ChatStore(Database(folder))


def test_a_version_1_file_opens_whole(tmp_path):
    store = opened(HERE / "chats-v1.sqlite3", tmp_path)

    (chat,) = store.chats()
    greeting, asked, reply = store.lines.forwards(chat.id)

    assert store.personas.or_usual(chat.persona) == Persona("Robin", "A pedlar.", True, "first")
    assert (chat.character, chat.title, chat.model) == ("pell-hartwick", "Tide", "small")
    assert (chat.note, chat.note_depth, chat.imported) == ("Rain.", 2, {"create_date": 1})
    assert [swipe.text for swipe in greeting.swipes] == ["Hello.", "Go away."]
    assert (greeting.chosen, greeting.speaker, greeting.imported) == (1, "Pell", {"send_date": 2})
    assert (asked.role, asked.swipe.text, asked.is_hidden) == ("user", "A bell? 🔔", True)
    assert (reply.swipe.text, reply.swipe.reasoning) == ("Yes.", "Hmm.")
    assert reply.swipe.figures.moved == ((10, 40),)
    assert store.lines.inspection(reply) == ("The prompt.", [["bell", "It rings."]])


def test_the_migration_changes_no_value_of_the_released_file(tmp_path):
    store = opened(RELEASED, tmp_path)
    old = sqlite3.connect(shutil.copy(RELEASED, tmp_path / "old"))

    with store.transaction() as new:
        assert new.execute("PRAGMA user_version").fetchone()[0] == len(MIGRATIONS) == 3
        for table in ("chats", "messages", "swipes", "inspections"):
            before = old.execute(f"SELECT * FROM {table}").fetchall()
            after = new.execute(f"SELECT * FROM {table}").fetchall()
            assert [tuple(row)[: len(before[0])] for row in after] == before
    assert store.personas.all() == [Persona("Robin", "Robin sells maps.", True, "first")]


def test_a_version_2_file_opens_whole(tmp_path):
    """The page wrote this file, in a browser."""
    store = opened(HERE / "chats-v2.sqlite3", tmp_path)

    story, branch, group = store.chats()
    *_, asked, answer = store.lines.forwards(group.id)

    assert group.members == (Member("maren", "Maren", True), Member("tobias", "Tobias"))
    assert (group.title, group.turn_order, group.note) == ("The crossing", "one", "Rain.")
    assert group.settings == {"temperature": "0,7", "thinking_budget": "200"}
    assert (group.sampler, group.lorebooks, group.variables) == ("", ("river",), {"fare": "2"})
    assert store.personas.or_usual(group.persona).name == "Wren"
    assert [persona.name for persona in store.personas.all()] == ["Robin", "Wren"]
    assert asked.swipe.text == "Look! 🔔" and asked.receipt
    assert store.pictures.loaded(group.id, asked).pictures[0].startswith(b"\xff\xd8")
    assert (answer.character, answer.speaker, len(answer.swipes)) == ("tobias", "Tobias", 2)
    assert "mends nets" in store.lines.inspection(answer)[0]
    assert (branch.parent, len(list(store.lines.forwards(branch.id)))) == (group.id, 3)
    assert (story.is_story, story.character, story.system) == (True, "", "A sea tale.")


def test_a_newer_or_damaged_file_is_named_and_left_alone(tmp_path):
    path = tmp_path / FILE_NAME
    sqlite3.connect(path).execute("PRAGMA user_version=99").connection.close()
    for content, remedy in ((path.read_bytes(), "Update"), (b"junk" * 100, "Restore")):
        path.write_bytes(content)
        with pytest.raises(Unavailable, match=remedy):
            ChatStore(Database(tmp_path)).chats()
        assert path.read_bytes() == content


def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    store = ChatStore(Database(tmp_path))
    chat = store.create(Chat("maren"), [Line("user", (Swipe("Kept."),))])
    with store.transaction() as sql:
        sql.execute("PRAGMA max_page_count=1")

    with pytest.raises(Unavailable, match="Free some space"):
        store.lines.append(chat.id, Line("user", (Swipe("x" * 100_000),)))

    assert [line.swipe.text for line in store.lines.forwards(chat.id)] == ["Kept."]


def test_a_deletion_that_finds_no_room_gets_that_of_the_reserve(tmp_path):
    store, reserve = ChatStore(Database(tmp_path)), tmp_path / "chats.reserve"
    chat = store.create(Chat("maren"), [Line("user", (Swipe("Doomed."),))])
    with store.transaction() as sql:
        # A stand-in for the disk, which is full for as long as the reserve is on it.
        sql.create_function("is_full", 0, reserve.exists)
        sql.execute(
            "CREATE TEMP TRIGGER full BEFORE DELETE ON messages WHEN is_full() "
            "BEGIN SELECT raise(ABORT, 'disk is full'); END"
        )
    assert reserve.stat().st_size > 4 * 2**20

    store.delete(chat.id)

    assert not any(b"Doomed" in file.read_bytes() for file in tmp_path.iterdir())
    assert reserve.exists()


def test_a_long_import_lets_others_write_and_shows_only_when_whole(tmp_path):
    store = ChatStore(Database(tmp_path))
    other, seen = store.create(Chat("maren"), []), []

    def lines(count):
        for number in range(count):
            if number == 500:
                writer = threading.Thread(
                    target=store.lines.append, args=(other.id, Line("user", (Swipe("Hi"),)))
                )
                writer.start()
                writer.join(30)
                seen.append((writer.is_alive(), len(store.chats())))
            yield Line("user", (Swipe(f"Marmalade {1 / (600 - number)}"),))

    with pytest.raises(ZeroDivisionError):
        store.create(Chat("maren"), lines(601))
    assert not any(b"Marmalade" in file.read_bytes() for file in tmp_path.iterdir())
    whole = store.create(Chat("maren"), lines(600))

    assert seen == [(False, 1), (False, 1)]
    assert len(list(store.lines.forwards(whole.id))) == 600
