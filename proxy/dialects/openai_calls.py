"""Reads one OpenAI call, with no HTTP around it. The routes and the Python API share this."""

from itertools import groupby

from tapster.presets.request import Request
from tapster.presets.settings.forms import Json
from tapster.proxy.dialects.openai_shapes import DIALECT, ChatEncoder, OpenAiEncoder, TextEncoder
from tapster.proxy.dialects.reading import read_chat, read_prompts
from tapster.proxy.serving.batch import Batch
from tapster.proxy.serving.service import Service


async def read_call(
    body: Json, owner: str, service: Service, *, chat: bool
) -> tuple[Batch, OpenAiEncoder]:
    if chat:
        batch = read_chat(body, DIALECT, owner)
        return batch, ChatEncoder(body, batch)
    batch = read_prompts(body, DIALECT, owner)
    echoes = [await _prompt_text(request, service) for request in batch.requests if request.echo]
    return batch, TextEncoder(body, batch, echoes)


async def _prompt_text(request: Request, service: Service) -> str:
    text = ""
    for is_text, pieces in groupby(request.prompt, lambda piece: isinstance(piece, str)):
        if is_text:
            text += "".join(map(str, pieces))
            continue
        async with service.models.using(service.models.named(request.model).name) as model:
            text += await model.backend.detokenize(list(map(int, pieces)))
    return text
