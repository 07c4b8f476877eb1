"""Lets a frontend tell Tapster the request that it is about to send."""

import asyncio
from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.native.errors import RequestError
from tapster.presets.settings.forms import Json
from tapster.proxy.dialects import kobold, llamacpp_shapes, openai_shapes
from tapster.proxy.dialects.dialect import Dialect
from tapster.proxy.dialects.open_requests import OpenRequests
from tapster.proxy.dialects.reading import read_chat, read_prompts
from tapster.proxy.http.body import read_body
from tapster.proxy.serving.service import Service

MOST_REQUESTS = 6
_DIALECTS = {
    "/v1/chat/completions": openai_shapes.DIALECT,
    "/v1/completions": openai_shapes.DIALECT,
    "/completion": llamacpp_shapes.DIALECT,
    "/api/v1/generate": kobold.DIALECT,
}


def _bodies(body: Json, field: str) -> list[Json]:
    """SillyTavern's server passes on only fields that it knows, and logs all but deep ones."""
    prompt = body.get(field)
    bodies = prompt["one_of"] if isinstance(prompt, dict) and "one_of" in prompt else [body]
    while isinstance(bodies, list) and len(bodies) == 1 and isinstance(bodies[0], list):
        bodies = bodies[0]
    is_list = isinstance(bodies, list) and all(isinstance(each, dict) for each in bodies)
    if not (is_list and 0 < len(bodies) <= MOST_REQUESTS):
        raise RequestError(f"must list 1 to {MOST_REQUESTS} requests", f"{field}.one_of")
    return [{name: v for name, v in each.items() if v is not None} for each in bodies]


def _take_typing(body: Json) -> str:
    if not isinstance(typing := body.pop("typing", ""), str):
        raise RequestError("must be the text that is being typed", "typing")
    return typing


def ahead_routes(service: Service, requests: OpenRequests) -> list[Route]:
    async def tell(http: HttpRequest, *, path: str, dialect: Dialect) -> Response:
        read, field = (read_chat, "messages") if "/chat/" in path else (read_prompts, "prompt")
        bodies, owner = _bodies(await read_body(http), field), requests.owner(http)
        typing, *others = set(map(_take_typing, bodies))
        if others:
            raise RequestError("must be the same in all the requests", "typing")
        batches = [await asyncio.to_thread(read, body, dialect, owner) for body in bodies]
        if len({each.owner for batch in batches for each in batch.requests}) > 1:
            raise RequestError("must be the same in all the requests", "cache_salt")
        if any(len(batch.requests) > 1 for batch in batches):
            raise RequestError("must be one prompt here", "prompt")
        is_read = await service.tell([batch.requests[0] for batch in batches], typing)
        return JSONResponse({"accepted": is_read})

    return [
        Route(f"/tapster/ahead{path}", partial(tell, path=path, dialect=dialect), methods=["POST"])
        for path, dialect in _DIALECTS.items()
    ]
