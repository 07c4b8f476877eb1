"""Opens the port first and loads the model behind it, so that frontends get an answer meanwhile."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import sys
from contextlib import ExitStack

import uvicorn

from tapster.cli import data_folder
from tapster.cli.app import build_app
from tapster.cli.log_file import log_to_file
from tapster.native.cache.disk.file_names import KEPT_DAYS
from tapster.native.errors import StartupError
from tapster.native.stop_signals import STOP_SIGNALS, on_console_close
from tapster.proxy.config import Config
from tapster.proxy.progress import reporting
from tapster.proxy.serving.embedders import Embedders
from tapster.proxy.serving.janitor import look_after_cache
from tapster.proxy.serving.service import Service
from tapster.webui.limits import MOST_SOCKET_BYTES
from tapster.webui.site import Site

log = logging.getLogger(__name__)

# The Fetch standard's bad ports above 1023. Node's fetch refuses them too.
_BLOCKED_PORTS = {
    1719, 1720, 1723, 2049, 3659, 4045, 4190, 5060, 5061, 6000, 6566, *range(6665, 6670), 6679,
    6697, 10080,
}  # fmt: skip
_READY = """
Tapster is serving {what}. Chat at {url}, or in SillyTavern choose one:

  Text Completion, type KoboldCpp, llama.cpp or Generic   {url}
  Chat Completion, source Custom                          {url}/v1
  KoboldAI Classic                                        {url}/api
"""


class _Server(uvicorn.Server):
    def __init__(self, config: Config, url: str, folder_problem: str | None) -> None:
        self._url = url
        cache_folder = None if folder_problem else config.cache_folder
        self._service = service = Service(config, cache_folder)
        self._embedders = Embedders(config)
        self._site = Site(service, folder_problem)
        self.failure: Exception | None = None
        super().__init__(
            uvicorn.Config(
                build_app(service, self._embedders, self._site, config),
                log_config=None,
                access_log=False,
                proxy_headers=False,
                lifespan="off",
                ws="websockets-sansio",
                ws_max_size=MOST_SOCKET_BYTES,
                # Frontends keep a connection while the user types, and fail if it closes.
                timeout_keep_alive=600,
                timeout_graceful_shutdown=2,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._loading = asyncio.create_task(self._load_and_watch())
        self._janitor = asyncio.create_task(look_after_cache(self._service))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._loading.cancel()
        self._janitor.cancel()
        await asyncio.wait([self._loading, self._janitor])
        # First, so that running replies end with a reason and hold no connection open.
        closing = asyncio.gather(self._service.close(), self._embedders.close())
        with reporting("Writing the cache to disk, which a second Ctrl-C skips"):
            while not (closing.done() or self.force_exit):
                await asyncio.wait([closing], timeout=0.1)
        if self.force_exit:
            # A second Ctrl-C does not wait for the disk cache. The engine ends with its pipe.
            await self._site.close()
            sys.stderr.flush()
            os._exit(0)
        await closing
        await super().shutdown(sockets)
        await self._site.close()

    async def _load_and_watch(self) -> None:
        try:
            await self._embedders.load()
            await self._service.models.start()
            model = self._service.models.latest
            what = (
                f"with a context of {model.context} tokens" if model.context else "once it answers"
            )
            ready = _READY.format(what=f"{model.name} {what}", url=self._url)
            print(ready, flush=True)
            await self._service.models.watch()
        except Exception as error:
            # Ctrl-C also reaches a compiler or a converter, whose end is then no failure.
            if not self.should_exit:
                # `serve` raises it again.
                self.failure, self.should_exit = error, True

    def stop(self, *_: object) -> None:
        self.should_exit = True


def _listen(config: Config) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        address = socket.getaddrinfo(config.host, config.port, family, socket.SOCK_STREAM)[0][4]
        is_local = ipaddress.ip_address(address[0]).is_loopback
        if not (is_local or config.keys or config.no_api_key):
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
    """Returns once it has been told to stop."""
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(config))
        folder_problem = stack.enter_context(data_folder.claim(config.data_dir))
        if not folder_problem:
            log.info("The log is kept in %s.", stack.enter_context(log_to_file(config.data_dir)))
        if (
            not folder_problem
            and config.cache.disk_mib
            and not all(m.backend for m in config.models)
        ):
            log.info(
                "Chats are kept in %s until they have been unused for %d days. Status can forget "
                "them, and --cache-disk 0 keeps none.",
                config.cache_folder,
                KEPT_DAYS,
            )
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        if port in _BLOCKED_PORTS:
            log.warning(
                "Browsers refuse port %d, so the chat page will not open. Choose another --port.",
                port,
            )
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        server = _Server(config, url, folder_problem)
        # uvicorn takes over some of these, and raises them again once it has shut down.
        for number in STOP_SIGNALS:
            # nohup has a program ignore the terminal's closing.
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, server.stop)
        on_console_close(server.stop)
        server.run([listener])
        if server.failure:
            raise server.failure
