"""Fits a chat into the context: of the cuts that it allows, makes the least that is enough."""

import asyncio
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

from tapster.native.backend import TokenCounter
from tapster.native.chat import Message
from tapster.native.pictures import MARK
from tapster.native.request import STEP_SHARE, GenerationSettings
from tapster.presets.building.layout import BoundTemplate, Layout, RenderedPrompt

_SAMPLE_MESSAGES = 6
# What a turn's markers add to its text.
_TURN_CHARACTERS = 16
# A chat with more characters than this for each token of room is not counted whole.
_SURELY_TOO_LONG = 8
_USUAL_DENSITY = 4


class Cuts(Protocol):
    """The ways to shorten a chat, numbered from 0, which cuts nothing, to `deepest`."""

    @property
    def deepest(self) -> int: ...

    def render(self, cut: int) -> RenderedPrompt: ...

    def characters(self, cut: int) -> int:
        """About how long the chat is then, known without rendering it."""


class MessageCuts:
    """For a chat that the frontend has built: its oldest messages go."""

    def __init__(
        self, messages: Sequence[Message], template: BoundTemplate, step_characters: int = 1
    ) -> None:
        self._messages, self._template = messages, template
        self._droppable = _droppable(messages)
        self._whole = _characters(messages)
        self._dropped = [0, *accumulate(_characters([messages[i]]) for i in self._droppable)]
        self._counts = [0, *_steps(self._dropped, step_characters)]
        self.deepest = len(self._counts) - 1

    def characters(self, cut: int) -> int:
        return self._whole - self._dropped[self._counts[cut]]

    def render(self, cut: int) -> RenderedPrompt:
        return self._template.render(_without(self._messages, self._droppable[: self._counts[cut]]))


def _steps(dropped: Sequence[int], step_characters: int) -> list[int]:
    """The numbers of messages to drop. They count from the chat's start, so every turn agrees."""
    steps, last = [size // step_characters for size in dropped], len(dropped) - 1
    return [n for n in range(1, len(steps)) if steps[n] > steps[n - 1] or n == last]


class SceneCuts:
    """For a character's chat: examples go first, then history in steps, which suit the cache."""

    def __init__(self, layout: Layout, step_characters: int) -> None:
        self._layout, scene = layout, layout.scene
        self._droppable = droppable = _droppable(scene.history)
        examples = 0 if layout.preset.character.keep_examples else len(scene.examples)
        sizes = [0, *accumulate(_characters([scene.history[index]]) for index in droppable)]
        # Each is how many examples and how many messages go.
        self._cuts = [(n, 0) for n in range(examples + 1)]
        self._cuts += [(examples, n) for n in _steps(sizes, step_characters)]
        self.deepest = len(self._cuts) - 1
        self._dropped = sizes
        self._fixed = sum(map(len, scene.story.values())) + _characters(scene.history)

    def characters(self, cut: int) -> int:
        scene, (examples, messages) = self._layout.scene, self._cuts[cut]
        kept = scene.examples[: len(scene.examples) - examples]
        return self._fixed + sum(map(_characters, kept)) - self._dropped[messages]

    def render(self, cut: int) -> RenderedPrompt:
        scene, (examples, messages) = self._layout.scene, self._cuts[cut]
        kept = scene.examples[: len(scene.examples) - examples]
        return self._layout.render(kept, _without(scene.history, self._droppable[:messages]))


async def step_characters(history: Sequence[Message], room: int, counter: TokenCounter) -> int:
    # The chat's start gives its characters per token, and gives the same figure every turn.
    sample = "\n".join(message.content for message in history[:_SAMPLE_MESSAGES])
    density = len(sample) / max(1, await counter.count_tokens(sample, add_bos=False))
    return max(1, int(STEP_SHARE * density * room))


async def fit_chat(
    cuts: Cuts, settings: GenerationSettings, counter: TokenCounter
) -> tuple[RenderedPrompt, int]:
    """The prompt, and how many tokens were cut from it. For a huge chat that is an estimate."""
    context = counter.info.context
    room, limit = settings.prompt_room(context), settings.usable(context)
    prompts: dict[int, RenderedPrompt] = {}
    lengths: dict[int, int] = {}

    async def rendered(cut: int) -> RenderedPrompt:
        if cut not in prompts:
            prompts[cut] = await asyncio.to_thread(cuts.render, cut)
        return prompts[cut]

    async def length(cut: int) -> int:
        if cut not in lengths:
            text = settings.memory + (await rendered(cut)).text
            lengths[cut] = await counter.count_tokens(text, add_bos=settings.add_bos)
        return lengths[cut]

    # The engine refuses what no cut can save, without reading all of it.
    if not cuts.deepest or cuts.characters(cuts.deepest) > _SURELY_TOO_LONG * context:
        return await rendered(cuts.deepest), 0
    cut = _likely_cut(cuts, _USUAL_DENSITY * room)
    if cuts.characters(0) <= _SURELY_TOO_LONG * room:
        cut = 0
        # No token is shorter than a byte, so a short chat with no picture needs no counting.
        text = settings.memory + (await rendered(0)).text
        if len(text.encode()) < room // 2 and not MARK.search(text):
            return prompts[0], 0
    too_little, enough = -1, cuts.deepest
    while enough - too_little > 1:
        cut = min(enough - 1, max(too_little + 1, cut))
        may_fill = cut == 0 and settings.max_tokens is None
        if await length(cut) <= (limit - 1 if may_fill else room):
            enough = cut
        else:
            too_little = cut
        cut = _likely_cut(cuts, cuts.characters(cut) * room // max(1, lengths[cut]))
    kept = await length(enough)
    whole = lengths.get(0) or kept * cuts.characters(0) // max(1, cuts.characters(enough))
    return prompts[enough], whole - kept


def _likely_cut(cuts: Cuts, characters: int) -> int:
    return bisect_left(
        range(cuts.deepest), True, key=lambda cut: cuts.characters(cut) <= characters
    )


def _characters(messages: Sequence[Message]) -> int:
    return sum(
        len(message.content) + _TURN_CHARACTERS + sum(len(call.arguments) for call in message.calls)
        for message in messages
    )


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
