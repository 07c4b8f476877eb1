"""The config file's keys, and how flags are laid over them."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import platformdirs
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, field_validator
from pydantic_core import ErrorDetails

from tapster.native.embeddings import Pooling
from tapster.native.errors import StartupError
from tapster.native.request import Offset
from tapster.native.settings import CacheSettings, ModelSettings, Positive, Settings, Word, as_list
from tapster.presets.families.chat_formats.named import NAMES
from tapster.presets.files.schema import nearest, read_sampling
from tapster.presets.settings import forms
from tapster.proxy import llama_cpp_config


def _as_names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        return value
    return [tidy for name in names if (tidy := name.strip().lower().rstrip("/"))]


def _as_paths(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if str(item).strip()]


Names = Annotated[tuple[str, ...], BeforeValidator(_as_names)]


Key = Annotated[str, Field(coerce_numbers_to_str=True)]
BackendKind = Literal[
    "tapster", "llama-server", "koboldcpp", "koboldai", "vllm", "sglang", "tabbyapi",
    "text-generation-webui", "ollama", "llama-cpp-python", "openai", "horde",
]  # fmt: skip


def _known_format(name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{name!r} is no chat format for text.{nearest(name, NAMES)}".rstrip("."))
    return name


def _address(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{text!r} is no http or https address")
    if parts.username or parts.query:
        raise ValueError("an address holds no key or query; use backend_key")
    return url


def _checked_sampling(table: dict[str, Any]) -> dict[str, Any]:
    read_sampling(table)
    return table


class AdapterEntry(Settings):
    path: str
    name: Annotated[Key, Field(pattern="^[^:,]+$")] | None = None
    scale: Offset = 1


def _as_adapters(value: Any) -> Any:
    """Each is a table, FILE or FILE:SCALE."""
    items = value if isinstance(value, list | tuple) else [value]
    return [
        dict(zip(("path", "scale"), forms.scaled(item), strict=True))
        if isinstance(item, str)
        else item
        for item in items
        if str(item).strip()
    ]


class ModelEntry(ModelSettings):
    model: str | None = None
    alias: Key | None = None
    unload_after: Positive | None = None
    repack: bool = True
    chat_format: Annotated[str, Word, AfterValidator(_known_format)] | None = None
    hf_pretrained_model_name_or_path: str | None = None
    hf_tokenizer_config_path: str | None = None
    chat_template_file: str | None = None
    lora: Annotated[tuple[AdapterEntry, ...], BeforeValidator(_as_adapters)] = ()
    lora_init_without_apply: bool = False
    mmproj: str | None = None
    mmproj_auto: bool = True
    mmproj_offload: bool = True
    image_min_tokens: Annotated[int, Field(ge=4, le=16384)] | None = None
    image_max_tokens: Annotated[int, Field(ge=16, le=16384)] | None = None
    defaults: Annotated[dict[str, Any], AfterValidator(_checked_sampling)] = Field(
        default_factory=dict
    )
    backend: Annotated[
        tuple[Annotated[str, AfterValidator(_address)], ...], BeforeValidator(as_list)
    ] = ()
    backend_kind: Annotated[BackendKind, Word] | None = None
    backend_key: Key | None = None
    backend_timeout: Positive = 600


_OF_THE_MACHINE = {
    *("threads", "threads_batch", "device", "split_mode", "main_gpu", "tensor_split", "repack"),
    *("gpu_memory", "fit_target", "rpc_servers", "mmap", "mlock", "flash_attn", "unload_after"),
}


def _carried_over(entry: ModelEntry) -> ModelEntry:
    """What is set beside a model's name is that model's own, unless it describes the machine."""
    keys = _OF_THE_MACHINE if entry.model or entry.backend else entry.model_fields_set
    keys = keys & entry.model_fields_set - {"model"}
    return ModelEntry(**{key: getattr(entry, key) for key in keys})


class Config(Settings):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 5001
    api_key: Key | None = None
    api_keys: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    no_api_key: bool = False
    allowed_hosts: Names = ()
    allowed_origins: Names = ()
    ssl_cert_file: Path | None = None
    ssl_key_file: Path | None = None
    show_prompts: bool = False
    launch: bool = False
    models_dir: Annotated[tuple[str, ...], BeforeValidator(_as_paths)] = ()
    data_dir: Path = Field(default_factory=lambda: platformdirs.user_data_path("tapster", False))
    llama_build: Annotated[Literal["auto", "cuda", "vulkan", "metal", "cpu", "source"], Word] = (
        "auto"
    )
    llama_dir: Path | None = None
    llama_mirror: Annotated[str, AfterValidator(_address)] | None = None
    embedding_model: str | None = None
    reranker_model: str | None = None
    embedding_ctx_size: Annotated[int, Field(ge=32, le=32768)] = 2048
    embedding_gpu: bool = False
    pooling: Annotated[Pooling, Word] | None = None
    cache: CacheSettings = CacheSettings()
    models: tuple[ModelEntry, ...] = ()
    _for_chosen: ModelEntry | None = None

    @field_validator("allowed_origins")
    @classmethod
    def _origins_have_schemes(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        for origin in origins:
            if "://" not in origin and origin not in ("*", "null"):
                raise ValueError(f"write {origin!r} with its scheme, as in http://{origin}")
        return origins

    @field_validator("models")
    @classmethod
    def _aliases_differ(cls, models: tuple[ModelEntry, ...]) -> tuple[ModelEntry, ...]:
        aliases = [entry.alias.casefold() for entry in models if entry.alias]
        if twice := next((alias for alias in aliases if aliases.count(alias) > 1), None):
            raise ValueError(
                f"two have the alias {twice!r}. List several servers under one backend"
            )
        return models

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.api_key, *self.api_keys) if self.api_key else self.api_keys

    @property
    def for_chosen(self) -> ModelEntry:
        """The flags and keys that hold for a model which is chosen on the page."""
        return self._for_chosen or _carried_over(self.models[0])

    def without_models(self) -> "Config":
        """For a start at which the owner chooses. The first's settings go to that choice."""
        config = self.model_copy(update={"models": ()})
        config._for_chosen = _carried_over(self.models[0].model_copy(update={"model": None}))
        return config

    @property
    def cache_folder(self) -> Path:
        return self.data_dir / "cache"


_TABLES: dict[str, type[Settings]] = {"cache": CacheSettings, "models": ModelEntry}
KOBOLD_SUFFIXES = (".kcpps", ".kcppt")
_PATH_KEYS = (
    "model",
    "hf_pretrained_model_name_or_path",
    "hf_tokenizer_config_path",
    "chat_template_file",
    "mmproj",
    "model_draft",
)
# A flag's name is its key's, except for these.
CACHE_FLAGS = {
    "cache_mode": "mode",
    "heal": "heal",
    "idle_seconds": "idle_seconds",
    "cache_noticed_seconds": "noticed_seconds",
    "cache_ram": "ram_mib",
    "cache_disk": "disk_mib",
}


def load_config(path: Path | None, flags: dict[str, Any]) -> Config:
    """Flags win over the file. The model flags apply to the first of `[[models]]`."""
    stored = _read(path) if path else Config()
    table = stored.model_dump(exclude_unset=True)
    first, *others = table.get("models") or [{}]
    cache, first_was_remote = table.get("cache", {}), "backend" in first
    for name, value in flags.items():
        if name in CACHE_FLAGS:
            cache[CACHE_FLAGS[name]] = value
        elif name == "defaults" and isinstance(value, dict):
            first[name] = first.get(name, {}) | value
        else:
            (first if name in ModelEntry.model_fields else table)[name] = value
    for flag, rival in (("rope_scale", "rope_freq_scale"), ("rope_freq_scale", "rope_scale")):
        if flag in flags and rival not in flags:
            first.pop(rival, None)
    if "backend" in flags and "model" not in flags and not first_was_remote:
        first.pop("model", None)
        first["alias"] = flags.get("alias")
    if "model" in flags and "alias" not in flags:
        first.pop("alias", None)
    if "mmproj" not in flags and flags.get("mmproj_auto") is False:
        first.pop("mmproj", None)
    if flags.get("no_api_key") and "api_key" not in flags:
        table.pop("api_key", None)
        table.pop("api_keys", None)
    try:
        config = Config.model_validate({**table, "cache": cache, "models": [first, *others]})
    except ValidationError as error:
        raise StartupError(_explain_flag(error.errors()[0])) from error
    return config.model_copy(update={"data_dir": config.data_dir.expanduser()})


def _read(path: Path) -> Config:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() in KOBOLD_SUFFIXES:
            raise StartupError(
                f"{path} holds KoboldCpp's flags, which only the tapster command reads."
            )
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        table = llama_cpp_config.translate(text, path) if is_json else tomllib.loads(text)
        config = Config.model_validate(table)
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}. Check the path after --config.") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8. Save it as UTF-8 and start again.") from error
    except tomllib.TOMLDecodeError as error:
        raise StartupError(
            f"{path} is not valid TOML: {error}. Put a Windows path in 'single quotes'."
        ) from error
    except ValidationError as error:
        raise StartupError(f"{path}: {_explain_key(error.errors()[0])}") from error
    return _relative_to(config, path.parent)


def _relative_to(config: Config, folder: Path) -> Config:
    """A relative path in the file starts at the file, wherever Tapster is started."""

    def beside(table: Settings, *keys: str) -> dict[str, Any]:
        names = {key: name for key in keys if (name := getattr(table, key))}
        return {
            key: str(folder / name) for key, name in names.items() if os.path.exists(folder / name)
        }

    def moved(entry: ModelEntry) -> ModelEntry:
        lora = tuple(adapter.model_copy(update=beside(adapter, "path")) for adapter in entry.lora)
        return entry.model_copy(update=beside(entry, *_PATH_KEYS) | {"lora": lora})

    models = tuple(map(moved, config.models))
    data_dir = folder / config.data_dir.expanduser()
    paths = {key: getattr(config, key) for key in ("llama_dir", "ssl_cert_file", "ssl_key_file")}
    models_dir = tuple(str(folder / os.path.expanduser(path)) for path in config.models_dir)
    return config.model_copy(
        update={"models": models, "data_dir": data_dir, "models_dir": models_dir}
        | {key: folder / path.expanduser() for key, path in paths.items() if path}
        | beside(config, "embedding_model", "reranker_model")
    )


def _table_and_key(problem: ErrorDetails) -> tuple[str, str]:
    names = [part for part in problem["loc"] if isinstance(part, str)]
    table = names.pop(0) if names and names[0] in _TABLES else ""
    return table, names[0] if names else ""


def _explain_key(problem: ErrorDetails) -> str:
    table, key = _table_and_key(problem)
    where = ".".join(filter(None, (table, key))) or "the top level"
    if where == "models" and problem["type"] == "tuple_type":
        return "write [[models]], with two pairs of brackets, above each model."
    if key == "lora" and problem["type"] in ("extra_forbidden", "missing"):
        return "each table in lora has a path, and may have a name and a scale."
    if problem["type"] != "extra_forbidden":
        return f"{where}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."
    homes: dict[str, type[Settings]] = {
        "above the first table": Config,
        "under [cache]": CacheSettings,
        "under [[models]]": ModelEntry,
    }
    for place, settings in homes.items():
        if key in settings.model_fields:
            return f"{key} belongs {place}."
    return f"{where} is not a setting.{nearest(key, _TABLES.get(table, Config).model_fields)}"


def _explain_flag(problem: ErrorDetails) -> str:
    table, key = _table_and_key(problem)
    if table == "cache":
        key = next(flag for flag, name in CACHE_FLAGS.items() if name == key)
    return (
        f"--{key.replace('_', '-')}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."
        if key
        else f"{problem['msg']}."
    )
