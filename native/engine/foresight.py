"""Follows each owner's chats, and decides what to prepare for the one that was just answered."""

from collections import OrderedDict

from tapster.native.backend import Forgetting
from tapster.native.engine.guesser import Guesser
from tapster.native.engine.job import Job
from tapster.native.engine.job_maker import JobMaker
from tapster.native.engine.scheduler import Scheduler
from tapster.native.engine.spare_swipe import SpareSwipe
from tapster.native.messages import MessageCutter
from tapster.native.request import EngineRequest
from tapster.proxy.ahead.guessing import guess_next
from tapster.proxy.ahead.turns import Turn, Turns

_MOST_OWNERS = 16
# For each token of context. A longer prompt is mostly cut off, and only slow to compare.
_MOST_CHARACTERS = 16


class Foresight:
    def __init__(self, scheduler: Scheduler, jobs: JobMaker) -> None:
        self._scheduler, self._jobs, vocabulary = scheduler, jobs, jobs.vocabulary
        self._cutter = MessageCutter(map(vocabulary.spelling, vocabulary.endings))
        self._turns: OrderedDict[str, Turns[EngineRequest]] = OrderedDict()
        # The turn that is being prepared for, and its reply, which a swipe changes.
        self._turn: tuple[Turn[EngineRequest], str] | None = None
        self._owner: str | None = None
        self._is_outdated = False
        self.guesser: Guesser | None = None
        self.swipe: SpareSwipe | None = None
        self.is_swipe_likelier = False

    def step(self) -> bool:
        """Takes in what has been answered. False if there was nothing to do."""
        if self._scheduler.answered:
            self._record(*self._scheduler.answered.popleft())
        elif self._is_outdated:
            self._is_outdated = False
            if self._turns and (chat := next(reversed(self._turns.values())).current()):
                self._prepare(chat)
        else:
            return False
        return True

    def _record(self, request: EngineRequest, reply: str) -> None:
        prompt = request.prompt[0] if len(request.prompt) == 1 else None
        is_chat = not (
            request.batch or request.score_prompt or self._jobs.policy.mode(request) == "off"
        )
        longest = _MOST_CHARACTERS * self._scheduler.cache.capacity
        if is_chat and isinstance(prompt, str) and len(prompt) <= longest:
            turns = self._turns.setdefault(request.owner, Turns())
            self._turns.move_to_end(request.owner)
            turns.record(self._cutter.cut(prompt), reply, request)
            self._is_outdated = True
            if len(self._turns) > _MOST_OWNERS:
                self._turns.popitem(last=False)

    def _prepare(self, chat: list[Turn[EngineRequest]]) -> None:
        turn, request = chat[-1], chat[-1].request
        assert request
        self._owner = request.owner
        if self._turn != (turn, turn.reply):
            self._turn = (turn, turn.reply)
            guesses = guess_next(chat, lambda text: len(self._jobs.vocabulary.tokenize(text)))
            self.guesser = (
                Guesser(self._scheduler, self._jobs, request, guesses) if guesses else None
            )
        swiped = sum(each.was_swiped for each in chat)
        self.is_swipe_likelier = turn.was_swiped or 2 * swiped >= len(chat)
        # With a seed or no temperature, it would be the same reply again.
        if not turn.is_in_a_swiped_chat or request.is_repeatable:
            self.swipe = None
        elif self.swipe is None or self.swipe.request != request:
            self.swipe = SpareSwipe(self._scheduler, self._jobs, request)

    def answer(self, asked: Job) -> bool:
        """Whether the swipe that was written ahead is this job's reply."""
        if self.swipe is None or not self.swipe.answer(asked):
            return False
        self.swipe = None
        return True

    def give_way(self) -> None:
        for work in (self.guesser, self.swipe):
            if work:
                work.give_way()

    def forget(self, forgetting: Forgetting) -> None:
        for owner in list(filter(forgetting.covers, self._turns)):
            del self._turns[owner]
        if self._owner is not None and forgetting.covers(self._owner):
            self._turn = self.guesser = self.swipe = None
