"""Works out which character a request is for. A mere mention of a name selects nobody."""

import re

from tapster.native.errors import RequestError
from tapster.presets.files.library import Library
from tapster.presets.files.names import file_stem
from tapster.presets.files.schema import Character, nearest
from tapster.presets.request import Request

MODEL_PREFIX = "character/"
# SillyTavern sends its Reasoning Effort only to a model whose name starts so.
KOBOLD_PREFIX = "koboldcpp/"
# A speaker's label starts a line, or follows a turn marker or a Markdown heading's hashes.
_LAST_SPEAKER = re.compile(r"(?:\A|[\n>\]#])[ \t]*([^\n>\]#]{1,100}):\s*\Z")
# SillyTavern's system prompt for a group names all members; its last line names the speaker.
_ONLY_AS = re.compile(r"\[Write the next reply only as ([^\n]{1,100}?)\.\]")


def instructions(request: Request) -> str:
    """The text in which a frontend, rather than a speaker, may name the character."""
    if request.messages:
        return "\n".join(
            message.content for message in request.messages if message.role == "system"
        )
    return request.settings.memory + "".join(
        piece for piece in request.prompt if isinstance(piece, str)
    )


def last_speaker(request: Request) -> str:
    """The name in a last `NAME:`, if the prompt ends in one."""
    if request.messages:
        last = request.messages[-1]
        ending = last.content if last.role == "assistant" else ""
    else:
        ending = str(request.prompt[-1]) if request.prompt else ""
    found = _LAST_SPEAKER.search(ending[-300:])
    return found[1].strip() if found else ""


def character_asked_for(request: Request) -> str | None:
    found = re.match(f"(?:{KOBOLD_PREFIX})?{MODEL_PREFIX}", request.model, re.IGNORECASE)
    return request.model[found.end() :] if found else None


def recognise_character(request: Request, told_name: str, library: Library) -> str | None:
    """A character file's stem. `told_name` is the character that the system text names."""
    characters = library.selectable_characters()
    if (asked := character_asked_for(request)) is not None:
        return _by_model(asked, characters, library)
    text = instructions(request)
    for name in (last_speaker(request), *_ONLY_AS.findall(text)[-1:], told_name):
        if name and (stem := _by_name(name, characters)):
            return stem
    return next(
        (stem for stem, file in characters.items() if any(m in text for m in file.match)), None
    )


def _by_name(name: str, characters: dict[str, Character]) -> str | None:
    wanted, stem = name.casefold(), file_stem(name)
    named = [key for key, file in characters.items() if file.name.casefold() == wanted]
    if stem in named or (stem in characters and not characters[stem].name):
        return stem
    return next(iter(named), None)


def _by_model(name: str, characters: dict[str, Character], library: Library) -> str:
    # A file that never was good is chosen too, so that the caller learns what is wrong with it.
    if file_stem(name) in library.characters.paths():
        return file_stem(name)
    if stem := _by_name(name, characters):
        return stem
    raise RequestError(
        f"there is no character {name[:100]!r}.{nearest(name[:100], characters)}", "model"
    )
