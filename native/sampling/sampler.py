"""One reply's sampler: bias and bans first, then the chain of samplers."""

import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from tapster.native.arrays import Logits, Tokens
from tapster.native.errors import EngineError, NotANumber, RequestError
from tapster.native.libllama.samplers import Candidates
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.request import Sampling
from tapster.native.sampling.chain import build_chain, is_greedy
from tapster.native.sampling.cuts import Cut
from tapster.native.sampling.penalties import Penalties
from tapster.native.warn_once import warn_once

if TYPE_CHECKING:
    from tapster.native.sampling.grammar import Grammar


class Sampler:
    def __init__(
        self,
        settings: Sampling,
        vocabulary: Vocabulary,
        prompt: Tokens,
        context: int,
        grammar: "Grammar | None" = None,
        drawn_seed: int | None = None,
    ) -> None:
        self._grammar, self._is_greedy = grammar, is_greedy(settings)
        drawn_seed = secrets.randbelow(2**31) if drawn_seed is None else drawn_seed
        self.seed = drawn_seed if settings.seed is None else settings.seed
        self._build = partial(build_chain, settings, vocabulary, context=context)
        self._prompt, self._min_tokens, self._restarts = prompt, settings.min_tokens, 0
        self._chain = self._build(prompt, seed=self.seed)
        self._candidates = Candidates(vocabulary.size)
        self._last_drawn: int | None = None
        # Fresh arrays of this size cost more in page faults than the arithmetic does.
        self._biased, self._punished = np.empty((2, vocabulary.size), np.float32)
        self._endings = np.array(sorted(vocabulary.endings), np.intp)
        self._tokens_until_end = settings.min_tokens
        self._bias = _bias_row(settings, vocabulary)
        letters = frozenset(p.casefold() for p in settings.banned_phrases if len(p) == 1)
        self._banned_letters = _tokens_holding(vocabulary, letters)
        # A chat's reasoning is free of them.
        self.bans_letters = True
        allowed = np.isfinite(self._bias)
        allowed[self._banned_letters] = False
        if settings.min_tokens:
            allowed[self._endings] = False
        if not allowed.any():
            raise RequestError("every token is banned", "logit_bias")

    def restart(self, reply: Sequence[int]) -> None:
        """Forgets every pick but these. llama.cpp's samplers cannot undo one."""
        self._restarts += 1
        history = np.concatenate([self._prompt, np.array(reply, np.int32)])
        self._chain = self._build(history, seed=(self.seed + self._restarts) % (2**32 - 1))
        self._tokens_until_end = max(0, self._min_tokens - len(reply))
        if self._grammar:
            self._grammar.restart(reply)

    def pick(self, logits: Logits, allows: Callable[[int], bool] | None = None) -> int:
        row = np.add(logits, self._bias, out=self._biased)
        if self._tokens_until_end:
            self._tokens_until_end -= 1
            row[self._endings] = -np.inf
        if self.bans_letters:
            row[self._banned_letters] = -np.inf
        if self._grammar:
            self._grammar.mask(row)
        token = self._draw(row)
        # A ban comes ahead of every cut, so the next best tokens move up and no dead end forms.
        while allows and not allows(token):
            row[token] = -np.inf
            token = self._draw(row)
        self._last_drawn = token
        return self.take(token)

    def take(self, token: int) -> int:
        """Goes on as if it had picked this token."""
        for step in self._chain:
            step.accept(token)
        if self._grammar:
            self._grammar.accept(token)
        return token

    def chances_of_last_pick(self, token: int) -> Logits:
        """As logits. A token that was not drawn, or was drawn greedily, was certain."""
        row, candidates = np.full(len(self._bias), -np.inf, np.float32), self._candidates
        if self._is_greedy or token != self._last_drawn:
            row[token] = 0
        else:
            row[candidates.ids] = candidates.logits
        return row

    def _draw(self, row: Logits) -> int:
        best = row.max()
        if best == -np.inf:
            raise EngineError(
                "The request's bans and constraints leave no token to write. Lift one of them."
            )
        if not np.isfinite(best):
            raise NotANumber
        chain = self._chain
        if isinstance(chain[0], Penalties):
            # Ids still equal indexes here, which saves a pass over the vocabulary.
            self._punished[:] = row
            chain[0].apply_to_row(row := self._punished)
            chain = chain[1:]
        if isinstance(chain[0], Cut):
            kept = chain[0].survivors(row)
            self._candidates.fill(row[kept], kept.astype(np.int32))
            chain = chain[1:]
        else:
            self._candidates.fill(row)
        for step in chain:
            step.apply(self._candidates)
        return self._candidates.selected


def _bias_row(settings: Sampling, vocabulary: Vocabulary) -> Logits:
    row = np.zeros(vocabulary.size, np.float32)
    for piece, bias in settings.logit_bias:
        tokens = _spelling(piece, vocabulary) if isinstance(piece, str) else [piece]
        # Frontends keep their lists of ids when the user changes the model.
        if max(tokens, default=0) >= vocabulary.size:
            warn_once("A logit_bias names a token that this model lacks. It has no effect.")
            continue
        row[tokens] += -np.inf if bias is None else bias
    row[list(vocabulary.suppressed)] = -np.inf
    if settings.ban_eos:
        row[list(vocabulary.endings)] = -np.inf
    return row


def _spelling(text: str, vocabulary: Vocabulary) -> list[int]:
    tokens = vocabulary.tokenize(text, parse_special=False)
    # SentencePiece adds a space; on top of the text's own, the bias would fall on every space.
    if text.startswith(" ") and b"".join(map(vocabulary.piece, tokens)) == f" {text}".encode():
        return vocabulary.tokenize(text[1:], parse_special=False) or tokens[:1]
    return tokens


@lru_cache(maxsize=8)
def _tokens_holding(vocabulary: Vocabulary, letters: frozenset[str]) -> Tokens:
    """Thousands of tokens may hold one character: too many to find by drawing them."""
    ordinary = set(range(vocabulary.size if letters else 0)) - vocabulary.controls
    found = (t for t in ordinary if not letters.isdisjoint(vocabulary.spelling(t).casefold()))
    return np.array([token for token in found if token not in vocabulary.endings], np.int32)
