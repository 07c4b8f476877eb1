"""Follows each owner's chats, and lists what to prepare for the one that was just answered."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from tapster.native.backend import Forgetting, TokenCounter
from tapster.native.messages import MessageCutter
from tapster.native.request import Background, EngineRequest
from tapster.proxy.ahead.guessing import guess_next, reply_as_message
from tapster.proxy.ahead.spare import Spare
from tapster.proxy.ahead.turns import Turn, Turns

MOST_OWNERS = 16
# For each token of context. A longer prompt is mostly cut off, and only slow to compare.
_MOST_CHARACTERS = 16

Errand = EngineRequest | Spare


def for_reading(request: EngineRequest, background: Background, **changes: object) -> EngineRequest:
    unneeded = {"constraint": None, "score_prompt": False}
    return request.model_copy(update={"background": background, **unneeded, **changes})


@dataclass(eq=False)
class _Chat:
    turns: Turns = field(default_factory=Turns)
    # The tokens of each message of the last guess.
    sizes: dict[str, int] = field(default_factory=dict)
    # How often the frontend has told its next prompt since the last turn.
    told: int = 0


class Agenda:
    def __init__(self, counter: TokenCounter) -> None:
        self._counter, self._cutter = counter, MessageCutter(counter.info.ending_spellings)
        self._chats: dict[str, _Chat] = {}
        # The turn that is prepared for, and its reply, which a swipe changes.
        self._turn: tuple[Turn, str] | None = None
        self._owner = ""
        self._errands: list[Errand] = []
        self._guessed: list[EngineRequest] = []
        self._spare: Spare | None = None
        self.done, self.used = Counter[str](), Counter[str]()

    def record(self, request: EngineRequest, reply: str) -> None:
        prompt, info = request.prompt[0] if len(request.prompt) == 1 else None, self._counter.info
        is_chat = not (request.batch or request.score_prompt)
        is_cached = (request.cache_mode or info.cache_mode) != "off"
        if not (is_chat and is_cached and isinstance(prompt, str)):
            return
        if len(prompt) > _MOST_CHARACTERS * info.context:
            return
        guesses = (str(each.prompt[0]) for each in self._guessed if each.owner == request.owner)
        if any(map(prompt.startswith, guesses)):
            self.used["guess"] += 1
            self._guessed = []
        self._chats[request.owner] = chat = self._chats.pop(request.owner, None) or _Chat()
        chat.turns.record(self._cutter.cut(prompt), reply, request)
        chat.told = 0
        if len(self._chats) > MOST_OWNERS:
            del self._chats[next(iter(self._chats))]

    def note_told(self, owner: str) -> None:
        if chat := self._chats.get(owner):
            chat.told += 1

    def take_spare(self, request: EngineRequest) -> Spare | None:
        spare = self._spare
        if spare is None or spare.generation is None or spare.request != request:
            return None
        self._spare, self._turn, spare.is_taken = None, None, True
        return spare

    async def next_errand(self) -> Errand | None:
        """It stays the next until it is ticked off."""
        chat = next(reversed(self._chats.values()), None)
        if chat is None or not (turns := chat.turns.current()):
            return None
        if self._turn != (turns[-1], turns[-1].reply):
            await self._prepare(chat, turns)
        # What is known needs no guess. The second time it is told, the user is typing.
        wanted = (e for e in self._errands if chat.told <= isinstance(e, Spare))
        return next(wanted, None)

    async def _prepare(self, chat: _Chat, turns: list[Turn]) -> None:
        turn, request = turns[-1], turns[-1].request
        assert request
        prepared, guesses = (turn, turn.reply), []
        if not chat.told and (reply := await asyncio.to_thread(reply_as_message, turns)):
            chat.sizes = {
                text: chat.sizes.get(text) or await self._counter.count_tokens(text, add_bos=False)
                for text in {reply}.union(*(each.messages for each in turns))
            }
            guesses = await asyncio.to_thread(guess_next, turns, chat.sizes.__getitem__)
        if chat not in self._chats.values():
            return
        likely = Background(need="likely")
        self._errands = [for_reading(request, likely, prompt=(each.text,)) for each in guesses]
        self._turn, self._owner, self._guessed, self._spare = prepared, request.owner, [], None
        # With a seed or no temperature, it would be the same reply again.
        if turn.is_in_a_swiped_chat and not request.is_repeatable:
            is_likelier = turn.was_swiped or 2 * sum(t.was_swiped for t in turns) >= len(turns)
            self._spare = Spare(request)
            self._errands.insert(0 if is_likelier else len(self._errands), self._spare)

    def tick_off(self, errand: Errand, *, is_done: bool, was_spliced: bool) -> None:
        """A guess that was spliced in haste is made again once the chat has healed."""
        if errand not in self._errands:
            return
        self._errands.remove(errand)
        if isinstance(errand, Spare):
            self.done["swipe"] += is_done or errand.is_taken
        elif (
            is_done
            and errand.background == Background(need="likely")
            and errand not in self._guessed
        ):
            self.done["guess"] += not self._guessed
            self._guessed.append(errand)
            if was_spliced:
                self._errands.append(for_reading(errand, Background(need="late")))
        # At the end the likeliest goes back into the pool, which spares the request a copy.
        if not self._errands and self._guessed and errand is not self._guessed[0]:
            self._errands.append(self._guessed[0])

    def forget(self, forgetting: Forgetting) -> None:
        self._chats = {o: chat for o, chat in self._chats.items() if not forgetting.covers(o)}
        if forgetting.covers(self._owner):
            self._turn, self._spare, self._errands, self._guessed = None, None, [], []

    @property
    def facts(self) -> tuple[tuple[str, str], ...]:
        used, done = self.used, self.done
        return (
            ("Next prompts guessed", f"right on {used['guess']} of {done['guess']} turns"),
            ("Swipes written ahead", f"you asked for {used['swipe']} of {done['swipe']}"),
        )
