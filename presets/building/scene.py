"""A chat request taken apart: who speaks, the context, example chats and the chat itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tapster.native.chat import Message, Role
from tapster.presets.building.macros import expand

# A task is anything that is not said in the chat, such as a summary.
Purpose = Literal["reply", "continuation", "impersonation", "task"]

NEXT_REPLY = re.compile(r"Write ([^\n]{1,100}?)['\u2019]s next reply")
_BETWEEN = re.compile(
    r"next reply in a fictional chat between [^\n]{1,300} and ([^\n]{1,100}?)\.(?:\s|<|$)"
)
# simple-proxy-for-tavern's users put this line, CHAR|USER, at the top of a system prompt.
_NAMES_LINE = re.compile(r"([^|\s][^|\n]{0,63})(?<! )\|([^|\s][^|\r\n]{0,63})(?:\r?\n|\Z)")
_NEW_CHAT = re.compile(r"\[(start a new (group )?chat|example chat)\b[^\n]*\]", re.IGNORECASE)
_IMPERSONATION = "IMPERSONATION_PROMPT"
_TAVERN_IMPERSONATION = "[Write your next reply from the point of view of"
_EXAMPLE_ROLES: dict[str, Role] = {"example_user": "user", "example_assistant": "assistant"}


@dataclass
class Scene:
    char: str = ""
    user: str = ""
    is_simple_proxy: bool = False
    # By the names that a format's story uses, in lower case.
    story: dict[str, str] = field(default_factory=dict)
    examples: list[list[Message]] = field(default_factory=list)
    history: list[Message] = field(default_factory=list)
    # Messages that stand this many from the end of the history, whatever is cut from its start.
    inserts: list[tuple[int, Message]] = field(default_factory=list)
    # The one of those that is an instruction after the chat, and so has no speaker.
    post_history: Message | None = None
    # Whether a card's greeting is put ahead of a chat that lacks one.
    wants_greeting: bool = True
    # Set when the model is to write as the user; empty leaves the wording to the preset.
    impersonation: str | None = None
    # The start of what the user is to say.
    draft: str = ""
    purpose: Purpose = "reply"
    # Every member's name, if the chat is a group's.
    group: tuple[str, ...] = ()
    # What macros stand for, beyond the names.
    values: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> dict[str, str]:
        members, others = ", ".join(self.group) or self.char, ", ".join([*self.others, self.user])
        names = {"char": self.char, "user": self.user, "notchar": others}
        return names | {
            "group": members,
            "groupnotmuted": self.values.get("groupnotmuted", members),
        }

    @property
    def others(self) -> list[str]:
        return [name for name in self.group if name != self.char]

    def expand(self, text: str, **more: str) -> str:
        return text and expand(text, self.names | self.values | more, self.variables)

    def labelled(self, message: Message) -> str:
        name = message.name or {"user": self.user, "assistant": self.char}.get(message.role)
        return f"{name}: {message.content.removeprefix(f'{name}: ')}" if name else message.content


def names_in(text: str) -> tuple[str, str]:
    """The character and the user, as SillyTavern's default system prompt gives them."""
    char, user = NEXT_REPLY.search(text), _BETWEEN.search(text)
    return char[1] if char else "", user[1] if user else ""


def read_scene(messages: Sequence[Message]) -> Scene:
    scene = Scene()
    rest = _take_names(scene, _take_impersonation(scene, list(messages)))
    starts = [index for index, message in enumerate(rest) if _starts_a_chat(message)]
    first_turn = next(
        (i for i, m in enumerate(rest) if m.role != "system" or m.name in _EXAMPLE_ROLES), len(rest)
    )
    context_end = min([first_turn, *starts])
    scene.story["description"] = "\n".join(filter(None, (m.content for m in rest[:context_end])))
    chats: list[list[Message]] = [[]]
    for message in rest[context_end:]:
        if _starts_a_chat(message):
            chats.append([])
        elif message.name in _EXAMPLE_ROLES:
            chats[-1].append(Message(role=_EXAMPLE_ROLES[message.name], content=message.content))
        else:
            chats[-1].append(message)
    *examples, scene.history = chats
    scene.examples = [example for example in examples if example]
    return scene


def _starts_a_chat(message: Message) -> bool:
    return message.role == "system" and bool(_NEW_CHAT.fullmatch(message.content.strip()))


def _take_impersonation(scene: Scene, messages: list[Message]) -> list[Message]:
    last = messages[-1]
    if last.role != "system" or not last.content.startswith(
        (_IMPERSONATION, _TAVERN_IMPERSONATION)
    ):
        return messages
    scene.impersonation = last.content.removeprefix(_IMPERSONATION).strip()
    return messages[:-1]


def _take_names(scene: Scene, messages: list[Message]) -> list[Message]:
    system = [index for index, message in enumerate(messages) if message.role == "system"]
    scene.char, scene.user = names_in("\n".join(messages[index].content for index in system))
    for index in sorted({*system[:1], *system[-1:]}):
        if line := _NAMES_LINE.match(messages[index].content):
            scene.char, scene.user, scene.is_simple_proxy = line[1], line[2].strip(), True
            messages[index] = Message(role="system", content=messages[index].content[line.end() :])
    return [message for message in messages if message.content.strip() or message.role != "system"]
