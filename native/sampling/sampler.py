"""One reply's sampler: bias and bans first, then the stages."""

import secrets

import numpy as np

from tapster.native.arrays import Logits, Tokens
from tapster.native.errors import EngineError, RequestError
from tapster.native.libllama.samplers import Candidates
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.request import Sampling
from tapster.native.sampling.penalties import Penalties
from tapster.native.sampling.stages import build_stages


class Sampler:
    def __init__(
        self, settings: Sampling, vocabulary: Vocabulary, prompt: Tokens, context: int
    ) -> None:
        self.seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
        self._stages = build_stages(settings, vocabulary, prompt, context, self.seed)
        self._candidates = Candidates(vocabulary.size)
        self._endings = np.array(sorted(vocabulary.endings), np.intp)
        self._tokens_until_end = settings.min_tokens
        self._bias = _bias_row(settings, vocabulary)
        allowed = np.isfinite(self._bias)
        if settings.min_tokens:
            allowed[self._endings] = False
        if not allowed.any():
            raise RequestError("every token is banned", "logit_bias")

    def pick(self, logits: Logits) -> int:
        row = logits + self._bias
        if self._tokens_until_end:
            self._tokens_until_end -= 1
            row[self._endings] = -np.inf
        if not np.isfinite(row.max()):
            raise EngineError(
                "The model's output is not a number. The file may be damaged, or the KV cache "
                "type too coarse for it."
            )
        stages = self._stages
        if isinstance(stages[0], Penalties):
            # Ids still equal indexes here, which saves a pass over the vocabulary.
            stages[0].apply_to_row(row)
            stages = stages[1:]
        self._candidates.fill(row)
        for stage in stages:
            stage.apply(self._candidates)
        token = self._candidates.selected
        for stage in self._stages:
            stage.accept(token)
        return token


def _bias_row(settings: Sampling, vocabulary: Vocabulary) -> Logits:
    row = np.zeros(vocabulary.size, np.float32)
    for piece, bias in settings.logit_bias:
        is_text = isinstance(piece, str)
        tokens = vocabulary.tokenize(str(piece), parse_special=False) if is_text else [int(piece)]
        vocabulary.check(tokens, "logit_bias")
        row[tokens] += -np.inf if bias is None else bias
    row[list(vocabulary.suppressed)] = -np.inf
    if settings.ban_eos:
        row[list(vocabulary.endings)] = -np.inf
    return row
