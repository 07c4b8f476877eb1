"""Finds out which kind of server an address is, and what model it runs."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from tapster.native.backend import ModelInfo
from tapster.native.errors import BackendError, RequestError
from tapster.proxy.backends.connection import Connection, WrongKey
from tapster.proxy.backends.kinds import KINDS, ServerKind
from tapster.proxy.config import ModelEntry

log = logging.getLogger(__name__)

_ASSUMED_CONTEXT = 4096
_OWNERS = {
    "tapster": "tapster", "llamacpp": "llama-server", "koboldcpp": "koboldcpp", "vllm": "vllm",
    "sglang": "sglang", "tabbyapi": "tabbyapi", "me": "llama-cpp-python",
}  # fmt: skip
# For the rest: a route that only this kind has, and a field of its answer.
_TELLTALES = (
    ("koboldcpp", "/api/extra/version", "version"),
    ("text-generation-webui", "/v1/internal/model/info", "model_name"),
    ("ollama", "/api/version", "version"),
    ("sglang", "/get_model_info", "model_path"),
    ("koboldai", "/api/v1/info/version", "result"),
    ("horde", "/api/v2/status/heartbeat", "message"),
)
_CONTROL = re.compile(r"<[|\uff5c][^\s|\uff5c]{1,40}[|\uff5c]>|<\w+_of_turn>|\[/?[A-Z_]{4,20}\]")


@dataclass(frozen=True)
class ServerInfo:
    kind: ServerKind
    info: ModelInfo
    # Its own name for the model, or nothing where it needs none.
    model: str
    # Text that a template begins with, and that the server would add a second time.
    added_bos: str = ""


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


async def _probe(connection: Connection, path: str, *, must_be_let_in: bool = False) -> Any:
    try:
        return await connection.ask("GET", path)
    except (BackendError, RequestError) as error:
        if must_be_let_in and isinstance(error, WrongKey):
            raise
        return None


async def discover(connection: Connection, entry: ModelEntry) -> ServerInfo:
    listed = _dig(await _probe(connection, "/v1/models", must_be_let_in=True), "data")
    cards = [card for card in listed if _dig(card, "id")] if isinstance(listed, list) else []
    card: dict[str, Any] = next((c for c in cards if c["id"] == entry.model), next(iter(cards), {}))
    kind = KINDS[
        entry.backend_kind or await _kind(connection, card, lists_models=listed is not None)
    ]
    model = entry.model or str(card.get("id", ""))
    shown = model
    context: Any = card.get("context_length") or card.get("max_model_len")
    props: Any = {}
    if kind.name in ("llama-server", "tabbyapi"):
        props = await _probe(connection, "/props", must_be_let_in=True)
        context = _dig(props, "default_generation_settings", "n_ctx")
    elif kind.name == "tapster":
        props = await _probe(connection, "/props")
    elif kind.protocol in ("koboldcpp", "koboldai"):
        context = _dig(await connection.ask("GET", "/api/v1/config/max_context_length"), "value")
        shown = _dig(await connection.ask("GET", "/api/v1/model"), "result")
    elif kind.protocol == "horde":
        connection.speak_to_horde()
    if kind.name in ("tabbyapi", "text-generation-webui"):
        # They list every model on their disk, and naming one may load it.
        path, key = (
            ("/v1/model", "id")
            if kind.name == "tabbyapi"
            else ("/v1/internal/model/info", "model_name")
        )
        model, shown = entry.model or "", entry.model or _dig(await _probe(connection, path), key)
    if not (entry.ctx_size or (isinstance(context, int) and context > 0)):
        context = _ASSUMED_CONTEXT
        log.warning(
            "%s does not tell its context size, so %d is assumed. Set --ctx-size.",
            connection.url,
            context,
        )

    template, bos, eos = (
        str(_dig(props, key) or "") if kind.name == "llama-server" else ""
        for key in ("chat_template", "bos_token", "eos_token")
    )
    added = bos and _dig(
        await connection.ask("POST", "/tokenize", {"content": "", "add_special": True}), "tokens"
    )
    info = ModelInfo(
        name=entry.alias or str(shown or kind.title),
        context=entry.ctx_size or context,
        parallel=kind.parallel,
        chat_template=template or None,
        bos=bos,
        eos=eos,
        control_spellings=tuple({bos, eos, *_CONTROL.findall(template)}),
        takes_messages=bool(kind.chat_path),
        tokenizes=kind.tokenize is not None,
        # A server that does not tell is left to refuse them itself.
        sees_pictures=bool(kind.chat_path) and _dig(props, "modalities", "vision") is not False,
    )
    log.info(
        "The backend at %s is %s, running %s with a context of %d.",
        connection.url,
        kind.title,
        shown or "any model",
        info.context,
    )
    return ServerInfo(kind, info, model, bos if added else "")


async def _kind(connection: Connection, card: dict[str, Any], *, lists_models: bool) -> str:
    if name := _OWNERS.get(str(card.get("owned_by")).lower()):
        return name
    for name, path, field in _TELLTALES:
        if _dig(await _probe(connection, path), field):
            return name
    if lists_models:
        return "openai"
    raise BackendError(
        f"{connection.url} answers, but like no server that Tapster knows. "
        "Check the address, or set backend_kind."
    )
