"""A GGUF file, loaded with or without its weights."""

import ctypes
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path

from tapster.native import pinned
from tapster.native.backend import ReportProgress
from tapster.native.errors import StartupError
from tapster.native.key_overrides import Value
from tapster.native.libllama import bindings
from tapster.native.libllama.devices import Gpu, buffer_types
from tapster.native.libllama.failures import explain
from tapster.native.libllama.library import api, loaded, take_errors
from tapster.native.memory import Placement
from tapster.native.settings import ModelSettings

_EXPERT_TENSORS = r"blk\.{}\.ffn_(up|down|gate|gate_up)_(ch|)exps"
# A llama_model_kv_override: its type, its key and its value.
_OVERRIDE = struct.Struct("i128s4x128s")
_CODES = {"int": "q", "float": "d", "bool": "?"}
_REMEDIES = {
    "invalid ggml type": "It has a quantisation that only a fork of llama.cpp reads. Choose "
    "another quant.",
    "within the file bounds|corrupted or incomplete|failed to read|invalid magic": "The file is "
    "cut short or damaged: download it again.",
    "failed to open": "Check the path and its permissions.",
    "missing tensor|wrong shape|wrong number of tensors|key not found": "The file was made for "
    "another version of llama.cpp. Update Tapster, or look for a newer GGUF of the model.",
}


@dataclass(frozen=True)
class Weights:
    """Where a model's weights go."""

    settings: ModelSettings
    gpus: Sequence[Gpu]
    placement: Placement
    # Only works out what they would take.
    is_simulated: bool = False
    # In place of the file's own keys.
    overrides: Mapping[str, Value] = field(default_factory=dict)


def _load_mode(weights: Weights) -> int:
    modes, settings = bindings.ENUMS["LLAMA_LOAD_MODE"], weights.settings
    if weights.is_simulated:
        return modes["none"]
    if settings.mlock:
        return modes["mmap_mlock" if settings.mmap else "mlock"]
    return modes["auto" if settings.mmap else "none"]


def _overrides(weights: Weights) -> list[tuple[bytes, int]]:
    """The first pattern that matches a tensor decides, so the user's own come first."""
    places = buffer_types(weights.gpus)
    rules = [rule.rpartition("=")[::2] for rule in weights.settings.override_tensor]
    rules += [(_EXPERT_TENSORS.format(n), "CPU") for n in sorted(weights.placement.cpu_experts)]
    for _, place in rules:
        if place not in places:
            raise StartupError(
                f"--override-tensor names {place}, but there is only {', '.join(places)}."
            )
    return [(pattern.encode(), places[place]) for pattern, place in rules]


def _packed(overrides: Mapping[str, Value]) -> bytes:
    """As an array that ends with an empty key."""

    def pack(key: str, value: Value) -> bytes:
        kind = type(value).__name__
        data = value.encode() if isinstance(value, str) else struct.pack(_CODES[kind], value)
        return _OVERRIDE.pack(bindings.ENUMS["LLAMA_KV_OVERRIDE_TYPE"][kind], key.encode(), data)

    return b"".join(starmap(pack, overrides.items())) + bytes(_OVERRIDE.size)


def _place(params: bindings.llama_model_params, weights: Weights) -> None:
    """Each array ends with a null, and `params` keeps it alive."""
    settings, gpus, layers = weights.settings, weights.gpus, weights.placement.layers
    params.devices = (ctypes.c_void_p * (len(gpus) + 1))(*(gpu.handle for gpu in gpus))
    params.n_gpu_layers = sum(layers)
    shares: Sequence[float] = layers
    if gpus and settings.split_mode in ("row", "tensor"):
        params.split_mode = bindings.ENUMS["LLAMA_SPLIT_MODE"][settings.split_mode]
        params.main_gpu, shares = settings.main_gpu, settings.tensor_split
    params.tensor_split = (ctypes.c_float * api.llama_max_devices())(*shares)
    if overrides := _overrides(weights):
        array = bindings.llama_model_tensor_buft_override * (len(overrides) + 1)
        params.tensor_buft_overrides = array(
            *starmap(bindings.llama_model_tensor_buft_override, overrides)
        )
    params.use_extra_bufts = loaded().spec.repacks
    params.load_mtp = settings.speculate == "mtp"
    params.load_mode, params.no_alloc = _load_mode(weights), weights.is_simulated


def not_a_model(path: Path, what: str) -> StartupError:
    return StartupError(
        f"{path} is {what}. It is not a model itself. Name the model's own GGUF, which is usually "
        "the larger file beside it."
    )


def _explain(path: Path, cause: str) -> StartupError:
    if "CLIP cannot be used as main model" in cause:
        return not_a_model(path, "a vision projector (mmproj), which goes after --mmproj")
    if unknown := re.search(r"unknown (model architecture|pre-tokenizer type): '(.*?)'", cause):
        return StartupError(
            f"{path} has the {unknown[1]} {unknown[2]!r}, which llama.cpp {pinned.RELEASE} does "
            "not know. The file is not damaged. If the model is new, update Tapster; if it does "
            "not write text, choose a chat model."
        )
    return explain(
        f"{path} did not load",
        cause,
        _REMEDIES,
        in_ram="Close other programs, or use a smaller quantisation.",
        on_gpu="Lower --gpu-layers, or use a smaller quantisation.",
    )


class Model:
    def __init__(
        self,
        path: Path,
        weights: Weights | None = None,
        report: ReportProgress | None = None,
        overrides: Mapping[str, Value] | None = None,
    ) -> None:
        """With no `weights`, only the vocabulary and the metadata are loaded, with `overrides`."""

        def on_progress(share: float, _: object) -> bool:
            if report:
                report(share)
            return True

        params = api.llama_model_default_params()
        params.progress_callback = bindings.llama_progress_callback(on_progress)
        params.vocab_only = weights is None
        self.overrides = weights.overrides if weights else overrides or {}
        params.kv_overrides = _packed(self.overrides)
        if weights:
            _place(params, weights)
        self.handle = api.llama_model_load_from_file(str(path).encode(), params)
        if not self.handle:
            raise _explain(path, take_errors())
        self.adapters: list[int] = []
        self.is_on_gpu = weights is not None and any(weights.placement.layers)

    def load_adapter(self, path: Path) -> None:
        handle = api.llama_adapter_lora_init(self.handle, str(path).encode())
        if not handle:
            raise explain(
                f"The adapter {path} did not load",
                take_errors(),
                {"": "It must be a LoRA in GGUF form, made for this model."},
                in_ram="Close other programs.",
                on_gpu="Lower --gpu-layers.",
            )
        if api.llama_adapter_get_alora_n_invocation_tokens(handle):
            raise StartupError(f"{path} is an activated LoRA, which Tapster does not support.")
        self.adapters.append(handle)

    def close(self) -> None:
        api.llama_model_free(self.handle)

    def metadata(self, key: str) -> str | None:
        if (value := self.overrides.get(key)) is not None:
            return value if isinstance(value, str) else str(value).lower()
        size = api.llama_model_meta_val_str(self.handle, key.encode(), None, 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        api.llama_model_meta_val_str(self.handle, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    @property
    def architecture(self) -> str:
        return self.metadata("general.architecture") or ""

    def setting(self, key: str) -> str | None:
        return self.metadata(f"{self.architecture}.{key}")

    def number(self, key: str) -> int | None:
        """None also for a value that differs from layer to layer."""
        value = self.setting(key)
        return int(value) if value and value.isdigit() else None

    @property
    def parameters(self) -> int:
        return int(api.llama_model_n_params(self.handle))

    @property
    def vocabulary_size(self) -> int:
        return int(api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.handle)))

    @property
    def sliding_window(self) -> int:
        return int(api.llama_model_n_swa(self.handle))

    @property
    def has_recurrent_state(self) -> bool:
        return bool(
            api.llama_model_is_recurrent(self.handle) or api.llama_model_is_hybrid(self.handle)
        )

    @property
    def has_rope(self) -> bool:
        return bool(api.llama_model_rope_type(self.handle) != bindings.LLAMA_ROPE_TYPE_NONE)

    @property
    def has_plain_rope(self) -> bool:
        plain = (bindings.LLAMA_ROPE_TYPE_NORM, bindings.LLAMA_ROPE_TYPE_NEOX)
        return api.llama_model_rope_type(self.handle) in plain

    @property
    def writes_text(self) -> bool:
        return not (
            api.llama_model_has_encoder(self.handle)
            or api.llama_model_is_diffusion(self.handle)
            or self.setting("attention.causal") == "false"
        )
