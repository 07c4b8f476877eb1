"""Reads a KoboldCpp launcher file, which is a JSON object of its flags."""

import json
import os
from pathlib import Path

from tapster.cli.other_servers.tables import OTHER_FLAGS
from tapster.cli.other_servers.translation import translate
from tapster.native.errors import StartupError
from tapster.presets.files.file_set import explain
from tapster.presets.settings import forms
from tapster.presets.settings.forms import Json

# Keys that are flags of Tapster's own. `model` may also hold a list or an address.
_OWN = ("host", "port", "threads", "device", "lora", "launch")
_PATHS = (
    *("model", "chat_template_file", "lora", "mmproj", "embedding_model", "model_draft"),
    *("ssl_cert_file", "ssl_key_file", "models_dir"),
)
# Zero is a real choice for these, and for every other key it means that it is not set.
_ZERO_COUNTS = ("--gpulayers",)
# The launcher's notes to itself.
_NOT_SETTINGS = ("config", "istemplate", "showgui", "skiplauncher", "foreground", "quiet")
# What Tapster lacks, by the start of its keys, and the key that switches each on.
_FEATURES = {"sd": "sdmodel", "tts": "ttsmodel", "music": "musicllm", "horde": "hordekey"}


def read_kcpps(path: Path) -> Json:
    """Gives Tapster's flags. The launcher saves every key, so unset ones are passed over."""
    keys = _read(path)
    flags = {key: keys.pop(key) for key in _OWN if keys.get(key)}
    if model := keys.pop("model_param", None) or keys.get("model"):
        keys["model_param"] = model
    # It may be an address, as the model may.
    keys["mmproj-url"] = keys.pop("mmproj", None)
    given = [
        (f"--{key}", value)
        for key, value in keys.items()
        if key not in ("model", *_NOT_SETTINGS)
        and _is_set(f"--{key}", value)
        and not _is_detail(key)
    ]
    try:
        flags |= translate(given)
    except StartupError as error:
        raise StartupError(f"{path}: {error}") from error
    return flags | {key: _beside(path, flags[key]) for key in _PATHS if key in flags}


def _is_detail(key: str) -> bool:
    """The launcher saves the settings of features that are off, and one notice says enough."""
    return any(key.startswith(start) and key != switch for start, switch in _FEATURES.items())


def _beside(path: Path, value: object) -> object:
    if isinstance(value, list):
        return [_beside(path, item) for item in value if item]
    return str(file) if os.path.exists(file := path.parent / str(value)) else value


def _number(text: str) -> float:
    """Some numbers stand for a choice, and 1.0 is the same choice as 1."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _read(path: Path) -> Json:
    try:
        table = forms.table(json.loads(path.read_text("utf-8-sig"), parse_float=_number))
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not a usable KoboldCpp file: {explain(error)}") from error
    keys = {key.strip().lower(): v.strip() if isinstance(v, str) else v for key, v in table.items()}
    if len(keys) < len(table):
        raise StartupError(f"{path} sets a key twice, in different spellings.")
    return keys


def _is_set(name: str, value: object) -> bool:
    flag, spelled = OTHER_FLAGS.get(name), str(value).lower()
    if value == []:
        # As the bare flag does, this chooses a back end and leaves its devices open.
        return flag is not None and flag.target in ("cuda_options", "vulkan_devices")
    if spelled in ("0", "0.0"):
        return name in _ZERO_COUNTS
    if spelled == "false":
        return flag is not None and flag.target == "reasoning"
    return value is not None and spelled != ""
