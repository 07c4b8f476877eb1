"""Converts SillyTavern's and simple-proxy-for-tavern's presets to our tables."""

import json
from contextlib import suppress
from dataclasses import dataclass, field

from tapster.presets.settings import forms
from tapster.presets.settings.aliases import NAMES, optional
from tapster.presets.settings.forms import Json
from tapster.presets.settings.unsupported import EMPTY, REFUSED, WARNED

_SAMPLER_NAMES = {
    "temp": "temperature",
    "freq_pen": "frequency_penalty",
    "presence_pen": "presence_penalty",
    "dynatemp": "dynamic_temperature",
    "min_temp": "dynatemp_low",
    "max_temp": "dynatemp_high",
    "encoder_rep_pen": "encoder_repetition_penalty",
    "genamt": "max_tokens",
}
_NEUTRAL = WARNED | {name: values for fields in REFUSED.values() for name, values in fields.items()}
# Labels, and switches for other backends' logs and quirks.
_NO_SETTINGS = {"name", "quiet", "spaces_between_special_tokens", "macro", "activation_regex"}
_PREFIXES = {
    "input_sequence": "user_prefix",
    "output_sequence": "assistant_prefix",
    "system_sequence": "system_prefix",
    "first_input_sequence": "first_user_prefix",
    "last_input_sequence": "last_user_prefix",
    "first_output_sequence": "first_assistant_prefix",
    "last_output_sequence": "last_assistant_prefix",
}
_SUFFIXES = {
    "input_suffix": "user_suffix",
    "output_suffix": "assistant_suffix",
    "system_suffix": "system_suffix",
    "story_string_suffix": "story_suffix",
}
_INSTRUCT_OTHERS = {
    *("wrap", "names", "names_behavior", "system_same_as_user", "stop_sequence"),
    *("sequences_as_stop_strings", "story_string_prefix", "names_force_groups"),
    *("separator_sequence", "user_alignment_message", "skip_examples", "system_prompt"),
}
_CONTEXT_KEYS = {"story_string", "example_separator", "chat_start", "names_as_stop_strings"}
# The first has no effect there under an instruct template, nor the others at the usual position.
_CONTEXT_KEYS |= {"always_force_name2", "story_string_depth", "story_string_role"}


@dataclass
class Converted:
    table: Json = field(default_factory=dict)
    no_effect: list[str] = field(default_factory=list)


def _unused(preset: Json, used: set[str]) -> list[str]:
    return [
        name
        for name, value in preset.items()
        if name not in used | _NO_SETTINGS
        and value not in _NEUTRAL.get(_SAMPLER_NAMES.get(name, name), EMPTY)
    ]


def sampler(preset: Json) -> Converted:
    if "phrase_rep_pen" in preset:
        raise ValueError("it is a preset for NovelAI, whose penalties are on a scale of their own")
    table = {_SAMPLER_NAMES.get(name, name): value for name, value in preset.items()}
    table = {
        name: value for name, value in table.items() if name in NAMES and value not in ("", [])
    }
    if "genamt" in preset and "max_length" in table:
        # Beside genamt, SillyTavern means the context's size by it.
        table["max_context_length"] = table.pop("max_length")
    if "sampler_order" in table:
        # SillyTavern stores an order for each backend. This one has a place for every sampler.
        table = {
            k: v
            for k, v in table.items()
            if k not in ("samplers", "sampler_priority", "temperature_last")
        }
    # Its biases are texts that SillyTavern tokenises, which a request may hold as they are.
    biases = [entry for entry in table.get("logit_bias", ()) if isinstance(entry, dict)]
    if biases:
        table["logit_bias"] = {_bias_text(str(e.get("text"))): e.get("value", 0) for e in biases}
    if isinstance(table.get("banned_tokens"), str):
        table |= _bans(table.pop("banned_tokens"))
    used = {name for name in preset if _SAMPLER_NAMES.get(name, name) in NAMES}
    if "prompts" in preset:
        return Converted(table, ["the prompts and connection settings of Chat Completion"])
    return Converted(table, _unused(preset, used))


def _bias_text(text: str) -> str:
    return text[1:-1] if text.startswith("{") and text.endswith("}") else f" {text.strip()}"


def _bans(lines: str) -> Json:
    """A line holds token ids in brackets, or a phrase with or without quotes."""
    ids: list[int] = []
    phrases = []
    for line in filter(None, map(str.strip, lines.splitlines())):
        with suppress(ValueError):
            ids += forms.token_ids(forms.listed(json.loads(line)))
            continue
        phrases.append(line[1:-1] if line[0] == line[-1] == '"' else line)
    return {"custom_token_bans": ids, "banned_strings": phrases}


def _text(preset: Json, name: str) -> str:
    return optional(preset, name, forms.text, "").replace("\r\n", "\n")


def _switch(preset: Json, name: str, *, default: bool) -> bool:
    return default if preset.get(name) == "" else optional(preset, name, forms.switch, default)


def instruct(preset: Json) -> Converted:
    wrap = "\n" if _switch(preset, "wrap", default=False) else ""
    prefixes = _PREFIXES | {"story_string_prefix": "story_prefix"}
    table: Json = {
        ours: text + wrap for name, ours in prefixes.items() if (text := _text(preset, name))
    }
    table |= {ours: _text(preset, name) or wrap for name, ours in _SUFFIXES.items()}
    if "separator_sequence" in preset:
        table["assistant_suffix"] = _text(preset, "separator_sequence") or wrap
    if last := table.get("last_user_prefix"):
        table["impersonation_prefix"] = last
    if opening := _text(preset, "user_alignment_message"):
        table["opening_message"] = opening
    table |= {"post_history_role": "user", "join_notes": True}
    if _switch(preset, "system_same_as_user", default=False):
        table |= {
            "system_prefix": table.get("user_prefix", ""),
            "system_suffix": table["user_suffix"],
        }
    if "system_prefix" in table:
        # That is whom SillyTavern names above a note.
        table["system_prefix"] = table["system_prefix"].replace("{{name}}", "{{char}}")
    older = (
        "force" if _switch(preset, "names_force_groups", default="names" not in preset) else "none"
    )
    older = "always" if _switch(preset, "names", default=False) else older
    behaviour = _text(preset, "names_behavior").strip().lower() or older
    table["names"] = {"none": "never", "force": "auto"}.get(behaviour, behaviour)
    last = table.get("last_assistant_prefix") or table.get("assistant_prefix", "")
    if wrap and table["names"] != "always" and last.strip() and last != last.rstrip() + wrap:
        table["last_assistant_prefix"] = last.rstrip() + wrap
    table["examples"] = "text" if _switch(preset, "skip_examples", default=False) else "named"
    sequences = ["stop_sequence"]
    sequences += _PREFIXES if _switch(preset, "sequences_as_stop_strings", default=True) else ()
    lines = [
        line.replace("{{name}}", "{{user}}" if "input" in name else "{{char}}")
        for name in sequences
        for line in _text(preset, name).split("\n")
    ]
    table["stop"] = list(dict.fromkeys(wrap + line for line in lines if line.strip()))
    return Converted(table, _unused(preset, {*prefixes, *_SUFFIXES, *_INSTRUCT_OTHERS}))


def context(preset: Json) -> Converted:
    table: Json = {"story": _text(preset, "story_string"), "trim_story": False}
    marks = {name: _text(preset, name) for name in ("example_separator", "chat_start")}
    table |= {name: f"{text}\n" for name, text in marks.items() if text}
    stops = (
        list(filter(None, marks.values()))
        if _switch(preset, "use_stop_strings", default=False)
        else []
    )
    stops += ["{{user}}:"] if _switch(preset, "names_as_stop_strings", default=True) else []
    table["stop"] = [f"\n{stop}" for stop in dict.fromkeys(stops)]
    return Converted(table, _unused(preset, {*_CONTEXT_KEYS, "use_stop_strings"}))


def system_prompt(preset: Json) -> Converted:
    table = {"system_prompt": _text(preset, "content").strip()}
    return Converted(table | {"post_history": _text(preset, "post_history").strip()})


def reasoning(preset: Json) -> Converted:
    marks = {"reasoning_open": "prefix", "reasoning_close": "suffix"}
    return Converted({ours: _text(preset, name).strip() for ours, name in marks.items()})
