"""Finds the files of a model's LoRA adapters."""

import os
from pathlib import Path

from tapster.native.adapters import AdapterFile
from tapster.native.errors import StartupError
from tapster.native.request import NO_ADAPTER
from tapster.proxy.config import AdapterEntry, ModelEntry
from tapster.proxy.models.files import gguf_names
from tapster.proxy.models.files.locate import locate_model


def locate_adapters(entry: ModelEntry, models_dir: Path) -> tuple[AdapterFile, ...]:
    files = [_located(adapter, entry, models_dir) for adapter in entry.lora]
    names = [NO_ADAPTER, *(file.name.casefold() for file in files)]
    if taken := next((name for name in names if names.count(name) > 1), None):
        raise StartupError(
            f"An adapter's name, {taken!r}, is taken. Rename its file, or give it a name in the "
            "config file."
        )
    return tuple(files)


def _located(adapter: AdapterEntry, entry: ModelEntry, models_dir: Path) -> AdapterFile:
    source = Path(os.path.expanduser(adapter.path))
    is_peft = os.path.exists(source / "adapter_config.json") and not any(source.glob("*.gguf"))
    if is_peft or source.suffix.lower() == ".safetensors":
        raise StartupError(
            f"{adapter.path} is a PEFT adapter. Convert it with llama.cpp's "
            "convert_lora_to_gguf.py, and name the GGUF."
        )
    path = locate_model(adapter.path, models_dir).path
    scale = 0 if entry.lora_init_without_apply else adapter.scale
    return AdapterFile(path, adapter.name or gguf_names.model_name(path.name), scale)
