"""Drafts with a small model that has the same vocabulary."""

from collections.abc import Sequence

import numpy as np

from tapster.native.arrays import Tokens, shared_prefix_length
from tapster.native.libllama.context import Context, Slice
from tapster.native.libllama.devices import Gpu
from tapster.native.memory import MemoryUse
from tapster.native.speculation.drafter import DRAFT_CELLS, confident_token

_FIRST_READ = 512


class DraftModel:
    name = "the draft model"

    def __init__(self, context: Context, assumed_cost: float, shared_tokens: int) -> None:
        """Both models know the ids below `shared_tokens`."""
        self._context, self.assumed_cost, self._shared_tokens = context, assumed_cost, shared_tokens
        self._held: Tokens = np.empty(0, np.int32)
        # Where in the chat the held tokens start.
        self._start = 0

    def propose(self, tokens: Tokens, most: int) -> list[int]:
        wanted = self._go_back(tokens[(tokens >= 0) & (tokens < self._shared_tokens)], most)
        draft: list[int] = []
        while len(draft) < most:
            size = min(len(wanted) - len(self._held), self._context.batch_size)
            start, stop = len(self._held), len(self._held) + size
            (logits,) = self._context.decode(
                [Slice(0, start, wanted[start:stop], stop == len(wanted))]
            )
            self._held = wanted[:stop]
            if logits is not None:
                if (token := confident_token(logits[: self._shared_tokens])) is None:
                    break
                draft.append(token)
                wanted = np.append(wanted, np.int32(token))
        return draft

    def _go_back(self, tokens: Tokens, most: int) -> Tokens:
        """Keeps the cells that still hold. Returns the tokens that it must read, those included."""
        wanted = tokens[self._start :]
        kept = shared_prefix_length(self._held, wanted[:-1])
        if not kept or len(wanted) - kept > _FIRST_READ or len(wanted) + most > DRAFT_CELLS:
            self._start, kept = max(0, len(tokens) - _FIRST_READ), 0
        self._context.remove(0, kept)
        self._held = self._held[:kept]
        return tokens[self._start :]

    def observe(self, tokens: Tokens, count: int) -> None:
        """It reads them when it is next asked."""

    def begin_reply(self) -> None:
        """Its cells serve any reply that starts with the same tokens."""

    def forget(self) -> None:
        self._context.clear()
        self._held = np.empty(0, np.int32)

    def memory_use(self, gpus: Sequence[Gpu]) -> MemoryUse:
        return self._context.memory_use(gpus)
