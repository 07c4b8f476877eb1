"""Identity, renaming, copying, deleting, stale saves, imports that meet a namesake, and exports."""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from tapster.native.errors import RequestError
from tapster.presets.files import roster
from tapster.presets.files.cards import read_card
from tapster.presets.files.library import Library
from tapster.presets.importing.containers import unpack
from tapster.presets.importing.outcome import AlreadyStored
from tapster.presets.managing import characters, exporting, portraits, stored
from tapster.presets.managing.character_form import (
    CharacterForm,
    format_choices,
    read_form,
    save_form,
)
from tapster.presets.managing.versions import Stale
from tests.support.importing import import_bytes

LUNA = {"spec": "chara_card_v3", "data": {"name": "Luna", "nickname": "Lu", "description": "One."}}
OTHER = {"name": "Luna", "first_mes": "Hi.", "description": "Two."}
PYGMALION = {"char_name": "Luna", "char_persona": "Old.", "char_greeting": "Hi.", "mine": 1}
PRESET = '# Mine.\nCard = "Maren"\n\n[defaults]\nMax_Length = 80 # short\nrep_pen = 1.1\n'
HI = ("user", "Hi")


def take(home, document, file="file.json", **options):
    raw = document if isinstance(document, bytes) else json.dumps(document).encode()
    return import_bytes(raw, file, home.library, **options)


def edit(home, identity, form=None, portrait=None, **changes):
    form = form or read_form(home.library, identity)
    merged = {k: getattr(form, k) | v if isinstance(v, dict) else v for k, v in changes.items()}
    return save_form(home.library, identity, replace(form, **merged), portrait)


def descriptions(home):
    return {
        p.name: p.card.description
        for p in roster.everyone(home.library).values()
        if not p.is_shipped
    }


@pytest.mark.parametrize("card", [PYGMALION, {"spec": "chara_card_v2", "mine": 1, "data": OTHER}])
def test_an_edit_changes_only_what_was_edited(home, card):
    preset, stored_card = (
        home.write("characters/Maren.toml", PRESET),
        home.write("cards/Maren.json", card),
    )
    assert read_form(home.library, "maren").yielding == {"max_tokens"}

    edit(
        home,
        "maren",
        card={"description": ""},
        greetings=("Ho.",),
        settings={"max_tokens": "1,000", "min_p": "0,2"},
    )

    form = read_form(home.library, "maren")
    assert (form.card["description"], form.card["first_mes"], form.greetings) == (
        "",
        "Hi.",
        ("Ho.",),
    )
    assert json.loads(stored_card.read_text())["mine"] == 1
    assert preset.read_text().startswith("# Mine.") and "rep_pen = 1.1" in preset.read_text()
    request = home.prepare(HI, model="character/maren", max_tokens=5).request
    assert (request.max_tokens, request.sampling.min_p) == (1000, 0.2)


@pytest.mark.parametrize(
    ("name", "typed", "said"),
    [
        ("max_tokens", "0", "Reply length must be at least 1"),
        ("max_tokens", "1,5", "Reply length must be a whole number"),
        ("min_p", "2", "Min-p must be at most 1."),
        ("temperature", "nan", "Temperature must be a number"),
    ],
)
def test_a_bad_setting_is_refused_in_the_forms_words(home, name, typed, said):
    with pytest.raises(RequestError, match=said):
        edit(home, "pell-hartwick", settings={name: typed})

    assert not home.folder.exists()


@pytest.mark.parametrize("name", ["pell hartwick", "Default", ""])
def test_a_new_character_takes_nobodys_name(home, name):
    with pytest.raises(RequestError, match="name"):
        save_form(home.library, None, CharacterForm(name), None)


def test_long_names_and_names_that_differ_little_each_find_their_character(home):
    names = ["Lady Annabelle Featherstonehaugh of the Northern Reaches III", "a" * 40 + " b" * 10]
    names += ["काली", "कुल", "C", "C++"]

    ids = [save_form(home.library, None, CharacterForm(name), None) for name in names]

    assert [roster.find(home.library, identity).name for identity in ids] == names
    assert [roster.named(home.library, name).id for name in names] == ids


def test_files_of_the_first_release_keep_the_ids_that_its_chats_hold(home):
    shutil.copytree(Path(__file__).parents[1] / "released/0.1.0/data", home.folder)
    home.write("characters/काली.toml", "")
    assert set(roster.everyone(home.library)) == {"maren", "zoë-猫", "pell-hartwick", "क-ल"}

    characters.rename(home.library, "maren", "Ines")

    assert roster.find(Library(home.folder), "maren").name == "Ines"
    assert home.prepare(HI, model="character/क-ल").preset == "default + काली"


@pytest.mark.parametrize("card", [LUNA, PYGMALION])
def test_a_new_name_is_everywhere_and_old_model_ids_still_work(home, card):
    identity = take(home, card).character

    edit(home, identity, name="Selene")
    characters.rename(home.library, identity, "Diana")

    nickname = "Lu" if card is LUNA else ""
    assert roster.find(home.library, identity).char == (nickname or "Diana")
    assert set(home.library.selectable_characters()) == {"diana", "pell-hartwick"}
    for model in ("luna", "selene", "diana"):
        assert f"Write {nickname or 'Diana'}'s next" in home.prompt(HI, model=f"character/{model}")
    data = json.loads(exporting.export_named(home.library, "Diana", "json").data)["data"]
    assert (data["name"], data.get("nickname", "")) == ("Diana", nickname)
    assert data["description"] in ("One.", "Old.") and "char_persona" not in data


def test_a_namesake_never_gets_the_id_of_one_who_is_gone(home):
    by_hand = home.write("characters/luna.toml", "")
    by_hand.unlink()
    first = take(home, LUNA).character
    characters.delete(home.library, first)
    assert not [*home.folder.glob("cards/*"), *home.folder.glob("characters/*")]

    second = take(home, LUNA).character

    assert len({"luna", first, second}) == 3
    assert roster.find(home.library, first) is roster.find(home.library, "luna") is None


def test_a_file_copied_by_hand_is_another_character(home):
    identity = take(home, LUNA).character
    shutil.copy(home.folder / "characters/luna.toml", home.folder / "characters/a.toml")

    copy = next(p.id for p in roster.everyone(home.library).values() if p.stem == "a")
    edit(home, copy, card={"description": "Changed."})

    assert roster.find(home.library, identity).card.description == "One."
    assert roster.find(home.library, copy).card.description == "Changed."


def test_the_shipped_character_can_be_renamed_and_deleted(home):
    characters.rename(home.library, "pell-hartwick", "Pell")
    assert [p.name for p in roster.everyone(home.library).values()] == ["Pell"]
    assert "Pell draws the ale" in home.prompt(HI, model="character/pell-hartwick")

    characters.delete(home.library, "pell-hartwick")

    assert roster.everyone(Library(home.folder)) == {}


def test_a_copy_changes_apart_from_its_original(home):
    original = take(home, LUNA).character
    photo = io.BytesIO()
    Image.effect_noise((3000, 2000), 20).convert("RGB").save(photo, "JPEG")
    edit(home, original, portrait=portraits.as_portrait(photo.getvalue()))

    copy = characters.duplicate(home.library, original)
    edit(home, copy, card={"description": "Copied."})
    assert descriptions(home) == {"Luna": "One.", "Luna 2": "Copied."}
    characters.delete(home.library, original)

    portrait = roster.find(home.library, copy).portrait
    assert (
        portrait.stat().st_size < len(photo.getvalue()) and len(portraits.tile(portrait)) < 50_000
    )


def test_a_stale_form_is_merged_or_refused(home):
    identity = take(home, LUNA).character
    edit(home, identity, card={"scenario": "A\nB"})
    opened = read_form(home.library, identity)
    edit(home, identity, card={"description": "First.", "scenario": "C"})

    edit(home, identity, opened, card={"personality": "Calm.", "scenario": "A\r\nB"})
    with pytest.raises(Stale, match='"Description" changed') as refusal:
        edit(home, identity, opened, card={"description": "Second."})
    assert descriptions(home) == {"Luna": "First."}
    edit(home, identity, opened, card={"description": "Second."}, version=refusal.value.version)

    card = roster.find(home.library, identity).card
    assert (card.description, card.personality, card.scenario) == ("Second.", "Calm.", "C")


def test_an_import_replaces_only_the_card_of_who_bears_the_name_now(home):
    first = take(home, LUNA).character
    assert "already" in take(home, LUNA).report
    with pytest.raises(AlreadyStored, match="Luna"):
        take(home, OTHER)
    characters.rename(home.library, first, "Selene")

    second = take(home, OTHER, replace=True)
    assert "was added" in second.report and descriptions(home) == {"Luna": "Two.", "Selene": "One."}

    third = take(home, PYGMALION, replace=True)
    assert "replaced" in third.report and third.character == second.character
    assert descriptions(home) == {"Luna": "Old.", "Selene": "One."}
    assert take(home, OTHER, keep_both=True).character not in (first, second.character)


def test_a_card_joins_a_preset_that_has_none(home):
    home.write("characters/Luna.toml", "[sampling]\nmax_tokens = 9")

    imported = take(home, OTHER)

    prepared = home.prepare(HI, model="character/luna")
    assert "attached" in imported.report and imported.character == "luna"
    assert prepared.request.max_tokens == 9 and "Two." in prepared.request.prompt[0]


def test_a_template_named_like_a_shipped_one_changes_nobody(home):
    home.write("characters/maren.toml", 'format = "chatml"')
    before = home.prompt(HI, model="character/maren")

    imported = take(home, {"name": "ChatML", "input_sequence": "IN"})

    assert "chatml-imported" in imported.report and "stays as it is" in imported.report
    assert home.prompt(HI, model="character/maren") == before


def test_a_context_template_alone_leaves_the_turns_to_the_model(home):
    take(home, {"name": "Mine", "story_string": "({{description}})", "chat_start": "***"})
    identity = take(home, LUNA).character
    assert format_choices(home.library)["Context template"] == ["mine-context"]

    edit(home, identity, preset={"format": ("", "mine-context")})

    assert home.prompt(HI, model="character/luna").startswith(
        "<|im_start|>system\n(One.)\n\n***<|im_end|>\n<|im_start|>user\nHi"
    )


@pytest.mark.parametrize("form", ["json", "png", "charx"])
def test_an_exported_card_holds_its_lorebooks_and_names_what_it_lacks(home, form):
    entry = {
        "key": ["otter"],
        "content": "Bites.",
        "position": 4,
        "depth": 1,
        "role": 1,
        "sticky": 3,
    }
    take(home, {"entries": {"7": entry}}, "river.json")
    identity = take(home, PYGMALION).character
    edit(home, identity, preset={"lorebooks": ("river",), "sampler": "creative"})

    export = exporting.export_character(home.library, identity, form)

    unpacked = unpack(export.data)
    (carried,), (own,) = read_card(unpacked.document).lore, home.library.preset(["luna"]).lore
    assert unpacked.container == form.upper() and unpacked.document["data"]["mine"] == 1
    assert carried.model_dump(exclude={"uid"}) == own.model_dump(exclude={"uid"})
    assert "river" in export.notes[0] and "(sampler)" in export.notes[1]


@pytest.mark.parametrize(
    ("kind", "key", "document"),
    [
        ("lorebooks", "lorebooks", {"entries": []}),
        ("samplers", "sampler", {"temp": 1, "top_k": 3}),
        ("formats", "format", {"input_sequence": "IN"}),
    ],
)
def test_characters_follow_a_file_that_is_renamed_or_deleted(home, kind, key, document):
    take(home, document, "My File.json")
    preset = home.write("characters/maren.toml", f'# Mine.\n{key.title()} = "My File"\n')
    assert stored.duplicate(home.library, kind, "my-file") == "my-file-2"
    with pytest.raises(RequestError, match="taken"):
        stored.rename(home.library, kind, "my-file", "My File 2")

    assert stored.rename(home.library, kind, "my-file", "Other") == "other"
    own = {s.stem: s.used_by for s in stored.listing(home.library, kind) if not s.is_shipped}
    assert own == {"my-file-2": (), "other": ("Maren",)}
    export = exporting.export_file(home.library, kind, "other")
    (place,) = take(home, export.data, export.file_name, name="back").files
    assert place.startswith(f"{kind}/back.")

    stored.delete(home.library, kind, "other")
    assert preset.read_text() == "# Mine.\n" and roster.broken_files(home.library) == []


def test_a_presets_text_is_checked_and_never_saved_over_a_newer_one(home):
    _, version = stored.read_text(home.library, "samplers", "creative")
    with pytest.raises(RequestError, match="top_p: must be at most 1"):
        stored.save_text(home.library, "samplers", "creative", "top_p = 3", version)
    with pytest.raises(RequestError, match="comes with Tapster"):
        stored.delete(home.library, "samplers", "creative")

    stored.save_text(home.library, "samplers", "creative", "top_p = 0.5", version)

    with pytest.raises(Stale):
        stored.save_text(home.library, "samplers", "creative", "top_p = 0.6", version)
    assert stored.read_text(home.library, "samplers", "creative")[0] == "top_p = 0.5\n"


def test_broken_files_are_listed_with_their_reasons(home):
    home.write("characters/ann.toml", "")
    home.library.preset(["ann"])
    home.write("characters/ann.toml", "keep_examples = 'perhaps'")
    home.write("characters/bo.toml", "nmae = 'Bo'")
    home.write("characters/cy.toml", "format = 'chatlm'")

    assert [(b.stem, b.reason, b.is_serving) for b in roster.broken_files(home.library)] == [
        ("ann", "keep_examples: must be true or false", True),
        ("bo", "nmae is not a key here. The nearest is name.", False),
        ("cy", "format: there is no 'chatlm'. The nearest is chatml.", False),
    ]
