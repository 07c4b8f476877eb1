"""The model's own probabilities, before any sampler."""

import numpy as np

from tapster.native.arrays import Logits, log_softmax
from tapster.native.errors import NotANumber
from tapster.native.events import Token
from tapster.native.libllama.vocabulary import Vocabulary

# JSON has no infinity.
_IMPOSSIBLE = -9999.0


def with_logprobs(token: int, logits: Logits, count: int, vocabulary: Vocabulary) -> Token:
    if not np.isfinite(logits.max()):
        raise NotANumber
    logprobs = np.maximum(log_softmax(logits), _IMPOSSIBLE)
    count = min(count, len(logits))
    best = np.argpartition(-logprobs, count - 1)[:count] if count else np.empty(0, np.intp)
    alternatives = tuple(
        Token(other, vocabulary.piece(other), float(logprobs[other]))
        for other in best[np.argsort(-logprobs[best], kind="stable")].tolist()
    )
    return Token(token, vocabulary.piece(token), float(logprobs[token]), alternatives)
