"""The kinds of server, as kinds.toml describes them."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from tapster.native.frozen import Frozen


class ServerKind(Frozen):
    name: str
    title: str
    protocol: Literal["openai", "llamacpp", "koboldcpp", "koboldai", "ollama", "horde"]
    text_path: str
    chat_path: str = ""
    chat_like: str = ""
    abort_path: str = ""
    settings: dict[str, str]
    constraints: dict[str, str] = Field(default_factory=dict)
    chat_constraints: dict[str, str] = Field(default_factory=dict)
    ranges: dict[str, tuple[int | float, int | float]] = Field(default_factory=dict)
    # The fields that make it go on with a last assistant message; None if it cannot.
    continuing: dict[str, bool] | None = None
    tokenize: tuple[str, str, str, str] | None = None
    detokenize: tuple[str, str] | None = None
    # Whether it takes `cache_salt`, which keeps callers apart in its cache, and `store`.
    takes_salt: bool = False
    takes_store: bool = False
    most_stops: int = 1024
    takes_ids: bool = False
    # It drops the start of a prompt that is too long, and says nothing.
    cuts_silently: bool = False
    # With 1, it is sent one request at a time.
    parallel: int = 16


def _read() -> dict[str, ServerKind]:
    tables: dict[str, dict[str, Any]] = {}
    for name, own in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items():
        base = tables.get(own.pop("like", ""), {})
        merged = {key: base.get(key, {}) | own.get(key, {}) for key in ("settings", "constraints")}
        tables[name] = base | own | merged
    return {name: ServerKind(name=name, **table) for name, table in tables.items()}


KINDS = _read()
