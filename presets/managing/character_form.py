"""The form that creates and edits a character's card and preset."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tapster.native.errors import RequestError
from tapster.native.settings import tidy_key
from tapster.presets.files import roster
from tapster.presets.files.cards import set_field
from tapster.presets.files.draft import Draft
from tapster.presets.files.errors import BadFile
from tapster.presets.files.file_set import stem_among
from tapster.presets.files.library import Library
from tapster.presets.files.roster import Profile
from tapster.presets.files.schema import FORMAT_PARTS
from tapster.presets.files.toml_file import TomlFile
from tapster.presets.files.typed import CHAT_SETTINGS, read_typed
from tapster.presets.files.writing import changing
from tapster.presets.managing.versions import changed_fields, version_of
from tapster.presets.settings.aliases import ALIASES

CARD_TEXTS = (
    "nickname", "description", "personality", "scenario", "first_mes", "mes_example",
    "system_prompt", "post_history_instructions",
)  # fmt: skip
PRESET_TEXTS = ("sampler", "model")
PRESET_LISTS = ("format", "lorebooks", "stop")
SETTINGS = {name: CHAT_SETTINGS[name] for name in ("temperature", "min_p", "max_tokens")}
SCOPE = (
    "The model, samplers, reply length, stop strings and sentence rule apply to this character's "
    "replies in every frontend. Formats and lorebooks apply on this page and in Chat Completion, "
    "but not to a text prompt, which the frontend has already laid out."
)
_FILE_KINDS = {"sampler": "samplers", "format": "formats", "lorebooks": "lorebooks"}
_LABELS = SETTINGS | {
    **{name: name.replace("_", " ").capitalize() for name in ("name", *CARD_TEXTS)},
    **{name: name.capitalize() for name in (*PRESET_TEXTS, *PRESET_LISTS)},
    "first_mes": "Greeting",
    "mes_example": "Example chats",
    "alternate_greetings": "Alternate greetings",
    "whole_sentences": "Drop an unfinished last sentence",
}


@dataclass(frozen=True)
class CharacterForm:
    name: str = ""
    card: dict[str, str] = field(default_factory=lambda: dict.fromkeys(CARD_TEXTS, ""))
    greetings: tuple[str, ...] = ()
    preset: dict[str, Any] = field(
        default_factory=lambda: dict.fromkeys(PRESET_TEXTS, "") | dict.fromkeys(PRESET_LISTS, ())
    )
    # As typed. Empty where the character leaves it open.
    settings: dict[str, str] = field(default_factory=lambda: dict.fromkeys(SETTINGS, ""))
    whole_sentences: bool = False
    version: str = ""
    # The settings that give way to a frontend's, for as long as they are not edited.
    yielding: frozenset[str] = frozenset()

    @property
    def fields(self) -> dict[str, Any]:
        lists = {name: self.preset[name] for name in PRESET_LISTS if name in self.preset}
        # A form lists ticked boxes in an order of its own.
        lists |= {"lorebooks": sorted(lists["lorebooks"])} if "lorebooks" in lists else {}
        return {
            "name": self.name.strip(),
            "alternate_greetings": [text for text in self.greetings if text.strip()],
            "whole_sentences": self.whole_sentences,
            **self.card,
            **self.preset,
            **{name: list(filter(None, items)) for name, items in lists.items()},
            **self.settings,
        }


def read_form(library: Library, identity: str) -> CharacterForm:
    with changing(library, "The form cannot be shown"):
        return _form_of(library, roster.require(library, identity))


def _form_of(library: Library, profile: Profile) -> CharacterForm:
    file = profile.file
    values = file.defaults | file.sampling
    preset = {name: getattr(file, name) for name in (*PRESET_TEXTS, *PRESET_LISTS)}
    # A file may say "My Mix.toml" for what the form offers as "my-mix".
    for name, kind in _FILE_KINDS.items():
        stems, given = library.file_sets[kind].paths(), preset[name]
        found = tuple(stem_among(stems, item) or item for item in _listed(given))
        preset[name] = "".join(found) if isinstance(given, str) else found
    form = CharacterForm(
        name=profile.name,
        card={name: getattr(profile.card, name) for name in CARD_TEXTS},
        greetings=profile.card.alternate_greetings,
        preset=preset,
        settings={
            name: "" if values.get(name) is None else str(values[name]).removesuffix(".0")
            for name in SETTINGS
        },
        whole_sentences=file.rules.drop_unfinished_sentence,
        yielding=frozenset(SETTINGS.keys() & file.defaults.keys() - file.sampling.keys()),
    )
    return replace(form, version=version_of(form.fields))


def _listed(value: Any) -> list[str]:
    return list(filter(None, [value] if isinstance(value, str) else value))


def format_choices(library: Library) -> dict[str, list[str]]:
    """One of each part may be laid over the others."""
    choices: dict[str, list[str]] = {part: [] for part in FORMAT_PARTS}
    for stem, path in sorted(library.formats.paths().items()):
        with suppress(BadFile):
            choices[library.formats.read(path).part].append(stem)
    return choices


def save_form(
    library: Library, identity: str | None, form: CharacterForm, portrait: bytes | None
) -> str:
    """With no `identity` the character is new. Returns its id. Raises `Stale` on a clash."""
    with changing(library, "The character was not saved"):
        profile = None if identity is None else roster.require(library, identity)
        stored, sent = _form_of(library, profile) if profile else CharacterForm(), form.fields
        changed = changed_fields(form.version if profile else "", stored.fields, sent, _LABELS)
        draft = Draft(library, profile)
        if profile is None or "name" in changed:
            draft.require_free(sent["name"])
            draft.rename(sent["name"]) if profile else draft.begin(sent["name"])
        _require_files(library, {name: sent[name] for name in changed})
        for name in changed:
            _write(draft, name, sent[name])
        draft.portrait = portrait
        draft.save()
        return draft.id


def _require_files(library: Library, changes: Mapping[str, Any]) -> None:
    for name in _FILE_KINDS.keys() & changes.keys():
        for stem in _listed(changes[name]):
            if not stem_among(library.file_sets[_FILE_KINDS[name]].paths(), stem):
                raise RequestError(f"{_LABELS[name]}: {stem!r} has been renamed or deleted.")


def _write(draft: Draft, name: str, value: Any) -> None:
    if name in (*CARD_TEXTS, "alternate_greetings"):
        set_field(draft.card, name, value)
    elif name in (*PRESET_TEXTS, *PRESET_LISTS):
        draft.preset.put(name, value or None)
    elif name == "whole_sentences":
        draft.preset.put("drop_unfinished_sentence", value, "rules")
    elif name in SETTINGS:
        _write_setting(draft.preset, name, value)


def _write_setting(file: TomlFile, name: str, typed: str) -> None:
    values = read_typed({name: typed})
    for title in ("defaults", "sampling"):
        table = file.table.get(file.spelling(title), {})
        for key in [key for key in table if tidy_key(key) in ALIASES[name]]:
            del table[key]
    if values:
        # Under [defaults] it would lose to SillyTavern, which sends every setting.
        file.put(name, -1 if values[name] is None else values[name], "sampling")
