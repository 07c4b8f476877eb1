"""Works out which character a request is for. A mere mention of a name selects nobody."""

import re
from dataclasses import dataclass

from tapster.native.errors import RequestError
from tapster.presets.files import roster
from tapster.presets.files.library import Library
from tapster.presets.files.names import file_stem
from tapster.presets.files.roster import Profile
from tapster.presets.files.schema import nearest
from tapster.presets.request import Request

MODEL_PREFIX = "character/"
# SillyTavern sends its Reasoning Effort only to a model whose name starts so.
KOBOLD_PREFIX = "koboldcpp/"
# A speaker's label starts a line, or follows a turn marker or a Markdown heading's hashes.
_LAST_SPEAKER = re.compile(r"(?:\A|[\n>\]#])[ \t]*([^\n>\]#]{1,100}):\s*\Z")
# SillyTavern's system prompt for a group names all members; its last line names the speaker.
_ONLY_AS = re.compile(r"\[Write the next reply only as ([^\n]{1,100}?)\.\]")
_CAST_AS = re.compile(
    r"\b(?:you are|you['\u2019]re|you play|act as|role-?play as|the (?:role|part) of) "
    r"(?:now )?[*\"]*",
    re.IGNORECASE,
)
# Further down, "You are Maren" may be something that was said.
_OPENING = 300
_NOBODY = (
    "The request names no character. Choose the model character/NAME, or give the character's "
    "file a `match` text that its prompts hold."
)


@dataclass(frozen=True)
class Recognised:
    stem: str | None
    # In words for the status page.
    reason: str
    # Whether it was asked for as a model, so that a fault in its file is the caller's error.
    is_asked_for: bool = False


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


def recognise_character(request: Request, told_name: str, library: Library) -> Recognised:
    """`told_name` is the character that the system text names."""
    text = instructions(request)
    told_name = [told_name, *_ONLY_AS.findall(text)][-1]
    profiles = sorted(roster.everyone(library).values(), key=lambda profile: profile.stem)
    speaker = _speaker(last_speaker(request), told_name, text, profiles)
    model = re.match(f"(?:{KOBOLD_PREFIX})?{MODEL_PREFIX}", request.model, re.IGNORECASE)
    if not model:
        return speaker
    name = request.model[model.end() :]
    asked = roster.named(library, name)
    # SillyTavern picks a model by itself and keeps it, whoever speaks.
    is_another = speaker.stem or (told_name and not (asked and _is_short_for(told_name, asked)))
    if request.messages and is_another and not (asked and asked.stem == speaker.stem):
        passed = f"The model {request.model[:100]} is not the speaker, so it was passed over."
        return Recognised(speaker.stem, f"{speaker.reason} {passed}")
    # A file that never was good is chosen too, so that the caller learns what is wrong with it.
    stem = asked.stem if asked else file_stem(name)
    if stem not in library.characters.paths():
        known = [profile.stem for profile in profiles]
        raise RequestError(
            f"there is no character {name[:100]!r}.{nearest(name[:100], known)}", "model"
        )
    return Recognised(stem, f"The request asks for the model {request.model[:100]}.", True)


def _is_short_for(name: str, profile: Profile) -> bool:
    """Whether it is part of the character's name or the other way round, as Pell is."""
    told = set(file_stem(name).split("-"))
    own = (profile.name, profile.char, *profile.file.former_names)
    return any(
        told <= words or words <= told for words in (set(file_stem(n).split("-")) for n in own)
    )


def _speaker(label: str, told_name: str, text: str, profiles: list[Profile]) -> Recognised:
    if label and (profile := roster.called(profiles, label)):
        return Recognised(profile.stem, f"The prompt ends with {profile.name}'s name.")
    if told_name and (profile := roster.called(profiles, told_name)):
        return Recognised(profile.stem, f"The system prompt asks for {profile.name}'s reply.")
    for profile in profiles:
        if any(match in text for match in profile.file.match):
            return Recognised(profile.stem, f"The prompt holds a `match` text of {profile.name}.")
    if told_name:
        return Recognised(None, f"Tapster has no character named {told_name}.")
    if profile := _cast(text[:_OPENING], profiles):
        return Recognised(profile.stem, f"The system prompt casts the model as {profile.name}.")
    return Recognised(None, _NOBODY)


def _cast(opening: str, profiles: list[Profile]) -> Profile | None:
    """Whom a prompt such as "You are Maren, a pilot" names."""
    for cue in _CAST_AS.finditer(opening):
        rest = opening[cue.end() :]
        named = [
            profile
            for profile in profiles
            if rest.startswith(profile.name)
            and not re.match(r"[\w'\u2019]", rest[len(profile.name) :])
        ]
        if named:
            return max(named, key=lambda profile: len(profile.name))
    return None
