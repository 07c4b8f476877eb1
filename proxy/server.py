"""Opens the port first and loads the model behind it, so that frontends get an answer meanwhile."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from typing import TYPE_CHECKING

import uvicorn

from tapster.native.errors import StartupError
from tapster.presets.files.library import Library
from tapster.proxy.app import build_app
from tapster.proxy.config import Config
from tapster.proxy.model_files.locate import locate_model
from tapster.proxy.service import Service

if TYPE_CHECKING:
    from tapster.native.engine import Engine

log = logging.getLogger(__name__)

STARTER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_READY = """
Tapster is serving {name} with a context of {context} tokens. In SillyTavern, choose one:

  Text Completion, type KoboldCpp, llama.cpp or Generic   {url}
  Chat Completion, source Custom                          {url}/v1
  KoboldAI Classic                                        {url}/api
"""


class _Server(uvicorn.Server):
    def __init__(self, config: Config, url: str) -> None:
        self._settings, self._url = config, url
        self._service = Service(Library(config.data_dir))
        self._engine: Engine | None = None
        self.failure: Exception | None = None
        self.loader = threading.Thread(target=self._load_or_stop, daemon=True)
        app = build_app(self._service, config)
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                proxy_headers=False,
                lifespan="off",
                # Frontends keep a connection while the user types, and fail if it closes.
                timeout_keep_alive=600,
                timeout_graceful_shutdown=2,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.loader.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # First, so that running replies end with a reason and hold no connection open.
        self._service.detach("Tapster is shutting down.")
        if self._engine:
            await asyncio.to_thread(self._engine.close)
        await super().shutdown(sockets)

    def _load_or_stop(self) -> None:
        try:
            self._engine = engine = _load_engine(self._settings)
        except Exception as error:
            # The main thread raises it again.
            self.failure, self.should_exit = error, True
            return
        self._service.attach(engine)
        ready = _READY.format(name=engine.info.name, context=engine.info.context, url=self._url)
        print(ready.encode("ascii", "replace").decode(), flush=True)


def _load_engine(config: Config) -> "Engine":
    # Imported late: loading libllama may fail, and --help should not need it.
    from tapster.native.engine import Engine

    entry, *others = config.models
    if others:
        log.warning("Only the first of the %d [[models]] is served.", len(config.models))
    if entry.model is None:
        log.warning(
            "No model was named, so Tapster runs %s. It is only a starter: for a better one, add "
            "--model FILE.gguf or --model OWNER/REPO:Q4_K_M.",
            STARTER_MODEL,
        )
    file = locate_model(entry.model or STARTER_MODEL, config.data_dir / "models")
    return Engine(file.path, entry.alias or file.name, entry, config.cache, config.cache_folder)


def _listen(config: Config) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        address = socket.getaddrinfo(config.host, config.port, family, socket.SOCK_STREAM)[0][4]
        is_local = ipaddress.ip_address(address[0]).is_loopback
        if not (is_local or config.api_key or config.no_api_key):
            raise StartupError(
                f"Other machines can reach {config.host}, so set --api-key, or pass --no-api-key "
                "to let anyone on the network in."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"Cannot listen on {config.host} port {config.port}: {error}. If another server has "
            "the port, stop it or choose another --port."
        ) from error
    # Connections inherit it; without it each token could wait 40 ms for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(config: Config) -> None:
    """Returns after Ctrl-C or SIGTERM."""
    with _listen(config) as listener:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        server = _Server(config, f"http://{f'[{host}]' if ':' in host else host}:{port}")
        # uvicorn handles these, and raises them again once it has shut down.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        server.run([listener])
    if server.failure:
        raise server.failure
    if server.loader.is_alive():
        # A download or a load cannot be interrupted, and leaves nothing that needs cleaning up.
        sys.stderr.flush()
        os._exit(0)
