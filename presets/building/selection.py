"""Decides who speaks in a request and which preset applies. It needs no model."""

from contextlib import suppress
from dataclasses import dataclass, replace

from tapster.native.chat import Message
from tapster.native.errors import RequestError
from tapster.native.warn_once import warn_once
from tapster.presets.building import recognition
from tapster.presets.building.purpose import purpose_of
from tapster.presets.building.scene import Scene, names_in, read_scene
from tapster.presets.chat_setup import ChatSetup
from tapster.presets.files.errors import BadFile
from tapster.presets.files.file_set import FileSet, Item, stem_among
from tapster.presets.files.library import DEFAULT, SIMPLE_PROXY, Library, Preset
from tapster.presets.files.names import file_stem, referenced_stem
from tapster.presets.files.schema import Character, ReplyRules
from tapster.presets.files.typed import read_typed
from tapster.presets.request import Request

_NO_PRESET = Preset("", Character(), None, (), None, {}, {})
_LIMITS = {
    "reply": "",
    "continuation": " This is Continue, which gets neither the reply prefix nor the length.",
    "impersonation": " This is Impersonate, which gets the character's layout but no settings.",
    "task": " This is a task such as a summary, which gets only the character's model.",
}


@dataclass(frozen=True)
class Selection:
    scene: Scene
    preset: Preset | None
    # A frontend that sends system text has put its own card in it.
    uses_card: bool
    # Why this preset and no other, in words for the status page.
    reason: str = ""

    @property
    def model(self) -> str:
        return self.preset.character.model if self.preset else ""

    @property
    def label(self) -> str | None:
        return (self.preset and self.preset.label) or None


def select_preset(request: Request, library: Library) -> Selection:
    if request.setup:
        return _from_setup(request, library, request.setup)
    if request.messages:
        scene = read_scene(request.messages)
    else:
        scene = Scene(*names_in(recognition.instructions(request)))
    found = recognition.recognise_character(request, scene.char, library)
    base = [DEFAULT, SIMPLE_PROXY] if scene.is_simple_proxy else [DEFAULT]
    uses_card = all(message.role != "system" for message in request.messages)
    try:
        preset = library.preset([*base, found.stem] if found.stem else base)
    except BadFile as error:
        if found.is_asked_for:
            raise
        warn_once(f"{error} Requests are answered without it.")
        return Selection(scene, None, uses_card, f"{found.reason} It cannot be used: {error}")
    if preset is None:
        return Selection(scene, None, uses_card, found.reason)
    label = recognition.last_speaker(request)
    is_own_label = label and label.casefold() in (found.stem, preset.character.name.casefold())
    is_cast = bool(scene.char or (found.stem and not found.is_asked_for))
    _name_speakers(scene, preset, found.stem, label)
    scene.purpose = "reply" if is_own_label else purpose_of(request, scene, is_cast=is_cast)
    ends_with_reply = request.messages and request.messages[-1].role == "assistant"
    if scene.purpose == "continuation" and ends_with_reply and preset.character.silent_message:
        scene.purpose = "reply"
    preset = _for_purpose(preset, scene, library, base)
    return Selection(scene, preset, uses_card, found.reason + _LIMITS[scene.purpose])


def _for_purpose(preset: Preset, scene: Scene, library: Library, below: list[str]) -> Preset:
    """A character's preset governs that character's own replies. `below` are the files under it."""
    if scene.purpose == "reply":
        return preset
    if scene.purpose == "continuation":
        overrides, defaults = (
            {name: value for name, value in own.items() if name != "max_tokens"}
            for own in (preset.overrides, preset.defaults)
        )
        return replace(preset, overrides=overrides, defaults=defaults)
    base = _NO_PRESET
    with suppress(BadFile):
        base = library.preset(below) or base
    if scene.purpose == "task":
        # With the character's model, or each summary would swap the models.
        changes = {"model": preset.character.model, "rules": ReplyRules()}
        return replace(base, character=base.character.model_copy(update=changes))
    character = preset.character.model_copy(update={"rules": base.character.rules})
    return replace(preset, character=character, overrides=base.overrides, defaults=base.defaults)


def _from_setup(request: Request, library: Library, setup: ChatSetup) -> Selection:
    scene, preset = page_scene(library, setup)
    scene.history = [m for m in request.messages if m.content or m.role != "system"]
    if setup.impersonates:
        scene.impersonation, scene.purpose, scene.draft = "", "impersonation", setup.draft.rstrip()
        preset = _for_purpose(preset, scene, library, [DEFAULT])
    elif request.messages:
        _open_turn(scene)
    if not request.messages:
        # A story is nobody's reply.
        scene.purpose = "continuation"
    reason = "The chat page chose it." if setup.character else "The chat has no character."
    limit = _LIMITS["impersonation"] if setup.impersonates else ""
    return Selection(scene, with_chats_own(preset, setup, library), True, reason + limit)


def _open_turn(scene: Scene) -> None:
    last = scene.history[-1] if scene.history else None
    if last and last.role == "assistant" and (last.content or last.reasoning):
        scene.purpose = "continuation"
    elif scene.group:
        earlier = scene.history[:-1] if last and last.role == "assistant" else scene.history
        scene.history = [*earlier, Message(role="assistant", content="", name=scene.char)]


def page_scene(library: Library, setup: ChatSetup) -> tuple[Scene, Preset]:
    """Who speaks in a chat on the page, and the files' preset with the chat's persona and note."""
    stem = setup.character
    if stem and stem not in library.characters.paths():
        raise RequestError(
            f"The character {stem!r} has no file any more. Import or create it again to go on."
        )
    preset = library.preset([DEFAULT, stem] if stem else [DEFAULT]) or _NO_PRESET
    own = preset.character
    changes = {
        "user": setup.user or own.user,
        "persona": setup.persona or own.persona,
        "note": setup.note or own.note,
        "silent_message": "",
    }
    preset = replace(preset, character=own.model_copy(update=changes))
    scene = Scene(wants_greeting=False, group=setup.group, variables=dict(setup.variables))
    _name_speakers(scene, preset, stem, "")
    if not stem:
        preset = replace(preset, card=None)
        scene.story["system"] = scene.expand(setup.system)
    if setup.group:
        unmuted = [name for name in setup.group if name not in setup.muted]
        scene.values["groupnotmuted"] = ", ".join(unmuted)
    return scene, preset


def with_chats_own(preset: Preset, setup: ChatSetup, library: Library) -> Preset:
    sampler = _chats_file(library.samplers, setup.sampler, "samplers") if setup.sampler else {}
    known = set(map(referenced_stem, preset.character.lorebooks))
    books = (name for name in setup.lorebooks if referenced_stem(name) not in known)
    lore = [entry for name in books for entry in _chats_file(library.lorebooks, name, "lorebooks")]
    overrides = preset.overrides | sampler | read_typed(setup.settings)
    return replace(preset, overrides=overrides, lore=(*lore, *preset.lore))


def _chats_file(files: FileSet[Item], name: str, kind: str) -> Item:
    paths = files.paths()
    if not (stem := stem_among(paths, name)):
        raise RequestError(f"This chat uses {name!r}, which is not among the {kind} any more.")
    return files.read(paths[stem])


def _name_speakers(scene: Scene, preset: Preset, stem: str | None, last_speaker: str) -> None:
    card, character = preset.card, preset.character
    own = (card.nickname or character.name or card.name) if card else character.name
    if stem:
        spelled = (name for name in (last_speaker, scene.char) if file_stem(name) == stem)
        scene.char = own or next(spelled, stem.title())
    scene.char = scene.char or own or "Assistant"
    scene.user = scene.user or character.user or "User"
