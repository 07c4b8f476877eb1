import json
from dataclasses import replace

import pytest

from tapster.native.errors import RequestError
from tapster.presets.managing import lore_editing as lore
from tapster.presets.managing.versions import Stale

BOOKS = {
    "world info": {"entries": {"4": {"key": ["otter"], "content": "Bites.", "mine": 1}}},
    "V3": {
        "spec": "lorebook_v3",
        "data": {"entries": [{"keys": ["otter"], "content": "Bites.", "mine": 1}]},
    },
    "NovelAI": {
        "lorebookVersion": 5,
        "entries": [{"keys": ["otter"], "text": "Bites.", "mine": 1}],
    },
    "Agnai": {"kind": "memory", "entries": [{"keywords": ["otter"], "entry": "Bites.", "mine": 1}]},
    "RisuAI": {"type": "risu", "data": [{"key": "otter", "content": "Bites.", "mine": 1}]},
}
EVERYTHING = {name: "on" for name, field in lore.FIELDS.items() if field.kind == "switch"}
EVERYTHING |= {name: "3" for name, field in lore.FIELDS.items() if field.kind != "switch"}
EVERYTHING |= {"role": "user", "keys": "a b, /x{1,2}/i", "enabled": "", "match_whole_words": ""}


def save(home, book, form, **values):
    return lore.save_entry(home.library, book, replace(form, values=form.values | values))


@pytest.mark.parametrize("document", BOOKS.values(), ids=BOOKS)
def test_every_field_is_saved_in_every_kind_of_book(home, document):
    path = home.write("lorebooks/river.json", document)
    (form,) = lore.read_entries(home.library, "river")
    assert (form.values["keys"], form.values["content"]) == ("otter", "Bites.")

    save(home, "river", form, **EVERYTHING)
    save(home, "river", lore.blank_entry(), **EVERYTHING)

    assert [form.values for form in lore.read_entries(home.library, "river")] == [EVERYTHING] * 2
    assert '"mine": 1' in path.read_text()


def test_an_entry_of_a_card_keeps_its_uid_when_another_goes(home):
    entries = [{"keys": [key], "content": key.upper()} for key in ("otter", "heron")]
    path = home.write(
        "cards/m.json", {"data": {"name": "M", "character_book": {"entries": entries}}}
    )
    home.write("characters/m.toml", 'card = "m"')
    otter, heron = lore.read_entries(home.library, "card:m")

    lore.delete_entry(home.library, "card:m", otter.uid, otter.version)
    save(home, "card:m", heron, content="Wades.")

    (left,) = json.loads(path.read_text())["data"]["character_book"]["entries"]
    assert (left["keys"], left["content"]) == (["heron"], "Wades.")
    with pytest.raises(RequestError, match="deleted"):
        save(home, "card:m", otter, content="Back.")


def test_a_stale_or_bad_save_changes_nothing(home):
    book = lore.create_book(home.library, "The River")
    save(home, book, lore.blank_entry(), content="One.")
    (opened,) = lore.read_entries(home.library, book)
    save(home, book, opened, content="Two.")

    save(home, book, opened, probability="50%")
    with pytest.raises(Stale):
        save(home, book, opened, content="Three.")
    with pytest.raises(RequestError, match="Depth must be from 0"):
        save(home, book, opened, depth="-1")
    with pytest.raises(RequestError, match="changed elsewhere"):
        lore.delete_entry(home.library, book, opened.uid, opened.version)

    (values,) = (form.values for form in lore.read_entries(home.library, book))
    assert (values["content"], values["probability"], values["depth"]) == ("Two.", "50", "4")


def test_a_trial_says_what_fires_and_why(home):
    entries = [
        {"key": ["owl"], "content": "x"},
        {"key": ["otter"], "content": "By the weir.", "group": "g", "groupOverride": True},
        {"key": ["weir"], "content": "x"},
        {"key": ["otter"], "content": "x", "group": "g"},
        {"key": ["otter"], "content": "x", "selective": True, "keysecondary": ["fox"]},
        {"key": ["otter"], "content": "x", "disable": True},
    ]
    home.write("lorebooks/river.json", {"entries": dict(enumerate(entries))})

    verdicts = lore.try_text(home.library, "river", "An Otter!")

    assert [(verdict.uid, verdict.fires, verdict.reason) for verdict in verdicts] == [
        ("1", True, "Its key 'otter' is in the text."),
        ("2", True, "Its key 'weir' is in another entry."),
        ("3", False, "Its key 'otter' is in the text. But another entry won the group 'g'."),
        ("4", False, "Its key 'otter' is in the text, but none of its second keys is."),
        ("0", False, "None of its keys is in the text."),
        ("5", False, "It is switched off."),
    ]
