"""The real engine with no thread around it, stepped by its caller."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tapster.native.adapters import AdapterFile, adapters_in_force
from tapster.native.backend import Forgetting
from tapster.native.cache.entry import Entry
from tapster.native.cache.healing import Healer
from tapster.native.engine.engine import assemble
from tapster.native.engine.job import Job
from tapster.native.engine.upkeep import HEAL_AFTER_SECONDS
from tapster.native.events import Done, Text, Usage
from tapster.native.fidelity.cases import Turns
from tapster.native.loading.loader import load
from tapster.native.meters import Price
from tapster.native.request import EngineRequest, Sampling
from tapster.native.settings import (
    CacheSettings,
    EngineSpec,
    ModelSettings,
    ProjectorFile,
    TokenizerFile,
)
from tests.support.llama_source import llama_library

_ASIDE = "aside"


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def mean_kl(reference: np.ndarray, other: np.ndarray) -> float:
    return float((np.exp(reference) * (reference - other)).sum(-1).mean())


class Reply:
    """Collects a job's events, and the model's log-probabilities at each of its tokens."""

    def __init__(self, make_job: Callable[[Any], Job], forced: Sequence[int] | None) -> None:
        self.events: list[Any] = []
        self.job = make_job(self.events)
        self.tokens: list[int] = []
        self._rows: list[np.ndarray] = []
        sample = self.job.sampler.pick

        def pick(logits: np.ndarray, allows: Any) -> int:
            self._rows.append(log_softmax(logits))
            self.tokens.append(forced[len(self.tokens)] if forced else sample(logits, allows))
            return self.tokens[-1]

        self.job.sampler.pick = pick

    @property
    def logprobs(self) -> np.ndarray:
        return np.array(self._rows)

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Text))

    @property
    def done(self) -> Done:
        if isinstance(self.events[-1], Exception):
            raise self.events[-1]
        return self.events[-1]

    @property
    def usage(self) -> Usage:
        return self.done.usage


class Rig(ExitStack):
    def __init__(
        self,
        model: Path,
        cache: dict | None = None,
        folder: Path | None = None,
        tokenizer: TokenizerFile | None = None,
        adapters: tuple[AdapterFile, ...] = (),
        projector: ProjectorFile | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        spec = EngineSpec(
            model,
            model.stem,
            ModelSettings(**settings),
            llama_library(),
            CacheSettings(**{"noticed_seconds": 0, **(cache or {})}),
            folder,
            tokenizer,
            adapters,
            projector,
        )
        self._adapter_files = adapters
        loaded = load(spec, self)
        self.interrupted: Callable[[], bool] = lambda: False
        self.cache, self.vocabulary, self.fit = loaded.cache, loaded.vocabulary, loaded.fit
        self.scheduler, self.upkeep = assemble(loaded, spec, lambda: self.interrupted())
        self.context, self.audit = self.cache.pool.context, loaded.audit
        if self.audit.ban and spec.cache.mode == "auto":
            self.probe()
        self.callback(self.upkeep.prober.give_way)
        self.healer = Healer(self.cache, self.audit)

    def submit(
        self,
        prompt: str | Sequence[int],
        max_tokens: int | None = 1,
        *,
        forced: Sequence[int] | None = None,
        sampling: dict | None = None,
        **fields: Any,
    ) -> Reply:
        """With `forced`, the reply is those tokens, whatever the model prefers."""
        request = EngineRequest(
            prompt=(prompt,) if isinstance(prompt, str) else tuple(map(int, prompt)),
            max_tokens=len(forced) if forced else max_tokens,
            sampling=Sampling(**sampling or {}),
            **{"stop_at_eos": False, **fields},
        )
        return self.start(request, forced)

    def start(self, request: EngineRequest, forced: Sequence[int] | None = None) -> Reply:
        capacity = self.cache.capacity
        adapters = adapters_in_force(request.lora, self._adapter_files)
        reply = Reply(
            lambda events: Job(
                request,
                self.vocabulary,
                capacity,
                events,
                adapters=adapters,
                gallery=self.cache.pool.gallery,
            ),
            forced,
        )
        self.upkeep.prober.give_way()
        self.scheduler.submit(reply.job)
        return reply

    def run(self) -> None:
        while self.scheduler.busy:
            self.scheduler.step()

    def complete(self, *arguments: Any, **fields: Any) -> Reply:
        reply = self.submit(*arguments, **fields)
        self.run()
        return reply

    def set_prices(self, **prices: Price) -> None:
        """By the meters' names. They then hold, whatever the clock says."""
        for name, meter in vars(self.context.meters).items():
            meter.__init__(prices.get(name), telling=2**62)
        self.cache.pool.is_priced = True

    def save(self) -> None:
        while self.cache.save_next_block():
            pass

    def set_aside(self) -> Entry:
        """A copy of the latest entry, which healing and later requests leave as it is."""
        latest = self.cache.store.entries[-1]
        if latest.sequence is not None:
            self.cache.pool.save(latest, 0, len(latest.tokens))
        return replace(
            latest,
            owner=_ASIDE,
            sequence=None,
            file=None,
            extents=[*latest.extents],
            window=[*latest.window],
            checkpoints={**latest.checkpoints},
        )

    def complete_from(self, aside: Entry, *arguments: Any, **fields: Any) -> Reply:
        """With nothing else to draw on. It leaves nothing in the cache."""
        self.cache.store.entries.append(aside)
        reply = self.complete(*arguments, owner=_ASIDE, **fields)
        self.cache.forget(Forgetting(_ASIDE))
        return reply

    def idle_step(self) -> bool:
        if not self.upkeep.makes_way():
            return self.upkeep.work(HEAL_AFTER_SECONDS) == 0
        self.scheduler.step()
        return True

    def heal_slice(self, tokens: int, *, is_interrupted: bool = False) -> int:
        entry = self.healer.next_chat()
        return self.healer.heal(entry, tokens, lambda: is_interrupted) if entry else 0

    def heal(self) -> None:
        while self.idle_step():
            pass

    def forget(self, owner: str | None, *, keeps_prefix: bool = False) -> None:
        self.upkeep.prober.give_way()
        self.scheduler.forget(Forgetting(owner, keeps_prefix))

    def probe(self, turns: Turns | None = None) -> None:
        """Lets the self-check run in idle time."""
        self.upkeep.prober.turns = turns or Turns()

    def write_to_disk(self) -> None:
        while self.cache.write_next_entry():
            self.cache.store.finish_writing()
