"""Who is in a chat, and whose turn it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tapster.native.errors import RequestError
from tapster.presets.building import page_text
from tapster.presets.chat_setup import ChatSetup
from tapster.presets.files import roster
from tapster.presets.files.library import Library
from tapster.presets.files.roster import Profile
from tapster.presets.files.schema import AuthorsNote
from tapster.webui.chats.mentions import first_mentions
from tapster.webui.chats.records import Chat, Line, Member, Persona
from tapster.webui.chats.store import ChatStore


@dataclass(frozen=True)
class Cast:
    """It reads the characters' files, so it is not used on the event loop."""

    chat: Chat
    persona: Persona
    library: Library
    everyone: Mapping[str, Profile]

    @classmethod
    def of(cls, chat: Chat, store: ChatStore, library: Library) -> "Cast":
        persona = store.personas.or_usual(chat.persona)
        return cls(chat, persona, library, roster.everyone(library))

    @cached_property
    def profiles(self) -> dict[str, Profile]:
        """Of those who still exist."""
        ids = (self.chat.character, *(member.character for member in self.chat.members))
        return {id: self.everyone[id] for id in ids if id in self.everyone}

    @property
    def host(self) -> Profile | None:
        return self.profiles.get(self.chat.character)

    @property
    def members(self) -> list[tuple[Member, Profile]]:
        present = (member for member in self.chat.members if member.character in self.profiles)
        return [(member, self.profiles[member.character]) for member in present]

    @property
    def heading(self) -> str:
        chat = self.chat
        if chat.members:
            names = [profile.char for _, profile in self.members]
            return ", ".join(names or (member.name for member in chat.members))
        if chat.character:
            return self.host.name if self.host else self.char
        return "Story" if chat.is_story else "No character"

    @cached_property
    def char(self) -> str:
        chat = self.chat
        stand_in = chat.character_name or chat.character.title() or "Assistant"
        return self._name(chat.character, stand_in)

    @cached_property
    def user(self) -> str:
        try:
            return page_text.names(self.library, self.setup(self.host))["user"]
        except RequestError:
            # A chat can still be read when its character's preset has a mistake.
            return self.persona.name or "User"

    def _name(self, character: str, stand_in: str) -> str:
        return self.profiles[character].char if character in self.profiles else stand_in

    def character_of(self, line: Line) -> str:
        """Empty for the user, a narrator, and a speaker who is known only by name."""
        if line.role != "assistant":
            return ""
        is_hosts = line.speaker in ("", self.char)
        return line.character or (self.chat.character if is_hosts else "")

    def name_of(self, line: Line) -> str:
        usual = {"user": self.user, "assistant": self.char, "system": "Narrator"}[line.role]
        return line.speaker or self._name(line.character, usual)

    def signed(self, line: Line) -> Line:
        """With the name and the speaker that it keeps from now on."""
        if self.chat.is_story:
            return line
        return replace(line, speaker=self.name_of(line), character=self.character_of(line))

    def label_of(self, line: Line, speaker: Profile | None) -> str:
        """Its name, if a prompt must tell it from those who speak now."""
        if line.role == "user":
            return "" if line.speaker in (self.user, "User") else line.speaker
        if line.role == "system":
            return "" if line.speaker == "Narrator" else line.speaker
        if self.chat.members:
            # The model is to know a renamed member for the same one.
            return self._name(line.character, self.name_of(line))
        is_own = speaker and (line.character == speaker.id or line.speaker == speaker.char)
        is_nobodys = line.speaker == "Assistant" or (not speaker and line.speaker == self.char)
        return "" if is_own or is_nobodys else line.speaker

    def speaker(self, character: str) -> Profile | None:
        """Outside a group, an earlier speaker writes the new versions of their own message."""
        if not self.chat.members and character in self.everyone:
            return self.everyone[character]
        character = character if self.chat.members else self.chat.character
        if (character or self.chat.members) and character not in self.profiles:
            raise RequestError(
                "This character is no longer here. Choose who speaks under Settings to go on."
            )
        return self.profiles.get(character)

    def setup(self, speaker: Profile | None) -> ChatSetup:
        chat, books = self.chat, self.library.lorebooks.paths()
        # A name in a character's own file holds until the chat chooses a persona.
        fixed = self.host.user if self.host and not chat.persona else ""
        return ChatSetup(
            character=speaker.stem if speaker else "",
            user=fixed or self.persona.name,
            persona="" if chat.is_story and not chat.persona else self.persona.description,
            note=AuthorsNote(text=chat.note, depth=chat.note_depth) if chat.note else None,
            group=tuple(profile.char for _, profile in self.members),
            muted=tuple(profile.char for member, profile in self.members if member.is_muted),
            system="" if speaker or chat.is_story else chat.system,
            settings=chat.settings,
            # One that has been deleted since is left out.
            sampler=chat.sampler if chat.sampler in self.library.samplers.paths() else "",
            lorebooks=tuple(book for book in chat.lorebooks if book in books),
            variables=chat.variables,
        )

    def next_speakers(self, said: str, latest: Sequence[Line]) -> list[str]:
        """The ids of those who answer. Whoever is named in `said` goes first."""
        if not self.chat.members:
            return [self.chat.character]
        ids = [profile.id for _, profile in self.members]
        spoken = [id for id in map(self.character_of, latest) if id in ids]
        is_round = self.chat.turn_order == "all"
        start = ids.index(spoken[-1]) + 1 if spoken and not is_round else 0
        rotated = self.members[start:] + self.members[:start]
        speakers = [profile for member, profile in rotated if not member.is_muted]
        mentions = first_mentions([profile.char for _, profile in self.members], said)
        speakers.sort(key=lambda profile: mentions[profile.char])
        return [profile.id for profile in speakers[: None if is_round else 1]]
