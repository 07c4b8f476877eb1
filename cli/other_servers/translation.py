"""Turns other servers' flags into Tapster's, and says what becomes of the rest."""

import logging
import os
import re
from collections.abc import Sequence
from typing import Any

from tapster.cli.other_servers.conversions import CONVERSIONS
from tapster.cli.other_servers.tables import OTHER_FLAGS, OtherFlag
from tapster.native.errors import StartupError
from tapster.presets.files.file_set import explain
from tapster.presets.settings.forms import Json

log = logging.getLogger(__name__)

# Each strength that llama-server applies to its last 64 tokens, by the name of that range.
_RANGES = {
    "repeat_last_n": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry_penalty_last_n": {"dry_multiplier": 0},
}
_LLAMA_SERVER_RANGE = 64
_UNKNOWN = OtherFlag((), "no_effect", "*")


def translate(given: Sequence[tuple[str, Any]]) -> Json:
    """`given` holds each flag's name and value, in order. Raises `StartupError`."""
    flags: Json = {}
    idle = []
    for name, value in given:
        # A launcher file from a later KoboldCpp may hold keys that are new.
        flag = OTHER_FLAGS.get(name, _UNKNOWN)
        if flag.is_neutral(value):
            continue
        if flag.effect == "refused":
            raise StartupError(
                f"Tapster does not support {name}. Going on without it would not do what you "
                "asked for, so remove it to start."
            )
        if flag.effect == "no_effect":
            idle.append(name)
        else:
            flags = merged(flags, _converted(name, flag, value))
    if idle:
        log.warning("These have no effect in Tapster: %s.", ", ".join(dict.fromkeys(idle)))
    return _with_ranges(flags)


def _converted(name: str, flag: OtherFlag, value: Any) -> Json:
    if flag.effect == "defaults":
        return {"defaults": {flag.target: str(value)}}
    try:
        return (
            CONVERSIONS[flag.target](value) if flag.target in CONVERSIONS else {flag.target: value}
        )
    except (ValueError, OSError, RecursionError) as error:
        raise StartupError(f"{name}: {explain(error).rstrip('.')}.") from error


def merged(earlier: Json, later: Json) -> Json:
    """The later value wins, but tables, overrides and lists of request settings add up."""
    flags = earlier | later
    if "override_kv" in earlier.keys() & later.keys():
        flags["override_kv"] = [*earlier["override_kv"], *later["override_kv"]]
    for table in {"defaults", "environment"} & earlier.keys() & later.keys():
        flags[table] = earlier[table] | later[table]
        for name in earlier[table].keys() & later[table].keys():
            if isinstance(earlier[table][name], list) and isinstance(later[table][name], list):
                flags[table][name] = earlier[table][name] + later[table][name]
    return flags


def _with_ranges(flags: Json) -> Json:
    """Here an absent range and a range of 0 both mean the whole context, and there they do not."""
    defaults = flags.get("defaults", {})
    for name, strengths in _RANGES.items():
        if str(defaults.get(name)) == "0":
            defaults |= strengths
        elif strengths.keys() & defaults.keys():
            defaults.setdefault(name, _LLAMA_SERVER_RANGE)
    return flags


def settle(flags: Json) -> Json:
    """Resolves the flags whose meaning depends on another."""
    flags = dict(flags)
    repo, file = flags.pop("hf_repo", None), flags.pop("hf_file", None)
    if file and not repo:
        raise StartupError("--hf-file needs --hf-repo.")
    if repo:
        flags["model"] = f"{repo.partition(':')[0]}:{file}" if file else repo
    if (budget := flags.pop("reasoning_budget", None)) is not None:
        flags = merged(flags, {"defaults": {"reasoning_budget": budget}})
    scale = flags.pop("lora_scale", None)
    if "lora" in flags:
        flags["lora"] = _adapters(flags["lora"], scale)
    if kv_type := flags.pop("kv_type", None):
        flags.setdefault("cache_type_k", kv_type)
        # Only flash attention reads quantised values, so without it KoboldCpp leaves them alone.
        if flags.get("flash_attn") != "off" or "q" not in kv_type:
            flags.setdefault("cache_type_v", kv_type)
    if flags.pop("unfitted", False):
        flags.setdefault("gpu_layers", "all")
    if flags.pop("autofit", False):
        flags["gpu_layers"] = "auto"
    if (card := flags.pop("cuda_card", None)) is not None:
        # With a split, the number means the main card. Otherwise it means the only one.
        flags["main_gpu"] = card
        if not flags.get("tensor_split"):
            flags["split_mode"] = "none"
    return flags


def _adapters(value: Any, kobold_scale: object) -> list[Any]:
    """llama-server puts commas between files, and used to take a scale as the next word."""
    adapters: list[str] = []
    for word in map(str, value if isinstance(value, list) else [value]):
        if adapters and re.fullmatch(r"[-+]?[0-9.]+", word):
            adapters[-1] += f":{word}"
        else:
            adapters += [word] if os.path.exists(word) else word.split(",")
    if kobold_scale is None:
        return adapters
    return [{"path": path, "scale": kobold_scale} for path in adapters]
