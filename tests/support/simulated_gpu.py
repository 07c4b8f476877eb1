"""Stands in for a fast reader. Its steps fill cells and compute nothing; all copies are real."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tapster.native.libllama.context import Slice
from tapster.native.libllama.library import api
from tapster.native.meters import Meter, Price
from tests.support.rig import Rig

READER = Price(unit=1 / 2000)


class SimulatedGpu:
    def __init__(
        self, rig: Rig, step: Price = READER, copies: Mapping[str, Price] | None = None
    ) -> None:
        """Copies are charged at the prices in `copies`, by their meters' names, or by the clock."""
        self._rig, self._context, self._step = rig, rig.context, step
        self.seconds = Counter[str]()
        context = rig.context
        context.decode([Slice(0, 0, np.zeros(1, np.int32))])
        self._token = rig.cache.pool._editor.layout.parse(context.save(0))
        context.clear()
        logits = np.zeros(context._vocabulary_size, np.float32)
        context._run_tokens, context.logits = self._fill, lambda _: logits
        context.is_on_gpu = rig.cache.pool.is_priced = True
        context.meters.step, context.meters.short_step = Meter(), Meter()
        for name in ("save", "restore", "turn", "read"):
            self._watch(name, (copies or {}).get(name))

    def _watch(self, name: str, price: Price | None) -> None:
        meter = getattr(self._context.meters, name)
        if price:
            # It forgets what it has timed so far. Others hold it, so it cannot be replaced.
            meter.__init__(price)
        record = meter.record

        def charged(units: int, seconds: float) -> None:
            seconds = price.of(units) if price else seconds
            self.seconds[name] += seconds
            record(units, seconds)

        meter.record = charged

    def _fill(self, slices: Sequence[Slice], **_: object) -> tuple[int, list[int | None]]:
        context, scratch = self._context, self._context.sequences - 1
        for part in slices:
            caches = [
                cells.only(np.zeros(len(part.tokens), np.intp)) for cells in self._token.caches
            ]
            for cells in caches:
                cells.positions[:] = part.position + np.arange(len(part.tokens))
            data = replace(self._token, caches=caches).pack()
            context._transfer(api.llama_state_seq_set_data_ext, scratch, data, False)
            context.hand_over(scratch, part.sequence)
        tokens = sum(len(part.tokens) for part in slices)
        self.seconds["step"] += self._step.of(tokens)
        context.meters.record_step(tokens, self._step.of(tokens))
        return 0, [0 if part.wants_logits else None for part in slices]

    def take_turn(self, prompt: Sequence[int], reply: Sequence[int] = (), **fields) -> Counter[str]:
        """The seconds until the first token, by what they were spent on."""
        before, job = self.seconds.copy(), self._rig.submit(prompt, 2, **fields).job
        while not job.is_writing:
            self._rig.scheduler.step()
        spent = self.seconds - before
        # The reply goes in whole, in place of the token that was drawn.
        job.lease.goal_length -= bool(reply)
        for token in reply:
            job.lease.append(token)
        self._rig.run()
        return spent
