"""Gives a template the tools, and a chat's earlier calls and results, in the shape it takes."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from tapster.native.chat import Message, Tool
from tapster.presets.families.tools.formats import GENERIC, CallFormat, heads_pattern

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


def for_template(messages: Sequence[Message], form: CallFormat) -> list[dict[str, Any]]:
    ids: dict[str, str] = {}
    turns, numbers = [], count()
    for message in messages:
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.role == "tool":
            call_id = ids.get(message.call_id) or _short_id(message.call_id)
            turn |= {"name": message.name, "tool_call_id": call_id}
        for call in message.calls:
            laid_out = form.id_layout.replace("INDEX", str(next(numbers))).replace(
                "NAME", call.name
            )
            ids[call.id] = laid_out or _short_id(call.id)
            function = {"name": call.name, "arguments": _arguments(call.arguments, form)}
            turn.setdefault("tool_calls", []).append(
                {"id": ids[call.id], "type": "function", "function": function}
            )
        turns.append(turn)
    return turns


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


def without_text_beside_calls(
    messages: Sequence[Message], new_mark: Callable[[], str]
) -> tuple[list[Message], dict[str, str]]:
    """For a template that would drop that text. A mark in the call's name stands for it."""
    turns, texts = list(messages), {}
    for index, message in enumerate(messages):
        if message.calls and message.content:
            mark, (first, *others) = new_mark(), message.calls
            calls = (first.model_copy(update={"name": mark + first.name}), *others)
            turns[index] = message.model_copy(update={"content": "", "calls": calls})
            texts[mark] = message.content
    return turns, texts


def with_text_before_calls(prompt: str, texts: dict[str, str], form: CallFormat) -> str:
    for mark, text in texts.items():
        if head := re.search(heads_pattern(form.first, mark + r"[\w.-]+"), prompt):
            prompt = prompt[: head.start()] + text + prompt[head.start() :]
        prompt = prompt.replace(mark, "")
    return prompt


def for_format(
    messages: list[Message], tools: Sequence[Tool], form: CallFormat, is_described: bool
) -> list[Message]:
    """Writes out what the template itself knows nothing of: the tools, and perhaps the calls."""
    turns = list(messages)
    if form is GENERIC:
        turns = [_as_plain(message, labels_text=bool(tools)) for message in messages]
    if is_described or not tools:
        return turns
    prefix = "functions." if form is GENERIC else ""
    listed = "".join(
        f"\n{prefix}{tool.name}:\n"
        + (f"{tool.description}\n" if tool.description else "")
        + f"{json.dumps(tool.parameters, ensure_ascii=False)}\n"
        for tool in tools
    )
    example = form.example("its_name", "argument", "value")
    rules = _GENERIC_RULES if form is GENERIC else f"\n\nTo call a function, write:\n\n{example}"
    guide = f"You have access to the following functions:\n{listed}".rstrip() + rules
    if turns and turns[0].role == "system":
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
    return Message(
        role="assistant", content="\n".join([*text, *calls]), reasoning=message.reasoning
    )
