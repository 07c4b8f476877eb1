"""Whatever is exported comes back the same, for random libraries."""

import io
import random
import zipfile
from dataclasses import replace

import pytest

from tapster.presets.files import roster
from tapster.presets.importing.outcome import OnClash
from tapster.presets.managing import characters
from tapster.presets.managing.exporting import export_character, export_file
from tapster.webui.chats import exporting
from tapster.webui.chats.persona_file import as_persona_picture, write_personas
from tapster.webui.chats.pictures import as_jpeg
from tapster.webui.chats.records import Chat, Line, Member, Persona, Swipe
from tests.support.data_folder import DataFolder, picture

NAMES = ["Tom", "Tom", "कमल", "कमला", "Zoë 猫", "con", "Lady Mara", "<b>/..\\"]
TEXTS = ["", "Hi.", '*a* "b" {{char}}', "龙\n\n🦦", "x, y"]


def random_library(path, chance):
    home, pick = DataFolder(path), chance.choice
    for stem in ("river", "海"):
        entries = [{"key": ["Smith, John", pick(NAMES)], "content": f"{stem} {n}", "disable": pick([True, False]), "depth": n} for n in range(3)]  # fmt: skip
        home.write(f"lorebooks/{stem}.json", {"entries": dict(enumerate(entries))})
    home.write("samplers/warm.toml", f"temperature = {chance.random()}")
    home.write("formats/plain.toml", 'user_prefix = "> "')
    for number, name in enumerate(chance.sample(NAMES, 5)):
        card = {"name": name, "description": f"{number}{pick(TEXTS)}", "nickname": pick(["", "Lu"])}
        card |= pick([{}, {"character_book": {"entries": [{"keys": ["a"], "content": "Own."}]}}])
        home.write(f"cards/c{number}.json", {"spec": "chara_card_v3", "data": card})
        if pick([True, False]):
            home.write(f"cards/c{number}.png", picture((40 * number, 0, 0)))
        keys = [
            'sampler = "warm"',
            'format = "plain"',
            'lorebooks = ["海", "river"]',
            'stop = ["\\nX"]',
        ]
        home.write(
            f"characters/p{number}.toml",
            "\n".join([f'card = "c{number}"', *chance.sample(keys, 2)]),
        )
    characters.rename(home.library, home.people["p0"].id, "Nora")
    for number in range(3):
        face = as_persona_picture(picture("blue")) if number else b""
        home.store.personas.put(Persona("Tom", pick(TEXTS), False, f"{number:016}", face))
    people = list(home.people.values())
    for cast in (people[:1], people[1:2], people[1:], people[::2]):
        speakers = [*cast, *people[:1]] if len(cast) == 1 else cast
        chat = Chat(
            title=pick(NAMES),
            note=pick(TEXTS),
            persona=f"{chance.randrange(3):016}",
            sampler=pick(["", "warm"]),
            lorebooks=pick([(), ("river",)]),
            variables={"n": pick(TEXTS)},
            members=tuple(Member(p.id, p.char, pick([True, False])) for p in cast)
            * (len(cast) > 1),
            **({"character": cast[0].id, "character_name": cast[0].char} if len(cast) == 1 else {}),
        )
        home.store.create(chat, [random_line(chance, pick(speakers)) for _ in range(6)])
    return home


def random_line(chance, speaker):
    pick = chance.choice
    swipes = [Swipe(pick(TEXTS), pick(TEXTS), None, pick(["", "m"]), pick([None, {"n": "1"}])) for _ in range(2)]  # fmt: skip
    if pick([True, False]):
        return Line(
            "assistant", tuple(swipes), pick([0, 1]), pick([speaker.char, "Old"]), speaker.id
        )
    pictures = pick([(), (as_jpeg(picture("green")),)])
    return Line(
        "user", (swipes[0],), 0, pick(NAMES), is_hidden=pick([True, False]), pictures=pictures
    )


@pytest.fixture(params=range(8))
def homes(request, tmp_path):
    return random_library(tmp_path / "old", random.Random(request.param)), DataFolder(
        tmp_path / "new"
    )


def arrive(home, files, **options):
    reports = home.take(files, **options)
    assert [report for report in reports if report.failed or report.choices] == []
    return reports


def everything(home):
    people = {p.id: home.character(p.id) for p in roster.everyone(home.library).values()}
    return people, home.store.personas.all(), sorted(map(home.chat, home.store.chats()), key=repr)


def test_a_backup_restores_everything_and_only_once(homes):
    old, new = homes
    characters.delete(old.library, "pell-hartwick")
    old.write("characters/default.toml", 'user = "Me"')
    broken = old.write("characters/broken.toml", "nmae = 1")

    arrive(new, {"backup.zip": old.backup()})

    assert everything(new) == everything(old) and new.store.chats() == old.store.chats()
    assert (new.path / "characters/broken.toml").read_bytes() == broken.read_bytes()
    assert all("Nothing is new" in arrive(h, {"b.zip": old.backup()})[0].text for h in homes)


def test_loose_exports_that_arrive_together_in_any_order(homes):
    old, new = homes
    exports = [export_character(old.library, p.id, f) for p in old.people.values() for f in ("png", "toml")]  # fmt: skip
    exports += [export_file(old.library, *f) for f in (("samplers", "warm"), ("formats", "plain"), ("lorebooks", "river"), ("lorebooks", "海"))]  # fmt: skip
    files = [(export.file_name, export.data) for export in exports]
    files += [(f"{chat.id}.jsonl", exporting.as_jsonl(old.store, old.cast(chat)).data) for chat in old.store.chats()]  # fmt: skip
    files.append(("personas.json", write_personas(old.store.personas.all())))
    random.Random(1).shuffle(files)

    arrive(new, dict(files))

    assert everything(new) == everything(old)


def test_a_characters_zip_and_a_groups_zip(homes):
    old, new = homes
    group = next(chat for chat in old.store.chats() if chat.members)
    packed = exporting.as_group(old.store, old.cast(group)).data

    (report,) = arrive(new, {"group.zip": packed})

    assert new.chat(new.store.chat(report.chat)) == old.chat(group)
    arrive(new, {f"{s}.zip": export_character(old.library, p.id, "zip").data for s, p in old.people.items()})  # fmt: skip
    assert everything(new)[0] == everything(old)[0]


def test_a_groups_zip_that_was_unpacked_for_its_cards_and_its_chat(homes):
    old, new = homes
    group = next(chat for chat in old.store.chats() if chat.members)
    archive = zipfile.ZipFile(io.BytesIO(exporting.as_group(old.store, old.cast(group)).data))
    names = [name for name in archive.namelist() if name.startswith(("group chats", "characters"))]

    arrive(new, {name: archive.read(name) for name in names}, on_clash=OnClash.KEEP_BOTH)

    def speakers(home, chat):
        return [
            x.character and home.character(x.character)[1]
            for x in home.store.lines.forwards(chat.id)
        ]

    assert speakers(new, new.store.chats()[0]) == speakers(old, group)


@pytest.mark.parametrize("form", ["png", "json", "charx"])
def test_a_card_that_replaces_its_own_character_changes_nothing(homes, form):
    old, _ = homes
    before = everything(old)
    exports = [export_character(old.library, p.id, form) for p in old.people.values()]

    arrive(old, {export.file_name: export.data for export in exports}, on_clash=OnClash.REPLACE)

    assert everything(old) == before


def test_a_restore_over_newer_work_asks_first_and_loses_none_of_it(tmp_path):
    home = random_library(tmp_path, random.Random(0))
    backup, (chat, *_), nora = home.backup(), home.store.chats(), home.people["nora"]
    characters.rename(home.library, nora.id, "Vera")
    home.store.change(chat.id, lambda chat: replace(chat, note="New."))
    before = everything(home)

    (asked,) = home.take({"b.zip": backup})
    assert "your Vera" in asked.text and asked.choices and everything(home) == before

    for _ in range(2):
        arrive(home, {"b.zip": backup}, on_clash=OnClash.KEEP_BOTH)
    assert {"Nora", "Vera"} <= {p.name for p in home.people.values()} and len(home.people) == 6
    assert home.store.chat(chat.id).note == "New." and len(home.store.chats()) == 5
