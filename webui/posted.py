"""Reads the page's forms."""

import hashlib
import inspect
import secrets
from collections.abc import Callable
from typing import Any, BinaryIO
from urllib.parse import quote

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from tapster.presets.managing.versions import Stale
from tapster.proxy.http.errors import HttpError
from tapster.webui.limits import MOST_FORM_BYTES, MOST_MESSAGE_CHARACTERS
from tapster.webui.rendering import HEADERS

_MOST_FILES = 10_000


def tidy(text: str) -> str:
    if len(text) > MOST_MESSAGE_CHARACTERS:
        raise HttpError(413, f"A text is over the limit of {MOST_MESSAGE_CHARACTERS:,} characters.")
    return text.replace("\r\n", "\n").strip().encode(errors="replace").decode()


class Posted:
    def __init__(self, form: FormData) -> None:
        self._form = form

    def texts(self, name: str) -> tuple[str, ...]:
        """Without the empty ones."""
        values = (tidy(value) for value in self._form.getlist(name) if isinstance(value, str))
        return tuple(filter(None, values))

    def text(self, name: str) -> str:
        return next(iter(self.texts(name)), "")

    def raw(self, name: str) -> str:
        value = self._form.get(name)
        return value if isinstance(value, str) else ""

    def has(self, name: str) -> bool:
        return name in self._form

    def files(self, name: str) -> list[tuple[str, BinaryIO]]:
        uploads = (value for value in self._form.getlist(name) if isinstance(value, UploadFile))
        return [(upload.filename, upload.file) for upload in uploads if upload.filename]


def form_route(
    path: str, handle: Callable[[Request, Posted], Any], most_bytes: int = MOST_FORM_BYTES
) -> Route:
    """A handler that is no coroutine runs in a thread, as Starlette's own do."""

    async def endpoint(request: Request) -> Response:
        # The server holds a body to its stated length, so a chunked one is the only way round.
        if "transfer-encoding" in request.headers:
            raise HttpError(411, "A form must state its length.")
        if int(request.headers.get("content-length", 0)) > most_bytes:
            raise HttpError(413, f"That is over the limit of {most_bytes >> 20} MiB.")
        async with request.form(max_files=_MOST_FILES, max_part_size=MOST_FORM_BYTES) as form:
            try:
                if inspect.iscoroutinefunction(handle):
                    response: Response = await handle(request, Posted(form))
                else:
                    response = await run_in_threadpool(handle, request, Posted(form))
            except Stale as error:
                headers = HEADERS | {"Tapster-Version": quote(error.version)}
                return PlainTextResponse(str(error), 409, headers)
        return response

    return Route(path, endpoint, methods=["POST"])


def new_id(request: Request) -> str:
    """The same when one page asks the same thing again, so that it is made only once."""
    visit = request.headers.get("tapster-visit") or secrets.token_hex()
    return hashlib.sha256(f"{visit} {request.url.path}".encode()).hexdigest()[:16]
