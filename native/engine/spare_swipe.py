"""Another reply to a chat's last request, written before the user asks for it."""

from dataclasses import replace

from tapster.native.cache.entry import Entry
from tapster.native.engine.job import Job
from tapster.native.engine.job_maker import JobMaker
from tapster.native.engine.scheduler import Scheduler
from tapster.native.errors import TapsterError
from tapster.native.events import Done, Event, EventSink, Progress
from tapster.native.request import EngineRequest
from tapster.native.sampling.sampler import random_seed


class SpareSwipe:
    def __init__(self, scheduler: Scheduler, jobs: JobMaker, request: EngineRequest) -> None:
        self._scheduler, self._jobs, self.request = scheduler, jobs, request
        # Kept through interruptions. A new draw each time would favour the short replies.
        self._seed = random_seed()
        self._job: Job | None = None
        self._entry: Entry | None = None
        self._held: list[Event | TapsterError] = []
        self._asker: EventSink | None = None
        self._is_counted = False

    @property
    def _is_over(self) -> bool:
        return bool(self._held) and isinstance(self._held[-1], Done | TapsterError)

    def step(self) -> bool:
        """False if there was nothing to do."""
        cache = self._scheduler.cache
        may_start = cache.has_room_to_spare and not self._scheduler.running
        if self._is_over or not (self._job or may_start):
            return False
        if self._job is None:
            self._job = self._jobs.make(self.request, self, is_unasked=True, seed=self._seed)
            self._scheduler.waiting.append(self._job)
            cache.payoff.done["swiping"] += not self._is_counted
            self._is_counted = True
        self._scheduler.step()
        return True

    def append(self, event: Event | TapsterError) -> None:
        if isinstance(event, Done) and self._job and self._job.lease:
            self._entry = self._job.lease.entry
        if self._asker:
            self._asker.append(_as_asked(event))
        elif not isinstance(event, Progress):
            self._held.append(event)

    def give_way(self) -> None:
        if self._job and not self._is_over:
            self._scheduler.drop(self._job)
            self._job, self._held = None, []

    def answer(self, asked: Job) -> bool:
        """Whether it is now that job's reply. It must then be used no more."""
        job = self._job
        has_failed = any(isinstance(event, TapsterError) for event in self._held[-1:])
        if job is None or not job.is_writing or has_failed or asked.request != self.request:
            return False
        job.stand_in_for(asked)
        self._asker = asked.events
        for event in self._held:
            self._asker.append(_as_asked(event))
        self._scheduler.cache.payoff.used["swiping"] += 1
        if self._is_over:
            self._scheduler.answered.append((self.request, job.text))
            if self._entry:
                self._scheduler.cache.store.adopt(self._entry)
        return True


def _as_asked(event: Event | TapsterError) -> Event | TapsterError:
    """The one who asks has waited for no prompt."""
    if not isinstance(event, Done):
        return event
    usage = event.usage
    usage = replace(
        usage,
        exact_tokens=usage.exact_tokens + (0 if usage.moved_tokens else usage.evaluated_tokens),
        moved_tokens=usage.moved_tokens + (usage.evaluated_tokens if usage.moved_tokens else 0),
        evaluated_tokens=0,
        queue_seconds=0,
        prompt_seconds=0,
        cache_seconds=0,
    )
    return replace(event, usage=usage)
