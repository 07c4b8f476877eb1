"""Reads the page's forms."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import BinaryIO

from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request

from tapster.native.errors import RequestError
from tapster.proxy.http.errors import HttpError
from tapster.webui.limits import MOST_FORM_BYTES, MOST_MESSAGE_CHARACTERS, MOST_UPLOAD_BYTES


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

    def number(self, name: str, label: str) -> float | None:
        try:
            value = float(self.text(name).replace(",", ".")) if self.text(name) else None
        except ValueError as error:
            raise RequestError(f"{label} must be a number.") from error
        return int(value) if value is not None and value.is_integer() else value

    def files(self, name: str) -> list[tuple[str, BinaryIO]]:
        uploads = (value for value in self._form.getlist(name) if isinstance(value, UploadFile))
        return [(upload.filename, upload.file) for upload in uploads if upload.filename]


@asynccontextmanager
async def uploaded(request: Request, most_bytes: int = MOST_UPLOAD_BYTES) -> AsyncIterator[Posted]:
    # The server holds a body to its stated length, so a chunked one is the only way round.
    if "transfer-encoding" in request.headers:
        raise HttpError(411, "A form must state its length.")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise HttpError(413, f"That is over the limit of {most_bytes >> 20} MiB.")
    async with request.form(max_part_size=MOST_FORM_BYTES) as form:
        yield Posted(form)


async def posted(request: Request) -> Posted:
    async with uploaded(request, MOST_FORM_BYTES) as form:
        return form
