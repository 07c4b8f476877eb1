"""What a draft model and a model's own MTP head have in common."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tapster.native.arrays import Logits, Tokens
from tapster.native.libllama.devices import Gpu
from tapster.native.memory import MemoryUse

# A drafter reads only the end of a chat. It then takes little memory, and has little to catch
# up on after a prompt that the cache has spared the model.
DRAFT_CELLS = 2048
_LEAST_CONFIDENCE = 0.3


class Drafter(Protocol):
    name: str
    # Of one drafted token, in steps of the model.
    assumed_cost: float

    def propose(self, tokens: Tokens, most: int) -> list[int]:
        """What may follow these tokens."""

    def observe(self, tokens: Tokens, count: int) -> None:
        """The model's last step has given the last `count` of these tokens."""

    def begin_reply(self) -> None: ...

    def forget(self) -> None:
        """Drops all the text that it holds."""

    def memory_use(self, gpus: Sequence[Gpu]) -> MemoryUse: ...


def confident_token(logits: Logits) -> int | None:
    token = int(logits.argmax())
    return token if np.exp(logits - logits[token]).sum() <= 1 / _LEAST_CONFIDENCE else None
