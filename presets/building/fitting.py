"""Fits a chat into the context: of the cuts that it allows, makes the least that is enough."""

import asyncio
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

from tapster.native.backend import TokenCounter
from tapster.native.chat import Message
from tapster.native.request import GenerationSettings
from tapster.presets.building.layout import BoundTemplate, Layout, RenderedPrompt

# Of the room for the prompt.
_STEP_SHARE = 0.25
_SAMPLE_MESSAGES = 6


class Cuts(Protocol):
    """The ways to shorten a chat, numbered from 0, which cuts nothing, to `deepest`."""

    @property
    def deepest(self) -> int: ...

    def render(self, cut: int) -> RenderedPrompt: ...


class MessageCuts:
    """For a chat that the frontend has built: its oldest messages go, one at a time."""

    def __init__(self, messages: Sequence[Message], template: BoundTemplate) -> None:
        self._messages, self._template = messages, template
        self._droppable = _droppable(messages)
        self.deepest = len(self._droppable)

    def render(self, cut: int) -> RenderedPrompt:
        return self._template.render(_without(self._messages, self._droppable[:cut]))


class SceneCuts:
    """For a character's chat: examples go first, then history in steps, which suit the cache."""

    def __init__(self, layout: Layout, step_characters: int) -> None:
        self._layout, scene = layout, layout.scene
        self._droppable = droppable = _droppable(scene.history)
        examples = 0 if layout.preset.character.keep_examples else len(scene.examples)
        sizes = [0, *accumulate(len(scene.history[index].content) + 16 for index in droppable)]
        steps = [size // step_characters for size in sizes]
        counts = [n for n in range(1, len(steps)) if steps[n] > steps[n - 1]]
        # Each is how many examples and how many messages go.
        self._cuts = [(n, 0) for n in range(examples + 1)]
        self._cuts += [(examples, n) for n in dict.fromkeys([*counts, len(droppable)]) if n]
        self.deepest = len(self._cuts) - 1

    def render(self, cut: int) -> RenderedPrompt:
        scene, (examples, messages) = self._layout.scene, self._cuts[cut]
        kept = scene.examples[: len(scene.examples) - examples]
        return self._layout.render(kept, _without(scene.history, self._droppable[:messages]))


async def step_characters(history: Sequence[Message], room: int, counter: TokenCounter) -> int:
    # The chat's start gives its characters per token, and gives the same figure every turn.
    sample = "\n".join(message.content for message in history[:_SAMPLE_MESSAGES])
    density = len(sample) / max(1, await counter.count_tokens(sample, add_bos=False))
    return max(1, int(_STEP_SHARE * density * room))


async def fit_chat(
    cuts: Cuts, settings: GenerationSettings, counter: TokenCounter
) -> tuple[RenderedPrompt, int]:
    """The prompt, and the number of tokens that were cut from it."""
    context = counter.info.context
    room, limit = settings.prompt_room(context), settings.usable(context)

    async def length_of(prompt: RenderedPrompt) -> int:
        return await counter.count_tokens(settings.memory + prompt.text, add_bos=settings.add_bos)

    whole = await asyncio.to_thread(cuts.render, 0)
    # No token is shorter than a byte, so a short chat needs no counting.
    if len((settings.memory + whole.text).encode()) < room // 2:
        return whole, 0
    length = await length_of(whole)
    if length <= room or (settings.max_tokens is None and length < limit) or not cuts.deepest:
        return whole, 0
    too_little, enough = 0, cuts.deepest
    while enough - too_little > 1:
        middle = (too_little + enough) // 2
        if await length_of(await asyncio.to_thread(cuts.render, middle)) <= room:
            enough = middle
        else:
            too_little = middle
    prompt = await asyncio.to_thread(cuts.render, enough)
    return prompt, length - await length_of(prompt)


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
