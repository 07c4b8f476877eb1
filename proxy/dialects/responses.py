"""OpenAI's Responses API. Nothing is stored, so each request brings its whole chat."""

import time
from dataclasses import replace
from itertools import count
from typing import Any

from tapster.native.events import Done, Progress
from tapster.presets.settings.aliases import optional, required
from tapster.presets.settings.forms import Json, listed, table, text
from tapster.presets.settings.unsupported import EMPTY
from tapster.proxy.dialects import figures
from tapster.proxy.dialects.blocks import Block, BlockDialect, BlockEncoder
from tapster.proxy.dialects.openai_shapes import DIALECT
from tapster.proxy.dialects.refusals import refuse

_STORED = dict.fromkeys(("previous_response_id", "conversation", "background", "prompt"), EMPTY)
# Each kind of block's prefix for ids, and the name that its events have.
_KINDS = {
    "text": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "call": ("fc", "function_call_arguments"),
}


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not all("text" in table(part) for part in listed(content)):
        raise ValueError("reasoning must be text")
    return "\n".join(text(part["text"]) for part in content)


def _parts(content: Any) -> Any:
    """Its kinds of text are all a chat's one kind."""
    if isinstance(content, str):
        return content
    return [part | {"type": "text"} if "text" in table(part) else part for part in listed(content)]


def _turn(item: Json) -> Json:
    match item.get("type", "message"):
        case "message":
            return {"role": item.get("role"), "content": _parts(item.get("content") or "")}
        case "reasoning":
            thought = _text_of(item.get("content") or item.get("summary") or "")
            return {"role": "assistant", "reasoning_content": thought}
        case "function_call":
            return {
                "role": "assistant",
                "tool_calls": [{"id": item.get("call_id"), "function": item}],
            }
        case "function_call_output":
            output = _parts(item.get("output") or "")
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
    raise ValueError(f"an item of type {str(item['type'])[:40]!r} is not supported")


def _messages(value: Any) -> list[Json]:
    """An assistant's reasoning, text and calls come as several items, and are one message."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else listed(value)
    turns: list[Json] = []
    for turn in map(_turn, map(table, items)):
        last = turns[-1] if turns else {}
        is_same_speaker = turn["role"] == last.get("role") == "assistant"
        if is_same_speaker and "tool_calls" in turn:
            last.setdefault("tool_calls", []).extend(turn["tool_calls"])
        elif is_same_speaker and "content" in turn and last.keys() == {"role", "reasoning_content"}:
            last |= turn
        else:
            turns.append(turn)
    return turns


def as_chat(body: Json) -> Json:
    refuse(body, _STORED, "Tapster stores no responses; send the whole chat as input")
    instructions = optional(body, "instructions", text, "")
    system = [{"role": "system", "content": instructions}] if instructions else []
    tools: list[Any] = optional(body, "tools", lambda value: list(map(table, listed(value))), [])
    renamed = {
        "messages": system + required(body, "input", _messages),
        "max_tokens": body.get("max_output_tokens"),
        "tools": [{"type": tool.get("type"), "function": tool} for tool in tools],
        "response_format": optional(body, "text", table, dict[str, Any]()).get("format"),
    }
    return body | {name: value for name, value in renamed.items() if value is not None}


def _item_id(block: Block) -> str:
    return f"{_KINDS[block.kind][0]}_{block.id}"


def _part(block: Block) -> Json:
    part = {"type": _KINDS[block.kind][1], "text": block.text}
    return part | {"annotations": []} if block.kind == "text" else part


def _item(block: Block, status: str) -> Json:
    item = {"id": _item_id(block), "status": status}
    content = [_part(block)] if block.pieces else []
    if block.kind == "text":
        return item | {"type": "message", "role": "assistant", "content": content}
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": content}
    call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
    return item | {"type": "function_call", **call}


class _Encoder(BlockEncoder):
    def __init__(self, model: str, body: Json) -> None:
        super().__init__(model, body)
        self._numbers, self._created = count(), int(time.time())

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _about(self, block: Block, name: str, **fields: Any) -> Json:
        place = {"item_id": _item_id(block), "output_index": block.index}
        return self._event(
            name, **place, **({} if block.kind == "call" else {"content_index": 0}), **fields
        )

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self.id}", "object": "response", "created_at": self._created}
        output = [_item(block, "completed") for block in self.blocks]
        usual = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        asked = {name: self.body.get(name, value) for name, value in usual.items()}
        return head | asked | {"model": self.model, "status": status, "output": output}

    def started(self, progress: Progress | None) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Json]:
        item = _item(block, "in_progress")
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._about(block, "content_part.added", part=_part(block)))
        return events

    def added(self, block: Block, text: str) -> list[Json]:
        return [self._about(block, f"{_KINDS[block.kind][1]}.delta", delta=text, logprobs=[])]

    def closed(self, block: Block) -> list[Json]:
        name = f"{_KINDS[block.kind][1]}.done"
        if block.kind == "call":
            events = [self._about(block, name, arguments=block.text) | {"name": block.name}]
        else:
            events = [self._about(block, name, text=block.text, logprobs=[])]
            events.append(self._about(block, "content_part.done", part=_part(block)))
        item = _item(block, "completed")
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def ended(self, done: Done) -> list[Json]:
        # Clients wait for this event however the reply ends, and find the rest in its status.
        return [self._event("completed", response=self.answer(done), **figures.report(done))]

    def answer(self, done: Done) -> Json:
        read, written = done.usage.prompt_tokens, done.usage.reply_tokens
        is_cut = done.finish == "length"
        cached = {"cached_tokens": done.usage.cached_tokens, "cache_write_tokens": 0}
        thought = {"reasoning_tokens": self.reasoning_tokens}
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": usage | {"input_tokens_details": cached, "output_tokens_details": thought},
        }


RESPONSES = BlockDialect(
    replace(DIALECT, names_events_by_type=True, stream_end=""),
    "/v1/responses",
    "/v1/responses/input_tokens",
    as_chat,
    _Encoder,
)
