"""Tells who says each of a prompt's messages, and which of them stand above the chat."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import Literal, NamedTuple

from tapster.native.messages import MessageCutter

# An `opening` stands above the chat in a format that has no system role, and is usually the card.
# `other` is the model, a tool, or anyone in a format that has only names.
Role = Literal["system", "example", "summary", "reasoning", "opening", "user", "other"]

_TAG = (
    r"<[|｜][^<>\n]{1,30}>|<\w{1,30}\|>|<(?:start|end)_of_\w{1,20}>|</?s>|<bos>"
    r"|\[(?:/?INST|/?SYSTEM_PROMPT|gMASK)\]|<sop>"
)
_ROLE_WORD = r"(?<=>)(?:system|developer|user|assistant|model|tool|analysis|final)(?=[\n<])"
_SPEAKER = r"(?<=<\|im_start\|>)[^\n<:]{1,40}(?=\n)|(?<=<\|start_header_id\|>)[^\n<]{1,40}(?=<)"
_ROLE_LABEL = rf"\s*(?:{_TAG})?(?:System|User|Assistant|SYSTEM|USER|ASSISTANT): ?"
_HEADER = re.compile(rf"{_ROLE_LABEL}|(?:\s|{_TAG}|{_ROLE_WORD}|{_SPEAKER}|###[^\n:]{{0,60}}:)*")
_CLOSING = re.compile(rf"(?:{_TAG})\s*\Z")
_ROLES: tuple[tuple[Role, re.Pattern[str]], ...] = (
    ("reasoning", re.compile(r">analysis<")),
    ("system", re.compile(r"(?i)system|developer|### Input")),
    ("user", re.compile(r"(?i)user|\[INST\]|### Instruction|### Human")),
)
_SENTENCE = re.compile(r"\S(?:[^\n.!?。]*[.!?。]+[\"”*]*|[^\n]*)")
_LABEL = re.compile(r"([^\n:.!?\"*]{1,40}):")
# With fewer after it, a first message is a question about a document, and no card.
_FEWEST_AFTER_OPENING = 3


class MessageSpan(NamedTuple):
    role: Role
    # In characters: where its header starts, and where its text starts and stops.
    start: int
    body: int
    stop: int


def label_of(text: str) -> str:
    """The name ahead of a colon, if the text starts with one."""
    found = _LABEL.match(text)
    return found[1].strip() if found else ""


def without_label(text: str) -> str:
    found = _LABEL.match(text)
    return text[found.end() :] if found else text


def read_messages(text: str, cutter: MessageCutter, asked: int) -> list[MessageSpan]:
    """Whatever follows the first `asked` characters is a part of the last message."""
    cut, messages = cutter.cut(text[:asked]), []
    starts, is_story = [0, *accumulate(map(len, cut[:-1]))], len(cut) == 1
    if is_story:
        # A story has no messages, and grows and loses its start by sentences.
        starts += [found.start() for found in _SENTENCE.finditer(text, 0, asked)][1:]
    for start, stop in zip(starts, [*starts[1:], len(text)], strict=True):
        header = _HEADER.match(text, start, stop)
        assert header
        closing = _CLOSING.search(text, max(header.end(), stop - 64), stop)
        role: Role = next((role for role, sign in _ROLES if sign.search(header[0])), "other")
        if not header[0].strip() and text.startswith("[", header.end()) and not is_story:
            role = "system"
        messages.append(
            MessageSpan(role, start, header.end(), closing.start() if closing else stop)
        )
    opening = 0 if is_story else _opening_length(text, messages)
    return [
        message._replace(role="opening") if n < opening and message.role != "system" else message
        for n, message in enumerate(messages)
    ]


def _opening_length(text: str, messages: Sequence[MessageSpan]) -> int:
    """With no markup, a card's "Scenario:" looks like a message, but is no speaker's name."""
    headers = [text[message.start : message.body].strip() for message in messages]
    if headers[0]:
        return 1
    labels = [label_of(text[message.body : message.stop]) for message in messages]
    uses = Counter(filter(None, labels))
    said = (n for n, label in enumerate(labels) if headers[n] or uses[label] > 1)
    return max(1, next(said, 1))


class Head(NamedTuple):
    """The system prompt and the card, which a cut must keep."""

    length: int
    # If not, the format has no system role, and it may be only a long first message.
    is_system: bool


def head_of(text: str, cutter: MessageCutter) -> Head:
    messages = read_messages(text, cutter, len(text))
    count = len(list(takewhile(lambda each: each.role in ("system", "opening"), messages[:-1])))
    is_system = messages[0].role == "system"
    if not (is_system or len(messages) - count >= _FEWEST_AFTER_OPENING):
        count = 0
    return Head(messages[count].start, is_system)


def from_next_message(text: str, cutter: MessageCutter) -> str:
    """Without the rest of the message that was cut through, unless little else would be left."""
    first, *others = cutter.cut(text)
    return text[len(first) :] if len(others) > 1 and 2 * len(first) < len(text) else text
