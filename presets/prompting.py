"""Gives a request the plain prompt that a backend takes."""

import asyncio

from tapster.native.backend import Backend
from tapster.native.request import Request
from tapster.presets.chat_template import ChatTemplate
from tapster.presets.instruct_tags import expand_placeholders, has_placeholders


async def with_prompt(
    request: Request, template: ChatTemplate, backend: Backend
) -> tuple[Request, int]:
    """Also returns how many tokens of old messages had to go."""
    if request.messages:
        prompt, cut_tokens = await _fit_chat(request, template, backend)
        return request.model_copy(update={"prompt": (prompt,), "messages": ()}), cut_tokens
    if request.expand_placeholders and has_placeholders(request):
        return await asyncio.to_thread(expand_placeholders, request, template), 0
    return request, 0


async def _fit_chat(request: Request, template: ChatTemplate, backend: Backend) -> tuple[str, int]:
    messages = request.messages
    last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=None)
    history = [i for i, m in enumerate(messages[:-1]) if m.role != "system" and i != last_user]

    async def without_oldest(count: int) -> tuple[str, int]:
        dropped = set(history[:count])
        kept = [message for index, message in enumerate(messages) if index not in dropped]
        prompt = await asyncio.to_thread(template.render, kept, request.template_variables)
        return prompt, len(await backend.tokenize(request.memory + prompt, add_bos=request.add_bos))

    context = backend.info.context
    room = request.prompt_room(context)
    whole, length = await without_oldest(0)
    open_ended = request.max_tokens is None and length < min(
        context, request.context_limit or context
    )
    if length <= room or open_ended or not history:
        return whole, 0
    too_few, enough = 0, len(history)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if (await without_oldest(middle))[1] <= room:
            enough = middle
        else:
            too_few = middle
    prompt, cut_length = await without_oldest(enough)
    return prompt, length - cut_length
