"""Writes a reply several tokens a step, by trying a draft.

Every token is drawn by the reply's own sampler from the model's own logits, and the draft only
decides how many of them one step has computed. So the distribution is that of plain decoding.
"""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tapster.native.arrays import Tokens
from tapster.native.cache.cache import Cache
from tapster.native.cache.lease import Lease
from tapster.native.engine.job import Job
from tapster.native.errors import EngineError
from tapster.native.events import Finish
from tapster.native.speculation.drafter import Drafter
from tapster.native.speculation.gain import Acceptance, StepCosts, best_length
from tapster.native.speculation.lookup import Found, HitRates, look_up


class _Draft(NamedTuple):
    tokens: list[int]
    # Whether the drafter was asked, even if it had nothing to say.
    is_drafters: bool = False
    is_trial: bool = False


class Speculator:
    def __init__(
        self, cache: Cache, drafter: Drafter | None, most: int, *, is_on_gpu: bool
    ) -> None:
        self._cache, self._drafter = cache, drafter
        self._most = min(most, cache.pool.context.batch_size - 1)
        self._costs = StepCosts(is_on_gpu=is_on_gpu)
        self._acceptance = Acceptance(drafter.assumed_cost if drafter else 0)
        self._reply: tuple[int, int] | None = None
        self._rates = HitRates()
        self.drafted = self.accepted = 0
        self._saved_seconds = 0.0

    @property
    def summary(self) -> str:
        text = f"{self.accepted} of {self.drafted} drafted tokens were right"
        if self.drafted:
            effect = "cost" if self._saved_seconds < 0 else "saved"
            text += f", which {effect} {abs(self._saved_seconds):.1f} s"
        if self._drafter and self._acceptance.rest:
            return f"{text}; {self._drafter.name} did not pay and is resting"
        return text

    def write(self, job: Job, lease: Lease) -> Finish | EngineError | None:
        """One step. Returns why the reply ends, if it does."""
        if self._reply != (reply := (id(job), job.sampler.seed)):
            self._begin(reply)
        started, known = time.perf_counter(), lease.goal_length
        most = min(self._most, job.max_tokens - job.reply_tokens - 1)
        found = look_up(lease.goal, max(1, most))
        draft = self._draft(job, lease.goal, found, most)
        drafting_seconds = time.perf_counter() - started
        outcome, right, seconds = self._try(job, lease, draft.tokens)
        written = lease.goal[known:]
        if found:
            self._rates.record(found, written)
        if self._drafter and len(written):
            self._drafter.observe(lease.goal, len(written))
        # Those that must be evaluated again are a cost of this step.
        replayed = max(0, lease.tokens_to_evaluate - 1) if draft.tokens else 0
        self.drafted, self.accepted = self.drafted + len(draft.tokens), self.accepted + right
        if (plain := self._costs.plain_seconds) and (draft.tokens or draft.is_drafters):
            saved_steps = 2 + right - self._costs.measured(replayed + 1)
            self._saved_seconds += saved_steps * plain - drafting_seconds - seconds
        if draft.is_drafters:
            cost = drafting_seconds / plain
            self._acceptance.record(len(draft.tokens), right, cost, was_trial=draft.is_trial)
        self._costs.record(1 + len(draft.tokens), seconds)
        return outcome

    def _begin(self, reply: tuple[int, int]) -> None:
        self._reply, self._rates = reply, HitRates()
        self._costs.doubt()
        if self._drafter:
            self._drafter.begin_reply()

    def _draft(self, job: Job, tokens: Tokens, found: Found | None, most: int) -> _Draft:
        # The size of a step changes how it rounds, so a repeatable reply must not follow the clock.
        # With a drafter it does so anyway, since the clock decides when that one rests.
        replays, drafter = self._cache.pool.has_checkpoints, self._drafter
        is_fixed = job.request.is_repeatable and not drafter
        cost = self._costs.assumed if is_fixed else self._costs.measured
        copied = best_length(
            self._rates.chances(found)[:most] if found else (), cost, replays=replays
        )
        if drafter and most and self._costs.plain_seconds and self._acceptance.is_due():
            chances = [self._acceptance.chance] * most
            drafted = best_length(chances, cost, replays=replays, each=self._acceptance.cost)
            if drafted.gain >= copied.gain:
                proposed = drafter.propose(tokens, max(1, drafted.length))
                return _Draft(proposed, is_drafters=True, is_trial=not drafted.length)
        return _Draft(found.following[: copied.length].tolist() if found else [])

    def _try(
        self, job: Job, lease: Lease, draft: list[int]
    ) -> tuple[Finish | EngineError | None, int, float]:
        """Also gives how many drafted tokens were right, and the model's time."""
        cache, part, started = self._cache, lease.next_token(), time.perf_counter()
        if draft:
            cache.make_room(cache.capacity - lease.goal_cells - len(draft))
            cache.pool.begin_trial(lease)
            part = replace(part, tokens=np.array([*part.tokens, *draft], np.int32))
        rows = cache.pool.context.decode_each(part)
        seconds, right = time.perf_counter() - started, 0
        outcome: Finish | EngineError | None = None
        for logits, drafted in zip(rows, [*draft, None], strict=True):
            known = lease.goal_length
            try:
                outcome = job.accept(logits)
            except EngineError as error:
                outcome = error
            if outcome or lease.goal_length <= known or lease.goal[-1] != drafted:
                break
            right += 1
        kept = cache.pool.end_trial(lease, 1 + len(draft), 1 + right) if draft else 1
        cache.advance(lease, kept)
        return outcome, right, seconds

    def forget(self) -> None:
        if self._drafter:
            self._drafter.forget()
