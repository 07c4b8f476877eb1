"""Opens the port first and loads the model behind it, so that frontends get an answer meanwhile."""

import asyncio
import logging
import os
import signal
import socket
import ssl
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import uvicorn

from tapster.cli import data_folder, handover
from tapster.cli.app import build_app
from tapster.cli.browser import open_in_browser
from tapster.cli.listening import open_port, tls_context, url_of
from tapster.cli.log_file import log_to_file
from tapster.cli.starting import Start, load_first_model, plan_start
from tapster.native.cache.disk.file_names import KEPT_DAYS
from tapster.native.stop_signals import STOP_SIGNALS, on_console_close
from tapster.presets.files import roster
from tapster.presets.files.library import Library
from tapster.proxy.config import Config
from tapster.proxy.http.keys import Keys
from tapster.proxy.http.origins import Origins
from tapster.proxy.http.phone import Phone
from tapster.proxy.progress import reporting
from tapster.proxy.remembered import Remembered
from tapster.proxy.serving.embedders import Embedders
from tapster.proxy.serving.janitor import look_after_cache
from tapster.proxy.serving.model_library import ModelLibrary
from tapster.proxy.serving.problems import Problems
from tapster.proxy.serving.service import Service
from tapster.webui.controls import Controls
from tapster.webui.limits import MOST_SOCKET_BYTES
from tapster.webui.site import Site

log = logging.getLogger(__name__)

_WATCH_SECONDS = 10
_READY = """
Tapster is serving {what}. Chat at {url}, or in SillyTavern choose one:

  Text Completion, type KoboldCpp, llama.cpp or Generic   {url}
  Chat Completion, source Custom                          {url}/v1
  KoboldAI Classic                                        {url}/api
"""


@dataclass(frozen=True)
class Surroundings:
    url: str = ""
    port: int = 0
    tls: ssl.SSLContext | None = None
    # Why the data folder cannot be written, if so.
    folder_problem: str | None = None
    log_file: Path | None = None
    problems: Problems = field(default_factory=Problems)
    # Started by a double click, so only the page can tell of a fault.
    is_program: bool = False


class Server(uvicorn.Server):
    def __init__(self, start: Start, remembered: Remembered, around: Surroundings) -> None:
        self._start, self._around, config = start, around, start.config
        cache_folder = None if around.folder_problem else config.cache_folder
        self._service = service = Service(config, cache_folder, remembered)
        self._embedders = Embedders(config)
        self._controls = Controls(
            ModelLibrary(config, remembered, service.models, self._embedders),
            Keys(config, remembered),
            Origins(config, remembered),
            Phone(config, remembered, around.port, self._serve_phones),
            around.problems,
            around.log_file,
            self.stop,
        )
        self._site = Site(service, self._controls, around.folder_problem)
        self._for_phones: uvicorn.Server | None = None
        self.failure: Exception | None = None
        super().__init__(
            uvicorn.Config(
                build_app(config, service, self._embedders, self._site, self._controls),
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
        self.config.ssl = self._around.tls
        await super().startup(sockets)
        works = [self._load_and_watch(), look_after_cache(self._service)]
        works += [self._controls.phone.restore(), _watch_characters(self._service.library)]
        if not self._around.folder_problem:
            works.append(handover.receive(self._controls.models, self._around.url))
        self._tasks = list(map(asyncio.create_task, works))
        if self._start.config.launch:
            has_model = self._start.config.models or self._start.remembered_model
            open_in_browser(self._around.url + ("/" if has_model else "/ui/models"))

    async def _serve_phones(self, listeners: list[socket.socket]) -> None:
        if old := self._for_phones:
            # It waits for its requests, among which may be the one that asks for this.
            self._controls.models.spawn(old.shutdown())
            await asyncio.sleep(0)
        self._for_phones = uvicorn.Server(self.config) if listeners else None
        if self._for_phones:
            self._for_phones.lifespan = self.lifespan
            await self._for_phones.startup(listeners)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._controls.models.close()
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
        if self._for_phones:
            await self._for_phones.shutdown()
        await super().shutdown(sockets)
        await self._site.close()

    async def _load_and_watch(self) -> None:
        library, is_program = self._controls.models, self._around.is_program
        try:
            await library.load_embedders(must_stay_up=is_program)
            await load_first_model(self._start, library, must_stay_up=is_program)
            print(self._greeting(), flush=True)
            if not is_program:
                await self._service.models.watch()
        except Exception as error:
            # Ctrl-C also reaches a compiler or a converter, whose end is then no failure.
            if not self.should_exit:
                # `serve` raises it again.
                self.failure, self.should_exit = error, True

    def _greeting(self) -> str:
        model, url = self._service.models.usual, self._around.url
        if model is None or (model.is_local and not model.context):
            return f"\nTapster has no model loaded. Choose one at {url}/ui/models\n"
        what = f"with a context of {model.context} tokens" if model.context else "once it answers"
        return _READY.format(what=f"{model.name} {what}", url=url)

    def stop(self, *_: object) -> None:
        self.should_exit = True


async def _watch_characters(library: Library) -> None:
    """A request looks at only some of a large library's files, so this looks at them all."""
    while True:
        with suppress(OSError):
            await asyncio.to_thread(roster.everyone, library, looks_closely=True)
        await asyncio.sleep(_WATCH_SECONDS)


def serve(config: Config, problems: Problems, *, is_program: bool = False) -> None:
    """Returns once it has been told to stop."""
    with ExitStack() as stack:
        folder_problem = stack.enter_context(data_folder.claim(config.data_dir))
        if is_program and folder_problem and data_folder.is_claimed(config.data_dir):
            open_in_browser(handover.send(config)).join()
            return
        tls, log_file = tls_context(config), None
        may_move = is_program and "port" not in config.model_fields_set
        listener = stack.enter_context(open_port(config, may_move=may_move))
        if folder_problem:
            log.warning(
                "%s Until then the disk cache and the chat page's chats are off.", folder_problem
            )
        else:
            log_file = stack.enter_context(log_to_file(config.data_dir))
            _announce_files(config, log_file)
        remembered = Remembered(config.data_dir, folder_problem)
        url, port = url_of(listener, config), listener.getsockname()[1]
        around = Surroundings(url, port, tls, folder_problem, log_file, problems, is_program)
        start = plan_start(config, remembered, wants_starter=not is_program)
        server = Server(start, remembered, around)
        # uvicorn takes over some of these, and raises them again once it has shut down.
        for number in STOP_SIGNALS:
            # nohup has a program ignore the terminal's closing.
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, server.stop)
        on_console_close(server.stop)
        server.run([listener])
        if server.failure:
            raise server.failure


def _announce_files(config: Config, log_file: Path) -> None:
    log.info("The log is kept in %s.", log_file)
    if config.cache.disk_mib and not all(model.backend for model in config.models):
        log.info(
            "Chats are kept in %s until they have been unused for %d days. Status can forget "
            "them, and --cache-disk 0 keeps none.",
            config.cache_folder,
            KEPT_DAYS,
        )
