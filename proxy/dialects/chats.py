"""Reads a chat's messages and tools. Each form raises ValueError on a bad one."""

import json
from typing import Any

from pydantic import ValidationError

from tapster.native.chat import Ending, Message, Tool, ToolCall, ToolUse
from tapster.native.errors import RequestError
from tapster.presets.families.chat_template import continues
from tapster.presets.families.family import THINK_CLOSE, THINK_OPEN
from tapster.presets.settings.aliases import optional
from tapster.presets.settings.forms import Json, listed, switch, table, text
from tapster.proxy.dialects.pictures import Pictures

_ROLES = {"developer": "system", "function": "tool"}


def messages(value: Any, pictures: Pictures | None = None) -> list[Message]:
    """`pictures` takes in those that the messages hold."""
    pictures = pictures or Pictures()
    if not listed(value):
        raise ValueError("must hold at least one message")
    parsed = []
    called: dict[str, str] = {}
    for index, item in enumerate(value):
        try:
            parsed.append(_message(table(item), called, pictures))
        except ValueError as error:
            raise ValueError(f"message {index}: {error}") from error
    return parsed


def _message(item: Json, called: dict[str, str], pictures: Pictures) -> Message:
    """`called` gives the names of earlier calls by their ids, the latest last."""
    role: Any = _ROLES.get(str(item.get("role")), item.get("role"))
    if role not in ("system", "user", "assistant", "tool"):
        raise ValueError("role must be system, user, assistant or tool")
    content = "" if item.get("content") is None else item["content"]
    if isinstance(content, list):
        content = _joined(content, pictures)
    if not isinstance(content, str):
        raise ValueError("content must be text")
    content = pictures.listed(item.get("images") or []) + content
    name, call_id = text(item.get("name") or ""), ""
    if role == "tool":
        # The older form has no ids: a result answers the latest call.
        call_id = text(item.get("tool_call_id") or next(reversed(called), ""))
        if not (name := called.get(call_id, name)):
            raise ValueError("tool_call_id names no earlier call")
    calls = tuple(_call(table(call), called) for call in _raw_calls(item))
    if calls and role != "assistant":
        raise ValueError("only the assistant can call tools")
    # SillyTavern and OpenRouter use the shorter name.
    reasoning = text(item.get("reasoning_content") or item.get("reasoning") or "")
    return Message(
        role=role,
        content=content,
        name=name,
        calls=calls,
        call_id=call_id,
        reasoning=reasoning if role == "assistant" else "",
    )


def _raw_calls(item: Json) -> list[Any]:
    if item.get("tool_calls"):
        return listed(item["tool_calls"])
    return [{"function": item["function_call"]}] if item.get("function_call") else []


def _call(item: Json, called: dict[str, str]) -> ToolCall:
    function = table(item.get("function"))
    arguments = function.get("arguments") or "{}"
    call = ToolCall(
        id=text(item.get("id") or f"call_{len(called)}"),
        name=text(function.get("name")),
        arguments=arguments if isinstance(arguments, str) else json.dumps(arguments),
    )
    called[call.id] = call.name
    return call


def _joined(parts: list[Any], pictures: Pictures) -> str:
    """A new line parts two texts. A picture has the model's own markup around it."""
    pieces, follows_text = [], False
    for part in map(table, parts):
        if mark := pictures.part(part):
            pieces.append(mark)
        elif part.get("type") == "text":
            pieces += ["\n" * follows_text, text(part.get("text"))]
        else:
            raise ValueError("only text and pictures are supported, not audio, video or files")
        follows_text = not mark
    return "".join(pieces)


def _tool(function: Any) -> Tool:
    schema = table(table(function).get("parameters") or {"properties": {}})
    if schema.get("type", "object") != "object":
        raise ValueError("a function's parameters must be a schema of type object")
    if not all(isinstance(name, str) for name in listed(schema.get("required", []))):
        raise ValueError("required must be a list of names")
    description = text(function.get("description") or "")
    return Tool(
        name=function.get("name"), description=description, parameters={"type": "object", **schema}
    )


def _functions(value: Any) -> list[Tool]:
    tools = list(map(_tool, listed(value)))
    if len({tool.name for tool in tools}) < len(tools):
        raise ValueError("two have the same name")
    return tools


def _tools(value: Any) -> list[Tool]:
    if any(table(tool).get("type", "function") != "function" for tool in listed(value)):
        raise ValueError("only tools of type function are supported")
    return _functions([tool.get("function") for tool in value])


def _choice(value: Any) -> Json:
    if value in ("none", "auto", "required"):
        return {"tool_choice": value}
    name = table(value.get("function", value)).get("name") if isinstance(value, dict) else None
    if not (name and isinstance(name, str)):
        raise ValueError("must be none, auto, required, or an object that names a function")
    return {"tool_choice": "required", "named_tool": name}


def with_ending(body: Json, chat: list[Message]) -> tuple[tuple[Message, ...], Ending]:
    """Unless it is told otherwise, a chat continues a last message that is the assistant's."""
    part = body.get("continue_final_message")
    is_part = part in ("content", "reasoning_content")
    goes_on = is_part or optional(body, "continue_final_message", switch, None)
    starts_reply = optional(body, "add_generation_prompt", switch, None)
    *earlier, last = chat
    if goes_on and starts_reply:
        raise RequestError(
            "cannot be combined with add_generation_prompt", "continue_final_message"
        )
    if part == "content" and last.reasoning and not last.content:
        closed = THINK_OPEN + last.reasoning + THINK_CLOSE
        return (*earlier, last.model_copy(update={"content": closed})), "reply"
    if not continues(last):
        return tuple(chat), "open" if goes_on else "closed" if starts_reply is False else "reply"
    if starts_reply or goes_on is False:
        if starts_reply is False:
            return tuple(chat), "closed"
        return (*chat, Message(role="assistant", content="")), "reply"
    return tuple(chat), "reply"


def uses_older_form(body: Json) -> bool:
    return bool(body.get("functions")) and not body.get("tools")


def read_tools(body: Json) -> ToolUse:
    is_older = uses_older_form(body)
    tools: list[Tool] = (
        optional(body, "functions", _functions, [])
        if is_older
        else optional(body, "tools", _tools, [])
    )
    field = "tool_choice" if body.get("tool_choice") else "function_call"
    choice: Json = optional(body, field, _choice, {}) if body.get(field) else {}
    if choice.get("tool_choice") == "required" and not tools:
        raise RequestError("asks for a call, but the request has no tools", field)
    if "named_tool" in choice and all(tool.name != choice["named_tool"] for tool in tools):
        raise RequestError("names a function that is not among the tools", field)
    several = optional(body, "parallel_tool_calls", switch, True) and not is_older
    try:
        return ToolUse(tools=tuple(tools), parallel_calls=several, **choice)
    except ValidationError as error:
        raise RequestError(error.errors()[0]["msg"], "tools") from error
