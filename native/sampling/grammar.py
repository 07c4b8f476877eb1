"""Holds a reply to a constraint, with llguidance."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tapster.native.arrays import Logits
from tapster.native.errors import EngineError, RequestError
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.request import Constraint, Thinking
from tapster.native.sampling import lark
from tapster.native.sampling.gbnf import gbnf_to_lark

# The model may spell fixed text with any tokens, so a ban on one leaves it other ways out.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_LONGEST_REASON = 600


class _Spellings:
    """Control tokens count as their spelling, so one grammar fits however a marker is tokenized."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.bos_token_id = None
        self.eos_token_id = min(vocabulary.endings, default=0)
        self.special_token_ids = sorted(vocabulary.endings)
        self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.tokenize(text.decode(errors="replace"))


@lru_cache(maxsize=1)
def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Spellings(vocabulary)))


def _as_lark(constraint: Constraint) -> str:
    source = constraint.source
    match constraint.kind:
        case "json":
            return f"start: {lark.json_value(json.loads(source))}"
        case "regex":
            return f"start: {lark.pattern(source)}"
        case "choice":
            return "start: CHOICE\nCHOICE: " + " | ".join(map(lark.literal, json.loads(source)))
    return source


def _after_thinking(source: str, thinking: Thinking) -> str:
    """Lets free reasoning, and the markers that lead to the answer, come ahead of a grammar."""
    rules, lead = [re.sub(r"(?m)^start:", "constrained:", source)], ""
    if thinking.is_open or thinking.is_expected:
        opening = "" if thinking.is_open else rf"\s{{0,2}}{lark.any_of(thinking.opens)}"
        thought = lark.pattern(f"{opening}(?s:.*){lark.any_of(thinking.closes)}")
        rules.append(f"thought[lazy]: {thought}")
        lead = "(thought /[ \\n]{1,3}/?)" + ("" if thinking.is_open else "?")
    if thinking.markup:
        lead += f" {lark.pattern(lark.any_of(thinking.markup))}{{0,2}}"
    return "\n".join([f"start: {lead} constrained", *rules])


@lru_cache(maxsize=16)
def _compiled(
    constraint: Constraint, thinking: Thinking | None, vocabulary: Vocabulary
) -> tuple[LLMatcher, set[int]]:
    """With the tokens that the constraint names."""
    try:
        if constraint.kind == "gbnf":
            source, named = gbnf_to_lark(constraint.source, vocabulary)
        else:
            source, named = _as_lark(constraint), set()
        source = _after_thinking(source, thinking) if thinking else source
        matcher = LLMatcher(_tokenizer(vocabulary), _OPTIONS + source, log_level=0)
        if constraint.begun:
            matcher.consume_tokens(_tokenizer(vocabulary).greedy_tokenize(constraint.begun))
        # Some faults show only once a mask is computed.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(_reason(matcher))
    except ValueError as error:
        raise RequestError(f"cannot be used: {error}", constraint.field) from error
    return matcher, named


def _reason(matcher: LLMatcher) -> str:
    # What follows, and the line numbers, are about our Lark and not the caller's text.
    reason = re.split(r"\n<state>|\n +\d+ \| ", matcher.get_error())[0]
    return re.sub(r"^(at )?\d+\(\d+\): ", "", reason).strip()[:_LONGEST_REASON]


class Grammar:
    def __init__(
        self, constraint: Constraint, vocabulary: Vocabulary, thinking: Thinking | None = None
    ) -> None:
        """Raises `RequestError` if the constraint does not compile."""
        self._start, named = _compiled(constraint, thinking, vocabulary)
        self._matcher = self._start.deep_copy()
        self._endings = vocabulary.endings
        self._named_endings = sorted(named & vocabulary.endings)
        others = vocabulary.controls - vocabulary.endings
        markup = (*constraint.markup, *(thinking.markers if thinking else ()))
        self.markup_tokens = others & (vocabulary.controls_in(markup) | named)
        self._banned = np.array(sorted(others - self.markup_tokens), np.intp)
        self._ending_ids = np.array(sorted(self._endings), np.intp)
        self._next_mask()

    def _next_mask(self) -> None:
        # Ahead of need: only a computed mask tells whether anything may still follow.
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise EngineError(f"The constraint cannot be followed: {_reason(self._matcher)}")
        self._allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        is_asked_to_end = self._allowed[self._named_endings]
        self._allowed[self._banned] = self._allowed[self._ending_ids] = False
        may_end = self._matcher.is_accepting()
        self.is_complete = may_end and not self._allowed.any()
        self._allowed[self._ending_ids] = may_end
        self._allowed[self._named_endings] |= is_asked_to_end

    def allows(self, token: int) -> bool:
        return bool(self._allowed[token])

    def mask(self, row: Logits) -> None:
        np.putmask(row, ~self._allowed[: len(row)], -np.inf)

    def accept(self, token: int) -> None:
        if token not in self._endings:
            self._matcher.consume_token(token)
            self._next_mask()

    def restart(self, reply: Sequence[int]) -> None:
        self._matcher = self._start.deep_copy()
        self._matcher.consume_tokens(list(reply))
        self._next_mask()
