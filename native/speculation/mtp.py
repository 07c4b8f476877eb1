"""Drafts with the model's own head for multi-token prediction (MTP).

The head reads each token together with the model's hidden state at the token before. The cache
keeps no hidden states, so the head sees the reply and not the prompt.
"""

from collections import deque
from collections.abc import Sequence

from tapster.native.arrays import Logits, Tokens
from tapster.native.libllama.devices import Gpu
from tapster.native.libllama.head import MOST_ROWS, Head
from tapster.native.memory import MemoryUse
from tapster.native.speculation.drafter import DRAFT_CELLS, confident_token


class MtpDrafter:
    name = "the MTP head"
    # One layer, and the output.
    assumed_cost = 0.12

    def __init__(self, head: Head) -> None:
        self._head = head
        self._unread: deque[tuple[int, Logits]] = deque(maxlen=MOST_ROWS)
        self._length = 0

    def observe(self, tokens: Tokens, count: int) -> None:
        for row, token in enumerate(tokens[len(tokens) - count :]):
            self._unread.append((int(token), self._head.model_state(row)))

    def propose(self, tokens: Tokens, most: int) -> list[int]:
        # The last token may have come from a step that was shared with other requests.
        if not self._unread or self._unread[-1][0] != tokens[-1]:
            return []
        if self._length + len(self._unread) + most > DRAFT_CELLS:
            self._length = 0
        logits, state = self._head.read(self._length, self._unread)
        self._length += len(self._unread)
        self._unread.clear()
        draft: list[int] = []
        while (token := confident_token(logits)) is not None:
            draft.append(token)
            if len(draft) == most:
                break
            logits, state = self._head.read(self._length + len(draft) - 1, [(token, state)])
        return draft

    def begin_reply(self) -> None:
        self._unread.clear()
        self._length = 0

    def forget(self) -> None:
        self.begin_reply()

    def memory_use(self, gpus: Sequence[Gpu]) -> MemoryUse:
        return self._head.memory_use(gpus)
