"""Works out how a reply may reason, from the request's wishes and the end of the prompt."""

import re

from tapster.native.request import Thinking
from tapster.native.sampling.splitter import ReasoningSplitter
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.families.family import Family
from tapster.presets.families.switches import Switches

# A marker in the middle of a line is only a mention of one.
_TURN_START = re.compile(r"(\A|[\n>\]:]|assistant) ?\Z")


def ends_in_reasoning(prompt: str, template: ChatTemplate) -> bool:
    """For a prompt that the caller has laid out."""
    markers = template.family.markers
    at, marker = max((prompt.rfind(marker), marker) for marker in markers.opens)
    if at < 0 or not _TURN_START.search(prompt[max(0, at - 16) : at]):
        return False
    rest = prompt[at + len(marker) :]
    return not (any(close in rest for close in markers.closes) or template.controls.search(rest))


def switched(
    text: str, family: Family, thinks: bool | None, *, is_open: bool, is_new: bool, has_tools: bool
) -> tuple[str, bool]:
    """Does what the template did not. Gives the prompt, and whether it ends in the reasoning.

    `is_new` says that the prompt ends with the header of a reply, and nothing after it.
    """
    if thinks is False and is_open:
        # A call comes in place of the answer, and so of its marker.
        return text + family.close + ("" if has_tools else family.answer_start), False
    if thinks is False and is_new and not (has_tools and family.answer_start):
        return text + family.prefill, False
    if thinks and is_new and family.must_open:
        return text + family.open, True
    return text, is_open


def thinking_for(
    family: Family, switches: Switches, *, is_open: bool, call_trigger: str | None = None
) -> Thinking:
    """`call_trigger` is set if the reply may call tools."""
    markers, has_tools = family.markers, call_trigger is not None
    changes = {
        "markup": tuple(marker for marker in markers.markup if marker != call_trigger),
        "is_open": is_open,
        "is_expected": family.thinks or bool(switches.thinks),
        "budget": switches.budget,
        "closing": family.close + ("" if has_tools else family.answer_start),
        "interruption": family.interruption if has_tools else "",
    }
    return markers.model_copy(update=changes)


def after_prefix(thinking: Thinking | None, prefix: str) -> Thinking | None:
    """A preset's reply_prefix may itself open or close the reasoning."""
    if not (thinking and prefix):
        return thinking
    splitter = ReasoningSplitter(thinking)
    splitter.feed(prefix)
    return thinking.model_copy(update={"is_open": splitter.phase == "reasoning"})
