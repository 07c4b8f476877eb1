"""Gives a template the tools, and a chat's earlier calls and results, in the shape it takes."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tapster.native.chat import Message, Tool
from tapster.presets.families.tools.formats import GENERIC, CallFormat

_GENERIC_RULES = """

To answer in words, write:

message:
your words

To call a function, write its name and then its arguments as one JSON object, and repeat both \
for each further call:

functions.its_name:
{"argument": "value"}"""


def described(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "function": tool.model_dump()}


def for_template(message: Message, form: CallFormat) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        turn |= {"name": message.name, "tool_call_id": _short_id(message.call_id)}
    if message.calls:
        turn["tool_calls"] = [
            {
                "id": _short_id(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments(call.arguments, form)},
            }
            for call in message.calls
        ]
    return turn


def _short_id(call_id: str) -> str:
    """Mistral's templates take only ids of nine letters or digits."""
    is_fit = len(call_id) == 9 and call_id.isascii() and call_id.isalnum()
    return call_id if is_fit else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _arguments(text: str, form: CallFormat) -> Any:
    # A call that was cut off comes back as it was.
    with suppress(ValueError, RecursionError):
        return text if form.arguments_as_text else json.loads(text or "{}")
    return text


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call is followed by its own result."""
    turns: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in messages:
        if message.role != "tool":
            turns += waiting.values()
            waiting = {
                call.id: Message(role="assistant", content="", calls=(call,))
                for call in message.calls[1:]
            }
            message = message.model_copy(update={"calls": message.calls[:1]})
        elif message.call_id in waiting:
            turns.append(waiting.pop(message.call_id))
        turns.append(message)
    return [*turns, *waiting.values()]


def as_plain_chat(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The generic format, for a template that knows nothing of tools."""
    turns = [_as_plain(message, labels_text=bool(tools)) for message in messages]
    if not tools:
        return turns
    listed = "".join(
        f"\nfunctions.{tool.name}:\n"
        + (f"{tool.description}\n" if tool.description else "")
        + f"{json.dumps(tool.parameters, ensure_ascii=False)}\n"
        for tool in tools
    )
    guide = f"You have access to the following functions:\n{listed}".rstrip() + _GENERIC_RULES
    if turns[0].role == "system":
        guide = f"{turns.pop(0).content}\n\n{guide}"
    return [Message(role="system", content=guide), *turns]


def _as_plain(message: Message, *, labels_text: bool) -> Message:
    if message.role == "tool":
        return Message(
            role="user", content=f"functions.{message.name} returned:\n{message.content}"
        )
    if message.role != "assistant":
        return message
    label = GENERIC.text_start if labels_text else ""
    text = [label + message.content] if message.content else []
    calls = [f"functions.{call.name}:\n{call.arguments}" for call in message.calls]
    return Message(role="assistant", content="\n".join([*text, *calls]))
