"""The routes for embedding and reranking, in every API that has them."""

from collections.abc import Awaitable, Callable
from functools import partial

import pydantic_core
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from tapster.presets.settings.forms import Json
from tapster.proxy.dialects import embedding_calls as calls
from tapster.proxy.http.body import read_body
from tapster.proxy.http.delivery import unless_gone
from tapster.proxy.serving.embedders import Embedders

Call = Callable[[Json, Embedders], Awaitable[object]]


async def _embed_in_either_shape(body: Json, embedders: Embedders) -> object:
    """OpenAI's clients and llama-server's both call /embeddings."""
    return await (calls.embed_as_llama_cpp if "content" in body else calls.embed)(body, embedders)


async def _rerank_in_either_shape(body: Json, embedders: Embedders) -> object:
    return await (calls.rerank_as_tei if "texts" in body else calls.rerank)(body, embedders)


_CALLS: dict[str, Call] = {
    "/v1/embeddings": calls.embed,
    "/api/extra/embeddings": calls.embed_as_kobold,
    "/embedding": calls.embed_as_llama_cpp,
    "/embeddings": _embed_in_either_shape,
    "/v1/rerank": _rerank_in_either_shape,
    "/v1/reranking": _rerank_in_either_shape,
}


def embedding_routes(embedders: Embedders) -> list[Route]:
    async def answer(http: HttpRequest, *, call: Call) -> Response:
        result = await unless_gone(call(await read_body(http), embedders), http.receive)
        # Python's own encoder would hold up every stream while it wrote so many numbers.
        return Response(pydantic_core.to_json(result), media_type="application/json")

    return [
        Route(path, partial(answer, call=call), methods=["POST"]) for path, call in _CALLS.items()
    ]
