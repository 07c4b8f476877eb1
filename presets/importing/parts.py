"""Recognises lorebooks, sampler presets and templates, and checks each with its own reader."""

import tomllib
from dataclasses import dataclass

import tomlkit

from tapster.native.settings import tidy_key
from tapster.presets.files.cards import card_kind
from tapster.presets.files.lenient import folded
from tapster.presets.files.lorebooks import is_lorebook, read_lorebook
from tapster.presets.files.names import file_stem
from tapster.presets.files.schema import Character, Format, read_sampling
from tapster.presets.files.writing import as_json
from tapster.presets.importing import tavern
from tapster.presets.importing.card_import import idle_lore
from tapster.presets.importing.containers import unpack
from tapster.presets.importing.outcome import counted
from tapster.presets.settings.aliases import NAMES
from tapster.presets.settings.forms import Json

_SAMPLER_KEYS = {"temp", "temperature", "top_k", "top_p", "rep_pen", "repetition_penalty", "min_p"}
_SECTIONS = ("instruct", "context", "sysprompt", "preset", "reasoning")


@dataclass(frozen=True)
class Part:
    """One file to store, other than a card."""

    what: str
    kind: str
    stem: str
    data: bytes
    no_effect: list[str]


def is_character_preset(raw: bytes) -> bool:
    keys = set(map(tidy_key, tomllib.loads(raw.decode("utf-8-sig"))))
    return bool(keys & Character.model_fields.keys() - Format.model_fields.keys() - set(NAMES))


def is_part(raw: bytes) -> bool:
    document = unpack(raw).document
    return is_lorebook(document) or not card_kind(document)


def own_part(raw: bytes, file_name: str) -> Part:
    """A format or a sampler preset that Tapster has exported."""
    table, stem = tomllib.loads(raw.decode("utf-8-sig")), file_stem(file_name)
    keys = set(map(tidy_key, table))
    if not keys:
        raise ValueError("it is empty")
    if keys & Format.model_fields.keys() - set(NAMES):
        Format.model_validate(table)
        return Part("a format", "formats", stem, raw, [])
    read_sampling(table)
    return Part("a sampler preset", "samplers", stem, raw, [])


def _tidy(document: Json) -> Json:
    return {key.strip().lower(): value for key, value in document.items() if value is not None}


def parts_of(document: Json, name: str, file_name: str) -> list[Part]:
    if is_lorebook(document):
        entries, stem = read_lorebook(document), file_stem(name or file_name)
        what = f"a lorebook with {counted(len(entries), 'active entry', 'active entries')}"
        return [Part(what, "lorebooks", stem, as_json(document), idle_lore(entries))]
    top = _tidy(document)
    if not card_kind(document) and (parts := _preset_parts(top, name, file_name)):
        return parts
    sections = {
        key: _preset_parts(_tidy(top[key]), name, file_name)
        for key in _SECTIONS
        if isinstance(top.get(key), dict)
    }
    parts = [part for section in sections.values() for part in section]
    if parts:
        left = [f"its unreadable {key} section" for key in sections if not sections[key]]
        parts[0].no_effect.extend(left)
        if folded(top.get("srw")).get("value"):
            parts[0].no_effect.append("Start Reply With (use reply_prefix)")
    return parts


def _preset_parts(preset: Json, name: str, file_name: str) -> list[Part]:
    title = name or str(preset.get("name") or file_name)

    def template(what: str, converted: tavern.Converted, ending: str) -> Part:
        Format.model_validate(converted.table)
        stem, data = file_stem(f"{title}{ending}"), _toml(converted.table)
        return Part(f"a SillyTavern {what}", "formats", stem, data, converted.no_effect)

    if preset.keys() & {"input_sequence", "output_sequence"}:
        parts = [template("instruct template", tavern.instruct(preset), "")]
        # An older instruct template holds the system prompt.
        if text := preset.get("system_prompt"):
            parts.append(
                template("system prompt", tavern.system_prompt({"content": text}), "-prompt")
            )
        return parts
    if "story_string" in preset:
        return [template("context template", tavern.context(preset), "-context")]
    if {"name", "content"} <= preset.keys() <= {"name", "content", "post_history", "extensions"}:
        return [template("system prompt", tavern.system_prompt(preset), "-prompt")]
    if {"prefix", "suffix", "separator"} <= preset.keys():
        return [template("reasoning template", tavern.reasoning(preset), "-reasoning")]
    if len(_SAMPLER_KEYS & preset.keys()) > 1:
        converted = tavern.sampler(preset)
        read_sampling(converted.table)
        is_taverns = preset.keys() & {"temp", "prompts"}
        what = f"a {'SillyTavern' if is_taverns else 'simple-proxy or Kobold'} sampler preset"
        return [
            Part(what, "samplers", file_stem(title), _toml(converted.table), converted.no_effect)
        ]
    return []


def _toml(table: Json) -> bytes:
    return tomlkit.dumps(table).encode(errors="replace")
