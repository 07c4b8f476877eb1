import json
from dataclasses import replace

import pytest

from tapster.native.errors import RequestError
from tapster.presets.importing.editing import CharacterForm, read_form, save_form

PRESET = '# Mine.\nCard = "Maren"\n\n[defaults]\nMax_Length = 80 # short\nrep_pen = 1.1\n'


@pytest.mark.parametrize(
    "card",
    [
        {"char_name": "Maren", "char_persona": "Old.", "char_greeting": "Hi.", "mine": 1},
        {
            "spec": "chara_card_v2",
            "description": "Old.",
            "mine": 1,
            "data": {"name": "Maren", "description": "Old.", "first_mes": "Hi."},
        },
    ],
)
def test_an_edit_changes_only_what_was_edited(home, card):
    preset = home.write("characters/Maren.toml", PRESET)
    stored = home.write("cards/Maren.json", card)
    form = read_form(home.library, "maren")
    edited = replace(
        form,
        card=form.card | {"description": ""},
        greetings=("Ho.",),
        preset=form.preset | {"stop": (" x",)},
        settings=form.settings | {"max_tokens": 9, "min_p": 0.2},
    )

    save_form(home.library, "maren", edited, None)

    assert read_form(home.library, "maren") == edited != form
    assert json.loads(stored.read_text())["mine"] == 1
    assert (
        preset.read_text().startswith("# Mine.")
        and "rep_pen = 1.1\nmax_tokens = 9" in preset.read_text()
    )


def test_editing_a_shipped_character_writes_a_copy(home):
    form = replace(read_form(home.library, "pell-hartwick"), name="Pell")

    save_form(home.library, "pell-hartwick", form, None)

    assert (home.folder / "cards/pell-hartwick.json").exists()
    assert "Pell draws the ale" in home.prompt(("user", "Hi"), model="character/pell-hartwick")


@pytest.mark.parametrize("name", ["Pell Hartwick", "Default", ""])
def test_a_new_character_takes_nobodys_file(home, name):
    with pytest.raises(RequestError, match="name"):
        save_form(home.library, None, CharacterForm(name), None)

    assert not home.folder.exists()
