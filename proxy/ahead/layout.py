"""Tells the parts of a chat's prompts apart, by how they behave from turn to turn.

The head is the card and whatever else stays above the history. History only grows at its end and
drops out at its start. Notes and lore keep their distance from the end, or come and go.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

from tapster.proxy.ahead.turns import Turn

# Among the last messages, one that comes or goes is lore. Higher up, it may be the head.
_DEEPEST_LORE = 12


class Insertion(NamedTuple):
    # How many messages of history follow it.
    depth: int
    text: str


@dataclass(frozen=True)
class Layout:
    head: tuple[str, ...]
    history: tuple[str, ...]
    insertions: tuple[Insertion, ...]
    cue: str
    # What follows the last reply. In a group it is often nothing.
    user_message: str | None


def lay_out(chat: Sequence[Turn]) -> list[Layout]:
    inserted: set[str] = set()
    for earlier, later in pairwise(chat):
        inserted |= _inserted(earlier, later, inserted)
    heads = {text for earlier, later in pairwise(chat) for text in _head(earlier, later, inserted)}
    return [_layout(turn, heads, inserted) for turn in chat]


def _user_message(turn: Turn, inserted: set[str]) -> str | None:
    if turn.parent is None:
        return None
    after_reply = turn.messages[turn.reply_index + 1 : -1]
    own = [text for text in after_reply if text not in inserted]
    # Lore may follow the user's words. It opens as the system prompt does, where formats tell.
    system = turn.messages[0].lstrip().partition("\n")[0]
    return next(
        (text for text in reversed(own) if text.lstrip().partition("\n")[0] != system),
        own[-1] if own else None,
    )


def _inserted(earlier: Turn, later: Turn, known: set[str]) -> set[str]:
    old, new = earlier.messages[:-1], later.messages[:-1]
    common = set(old) & set(new)
    written = {new[later.reply_index], _user_message(later, known | common)}
    passing = {text for side in (old, new) for text in _late(side, common) if text not in common}
    passing -= written
    old_order, new_order = ([t for t in side[:0:-1] if t not in passing] for side in (old, new))
    # History gains a message on every turn, so none of it stays at the same depth.
    held = {a for a, b in zip(old_order, new_order, strict=False) if a == b and old.count(a) == 1}
    return passing | held


def _late(messages: Sequence[str], common: set[str]) -> Sequence[str]:
    first_kept = next((n for n, text in enumerate(messages) if n and text in common), 1)
    return messages[max(first_kept, len(messages) - _DEEPEST_LORE) :]


def _head(earlier: Turn, later: Turn, inserted: set[str]) -> Sequence[str]:
    """What stands above the longest stretch that both prompts share."""
    old, new = ([t for t in turn.messages if t not in inserted] for turn in (earlier, later))
    return new[: SequenceMatcher(None, old, new, autojunk=False).find_longest_match().b]


def _layout(turn: Turn, heads: set[str], inserted: set[str]) -> Layout:
    messages = turn.messages[:-1]
    upper = messages[: turn.reply_index or None]
    size = 1 + max((n for n, text in enumerate(upper) if text in heads), default=0)
    history: list[str] = []
    insertions: list[Insertion] = []
    for text in reversed(messages[size:]):
        if text in inserted:
            insertions.append(Insertion(len(history), text))
        else:
            history.append(text)
    return Layout(
        messages[:size],
        tuple(history[::-1]),
        tuple(insertions[::-1]),
        turn.cue,
        _user_message(turn, inserted),
    )
