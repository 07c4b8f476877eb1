"""Reads a request's JSON body."""

import json

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tapster.native.errors import RequestError
from tapster.presets.fields.forms import Json

MOST_BYTES = 16 * 2**20


async def read_body(request: Request) -> Json:
    """An empty body is an empty object, and a null is a field that was not sent."""
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MOST_BYTES:
            raise HTTPException(413, f"The body is over the limit of {MOST_BYTES >> 20} MiB.")
    try:
        body = json.loads(raw.strip() or "{}")
        # JavaScript frontends cut emoji in half, and half of one cannot be encoded again.
        body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from error
    except RecursionError as error:
        raise RequestError("The body's JSON is nested too deeply.") from error
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    return {name: value for name, value in body.items() if value is not None}
