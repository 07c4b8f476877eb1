"""Runs the probe's cases on the cache, a step at a time, while nothing else is running."""

import time
from collections.abc import Callable, Generator, Sequence
from itertools import takewhile

import numpy as np

from tapster.native.arrays import Logits
from tapster.native.backend import Forgetting
from tapster.native.cache.cache import Cache
from tapster.native.cache.planning.plan import SpliceRules
from tapster.native.engine.pace import idle_slice
from tapster.native.engine.prompt import encode
from tapster.native.fidelity.audit import Audit
from tapster.native.fidelity.cases import Case, Turns
from tapster.native.fidelity.probe import Answer, Way, run_case
from tapster.native.libllama.vocabulary import Vocabulary

_OWNER = "self-check"
_EXACT = SpliceRules(ban="it is the reference")
# On a GPU, a batch of this size takes other kernels than a whole one.
_UNEVEN_BATCH = 23


class Prober:
    def __init__(
        self, cache: Cache, vocabulary: Vocabulary, audit: Audit, interrupted: Callable[[], bool]
    ) -> None:
        self._cache, self._vocabulary, self._audit = cache, vocabulary, audit
        self._interrupted = interrupted
        # Nothing runs until they are known.
        self.turns: Turns | None = None
        self.failure: str | None = None
        self._steps: Generator[None] | None = None

    @property
    def is_urgent(self) -> bool:
        """Whether splicing waits for it."""
        return self._audit.ban is not None

    @property
    def is_due(self) -> bool:
        has_case = self._audit.probed.next_case and self.turns and not self.failure
        return bool(has_case) and (self.is_urgent or self._cache.has_room_to_spare)

    def work(self) -> bool:
        """False if there was nothing to do."""
        if self._steps is None and self.is_due:
            assert self._audit.probed.next_case and self.turns
            self._steps = self._run(self._audit.probed.next_case, self.turns)
        if self._steps is None:
            return False
        next(self._steps, None)
        return True

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    def give_way(self) -> None:
        """It goes on later, from the case that it was in."""
        if self._steps:
            self._steps.close()

    def _run(self, case: Case, turns: Turns) -> Generator[None]:
        try:
            self._audit.record_outcome((yield from run_case(case, turns, self)))
        except Exception as error:
            self.failure = f"The engine failed: {error}"
            raise
        finally:
            self._steps = None
            self._cache.forget(Forgetting(_OWNER))

    def count(self, text: str) -> int:
        return len(self._vocabulary.tokenize(text))

    def answer(
        self, prompt: str, way: Way, length: int, forced: Sequence[int] = ()
    ) -> Generator[None, None, Answer]:
        cache, context, started = self._cache, self._cache.pool.context, time.perf_counter()
        tokens = np.array(encode([prompt], self._vocabulary, add_bos=True), np.int32)
        rules = SpliceRules() if way == "spliced" else _EXACT
        reuse = way in ("spliced", "exact")
        lease = cache.open(
            tokens, _OWNER, cache.capacity, reuse=reuse, rules=rules, is_provisional=True
        )
        most = _UNEVEN_BATCH if way == "uneven" else idle_slice(cache.pool)
        reply, rows, seconds, is_kept = list[int](), list[Logits](), 0.0, False
        try:
            cache.make_room(cache.capacity - len(tokens) - length)
            while len(reply) < length:
                yield
                part = lease.next_slice(most, last_apart=False)
                is_done, logits = context.decode_unless(part, self._interrupted)
                # Half a step has spoiled the state, and the request that waits will end this.
                while not is_done:
                    yield
                rows += [] if logits is None else [logits.copy()]
                cache.advance(lease, len(part.tokens))
                if logits is not None:
                    seconds = seconds or time.perf_counter() - started
                    reply.append(forced[len(reply)] if forced else int(rows[-1].argmax()))
                    lease.append(reply[-1])
            is_kept = way == "cold"
        finally:
            cache.close(lease, keep=is_kept)
        endings = self._vocabulary.endings
        said = b"".join(map(self._vocabulary.piece, takewhile(lambda t: t not in endings, reply)))
        return Answer(reply, said.decode(errors="replace"), rows, lease.moved_tokens, seconds)
