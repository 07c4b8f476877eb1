"""Writes a request in another server's words, and says once what that server cannot do."""

import base64
import hashlib
import re
import secrets
from typing import Any

from tapster.native.chat import Message, RemoteChat
from tapster.native.errors import RequestError
from tapster.native.pictures import MARK, Picture
from tapster.native.request import EngineRequest, Sampling, Thinking
from tapster.native.warn_once import warn_once
from tapster.presets.families.chat_template import continues
from tapster.presets.families.family import THINK_CLOSE, THINK_OPEN
from tapster.presets.families.tools.history import described
from tapster.presets.settings.aliases import ALIASES
from tapster.presets.settings.forms import Json
from tapster.proxy.backends.conversions import CONVERSIONS, RequestFacts
from tapster.proxy.backends.kinds import KINDS, ServerKind

_OWN = (
    "max_tokens",
    "add_bos",
    "stop_at_eos",
    "show_special",
    "logprobs",
    "logprobs_after_samplers",
    "cache_mode",
)
_NEUTRAL = dict(Sampling()) | {name: getattr(EngineRequest(), name) for name in _OWN}
_NEUTRAL["template_variables"] = {}
# What switches each sampler off.
_SWITCHES: dict[str, tuple[str, ...]] = {
    "penalties": ("repeat_penalty", "presence_penalty", "frequency_penalty"),
    "dry": ("dry_multiplier",),
    "xtc": ("xtc_probability",),
    "temperature": ("temperature", "dynatemp_range", "smoothing_factor"),
    **{
        name: (name,)
        for name in ("top_n_sigma", "top_k", "top_a", "tail_free", "typical", "top_p", "min_p")
    },
}
# These matter only while one of the others is on.
_TUNES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("penalty_range", "penalty_slope", "penalize_newline"), _SWITCHES["penalties"]),
    **dict.fromkeys(
        ("dry_base", "dry_allowed_length", "dry_range", "dry_breakers"), _SWITCHES["dry"]
    ),
    **dict.fromkeys(("mirostat_tau", "mirostat_eta"), ("mirostat",)),
    "xtc_threshold": _SWITCHES["xtc"],
    "dynatemp_exponent": ("dynatemp_range",),
    "smoothing_curve": ("smoothing_factor",),
    "adaptive_decay": ("adaptive_target",),
}


def _in_force(request: EngineRequest) -> Json:
    """A sampler that is off gets its neutral values, which every server reads alike."""
    sampling = request.sampling
    values = vars(sampling) | {name: getattr(request, name) for name in _OWN}
    off = {*_SWITCHES} - {*sampling.order}
    off |= {
        sampler
        for sampler, reach in (("penalties", sampling.penalty_range), ("dry", sampling.dry_range))
        if reach == 0
    }
    if not sampling.temperature:
        off.discard("temperature")
    values |= {name: _NEUTRAL[name] for sampler in off for name in _SWITCHES[sampler]}
    for name, masters in _TUNES.items():
        if all(values[master] == _NEUTRAL[master] for master in masters):
            values[name] = _NEUTRAL[name]
    values["template_variables"] = request.chat.template_variables if request.chat else {}
    return values


def _settings(request: EngineRequest, kind: ServerKind, context: int) -> Json:
    def report(what: str) -> None:
        warn_once(f"The backend, {kind.title}, cannot take {what}. It has no effect there.")

    facts, values = RequestFacts(request.sampling, context, report), _in_force(request)
    thinking = request.thinking
    reasons = bool(thinking and (thinking.is_open or thinking.is_expected))
    # A stop that is to be kept, or that the reasoning may hold, is left for us to find.
    finds_stops = request.keep_stop or (thinking and thinking.is_shielded and reasons)
    values |= {
        "stop": () if finds_stops else request.stop[: kind.most_stops],
        "context": context,
        "markers": _marker_tags(thinking) if thinking and not request.chat else (),
    }
    if thinking and thinking.budget and reasons:
        if request.chat and "thinking_budget" in kind.settings:
            values["thinking_budget"] = thinking.budget
        else:
            report("a thinking budget")
    if request.constraint and request.constraint.begun:
        values["retains_grammar"] = True
        if "retains_grammar" not in kind.settings:
            report("grammar_retain_state")
    body = _adapters(request, kind)
    for name, value in values.items():
        if rule := kind.settings.get(name):
            body |= _converted(rule, value, facts)
        elif (
            name in _NEUTRAL
            and value != _NEUTRAL[name]
            and (name in request.given or name not in ("order", "top_k", "min_p"))
        ):
            report(next(iter(ALIASES[name])))
    for name, (low, high) in kind.ranges.items():
        if name in body and not low <= body[name] <= high:
            body[name] = max(low, min(high, body[name]))
            warn_once(
                f"The backend, {kind.title}, takes {name} only from {low} to {high}. "
                "It is held to that."
            )
    if constraint := request.constraint:
        rules = kind.constraints | (kind.chat_constraints if request.chat else {})
        if not (rule := rules.get(constraint.kind)):
            raise RequestError(f"the backend, {kind.title}, cannot enforce this", constraint.field)
        body |= _converted(rule, constraint.source, facts)
    return body


def _adapters(request: EngineRequest, kind: ServerKind) -> Json:
    if not request.lora:
        return {}
    choices = [
        {"id" if isinstance(adapter, int) else "name": adapter, "scale": scale}
        for adapter, scale in request.lora
    ]
    if kind.name == "tapster":
        return {"lora": choices}
    if kind.name != "llama-server":
        raise RequestError(f"the backend, {kind.title}, cannot choose adapters", "lora")
    if any("name" in choice for choice in choices):
        raise RequestError('llama-server knows its adapters by number: send [{"id": 0}]', "lora")
    return {"lora": choices}


def _marker_tags(thinking: Thinking) -> tuple[str, ...]:
    """Those that a server may hide as control tokens."""
    tags = re.findall(r"<[^<>]+>|\[[^\[\]]+\]", "".join(thinking.markers))
    return tuple(tag for tag in dict.fromkeys(tags) if tag not in (THINK_OPEN, THINK_CLOSE))


def _converted(rule: str, value: Any, facts: RequestFacts) -> Json:
    name, _, conversion = rule.partition(":")
    converted = CONVERSIONS[conversion](value, facts)
    is_nothing = converted is None or (converted in ((), {}) and name != "dry_sequence_breakers")
    return {} if is_nothing else {name: converted}


def write_body(request: EngineRequest, kind: ServerKind, model: str, context: int) -> Json:
    if request.chat:
        return _chat_body(request, request.chat, kind, model, context) | _privacy(request, kind)
    return _text_body(request, kind, model, context) | _privacy(request, kind)


def _privacy(request: EngineRequest, kind: ServerKind) -> Json:
    fields: Json = {}
    if kind.takes_salt and request.owner:
        fields["cache_salt"] = hashlib.sha256(request.owner.encode()).hexdigest()
    # What the page's user deletes could not be deleted from another server's disk.
    if kind.takes_store and (request.edition or not request.may_be_stored):
        fields["store"] = False
    return fields


def _text_body(request: EngineRequest, kind: ServerKind, model: str, context: int) -> Json:
    if request.pictures:
        raise RequestError(
            f"The backend, {kind.title}, gets pictures only in a chat that it lays out itself, "
            "and not in a text prompt or a character's format."
        )
    if request.score_prompt:
        raise RequestError("gives the prompt's logprobs only with a local model", "echo")
    is_text = all(isinstance(piece, str) for piece in request.prompt)
    if not (is_text or kind.takes_ids):
        raise RequestError(f"the backend, {kind.title}, takes text and not token ids", "prompt")
    prompt = "".join(map(str, request.prompt)) if is_text else list(request.prompt)
    settings, named = _settings(request, kind, context), {"model": model} if model else {}
    match kind.protocol:
        case "llamacpp":
            return {"prompt": prompt, "stream": True, "return_progress": True, **named, **settings}
        case "koboldcpp":
            return {
                "prompt": prompt,
                "genkey": secrets.token_hex(8),
                "replace_instruct_placeholders": False,
                **settings,
            }
        case "koboldai":
            # Or it would add its own story and trim the text.
            switches = (
                "use_story",
                "use_memory",
                "use_authors_note",
                "use_world_info",
                "frmttriminc",
                "frmtadsnsp",
            )
            return {"prompt": prompt, **dict.fromkeys(switches, False), **settings}
        case "ollama":
            schema = {"format": settings.pop("format")} if "format" in settings else {}
            return {"prompt": prompt, "raw": True, "options": settings, **named, **schema}
        case "horde":
            return {"prompt": prompt, "params": settings, "models": [model] if model else []}
    return {
        "prompt": prompt,
        "stream": True,
        "stream_options": {"include_usage": True},
        **named,
        **settings,
    }


def _chat_body(
    request: EngineRequest, chat: RemoteChat, kind: ServerKind, model: str, context: int
) -> Json:
    if not kind.chat_path:
        raise RequestError(f"the backend, {kind.title}, takes no chat", "messages")
    names = (
        KINDS[kind.chat_like].model_copy(update={"title": f"{kind.title}'s chat route"})
        if kind.chat_like
        else kind
    )
    messages = list(chat.messages)
    is_begun = continues(messages[-1]) and bool(messages[-1].content or messages[-1].reasoning)
    if continues(messages[-1]) and not is_begun and len(messages) > 1:
        messages.pop()
    body = _settings(request, names, context) | {
        "messages": [_with_pictures(_message(message), request.pictures) for message in messages],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if is_begun:
        if kind.continuing is None:
            warn_once(f"The backend, {kind.title}, may not continue a last assistant message.")
        body |= kind.continuing or {}
    if request.logprobs is not None and names.settings.get("logprobs"):
        body |= {"logprobs": True, "top_logprobs": request.logprobs}
    use = chat.tool_use
    if use.tools:
        named = {"type": "function", "function": {"name": use.named_tool}}
        tools = [tool for tool in use.tools if use.named_tool in ("", tool.name)]
        # llama-server cannot be told a name, so the other tools are left out as well.
        takes_names = use.named_tool and kind.name != "llama-server"
        body |= {
            "tools": list(map(described, tools)),
            "tool_choice": named if takes_names else use.tool_choice,
        }
        body |= {} if use.parallel_calls else {"parallel_tool_calls": False}
    body |= {"genkey": secrets.token_hex(8)} if kind.abort_path else {}
    return body | ({"model": model} if model else {})


def _with_pictures(turn: Json, pictures: tuple[Picture, ...]) -> Json:
    by_mark, content = {picture.mark: picture for picture in pictures}, turn["content"]
    parts: list[Json] = []
    start = 0
    for mark in MARK.finditer(content) if pictures else ():
        if picture := by_mark.get(mark[0]):
            url = f"data:{picture.media_type};base64,{base64.b64encode(picture.data).decode()}"
            parts.append({"type": "text", "text": content[start : mark.start()]})
            parts.append({"type": "image_url", "image_url": {"url": url}})
            start = mark.end()
    if not parts:
        return turn
    parts.append({"type": "text", "text": content[start:]})
    return turn | {"content": [part for part in parts if part.get("text") != ""]}


def _message(message: Message) -> Json:
    if message.role == "tool":
        return {"role": "tool", "content": message.content, "tool_call_id": message.call_id}
    label = f"{message.name}: " if message.name else ""
    turn: Json = {"role": message.role, "content": label + message.content.removeprefix(label)}
    turn |= {"reasoning_content": message.reasoning} if message.reasoning else {}
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for call in message.calls
    ]
    return turn | ({"tool_calls": calls} if calls else {})
