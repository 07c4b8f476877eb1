"""Creates and edits a character's card and preset. What is not edited stays as it is.

Kept for programs written against 0.1.0. The page uses `managing.character_form`.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from tapster.native.errors import RequestError
from tapster.native.settings import tidy_key
from tapster.presets.files.cards import Card, read_card, set_field
from tapster.presets.files.file_set import explain
from tapster.presets.files.library import DEFAULT, SIMPLE_PROXY, Library
from tapster.presets.files.names import file_stem
from tapster.presets.files.schema import Character
from tapster.presets.files.writing import as_json, write_files
from tapster.presets.settings.aliases import ALIASES
from tapster.presets.settings.forms import Json

CARD_TEXTS = (
    "description", "personality", "scenario", "first_mes", "mes_example", "system_prompt",
    "post_history_instructions",
)  # fmt: skip
PRESET_TEXTS = ("sampler", "model")
PRESET_LISTS = ("format", "lorebooks", "stop")
SETTINGS = ("temperature", "min_p", "max_tokens")


@dataclass(frozen=True)
class CharacterForm:
    """The parts of a character that the chat page's form shows."""

    name: str = ""
    card: dict[str, str] = field(default_factory=lambda: dict.fromkeys(CARD_TEXTS, ""))
    greetings: tuple[str, ...] = ()
    preset: dict[str, Any] = field(
        default_factory=lambda: dict.fromkeys(PRESET_TEXTS, "") | dict.fromkeys(PRESET_LISTS, ())
    )
    # None where the character leaves it open.
    settings: dict[str, float | None] = field(default_factory=lambda: dict.fromkeys(SETTINGS))
    whole_sentences: bool = False


def read_form(library: Library, stem: str) -> CharacterForm:
    character = library.characters.read(library.characters.paths()[stem])
    path = library.card_path(character)
    card = library.cards.read(path) if path else Card()
    return CharacterForm(
        name=character.name or card.name or stem.title(),
        card={name: getattr(card, name) for name in CARD_TEXTS},
        greetings=card.alternate_greetings,
        preset={name: getattr(character, name) for name in (*PRESET_TEXTS, *PRESET_LISTS)},
        settings={name: (character.defaults | character.sampling).get(name) for name in SETTINGS},
        whole_sentences=character.rules.drop_unfinished_sentence,
    )


def save_form(
    library: Library, stem: str | None, form: CharacterForm, portrait: bytes | None
) -> str:
    """With no `stem` the character is new. Returns its stem."""
    # Imported late, to keep it out of the server's memory.
    import tomlkit

    if not form.name:
        raise RequestError("The character needs a name.")
    try:
        if stem is None:
            stem = _free_stem(library, form.name)
            before = CharacterForm()
            table = tomlkit.document()
            card_path = None
        else:
            path = library.characters.paths()[stem]
            if problem := library.characters.problem(path):
                raise ValueError(f"{path} has a mistake that must be mended first: {problem}")
            before, table = read_form(library, stem), tomlkit.parse(path.read_text("utf-8-sig"))
            card_path = library.card_path(library.characters.read(path))
        files = {}
        card_stem = file_stem(card_path.stem) if card_path else _free_card_stem(library, stem)
        # A preset that only sets samplers must not gain an empty card.
        if card_path or portrait or form.greetings or any(form.card.values()):
            document = json.loads(card_path.read_bytes()) if card_path else _new_card(form.name)
            files[f"cards/{card_stem}.json"] = as_json(_edited_card(document, before, form))
            files |= {f"cards/{card_stem}.png": portrait} if portrait else {}
            if not card_path:
                _put(table, "card", card_stem)
        _edit_preset(table, before, form)
        Character.model_validate(table.unwrap())
        write_files(
            library.folder, files | {f"characters/{stem}.toml": tomlkit.dumps(table).encode()}
        )
    except (OSError, ValueError) as error:
        raise RequestError(f"The character was not saved: {explain(error)}") from error
    return stem


def _free_stem(library: Library, name: str) -> str:
    stem = file_stem(name)
    if stem in (DEFAULT, SIMPLE_PROXY, *library.characters.paths()):
        raise ValueError(f"the name {name!r} is taken. Choose another, or edit that character.")
    return stem


def _free_card_stem(library: Library, stem: str) -> str:
    taken = library.cards.paths()
    stems = (stem, *(file_stem(f"{stem}-{number}") for number in range(2, len(taken) + 3)))
    return next(free for free in stems if free not in taken)


def _new_card(name: str) -> Json:
    texts = dict.fromkeys((*CARD_TEXTS, "creator_notes", "creator", "character_version"), "")
    data = {"name": name, **texts, "alternate_greetings": [], "tags": [], "extensions": {}}
    return {"spec": "chara_card_v2", "spec_version": "2.0", "data": data}


def _edited_card(document: Json, before: CharacterForm, form: CharacterForm) -> Json:
    old, new = (
        {"name": s.name, "alternate_greetings": list(s.greetings), **s.card} for s in (before, form)
    )
    for name, value in new.items():
        if value != old[name]:
            set_field(document, name, value)
    read_card(document)
    return document


def _edit_preset(table: Any, before: CharacterForm, form: CharacterForm) -> None:
    old, new = ({"name": s.name, **s.preset} for s in (before, form))
    for name, value in new.items():
        if value != old[name]:
            _put(table, name, (list(value) if isinstance(value, tuple) else value) or None)
    if form.whole_sentences != before.whole_sentences:
        _put(_section(table, "rules"), "drop_unfinished_sentence", form.whole_sentences)
    for name, value in form.settings.items():
        if value != before.settings[name]:
            # It stays in the table that held it, under whichever of its names.
            held = {
                title: key
                for title in ("defaults", "sampling")
                for key in table.get(_spelling(table, title), {})
                if tidy_key(key) in ALIASES[name]
            }
            for title, key in held.items():
                del _section(table, title)[key]
            if value is not None:
                _section(table, [*held][-1] if held else "sampling")[name] = value


def _spelling(table: Any, name: str) -> str:
    return next((key for key in table if tidy_key(key) == name), name)


def _section(table: Any, name: str) -> Any:
    key = _spelling(table, name)
    if key not in table:
        table[key] = {}
    return table[key]


def _put(table: Any, name: str, value: object) -> None:
    if value is None:
        table.pop(_spelling(table, name), None)
    else:
        table[_spelling(table, name)] = value
