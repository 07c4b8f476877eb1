"""Rearranges roles for templates that are stricter than frontends are. No text moves or is lost."""

from collections.abc import Callable, Sequence
from itertools import groupby, takewhile

from tapster.native.chat import Message

Arrangement = Callable[[Sequence[Message]], list[Message]]


def joined_speakers(messages: Sequence[Message]) -> list[Message]:
    """The assistant never has two messages in a row."""
    groups = groupby(messages, lambda message: message.role == "assistant")
    return [
        turn
        for is_assistant, group in groups
        for turn in (_merged(list(group)) if is_assistant else group)
    ]


def alternating(messages: Sequence[Message]) -> list[Message]:
    """One system message at the top, then the user and the assistant in turn."""
    leading = list(takewhile(lambda message: message.role == "system", messages))
    return _merged(leading) + without_system(messages[len(leading) :])


def without_system(messages: Sequence[Message]) -> list[Message]:
    turns = [
        Message(role="user", content=message.content) if message.role == "system" else message
        for message in messages
    ]
    if not turns or turns[0].role != "user":
        turns.insert(0, Message(role="user", content=""))
    return _merged(turns)


def _merged(messages: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        turns = list(group)
        if role != "tool":
            text = "\n\n".join(turn.content for turn in turns if turn.content or turn.is_plain)
            calls = tuple(call for turn in turns for call in turn.calls)
            reasoning = "\n\n".join(turn.reasoning for turn in turns if turn.reasoning)
            turns = [Message(role=role, content=text, calls=calls, reasoning=reasoning)]
        merged += turns
    return merged


# From the least change to the most.
ARRANGEMENTS: tuple[Arrangement, ...] = (list, joined_speakers, alternating, without_system)
