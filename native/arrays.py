"""The array types that the engine passes around."""

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Logits = NDArray[np.float32]
Bytes = NDArray[np.uint8]


def shared_prefix_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    logprobs: Logits = shifted - np.log(np.exp(shifted).sum())
    return logprobs
