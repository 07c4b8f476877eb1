"""Holds tokens back while they may be the start of a banned phrase, and takes them back if so."""

import codecs
from collections.abc import Callable, Sequence

from tapster.native.events import Token
from tapster.native.sampling.phrases import Phrases

# Rewinds allowed beyond one for each token written, which bounds the time that a reply takes.
_SPARE_REWINDS = 16


class PhraseGuard:
    def __init__(self, phrases: Sequence[str], piece: Callable[[int], bytes]) -> None:
        self._phrases = Phrases(phrase.casefold() for phrase in phrases)
        self._piece = piece
        self._held: list[Token] = []
        self._released = 0
        # After a rewind, a phrase may yet begin in text that has been released.
        self._released_ending = ""
        self._rewinds = 0
        # By position in the reply: a ban holds only where its phrase began.
        self._bans: dict[int, set[int]] = {}

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def allows(self, token: int) -> bool:
        """False if another token must be drawn from the same logits."""
        if token in self._bans.get(self._released + len(self._held), ()):
            return False
        first = self._phrase_start([*self._held_pieces(), self._piece(token)])
        may_rewind = self._rewinds < _SPARE_REWINDS + self._released
        return first is None or (may_rewind and first < len(self._held))

    def push(self, token: Token) -> int:
        """Returns how many of the last tokens, this one included, are taken back."""
        self._held.append(token)
        first = self._phrase_start(self._held_pieces())
        if first is None:
            return 0
        position, taken_back = self._released + first, self._held[first:]
        self._bans = {at: ids for at, ids in self._bans.items() if self._released <= at <= position}
        self._bans.setdefault(position, set()).add(taken_back[0].id)
        self._rewinds += 1
        del self._held[first:]
        return len(taken_back)

    def release(self, *, everything: bool = False) -> list[Token]:
        text, boundaries = _decoded(self._held_pieces())
        safe = self._phrases.possible_start(self._released_ending + text)
        count = len(self._held) if everything else self._tokens_before(safe, boundaries)
        released, self._held = self._held[:count], self._held[count:]
        self._released += count
        ending = self._released_ending + text[: boundaries.get(count)]
        self._released_ending = ending[self._phrases.possible_start(ending) :]
        return released

    def _held_pieces(self) -> list[bytes]:
        return [self._piece(held.id) for held in self._held]

    def _phrase_start(self, pieces: list[bytes]) -> int | None:
        text, boundaries = _decoded(pieces)
        found = self._phrases.first_in(self._released_ending + text)
        return None if found is None else self._tokens_before(found[1], boundaries)

    def _tokens_before(self, offset: int, boundaries: dict[int, int]) -> int:
        offset = max(0, offset - len(self._released_ending))
        return max(count for count, length in boundaries.items() if length <= offset)


def _decoded(pieces: list[bytes]) -> tuple[str, dict[int, int]]:
    """The folded text, and its length after each count of pieces that ends a character."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    text, boundaries = "", {0: 0}
    for count, piece in enumerate(pieces, 1):
        text += decoder.decode(piece).casefold()
        if not decoder.getstate()[0]:
            boundaries[count] = len(text)
    return text, boundaries
