"""Reads a request's JSON body."""

import json
import re

from starlette.requests import Request

from tapster.native.errors import RequestError
from tapster.presets.settings.forms import Json
from tapster.proxy.http.errors import HttpError

MOST_BYTES = 16 * 2**20
# A chat sends all its pictures with every turn.
MOST_BYTES_WITH_PICTURES = 64 * 2**20
# Base64 that starts as a PNG, JPEG, WebP, GIF or BMP file does. JSON may escape a slash.
_PICTURE = re.compile(rb'[",](?:iVBORw0KGg|\\?/9j\\?/|UklGR|R0lGOD|Qk)[A-Za-z0-9+/\\_-]{256,}')
_TOO_LARGE = (
    f"The body is over the limit of {MOST_BYTES >> 20} MiB, "
    f"or {MOST_BYTES_WITH_PICTURES >> 20} MiB with its pictures."
)
MOST_DEPTH = 100
_TOO_DEEP = f"The body's JSON is nested too deeply: the limit is {MOST_DEPTH} levels."


async def read_body(request: Request) -> Json:
    """An empty body is an empty object, and a null is a field that was not sent."""
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MOST_BYTES_WITH_PICTURES:
            raise HttpError(413, _TOO_LARGE)
    if len(raw) > MOST_BYTES:
        pictures = sum(found.end() - found.start() for found in _PICTURE.finditer(raw))
        if len(raw) - pictures > MOST_BYTES:
            raise HttpError(413, _TOO_LARGE)
    return parse_body(raw)


def parse_body(raw: bytes | bytearray) -> Json:
    try:
        body = json.loads(raw.strip() or "{}")
        # JavaScript frontends cut emoji in half, and half of one cannot be encoded again.
        body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from error
    except RecursionError as error:
        raise RequestError(_TOO_DEEP) from error
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    level: list[Json | list[object]] = [body]
    for _ in range(MOST_DEPTH):
        inner = (item for box in level for item in (box.values() if isinstance(box, dict) else box))
        if not (level := [item for item in inner if isinstance(item, (dict, list))]):
            return {name: value for name, value in body.items() if value is not None}
    raise RequestError(_TOO_DEEP)
