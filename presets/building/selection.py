"""Decides who speaks in a request and which preset applies. It needs no model."""

from dataclasses import dataclass, replace

from tapster.native.errors import RequestError
from tapster.native.warn_once import warn_once
from tapster.presets.building import recognition
from tapster.presets.building.scene import Scene, names_in, read_scene
from tapster.presets.files.errors import BadFile
from tapster.presets.files.library import DEFAULT, SIMPLE_PROXY, Library, Preset
from tapster.presets.files.names import file_stem
from tapster.presets.request import ChatSetup, Request


@dataclass(frozen=True)
class Selection:
    scene: Scene
    preset: Preset | None
    # A frontend that sends system text has put its own card in it.
    uses_card: bool

    @property
    def model(self) -> str:
        return self.preset.character.model if self.preset else ""


def select_preset(request: Request, library: Library) -> Selection:
    if request.setup:
        return _from_setup(request, library, request.setup)
    if request.messages:
        scene = read_scene(request.messages)
    else:
        scene = Scene(*names_in(recognition.instructions(request)))
    stem = recognition.recognise_character(request, scene.char, library)
    layers = [DEFAULT, SIMPLE_PROXY] if scene.is_simple_proxy else [DEFAULT]
    if stem:
        layers.append(stem)
    try:
        preset = library.preset(layers)
    except BadFile as error:
        if recognition.character_asked_for(request) is not None:
            raise
        warn_once(f"{error} Requests are answered without it.")
        preset = None
    if preset:
        _name_speakers(scene, preset, stem, recognition.last_speaker(request))
    return Selection(scene, preset, all(message.role != "system" for message in request.messages))


def _from_setup(request: Request, library: Library, setup: ChatSetup) -> Selection:
    stem = setup.character
    preset = library.preset([DEFAULT, stem]) if stem in library.characters.paths() else None
    if preset is None:
        raise RequestError(
            f"The character {stem!r} has no file any more. Import or create it again to go on."
        )
    own = preset.character
    changes = {
        "user": own.user or setup.user,
        "persona": own.persona or setup.persona,
        "note": setup.note or own.note,
        "silent_message": "",
    }
    preset = replace(preset, character=own.model_copy(update=changes))
    history = [
        message for message in request.messages if message.content or message.role != "system"
    ]
    scene = Scene(
        history=history, wants_greeting=False, impersonation="" if setup.impersonates else None
    )
    _name_speakers(scene, preset, stem, "")
    return Selection(scene, preset, uses_card=True)


def _name_speakers(scene: Scene, preset: Preset, stem: str | None, last_speaker: str) -> None:
    card, character = preset.card, preset.character
    own = (card.nickname or character.name or card.name) if card else character.name
    if stem:
        spelled = (name for name in (last_speaker, scene.char) if file_stem(name) == stem)
        scene.char = own or next(spelled, stem.title())
    scene.char = scene.char or own or "Assistant"
    scene.user = scene.user or character.user or "User"
