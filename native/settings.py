"""How a model is loaded and how much the cache may keep. Names follow llama-server's flags."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tapster.native import key_overrides
from tapster.native.adapters import AdapterFile
from tapster.native.request import CacheMode


def tidy_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _as_word(value: Any) -> Any:
    if isinstance(value, bool):
        return "on" if value else "off"
    return value.strip().lower() if isinstance(value, str) else value


def _as_switch_word(value: Any) -> Any:
    word = _as_word(value)
    spellings = {
        "1": "on",
        "true": "on",
        "enabled": "on",
        "0": "off",
        "false": "off",
        "disabled": "off",
        "-1": "auto",
    }
    return spellings.get(str(word), word)


def _as_layers(value: Any) -> Any:
    return "all" if value in (-1, "-1") else _as_word(value)


def as_list(value: Any) -> Any:
    """A list, or text with commas. Empty entries are left out."""
    items = value.split(",") if isinstance(value, str) else value
    if not (isinstance(items, list) and all(isinstance(item, str | int) for item in items)):
        return value
    return [text for item in items if (text := str(item).strip())]


def _as_numbers(value: Any) -> Any:
    """One number, a list, or text with commas, slashes or spaces between them."""
    items = value if isinstance(value, list | tuple) else [value]
    return [part for item in items for part in re.split(r"[,/\s]+", str(item)) if part]


def _as_overrides(value: Any) -> Any:
    """A comma parts two rules only after a place, since a pattern may hold commas too."""
    items = [value] if isinstance(value, str) else value
    if not (isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)):
        return value
    rules = (rule for item in items for rule in re.findall(r"[^,][^=]*(?:=[^,]*)?", item))
    return [rule.strip() for rule in rules if rule.strip()]


def _checked_override(rule: str) -> str:
    pattern, _, place = rule.rpartition("=")
    if not (pattern and place):
        raise ValueError(f"write {rule!r} as PATTERN=PLACE, such as exps=CPU")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is no regular expression: {error}") from error
    return rule


# llama.cpp's own limit.
MOST_GPUS = 16
# A longer one would not fit the smallest batch.
_LONGEST_DRAFT = 31
PerGpu = Annotated[
    tuple[Annotated[float, Field(ge=0, le=1e9)], ...],
    Field(max_length=MOST_GPUS),
    BeforeValidator(_as_numbers),
]
Word = BeforeValidator(_as_word)
CacheType = Annotated[
    Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"], Word
]
Positive = Annotated[float, Field(gt=0, le=1e12)]
Threads = Annotated[int, Field(ge=1, le=512)]
GpuLayers = Annotated[
    Annotated[int, Field(ge=0, le=100_000)] | Literal["auto", "all"], BeforeValidator(_as_layers)
]
TokenCount = Annotated[int, Field(ge=32, le=2**24)]


class Settings(BaseModel):
    """A table of the config file, as people type it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        tidy: dict[str, Any] = {}
        for key, value in table.items():
            name = tidy_key(key)
            if name in tidy:
                raise ValueError(f"{name} is set twice, in different spellings")
            tidy[name] = value.strip() if isinstance(value, str) else value
        return {name: value for name, value in tidy.items() if value != ""}


class ModelSettings(Settings):
    ctx_size: TokenCount | None = None
    parallel: Annotated[int, Field(ge=1, le=32)] | None = None
    threads: Threads | None = None
    threads_batch: Threads | None = None
    gpu_layers: GpuLayers = "auto"
    device: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    split_mode: Annotated[Literal["none", "layer", "row", "tensor"], Word] = "layer"
    main_gpu: Annotated[int, Field(ge=0, lt=MOST_GPUS)] = 0
    tensor_split: PerGpu = ()
    gpu_memory: PerGpu = ()
    fit_target: PerGpu = (1024,)
    cpu_moe: bool = False
    n_cpu_moe: Annotated[int, Field(ge=0, le=100_000)] = 0
    override_tensor: Annotated[
        tuple[Annotated[str, AfterValidator(_checked_override)], ...],
        BeforeValidator(_as_overrides),
    ] = ()
    override_kv: Annotated[
        tuple[Annotated[str, AfterValidator(key_overrides.checked)], ...], BeforeValidator(as_list)
    ] = ()
    mmap: bool = True
    mlock: bool = False
    batch_size: TokenCount | None = None
    ubatch_size: TokenCount = 512
    flash_attn: Annotated[Literal["auto", "on", "off"], BeforeValidator(_as_switch_word)] = "auto"
    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    kv_offload: bool = True
    swa_full: bool = False
    rope_scaling: Annotated[Literal["none", "linear", "yarn"], Word] | None = None
    rope_scale: Positive | None = None
    rope_freq_base: Positive | None = None
    rope_freq_scale: Positive | None = None
    yarn_orig_ctx: TokenCount | None = None
    yarn_ext_factor: Annotated[float, Field(ge=0, le=1)] | None = None
    yarn_attn_factor: Positive | None = None
    yarn_beta_fast: Positive | None = None
    yarn_beta_slow: Positive | None = None
    rpc_servers: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    speculate: Annotated[Literal["on", "off", "mtp"], BeforeValidator(_as_switch_word)] = "on"
    model_draft: str | None = None
    draft_max: Annotated[int, Field(ge=0), AfterValidator(lambda n: min(n, _LONGEST_DRAFT))] = 15
    gpu_layers_draft: GpuLayers = "auto"

    @model_validator(mode="after")
    def _one_rope_scale(self) -> "ModelSettings":
        if self.rope_scale and self.rope_freq_scale:
            raise ValueError("rope_scale is the inverse of rope_freq_scale: set only one")
        return self


class CacheSettings(Settings):
    mode: Annotated[CacheMode, Word] = "auto"
    heal: bool = True
    idle_seconds: Annotated[float, Field(ge=0, le=1e9)] | None = None
    noticed_seconds: Annotated[float, Field(ge=0, le=3600)] = 0.2
    ram_mib: Annotated[float, Field(ge=0)] | None = None
    disk_mib: Annotated[float, Field(ge=0)] = 8192


@dataclass(frozen=True)
class TokenizerFile:
    """A tokenizer.json, and the spellings of its first and last token if they are known."""

    path: Path
    bos: str = ""
    eos: str = ""


@dataclass(frozen=True)
class ProjectorFile:
    path: Path
    # One that Tapster found by itself must not keep the model from starting.
    is_required: bool = True
    may_use_gpu: bool = True
    # For each picture, where the model lets them vary.
    least_tokens: int | None = None
    most_tokens: int | None = None


@dataclass(frozen=True)
class LibrarySpec:
    """A build of llama.cpp, and the way in which it is run."""

    folder: Path
    # A release has a back end for each generation of CPU. None leaves the choice to ggml.
    cpu_variant: str | None = None
    # Whether weights may be rearranged for the CPU's fastest kernels.
    repacks: bool = True
    uses_gpus: bool = True


@dataclass(frozen=True)
class EngineSpec:
    path: Path
    name: str
    settings: ModelSettings
    library: LibrarySpec
    cache: CacheSettings = field(default_factory=CacheSettings)
    cache_folder: Path | None = None
    tokenizer: TokenizerFile | None = None
    adapters: tuple[AdapterFile, ...] = ()
    projector: ProjectorFile | None = None
    # In place of what is free now, for a model that will take another's place.
    ram_free_bytes: int | None = None
