"""The tokens that an input, or a query with a document, gives the model."""

from dataclasses import dataclass

from tapster.native.embeddings import Input
from tapster.native.libllama.pooling import Frame
from tapster.native.libllama.vocabulary import Vocabulary

# For each token that fits. Prose has about four.
_CHARACTERS_TRIED = 8
# Text that is cut at any character may split otherwise for a few tokens.
_UNSURE_TOKENS = 32


@dataclass(frozen=True)
class Framed:
    tokens: list[int]
    is_cut: bool
    # Where a pair's second text starts.
    second: int = 0


class Framer:
    def __init__(self, vocabulary: Vocabulary, limit: int, pair_template: str | None) -> None:
        """The template, which newer rerankers have, holds {query} and then {document}."""
        self._vocabulary, self.limit = vocabulary, limit
        self._frame, self._template = Frame(vocabulary), pair_template

    def _leading(self, text: str) -> list[int]:
        """Its tokens, or of a huge text only more than can fit."""
        size = _CHARACTERS_TRIED * (self.limit + _UNSURE_TOKENS)
        while True:
            tokens = self._vocabulary.tokenize(text[:size], parse_special=False)
            if size >= len(text) or len(tokens) > self.limit + _UNSURE_TOKENS:
                return tokens
            size *= 2

    def single(self, given: Input) -> Framed:
        if not isinstance(given, str):
            self._vocabulary.check(given, "input")
            return Framed(list(given[: self.limit]), len(given) > self.limit)
        frame, tokens = self._frame, self._leading(given)
        room = self.limit - len(frame.start) - len(frame.end)
        return Framed([*frame.start, *tokens[:room], *frame.end], len(tokens) > room)

    def pair(self, query: str, document: str) -> Framed:
        start, between, end = self._frame.start, self._frame.between, self._frame.end
        if self._template:
            before, _, rest = self._template.partition("{query}")
            middle, _, after = rest.partition("{document}")
            # A space belongs to the word after it.
            query = " " * before.endswith(" ") + query
            document = " " * middle.endswith(" ") + document
            start, between, end = (
                self._vocabulary.tokenize(part)
                for part in (before.removesuffix(" "), middle.removesuffix(" "), after)
            )
        first, second = self._leading(query), self._leading(document)
        room = max(2, self.limit - len(start) - len(between) - len(end))
        # The longer of the two loses its end first.
        kept = first[: max(room // 2, room - len(second))]
        head = [*start, *kept, *between]
        tokens = [*head, *second[: room - len(kept)], *end]
        return Framed(tokens[-self.limit :], len(first) + len(second) > room, len(head))
