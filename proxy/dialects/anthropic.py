"""Anthropic's Messages API."""

import json
from contextlib import suppress
from typing import Any

from tapster.native.events import Done, Progress
from tapster.presets.settings.aliases import optional, required
from tapster.presets.settings.forms import Json, listed, table, text
from tapster.proxy.dialects import figures
from tapster.proxy.dialects.blocks import Block, BlockDialect, BlockEncoder
from tapster.proxy.dialects.dialect import LLAMA_DEFAULTS, Dialect
from tapster.proxy.http.errors import Problem

_STOP_REASONS = {"length": "max_tokens", "calls": "tool_use"}
_ERROR_TYPES = {
    413: "request_too_large",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
}
# Each kind of block's type of delta, and the field that holds its text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def _error_body(problem: Problem) -> Json:
    kind = _ERROR_TYPES.get(problem.status, problem.type)
    return {"type": "error", "error": {"type": kind, "message": problem.message}}


def _turns(message: Json) -> list[Json]:
    """Tools' results become messages of their own, ahead of the rest."""
    if not isinstance(message.get("content"), list):
        return [message]
    results, calls, thoughts, parts = [], [], [], []
    for block in map(table, message["content"]):
        match block.get("type"):
            case "tool_result":
                result = {"tool_call_id": block.get("tool_use_id"), "content": block.get("content")}
                results.append({"role": "tool", **result})
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "function": function})
            case "thinking":
                thoughts.append(text(block.get("thinking")))
            # Only Anthropic can read it.
            case "redacted_thinking":
                pass
            case _:
                parts.append(block)
    own = {"content": parts, "tool_calls": calls, "reasoning_content": "\n".join(thoughts)}
    return [*results, message | own] if any(own.values()) or not results else results


def _messages(value: Any) -> list[Json]:
    return [turn for message in listed(value) for turn in _turns(table(message))]


def _tools(value: Any) -> list[Json]:
    if any(table(tool).get("type", "custom") != "custom" for tool in listed(value)):
        raise ValueError("only tools with an input_schema are supported")
    return [{"function": tool | {"parameters": tool.get("input_schema")}} for tool in value]


def _tool_choice(value: Any) -> Json:
    kind = table(value).get("type")
    choice = (
        {"name": value.get("name")} if kind == "tool" else "required" if kind == "any" else kind
    )
    return {
        "tool_choice": choice,
        "parallel_tool_calls": not value.get("disable_parallel_tool_use"),
    }


def as_chat(body: Json) -> Json:
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    output: Json = optional(body, "output_config", table, {})
    renamed = {
        "messages": system + required(body, "messages", _messages),
        "stop": body.get("stop_sequences"),
        "tools": optional(body, "tools", _tools, None),
        "reasoning_effort": output.get("effort"),
        "response_format": output.get("format") or body.get("output_format"),
        **optional(body, "tool_choice", _tool_choice, dict[str, Any]()),
    }
    return body | {name: value for name, value in renamed.items() if value is not None}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = {}
    # A call that was cut off has none.
    with suppress(ValueError, RecursionError):
        arguments = json.loads(block.text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _usage(prompt: int, cached: int, reply: int) -> Json:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "output_tokens": reply,
    }


class _Encoder(BlockEncoder):
    def _message(self, ending: Json, usage: Json) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": list(map(_content, self.blocks)), **ending, "usage": usage}

    def started(self, progress: Progress | None) -> list[Json]:
        usage = _usage(progress.total, progress.cached, 0) if progress else _usage(0, 0, 0)
        message = self._message({"stop_reason": None, "stop_sequence": None}, usage)
        return [{"type": "message_start", "message": message}]

    def opened(self, block: Block) -> list[Json]:
        return [
            {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
        ]

    def added(self, block: Block, text: str) -> list[Json]:
        kind, field = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, field: text})]

    def closed(self, block: Block) -> list[Json]:
        signed = [_delta(block, {"type": "signature_delta", "signature": ""})]
        stop = {"type": "content_block_stop", "index": block.index}
        return [*signed, stop] if block.kind == "reasoning" else [stop]

    def ended(self, done: Done) -> list[Json]:
        delta = {"type": "message_delta", "delta": _ending(done), "usage": _usage_of(done)}
        return [delta | figures.report(done), {"type": "message_stop"}]

    def answer(self, done: Done) -> Json:
        return self._message(_ending(done), _usage_of(done))


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage_of(done: Done) -> Json:
    return _usage(done.usage.prompt_tokens, done.usage.cached_tokens, done.usage.reply_tokens)


def _ending(done: Done) -> Json:
    reason = _STOP_REASONS.get(done.finish, "stop_sequence" if done.stop_string else "end_turn")
    return {"stop_reason": reason, "stop_sequence": done.stop_string or None}


MESSAGES = BlockDialect(
    Dialect((), LLAMA_DEFAULTS, _error_body, names_events_by_type=True),
    "/v1/messages",
    "/v1/messages/count_tokens",
    as_chat,
    _Encoder,
)
