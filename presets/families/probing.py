"""Learns how a template behaves, by rendering test chats through it."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from os.path import commonprefix

from tapster.native.chat import Message, Role, Tool, ToolCall
from tapster.presets.families.family import THINK_OPEN, Family
from tapster.presets.families.renderer import Renderer, placeholder
from tapster.presets.families.roles import ARRANGEMENTS, Arrangement
from tapster.presets.families.sandbox import TemplateFailed
from tapster.presets.families.tools.formats import FORMATS, GENERIC, CallFormat

log = logging.getLogger(__name__)

# SillyTavern's ordinary order: a card in parts, a greeting, a note at a depth, two speakers.
_TAVERN_ROLES: tuple[Role, ...] = (
    "system", "system", "assistant", "user", "system", "assistant", "assistant", "user",
)  # fmt: skip
_TAG = r"<[^<>]+>|\[[^\[\]]+\]"
_ASKED, _THOUGHT, _SAID, _ASKED_AGAIN = (placeholder() for _ in range(4))
USER = Message(role="user", content=_ASKED)
_ASSISTANT = Message(role="assistant", content=_SAID)
_USER_AGAIN = Message(role="user", content=_ASKED_AGAIN)
_THINKING_ON = {"enable_thinking": True, "thinking": True}


def after_user(prompt: str) -> str:
    return prompt.rpartition(_ASKED)[2]


def shared_start(*texts: str) -> str:
    """It never ends inside a tag."""
    return re.sub(r"(<[^<>]*|\[[^\[\]]*)\Z", "", commonprefix(texts))  # noqa: RUF071


def learn_family(renderer: Renderer) -> Family:
    """For a template that families.toml does not know."""
    if re.search("reason|think", renderer.source):
        with suppress(TemplateFailed):
            if family := _family_from_markers(renderer):
                return family
    return Family(thinks=THINK_OPEN in renderer.source)


def _family_from_markers(renderer: Renderer) -> Family | None:
    reasoned = _ASSISTANT.model_copy(update={"reasoning": _THOUGHT})
    turn = after_user(renderer.run([USER, reasoned], _THINKING_ON, starts_reply=False))
    if not re.search(f"{_THOUGHT}.+{_SAID}", turn, re.DOTALL):
        return None
    before, between, after = re.split(f"{_THOUGHT}|{_SAID}", turn, maxsplit=2)
    chat = [USER, _ASSISTANT, _USER_AGAIN]
    plain = after_user(renderer.run(chat, starts_reply=False)).partition(_SAID)[0]
    replying = after_user(renderer.run([USER], _THINKING_ON, starts_reply=True))
    header = shared_start(before, plain, replying)
    before = replying if replying.startswith(before) else before
    # Even a turn with no reasoning may have the markers, with nothing between them.
    if not before[len(header) :].strip():
        header = re.sub(rf"({_TAG}|[^\n<>]+)\s*\Z", "", before)
    opening, answer_start = before[len(header) :], plain[len(header) :]
    if not between.endswith(answer_start) or not between.removesuffix(answer_start).strip():
        answer_start = ""
    close = between.removesuffix(answer_start)
    if not (opening.strip() and close.strip()):
        return None
    # Where the answer is a block like the reasoning, it ends with the same tag.
    ending = re.match(_TAG, close) if answer_start.strip() else None
    markup = (ending[0],) if ending and after.startswith(ending[0]) else ()
    return Family(open=opening, close=close, answer_start=answer_start, markup=markup)


def without_opening(prompt: str, family: Family) -> str:
    """Takes off what a template adds behind the assistant's header to switch reasoning."""
    opened, closed = re.escape(family.open.strip()), re.escape(family.close.strip())
    # Any other closing marker also ends turns.
    alone = f"|{closed}" if family.close.strip().startswith("</") else ""
    answer = re.escape(family.answer_start)
    ending = re.compile(rf"(?:{opened}\s*(?:{closed}\s*)?{alone})(?:{answer})?\s*\Z")
    found = ending.search(prompt, max(0, len(prompt) - 200))
    return prompt[: found.start()] if found else prompt.removesuffix(family.answer_start)


@dataclass(frozen=True)
class AssistantTurn:
    # What asking for a reply adds to the prompt. Some templates have no header.
    header: str = ""
    # Between the header and a text that has no reasoning.
    lead: str = ""
    end: str = ""


def learn_assistant_turn(renderer: Renderer) -> AssistantTurn:
    family = renderer.family
    try:
        asked, replying, answered = (
            after_user(renderer.run(chat, starts_reply=starts_reply))
            for chat, starts_reply in (([USER], False), ([USER], True), ([USER, _ASSISTANT], False))
        )
    except TemplateFailed:
        return AssistantTurn()
    bare, (before, _, end) = without_opening(replying, family), answered.partition(_SAID)
    lead = before.removeprefix(bare) if before.startswith(bare) else ""
    if family.ends_open(lead):
        lead += family.close + family.answer_start
    header = bare.removeprefix(asked) if bare.startswith(asked) else ""
    return AssistantTurn(header, family.prefill or lead, end)


def learn_arrangements(renderer: Renderer, header: str) -> tuple[Arrangement, ...]:
    """Some templates raise no error, but drop a note, move it, or leave a speaker in no turn."""
    probe = [Message(role=role, content=placeholder()) for role in _TAVERN_ROLES]
    texts = [message.content for message in probe]
    for index, arrange in enumerate(ARRANGEMENTS):
        with suppress(TemplateFailed):
            turns = arrange(probe)
            prompt = renderer.run(turns, starts_reply=True)
            gaps = dict(zip(texts, re.split("|".join(texts), prompt), strict=False))
            starts = [turn.content.split()[0] for turn in turns if turn.role == "assistant"]
            if re.findall("|".join(texts), prompt) == texts and (
                arrange is ARRANGEMENTS[-1] or all(header.strip() in gaps[s] for s in starts)
            ):
                return ARRANGEMENTS[index:]
    log.warning("The model's chat template fails on a test chat, or leaves messages out.")
    return ARRANGEMENTS[-1:]


@dataclass(frozen=True)
class ToolSupport:
    form: CallFormat = GENERIC
    describes_tools: bool = False
    keeps_text_beside_calls: bool = True


def learn_tool_support(renderer: Renderer) -> ToolSupport:
    """A template's format is the one in which it writes an earlier call."""
    if "tool" not in renderer.source:
        return ToolSupport()
    place = {"type": "string", "description": "x"}
    parameters = {"type": "object", "properties": {"place": place}}
    tool = Tool(name=placeholder(), description=placeholder(), parameters=parameters)
    call = ToolCall(id="", name=tool.name, arguments=json.dumps({"place": "inn"}))
    result = Message(role="tool", content="Done.", name=tool.name)

    @cache
    def rendered(text: str, as_text: bool, id_layout: str) -> str:
        form = CallFormat(name="", arguments_as_text=as_text, id_layout=id_layout)
        chat = [USER, Message(role="assistant", content=text, calls=(call,)), result]
        with suppress(TemplateFailed):
            return renderer.run(chat, {}, [tool], form, starts_reply=True)
        return ""

    own = [FORMATS[name] for name in renderer.family.calls]
    for usual in (*own, *(form for form in FORMATS.values() if form is not GENERIC)):
        for as_text in (usual.arguments_as_text, not usual.arguments_as_text):
            form = usual.model_copy(update={"arguments_as_text": as_text})
            prompt = rendered("", as_text, form.id_layout)
            if re.search(written := form.call_pattern(tool.name, "place", "inn"), prompt):
                with_text = rendered(_SAID, as_text, form.id_layout)
                keeps_text = _SAID in with_text and bool(re.search(written, with_text))
                return ToolSupport(form, tool.description in prompt, keeps_text)
    return ToolSupport()
