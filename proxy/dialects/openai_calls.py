"""One OpenAI call from its body to its encoder, with no HTTP around it."""

from collections.abc import Awaitable, Callable
from itertools import groupby

from tapster.presets.fields.forms import Json
from tapster.presets.serving.answer import Answer
from tapster.presets.serving.service import Service
from tapster.proxy.dialects.openai_shapes import DIALECT, ChatEncoder, OpenAiEncoder, TextEncoder
from tapster.proxy.dialects.reading import Batch, read_chat, read_prompts


async def begin(
    service: Service,
    body: Json,
    owner: str,
    start: Callable[[Batch], Awaitable[Answer]],
    *,
    chat: bool,
) -> tuple[Answer, OpenAiEncoder]:
    batch = (read_chat if chat else read_prompts)(body, DIALECT, owner)
    encoder = (ChatEncoder if chat else TextEncoder)(body, batch)
    if batch.echo:
        encoder.echoes = await _prompt_texts(service, batch)
    answer = await start(batch)
    encoder.model = answer.model
    encoder.with_logprobs = answer.replies[0].request.logprobs is not None
    return answer, encoder


async def _prompt_texts(service: Service, batch: Batch) -> list[str]:
    texts = []
    for request in batch.requests:
        text = ""
        for is_text, pieces in groupby(request.prompt, lambda piece: isinstance(piece, str)):
            if is_text:
                text += "".join(map(str, pieces))
                continue
            slot = service.models.find(request.model) or service.models.slots[0]
            async with service.models.borrowed(slot.name) as prompter:
                text += await prompter.backend.detokenize(list(map(int, pieces)))
        texts.append(text)
    return texts
