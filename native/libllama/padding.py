"""Decides when a short batch runs faster with filler tokens behind it.

On a CPU, llama.cpp's flash attention has a fast kernel only for batches of 64 tokens or more.
Deep in a chat, 63 tokens take twice as long as 64, and a spliced turn is about that size.
"""

from dataclasses import dataclass

FAST_BATCH = 64
# Time per multiplication in attention, against one in the weights (llama-bench, AVX2, Q8_0).
_SLOW_KERNEL = 7.0
_FAST_KERNEL = 2.5
_FEW = 8


@dataclass(frozen=True)
class Padding:
    parameters: int
    layers: int
    width: int
    context: int

    def _attention(self, depth: int) -> int:
        return 2 * self.layers * self.width * depth

    def first_part(self, tokens: int, depth: int) -> int:
        """The fast kernel pays for whole batches of 64, so a few tokens more go by themselves."""
        left_over = tokens % FAST_BATCH if tokens > FAST_BATCH else 0
        is_worth_a_step = left_over <= _FEW and 2 * self._attention(depth) > self.parameters
        return tokens - left_over if is_worth_a_step else tokens

    def filler(self, batch_tokens: int, depth: int) -> int:
        filler = FAST_BATCH - batch_tokens
        if filler <= 0 or depth + filler > self.context:
            return 0
        attention = self._attention(depth)
        plain = batch_tokens * (self.parameters + _SLOW_KERNEL * attention)
        padded = FAST_BATCH * (self.parameters + _FAST_KERNEL * attention)
        return filler if padded < plain else 0
