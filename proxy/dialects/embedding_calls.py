"""Embedding and reranking calls, with no HTTP around them. The routes and Python share these."""

import base64
from typing import Any

import numpy as np

from tapster.native.embeddings import Embedded, EmbeddingRequest, Input, Vectors
from tapster.native.errors import RequestError
from tapster.presets.settings import forms
from tapster.presets.settings.aliases import optional, required
from tapster.presets.settings.forms import Json
from tapster.presets.settings.unsupported import EMPTY
from tapster.proxy.dialects.refusals import refuse
from tapster.proxy.serving.embedders import Embedders

MOST_INPUTS = 2048
_EUCLIDEAN, _UNCHANGED = 2, -1
# What llama-server's norm 0 scales the largest value to.
_INT16_PEAK = 32760


def _counted(items: list[Any]) -> list[Any]:
    if not 1 <= len(items) <= MOST_INPUTS:
        raise ValueError(f"must hold from 1 to the limit of {MOST_INPUTS} items")
    return items


def _inputs(value: Any) -> list[Input]:
    inputs: list[Input] = []
    for pieces in _counted([] if value == [] else forms.prompts(value)):
        ids = tuple(piece for piece in pieces if isinstance(piece, int))
        if 0 < len(ids) < len(pieces):
            raise ValueError("an item is text or token ids, and not both")
        inputs.append(ids or "".join(map(str, pieces)))
    return inputs


def _documents(value: Any) -> list[str]:
    return [
        forms.text(item.get("text") if isinstance(item, dict) else item)
        for item in _counted(forms.listed(value))
    ]


def _positive(value: Any) -> int:
    if forms.integer(value) < 1:
        raise ValueError("must be at least 1")
    return forms.integer(value)


def _norm(value: Any) -> int:
    if not _UNCHANGED <= forms.integer(value) <= 16:
        raise ValueError("must be from -1 to 16")
    return forms.integer(value)


def _request(body: Json, inputs: list[Input] | list[str], query: str | None) -> EmbeddingRequest:
    refuse(body, {"lora": EMPTY, "image_data": EMPTY}, "works only with the chat model")
    may_cut = optional(body, "truncate", forms.switch, True)
    return EmbeddingRequest(inputs, query, may_cut, model=optional(body, "model", forms.text, ""))


def _normalized(vectors: Vectors, norm: int) -> Vectors:
    if norm == _UNCHANGED:
        return vectors
    sizes = np.linalg.norm(vectors.astype(np.float64), norm or np.inf, axis=1, keepdims=True)
    scaled: Vectors = (vectors / np.where(sizes, sizes, 1)).astype(np.float32)
    return scaled if norm else scaled * _INT16_PEAK


def _report(embedded: Embedded) -> Json:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), embedded.tokens)
    cut = {"truncated": list(embedded.cut)} if embedded.cut else {}
    return {"object": "list", "model": embedded.model, "usage": usage, **cut}


async def embed(body: Json, embedders: Embedders) -> Json:
    """In OpenAI's shape."""
    inputs = required(body, "content" if "content" in body else "input", _inputs)
    encoding = optional(body, "encoding_format", forms.text, "float")
    if encoding not in ("float", "base64"):
        raise RequestError("must be float or base64", "encoding_format")
    width = optional(body, "dimensions", _positive, None)
    norm = optional(body, "embd_normalize", _norm, _EUCLIDEAN)
    embedded = await embedders.embed(_request(body, inputs, None))
    if width and width > embedded.vectors.shape[1]:
        raise RequestError(f"the model has only {embedded.vectors.shape[1]}", "dimensions")
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(row.astype("<f4").tobytes()).decode()
            if encoding == "base64"
            else row.tolist(),
        }
        for index, row in enumerate(_normalized(embedded.vectors[:, :width], norm))
    ]
    return _report(embedded) | {"data": data}


async def embed_as_kobold(body: Json, embedders: Embedders) -> Json:
    """SillyTavern sends an empty list to learn the model's name."""
    if (given := body.get("input")) != []:
        # One empty message must not cost a chat its whole batch. Some models have no token for it.
        if isinstance(given, list):
            body = body | {"input": [" " if item == "" else item for item in given]}
        return await embed(body | {"input": " "} if given == "" else body, embedders)
    # A remote backend tells its model's name only with an answer.
    answer = await embed({**body, "input": "name"}, embedders)
    return answer | {"data": [], "usage": dict.fromkeys(answer["usage"], 0)}


async def embed_as_llama_cpp(body: Json, embedders: Embedders) -> list[Json]:
    answer = await embed(body, embedders)
    cut = set(answer.get("truncated", ()))
    return [
        {"index": index, "embedding": [item["embedding"]], "truncated": index in cut}
        for index, item in enumerate(answer["data"])
    ]


async def rerank(body: Json, embedders: Embedders) -> Json:
    """In Jina's and Cohere's shape, the best first."""
    documents = required(body, "texts" if "texts" in body else "documents", _documents)
    query, most = required(body, "query", forms.text), optional(body, "top_n", _positive, None)
    repeats = optional(body, "return_documents", forms.switch, False)
    embedded = await embedders.embed(_request(body, documents, query))
    scores = embedded.vectors[:, 0]
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": documents[index]}} if repeats else {})
        for index in np.argsort(-scores, kind="stable")[:most].tolist()
    ]
    return _report(embedded) | {"results": results}


async def rerank_as_tei(body: Json, embedders: Embedders) -> list[Json]:
    """In the shape of Hugging Face's Text Embeddings Inference, as llama-server gives it."""
    repeats = optional(body, "return_text", forms.switch, False)
    answer = await rerank(body | {"return_documents": repeats}, embedders)
    cut = set(answer.get("truncated", ()))
    return [
        {"index": item["index"], "score": item["relevance_score"], **item.get("document", {})}
        | {"truncated": item["index"] in cut}
        for item in answer["results"]
    ]
