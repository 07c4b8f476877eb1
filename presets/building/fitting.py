"""Finds the least that must be cut for a chat to fit, by real token counts."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import accumulate

from tapster.native.backend import Backend
from tapster.native.request import Message, Request
from tapster.presets.building.layout import Laid, Layout, in_template
from tapster.presets.chat_template import ChatTemplate

# Of the room for the prompt.
_STEP_SHARE = 0.25
_SAMPLE_MESSAGES = 6


async def fit_messages(
    request: Request, template: ChatTemplate, backend: Backend
) -> tuple[Laid, int]:
    """The prompt, and the tokens that were cut from it."""
    messages = request.messages
    droppable = _droppable(messages)

    def render(count: int) -> Laid:
        return in_template(_without(messages, droppable[:count]), request, template)

    return await _least_cut(render, len(droppable), request, backend)


async def fit_scene(request: Request, layout: Layout, backend: Backend) -> tuple[Laid, int]:
    """Examples go first, the last one first. History goes in steps, so most turns only extend."""
    scene = layout.scene
    spare_examples = 0 if layout.preset.character.keep_examples else len(scene.examples)
    droppable = _droppable(scene.history)
    # The chat's start gives its characters per token, and gives the same figure every turn.
    sample = "\n".join(message.content for message in scene.history[:_SAMPLE_MESSAGES])
    density = len(sample) / max(1, await backend.count_tokens(sample, add_bos=False))
    step = max(1, int(_STEP_SHARE * density * request.prompt_room(backend.info.context)))
    sizes = [0, *accumulate(len(scene.history[index].content) + 16 for index in droppable)]
    counts = [n for n in range(1, len(sizes)) if sizes[n] // step > sizes[n - 1] // step]
    cuts = [(n, 0) for n in range(spare_examples + 1)]
    cuts += [(spare_examples, n) for n in dict.fromkeys([*counts, len(droppable)]) if n]

    def render(number: int) -> Laid:
        examples, turns = cuts[number]
        kept = scene.examples[: len(scene.examples) - examples]
        return layout.render(kept, _without(scene.history, droppable[:turns]))

    return await _least_cut(render, len(cuts) - 1, request, backend)


def _droppable(messages: Sequence[Message]) -> list[int]:
    """Everything but system text, the user's last message, the calls since, and the very last."""
    last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=-1)
    return [
        i
        for i, m in enumerate(messages[:-1])
        if m.role != "system" and i != last_user and (m.is_plain or i < last_user)
    ]


def _without(messages: Sequence[Message], indexes: Sequence[int]) -> list[Message]:
    dropped = set(indexes)
    for index, message in enumerate(messages):
        # A result goes with its call.
        if message.role == "tool" and index - 1 in dropped:
            dropped.add(index)
    return [message for index, message in enumerate(messages) if index not in dropped]


async def _least_cut(
    render: Callable[[int], Laid], deepest: int, request: Request, backend: Backend
) -> tuple[Laid, int]:
    async def measured(cut: int) -> tuple[Laid, int]:
        laid = await asyncio.to_thread(render, cut)
        text = request.memory + laid.prompt
        # No token is shorter than a byte, so a short chat needs no counting.
        if not cut and len(text.encode()) < room // 2:
            return laid, 0
        return laid, await backend.count_tokens(text, add_bos=request.add_bos)

    context = backend.info.context
    room, limit = request.prompt_room(context), request.usable(context)
    whole, length = await measured(0)
    if length <= room or (request.max_tokens is None and length < limit) or not deepest:
        return whole, 0
    too_little, enough = 0, deepest
    while enough - too_little > 1:
        middle = (too_little + enough) // 2
        if (await measured(middle))[1] <= room:
            enough = middle
        else:
            too_little = middle
    prompt, cut_length = await measured(enough)
    return prompt, length - cut_length
