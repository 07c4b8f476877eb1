"""Learns what a frontend makes of a reply before it sends it back as history."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

from tapster.native.messages import REASONING, shared_start

_WHOLE_SENTENCES = re.compile(r"(?s).*\S[.!?*\")\]}`_。！？”’）」】]")
_RECOGNISED_LENGTH = 24

Edit = Callable[[str], str]


def _without_reasoning(reply: str) -> str:
    found = REASONING.match(reply)
    return reply[found.end() :] if found else reply


def _without_trailing_spaces(reply: str) -> str:
    return "\n".join(line.rstrip() for line in reply.split("\n"))


def _with_single_newlines(reply: str) -> str:
    return re.sub(r"\n+", "\n", reply)


def _in_whole_sentences(reply: str) -> str:
    found = _WHOLE_SENTENCES.match(reply)
    return found[0] if found else reply


_EDITS = (_without_reasoning, _without_trailing_spaces, _with_single_newlines, _in_whole_sentences)
# The simplest come first, and win a tie.
_TREATMENTS = [edits for size in range(len(_EDITS) + 1) for edits in combinations(_EDITS, size)]


def _edited(reply: str, edits: Iterable[Edit]) -> str:
    for edit in edits:
        reply = edit(reply)
    return reply.strip()


def first_words(reply: str) -> str:
    """What survives every edit, to know the reply by in a later prompt."""
    return _edited(reply, _EDITS).partition("\n")[0][:_RECOGNISED_LENGTH]


@dataclass(frozen=True)
class Wrapping:
    edits: tuple[Edit, ...]
    # The end of the cue that history lacks, such as an opened reasoning block, and its stand-in.
    removed: str
    added: str
    closing: str

    def message(self, cue: str, reply: str) -> str:
        text = _edited(reply, self.edits)
        return cue.removesuffix(self.removed) + self.added + text + self.closing


def learn_wrapping(examples: Sequence[tuple[str, str, str]]) -> Wrapping | None:
    """Each example is a cue, its reply and the message that they became, the latest last."""
    votes: Counter[Wrapping] = Counter()
    for edits in _TREATMENTS:
        for cue, reply, message in reversed(examples):
            text = _edited(reply, edits)
            if text and text in message:
                opening, _, closing = message.rpartition(text)
                shared = len(shared_start(cue, opening))
                votes[Wrapping(edits, cue[shared:], opening[shared:], closing)] += 1
    return max(votes, key=votes.__getitem__, default=None)
