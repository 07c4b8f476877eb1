"""Runs several requests in one batch over one pool of cells, or else one in the background."""

import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from tapster.native.arrays import Logits, shared_prefix_length
from tapster.native.backend import Forgetting
from tapster.native.cache.cache import Cache
from tapster.native.cache.entry import Entry
from tapster.native.cache.lease import Lease
from tapster.native.engine.budget import Budget
from tapster.native.engine.job import Job
from tapster.native.engine.pace import idle_slice, shared_slice
from tapster.native.engine.speculator import Speculator
from tapster.native.engine.splice_policy import SplicePolicy
from tapster.native.errors import EngineError, TapsterError
from tapster.native.events import Finish
from tapster.native.libllama.context import Slice

# Cells set aside for a reply when it starts or resumes, so that few need parking.
_HEADROOM = 128
# A shorter prefix is evaluated again faster than it is waited for.
_SHORTEST_SHARED = 8


class Scheduler:
    def __init__(
        self,
        cache: Cache,
        parallel: int,
        policy: SplicePolicy,
        speculator: Speculator | None,
        budget: Budget,
        interrupted: Callable[[], bool],
    ) -> None:
        self.cache, self.speculator, self._interrupted = cache, speculator, interrupted
        self.budget = budget
        # The last reply that was written in the background: its seed, prompt length and cells.
        self._written: tuple[int, int, weakref.ref[Entry]] | None = None
        self._expected: weakref.ref[Entry] | None = None
        self._context = cache.pool.context
        self._parallel = parallel
        self.policy = policy
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Lease] = {}

    @property
    def busy(self) -> bool:
        """With work that somebody has asked for."""
        return any(job.need is None for job in (*self.running, *self.waiting))

    @property
    def background_job(self) -> Job | None:
        return next((job for job in (*self.running, *self.waiting) if job.need), None)

    @property
    def expected(self) -> Entry | None:
        """The one prompt that is known to come next."""
        entry = self._expected() if self._expected else None
        return entry if entry in self.cache.store.entries else None

    def submit(self, job: Job) -> None:
        if background := self.background_job:
            self.drop(background)
        if job.need is None:
            self._count_asked(len(job.prompt.tokens))
        self.waiting.append(job)

    def _count_asked(self, prompt_tokens: int) -> None:
        self._expected = None
        self.budget.earn(prompt_tokens)

    def promote(self, seed: int) -> bool:
        """Whether a background reply, begun or finished, now counts as asked for."""
        job, (written, self._written) = self.background_job, (self._written, None)
        if job and job.reply_seed == seed and job.is_writing and not job.cancelled:
            job.need = None
            self._count_asked(len(job.prompt.tokens))
            return True
        if written is None or written[0] != seed:
            return False
        if entry := written[2]():
            self.cache.store.adopt(entry)
        self._count_asked(written[1])
        return True

    def step(self) -> None:
        for job in [job for job in (*self.running, *self.waiting) if job.cancelled]:
            self.drop(job)
        self._park_overflow()
        background = self.background_job
        is_new = background is not None and background.lease is None
        self._admit_waiting()
        # What it will cost is known only now, and the budget has yet to allow that.
        if is_new and background in self.running:
            return
        if self._speculate() or not (batch := self._fill_batch()):
            return
        if any(job.need for job in batch):
            self._decode_unless_interrupted(*batch.popitem())
            return
        rows = self._context.decode(list(batch.values()))
        for (job, part), logits in zip(batch.items(), rows, strict=True):
            self._record(job, part, logits)

    def _speculate(self) -> bool:
        """Only a reply that runs alone: several already make good use of each step."""
        if self.speculator is None or len(self.running) != 1:
            return False
        ((job, lease),) = self.running.items()
        if job.need or not job.is_writing or lease.tokens_to_evaluate != 1:
            return False
        self._conclude(job, self.speculator.write(job, lease))
        return True

    def _decode_unless_interrupted(self, job: Job, part: Slice) -> None:
        started = time.perf_counter()
        is_done, logits = self._context.decode_unless(
            part, lambda: job.cancelled or self._interrupted()
        )
        self.budget.spend(len(part.tokens) * is_done, time.perf_counter() - started)
        if not is_done:
            self.cache.rewind(self.running[job], self.running[job].length)
            return
        self._record(job, part, logits)

    def drop(self, job: Job) -> None:
        self._retire(job, "cancelled")

    def fail_running(self, error: TapsterError) -> None:
        for job in self.running:
            job.events.append(error)
        self.running.clear()
        if self.speculator:
            self.speculator.forget()
        self.cache.reset_pool()

    def stop_all(self, error: TapsterError) -> None:
        for job in (*self.running, *self.waiting):
            self._retire(job, error)

    def forget(self, forgetting: Forgetting) -> None:
        """A reply that is being written goes on, and leaves nothing in the cache."""
        if background := self.background_job:
            self.drop(background)
        for job in (*self.running, *self.waiting):
            if forgetting.covers(job.request.owner):
                job.forget()
        self.cache.forget(forgetting)
        if self.speculator and not self.running:
            self.speculator.forget()

    def _retire(self, job: Job, outcome: Finish | TapsterError) -> None:
        if self.running.pop(job, None) is None:
            self.waiting.remove(job)
        if isinstance(outcome, TapsterError):
            job.events.append(outcome)
        else:
            job.finish(outcome)
        if job.lease:
            keep = self.policy.mode(job.request) != "off" and not isinstance(outcome, EngineError)
            job.lease.entry.is_provisional = job.need is not None
            self.cache.close(job.lease, keep=keep and not job.is_forgotten)
            if job.need and outcome != "cancelled":
                self._keep_in_mind(job, job.lease.entry)
            # Whoever still holds the job must not keep blocks alive that the cache has dropped.
            job.lease = None

    def _keep_in_mind(self, job: Job, entry: Entry) -> None:
        if job.reply_seed is not None:
            self._written = job.reply_seed, len(job.prompt.tokens), weakref.ref(entry)
            return
        is_certain = job.need == "certain"
        if is_certain and self.expected and self.expected.owner == entry.owner:
            self.cache.drop(self.expected)
        self._expected = weakref.ref(entry) if is_certain else None

    def _free_cells(self) -> int:
        return self.cache.capacity - sum(lease.goal_cells for lease in self.running.values())

    def _park_overflow(self) -> None:
        while self._free_cells() < 0:
            job = next(job for job in reversed(self.running) if job.is_writing)
            self.cache.park(self.running[job])
            del self.running[job]
            self.waiting.appendleft(job)
        self.cache.make_room(self._free_cells())

    def _admit_waiting(self) -> None:
        for job in sorted(self.waiting, key=lambda job: job.need is not None):
            if len(self.running) >= (1 if job.need else self._parallel):
                return
            # A batch has one set of adapters, and a switch costs too much to make at every step.
            if any(other.adapters != job.adapters for other in self.running):
                return
            if self._awaits_shared_prefix(job):
                continue
            room = self._free_cells()
            length = job.lease.goal_cells if job.lease else job.prompt.cells
            headroom = sum(
                min(_HEADROOM, other.max_tokens - other.reply_tokens)
                for other in (job, *self.running)
            )
            if self.running and length + headroom > room:
                return
            self.waiting.remove(job)
            try:
                self.running[job] = self._open(job, room)
            except Exception as error:
                job.events.append(EngineError(f"The cache failed: {error}"))
                raise

    def _awaits_shared_prefix(self, job: Job) -> bool:
        if not job.request.batch or job.lease or not self._reuses(job):
            return False
        shared = {
            lease: shared_prefix_length(job.prompt.tokens[:-1], other.prompt.tokens[:-1])
            for other, lease in self.running.items()
            if other.request.batch == job.request.batch
        }
        leader = max(shared, key=lambda lease: (shared[lease], lease.length), default=None)
        if leader is None or shared[leader] < _SHORTEST_SHARED:
            return False
        return not self.cache.share_prefix(leader, shared[leader])

    def _reuses(self, job: Job) -> bool:
        # The cache holds no logits to score a prompt with.
        return self.policy.mode(job.request) != "off" and not job.request.score_prompt

    def _open(self, job: Job, room: int) -> Lease:
        if job.lease:
            self.cache.resume(job.lease, room)
            return job.lease
        admitted = time.perf_counter()
        rules = self.policy.rules(job.request, self.cache.pool.costs)
        lease = self.cache.open(
            job.prompt.tokens,
            job.request.owner,
            room,
            reuse=self._reuses(job),
            rules=replace(rules, is_thorough=job.need == "late"),
            adapters=job.adapters,
            is_provisional=job.need is not None,
            sender=job.sender,
        )
        if job.need is None:
            self.policy.follow(job.request, lease)
        job.begin(lease, admitted)
        return lease

    def _fill_batch(self) -> dict[Job, Slice]:
        batch = {
            job: lease.next_token()
            for job, lease in self.running.items()
            if (lease.tokens_to_evaluate == 1 if job.is_writing else job.request.score_prompt)
        }
        room = self._context.batch_size - len(batch)
        reading = [(job, lease) for job, lease in self.running.items() if job not in batch]
        if batch and reading:
            room = min(room, shared_slice(self.cache.pool))
        elif any(job.need for job, _ in reading):
            room = idle_slice(self.cache.pool)
        # The prompt with the least left goes first, so a cached one never waits for a cold chat.
        for job, lease in sorted(reading, key=lambda item: item[1].tokens_to_evaluate):
            if room > 0:
                batch[job] = self._next_slice(job, lease, room)
                room -= len(batch[job].tokens)
        return batch

    def _next_slice(self, job: Job, lease: Lease, most: int) -> Slice:
        last_apart, padding = self._must_round_alike(job), self._context.padding
        part = lease.next_slice(most, last_apart=last_apart)
        if padding and len(self.running) == 1:
            most = padding.first_part(len(part.tokens), part.position)
            part = lease.next_slice(most, last_apart=last_apart)
        return self.cache.pool.narrowed(part, job.prompt.tokens)

    def _must_round_alike(self, job: Job) -> bool:
        """Whether a request and its repeat must agree to the last bit, which costs a step."""
        request = job.request
        is_exact = request.is_repeatable or self.policy.mode(request) in ("exact", "off")
        # A batch's prompts round by their company anyway.
        return is_exact and not (request.is_one_of_many or job.is_writing)

    def _record(self, job: Job, part: Slice, logits: Logits | None) -> None:
        lease = self.running[job]
        self.cache.advance(lease, len(part.tokens))
        if not job.is_writing:
            job.report_progress()
        if logits is None:
            return
        outcome: Finish | EngineError | None
        try:
            outcome = job.accept(logits) if lease.prompt_is_read else job.score(logits)
        except EngineError as error:
            outcome = error
        self._conclude(job, outcome)

    def _conclude(self, job: Job, outcome: Finish | EngineError | None) -> None:
        lease = self.running[job]
        if outcome:
            self._retire(job, outcome)
        elif lease.length >= lease.goal_length:
            # Tokens were taken back. The last that stays runs again, for its logits.
            self.cache.rewind(lease, lease.goal_length - 1)
