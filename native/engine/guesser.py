"""Evaluates the prompts that a chat is likely to send next."""

from collections import deque
from contextlib import suppress

from tapster.native.cache.entry import Entry
from tapster.native.cache.payoff import IdleKind
from tapster.native.engine.job import Job
from tapster.native.engine.job_maker import JobMaker
from tapster.native.engine.scheduler import Scheduler
from tapster.native.errors import RequestError, TapsterError
from tapster.native.events import Done, Event
from tapster.native.request import EngineRequest
from tapster.proxy.ahead.guessing import Guess

# Where nothing can be spliced, each guess may cost a whole context.
_MOST_CONTEXTS = 3
# Healing one takes a whole context too, in time and in RAM.
_LEAST_CHANCE_TO_HEAL = 0.2


class Guesser:
    """One round of guesses, for one turn of one chat."""

    def __init__(
        self, scheduler: Scheduler, jobs: JobMaker, request: EngineRequest, guesses: list[Guess]
    ) -> None:
        self._scheduler, self._jobs = scheduler, jobs
        self._request, self._guesses = request, guesses
        self._waiting = deque(guesses)
        self._entries: dict[Guess, Entry] = {}
        self._job: Job | None = None
        self._ending: deque[Event | TapsterError] = deque(maxlen=1)
        self._tokens_left = _MOST_CONTEXTS * scheduler.cache.capacity
        # All of a round's entries share them, so that the round counts once.
        self._marks: set[IdleKind] = set()
        self._is_settled = self._is_renewed = False
        # Set again whenever a chat heals, since the guesses were spliced from its old cells.
        self.needs_renewal = True

    def step(self) -> bool:
        """False if there was nothing to do."""
        cache = self._scheduler.cache
        if self._job is None:
            may_start = cache.has_room_to_spare and not self._scheduler.running
            if not (self._waiting and self._tokens_left > 0 and may_start):
                return False
            self._start(self._waiting[0])
            return True
        self._scheduler.step()
        if self._job not in self._scheduler.running:
            self._keep(self._waiting.popleft(), cache.store.entries[-1:])
        return True

    def _start(self, guess: Guess) -> None:
        changes = {"prompt": (guess.text,), "is_warmup": True, "constraint": None}
        request = self._request.model_copy(update=changes)
        # It may not fit, and then neither will the request that it stands for.
        with suppress(RequestError):
            self._job = self._jobs.make(
                request, self._ending, is_unasked=True, is_thorough=self._is_renewed
            )
            self._scheduler.waiting.append(self._job)
            return
        self._waiting.popleft()

    def _keep(self, guess: Guess, latest: list[Entry]) -> None:
        self._job = None
        self._tokens_left -= sum(
            e.usage.evaluated_tokens for e in self._ending if isinstance(e, Done)
        )
        for entry in latest:
            if entry.purpose == "guess":
                if not self._entries:
                    self._scheduler.cache.payoff.note("guessing", self._marks)
                elif (old := self._entries.get(guess)) and old.is_being_renewed:
                    self._scheduler.cache.drop(old)
                self._entries[guess], entry.readied_by = entry, self._marks

    def give_way(self) -> None:
        """What has been evaluated stays cached, and the guess goes on from there."""
        if self._job:
            self._scheduler.drop(self._job)
            self._job = None

    def renew(self) -> None:
        """After the chat has healed: what was spliced in haste is made again, thoroughly."""
        self._is_renewed, self.needs_renewal = True, False
        stale = [guess for guess, entry in self._entries.items() if entry.exact < len(entry.tokens)]
        for guess in stale:
            self._entries[guess].is_being_renewed = True
        self._waiting.extend(guess for guess in stale if guess not in self._waiting)

    @property
    def worth_healing(self) -> list[Entry]:
        stored = self._scheduler.cache.store.entries
        return [
            self._entries[guess]
            for guess in self._guesses
            if guess.chance >= _LEAST_CHANCE_TO_HEAL and self._entries.get(guess) in stored
        ]

    def settle(self) -> bool:
        """Once all else is done, the likeliest goes back into the pool, which spares a copy."""
        best = self._entries.get(self._guesses[0])
        if self._is_settled or best is None or best.sequence is not None:
            return False
        self._is_settled = True
        if best in self._scheduler.cache.store.entries:
            self._waiting, self._tokens_left = deque(self._guesses[:1]), 1
        return True
