"""Closes a reply's reasoning for the model, once it has used up its tokens."""

from collections import deque

import numpy as np

from tapster.native.arrays import Logits
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.request import Thinking


class ThinkingBudget:
    def __init__(self, thinking: Thinking, vocabulary: Vocabulary) -> None:
        self._tokens_left = thinking.budget
        self._closing = vocabulary.tokenize(thinking.closing)
        self._interruption = vocabulary.tokenize(thinking.interruption)
        # The tokens that the reply must take next.
        self.due: deque[int] = deque()

    def spend(self, *, may_close: bool) -> None:
        """Call it ahead of each token of the reasoning."""
        if self._tokens_left is None or self.due:
            return
        if self._tokens_left <= 0 and may_close:
            self.due.extend(self._closing)
        self._tokens_left -= 1

    def closing_before_calls(self, logits: Logits) -> Logits:
        """A call that began inside the reasoning would be held to no grammar, and never be made."""
        if len(self._interruption) != 1 or len(self._closing) != 1:
            return logits
        call, close, logits = self._interruption[0], self._closing[0], logits.copy()
        logits[close], logits[call] = np.logaddexp(logits[close], logits[call]), -np.inf
        return logits
