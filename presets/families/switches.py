"""Turns a request's wish for reasoning into what a template takes, and into a budget."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from tapster.presets.families import probing
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.families.sandbox import TemplateFailed
from tapster.presets.settings.forms import Json
from tapster.presets.settings.values import RequestSettings

# For a model that knows no levels, these are shares of the reply's length.
_SHARES = {"low": 0.25, "medium": 0.5}
_HIGH_LEVELS = ("high", "xhigh", "max")
# Stands for the length of a reply that has no limit.
_LONG_REPLY = 8192
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Switches:
    # None leaves it to the template and the model.
    thinks: bool | None
    budget: int | None
    variables: Json


def switches_for(settings: RequestSettings, template: ChatTemplate | None) -> Switches:
    """With no `template`, the caller or a format lays the prompt out."""
    thinks = False if settings.thinking_budget == 0 else settings.reasoning
    effort = settings.reasoning_effort if thinks else ""
    variables, level = settings.template_variables, ""
    if template and thinks is not None:
        family = template.family
        own = family.on if thinks else family.off
        switches = _SWITCHES if template.is_known else {_SWITCHES[0], *variables} & {*_SWITCHES}
        variables = own | variables | dict.fromkeys(switches, thinks)
        if effort and (level := _native_level(template, effort)):
            variables[family.effort_variable] = level
    budget = settings.thinking_budget if thinks is not False else 0
    if budget is None and effort in _SHARES and not level:
        budget = int(_SHARES[effort] * (settings.max_tokens or _LONG_REPLY))
    return Switches(thinks, budget, variables)


@lru_cache(maxsize=16)
def _native_level(template: ChatTemplate, effort: str) -> str:
    """The template's own name for this effort, if it has one."""
    if not template.is_known or effort not in (*_SHARES, *_HIGH_LEVELS):
        return effort
    known = template.family.efforts
    # Above "high", the next level up will do, and then the next one down.
    at = _HIGH_LEVELS.index(effort) if effort in _HIGH_LEVELS[1:] else None
    nearest = [effort] if at is None else [*_HIGH_LEVELS[at:], *reversed(_HIGH_LEVELS[:at])]
    return next(
        (level for level in nearest if (level in known if known else _matters(template, level))), ""
    )


def _matters(template: ChatTemplate, level: str) -> bool:
    if "reasoning_effort" in template.source:
        with suppress(TemplateFailed):
            on = dict.fromkeys(_SWITCHES, True)
            usual, changed = (
                template.renderer.run([probing.USER], on | effort, starts_reply=True)
                for effort in ({}, {"reasoning_effort": level})
            )
            return changed != usual
    return False
