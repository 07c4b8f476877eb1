"""What the chat page knows, and another frontend would leave to be read from its messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tapster.presets.files.schema import AuthorsNote


@dataclass(frozen=True)
class ChatSetup:
    # The stem of the speaker's file. Empty in a chat with no character.
    character: str
    user: str = ""
    persona: str = ""
    note: AuthorsNote | None = None
    impersonates: bool = False
    # What the user has typed, which an impersonation goes on from.
    draft: str = ""
    # The names of a group's members, the speaker's among them.
    group: tuple[str, ...] = ()
    muted: tuple[str, ...] = ()
    # The system prompt of a chat with no character.
    system: str = ""
    # The chat's own settings as they were typed. They win over the preset's.
    settings: Mapping[str, str] = field(default_factory=dict)
    # Files in samplers/ and lorebooks/. The sampler lies between the preset and `settings`.
    sampler: str = ""
    lorebooks: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
