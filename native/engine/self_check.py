"""The short check that an unmeasured kind of model must pass before `auto` lets it splice."""

import random
import statistics
from collections.abc import Callable, Generator, Iterator

import numpy as np

from tapster.native.arrays import Logits, Tokens
from tapster.native.cache.audit import AUDITED_TOKENS, Audit, Prediction
from tapster.native.cache.cache import Cache
from tapster.native.cache.plan import SpliceRules
from tapster.native.libllama.padding import FAST_BATCH
from tapster.native.libllama.vocabulary import Vocabulary

_OWNER = "self-check"
# The check's chats and their changes need this much context.
LEAST_CONTEXT = 1024
_LORE_TOKENS = 250
_CUE_TOKENS = 2
_NAMES = ("Mara", "Odile", "Bram", "Tilda", "Corwin", "Ysolde", "Pell", "Hanne")
_THINGS = ("a brass key", "two lanterns", "the salt", "a torn map", "nine apples", "an old drum")
_PLACES = ("mill", "harbour", "chapel", "orchard", "north gate", "ferry", "smithy")
_EXACT = SpliceRules(ban="it is the reference")


def _lines(vocabulary: Vocabulary) -> Iterator[list[int]]:
    chance, newline = random.Random(0), [] if vocabulary.newline is None else [vocabulary.newline]
    while True:
        name, thing, (start, end) = (
            chance.choice(_NAMES),
            chance.choice(_THINGS),
            chance.sample(_PLACES, 2),
        )
        yield (
            vocabulary.tokenize(
                f"On day {chance.randrange(90)}, {name} took {thing} from the {start} to the {end}."
            )
            + newline
        )


def _passage(lines: Iterator[list[int]], size: int) -> list[int]:
    tokens: list[int] = []
    while len(tokens) + len(line := next(lines)) <= size:
        tokens += line
    return tokens


class SelfCheck:
    def __init__(self, cache: Cache, vocabulary: Vocabulary, audit: Audit) -> None:
        self._cache, self._audit = cache, audit
        lines, size = _lines(vocabulary), min(_LORE_TOKENS, cache.capacity // 5)
        opening, recalled = next(lines), next(lines)
        lore, other_lore, early, late = (_passage(lines, size) for _ in range(4))
        bos = [vocabulary.bos] if vocabulary.adds_bos and vocabulary.bos is not None else []
        # The reply repeats a line that has moved, so it depends on finding that line.
        cue, self._reply = recalled[:_CUE_TOKENS], recalled[_CUE_TOKENS:][: 2 * AUDITED_TOKENS]
        # The chat as it was, and with its lore removed, added to and replaced.
        self._prompts = [
            np.array([*bos, *opening, *top, *early, *recalled, *late, *cue], np.int32)
            for top in (lore, [], lore + other_lore, other_lore[: size // 3])
        ]
        self._drifts: list[float] = []
        self._steps: Generator[None] | None = None
        self.is_over = False

    def step(self, interrupted: Callable[[], bool]) -> None:
        self._steps = self._steps or self._run(interrupted)
        next(self._steps, None)

    def give_way(self) -> None:
        """It goes on later, from the case that it was in."""
        if self._steps:
            self._steps.close()
            self._steps = None

    def _run(self, interrupted: Callable[[], bool]) -> Generator[None]:
        try:
            while len(self._prompts) > 1:
                yield from self._predict(self._prompts[0], _EXACT, interrupted)
                spliced, moved = yield from self._predict(
                    self._prompts[-1], SpliceRules(), interrupted
                )
                exact, _ = yield from self._predict(self._prompts[-1], _EXACT, interrupted)
                pairs = zip(spliced, exact, strict=True)
                self._drifts += [
                    Prediction.of(own).drift_from(other) for own, other in pairs if moved
                ]
                self._prompts.pop()
        except Exception:
            self.is_over = True
            raise
        self.is_over = True
        self._cache.forget(_OWNER)
        if self._drifts:
            self._audit.record_check(statistics.fmean(self._drifts))

    def _predict(
        self, prompt: Tokens, rules: SpliceRules, interrupted: Callable[[], bool]
    ) -> Generator[None, None, tuple[list[Logits], int]]:
        """The logits ahead of each token of the reply, and how many tokens were moved."""
        cache, rows = self._cache, list[Logits]()
        lease = cache.open(prompt, _OWNER, cache.capacity, reuse=True, rules=rules)
        # Only the unchanged chat is kept, so that every splice is made from exact cells.
        is_kept = prompt is self._prompts[0]
        try:
            cache.make_room(cache.capacity - len(prompt) - len(self._reply))
            while len(rows) < len(self._reply):
                yield
                part = lease.next_slice(
                    min(FAST_BATCH, cache.pool.context.batch_size), last_apart=False
                )
                is_done, logits = cache.pool.context.decode_unless(part, interrupted)
                if not is_done:
                    # Half a step has spoiled the state, and the request that waits will end this.
                    is_kept = False
                    while True:
                        yield
                logits = None if logits is None else logits.copy()
                cache.advance(lease, len(part.tokens))
                if logits is not None:
                    lease.append(self._reply[len(rows)])
                    rows.append(logits)
        finally:
            cache.close(lease, keep=is_kept)
        return rows, lease.moved_tokens
