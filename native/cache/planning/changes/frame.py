"""Compares what two versions of a chat have around the conversation: cards, lore and notes.

A frontend puts whole lines in and takes them out. If a line gives way to one with nearly the same
words, a person has changed it, unless that is the next speaker's name or happens on every turn.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tapster.native.cache.planning.changes.findings import ALIKE, NUDGE, Findings, Side
from tapster.native.cache.planning.changes.lineage import Lineage
from tapster.native.cache.planning.changes.outline import Line
from tapster.native.cache.planning.changes.words import (
    Rewording,
    likeness,
    phrases,
    rewordings,
    words_of,
)
from tapster.native.events import ChangeKind
from tapster.native.message_roles import Role

# Lore seldom stays for this many turns. A line that has is a part of a card or a note.
LONGEST_STAY = 8
# Cards and entries that were written to one pattern share short lines such as "Age: 30" all but
# wholly. So where one takes another's place, only long lines that are this alike count.
_ALIKE_IN_A_PATTERN, _LONG_LINE_WORDS = 0.6, 8
# So many changed lines in a row, with at most one other between two of them, are a whole entry.
_BLOCK_LINES = 3
# A sketch is a small sample, and is compared with many.
_ALIKE_SKETCH = 0.6
# Bounds the work on a prompt that has little in common with the stored one.
_MOST_PAIRINGS = 40_000
_LEAVING: dict[Role, ChangeKind] = {
    "summary": "summary",
    "reasoning": "tidied",
    "example": "dropped",
}


class _Pair(NamedTuple):
    old: Line
    new: Line
    likeness: float
    rewordings: list[Rewording]


class Frame:
    def __init__(self, old: Side, new: Side, lineage: Lineage, findings: Findings) -> None:
        self._old, self._new, self._lineage, self._findings = old, new, lineage, findings
        self._left = [line for line in old.frame if line.key not in new.outline.keys]
        self._entered = [line for line in new.frame if line.key not in old.outline.keys]
        self._entered += findings.inserted

    def compare(self, *, is_latest: bool) -> None:
        """`is_latest` says that the stored version is the one whose lineage this is."""
        if len(self._left) * len(self._entered) > _MOST_PAIRINGS:
            for line in self._left:
                self._findings.note_leaving("reworded", line)
            return
        pairs = self._pairs()
        names = self._swapped_names(pairs)
        pairs = [pair for pair in pairs if not self._is_only_a_pattern(pair, names)]
        for pair in pairs:
            self._findings.note_leaving(self._kind_of(pair, names), pair.old)
        paired = _lines_in(pairs)
        for line in self._left:
            if line not in paired:
                self._judge_left(line, is_other_speaker=bool(names))
        entered = [line for line in self._entered if line not in paired]
        if is_latest:
            unknown = [line for line in entered if line.key not in self._lineage.stays]
            in_blocks = set(unknown) if names else _in_blocks(unknown, self._new.frame)
            self._find_reworded_while_away(
                [line for line in unknown if _is_long(line) or line not in in_blocks]
            )
        self._note_entered(entered, "swapped" if names else "entered")
        self._note_moved()

    def _pairs(self) -> list[_Pair]:
        """Each line that left, with the new line that is most like it."""
        # With no system role, a note that was reworded looks like a message.
        typed = self._findings.typed if any(line.role == "user" for line in self._left) else []
        # One that has been here before is no rewording of another.
        fresh = [
            (line, phrases(line.text))
            for line in (*self._entered, *typed)
            if line.role != "summary" and not self._lineage.gone.get(line.key)
        ]
        pairs = []
        for old in (line for line in self._left if fresh and line.role != "summary"):
            own = phrases(old.text)
            share, new = max((likeness(own, theirs), line) for line, theirs in fresh)
            if share >= ALIKE:
                pairs.append(_Pair(old, new, share, rewordings(old.text, new.text)))
        return pairs

    def _swapped_names(self, pairs: Sequence[_Pair]) -> set[str]:
        """The words of both speakers' names, if the prompt is for another speaker."""
        old, new = self._old.speaker, self._new.speaker
        if old and new and old != new and self._findings.has_moved_on:
            return {*words_of(old), *words_of(new)}
        paired = _lines_in(pairs)
        cards = [
            {word for line in lines if line not in paired for word in words_of(line.text)}
            for lines in (self._left, self._entered)
        ]
        for pair in pairs:
            if len({(each.old, each.new) for each in pair.rewordings}) != 1:
                continue
            was, now, _ = pair.rewordings[0]
            are_names = was and now and not (was[0].islower() or now[0].islower())
            is_nudge = pair.new.text.startswith(NUDGE)
            if are_names and (is_nudge or (was[0] in cards[0] and now[0] in cards[1])):
                return {*was, *now}
        return set()

    def _is_only_a_pattern(self, pair: _Pair, names: set[str]) -> bool:
        """Whether the two are lines of different cards, entries or reasonings that look alike."""
        left, entered = self._blocks
        is_swap = (
            names or pair.old.role == "reasoning" or (pair.old in left and pair.new in entered)
        )
        if not is_swap or all(_is_renaming(each, names) for each in pair.rewordings):
            return False
        is_alike = _is_long(pair.old) and pair.likeness >= _ALIKE_IN_A_PATTERN
        return not is_alike or pair.new.key in self._lineage.taken_back

    @cached_property
    def _blocks(self) -> tuple[set[Line], set[Line]]:
        return _in_blocks(self._left, self._old.frame), _in_blocks(self._entered, self._new.frame)

    def _kind_of(self, pair: _Pair, names: set[str]) -> ChangeKind:
        if pair.old.key in self._lineage.taken_back:
            return "reworded"
        slots = {each.slot for each in pair.rewordings if not _is_renaming(each, names)}
        if names and not slots:
            return "swapped"
        self._findings.macros |= slots
        is_judged = pair.old.key in self._lineage.gone
        return "macro" if is_judged or self._lineage.are_macros(slots) else "reworded"

    def _judge_left(self, line: Line, *, is_other_speaker: bool) -> None:
        lineage, kind = self._lineage, _LEAVING.get(line.role)
        is_lore = lineage.stays.get(line.key, 0) < LONGEST_STAY or line.key in lineage.returned
        if line.key in lineage.taken_back:
            kind = "reworded"
        elif kind is None:
            kind = "swapped" if is_other_speaker else "left" if is_lore else "reworded"
        self._findings.note_leaving(kind, line)
        if kind in ("swapped", "left"):
            self._findings.away.append(line)

    def _find_reworded_while_away(self, entered: Sequence[Line]) -> None:
        lineage, present = self._lineage, self._new.outline.keys
        away = [(key, words) for key, words in lineage.gone.items() if words and key not in present]
        for line in entered:
            if line.role in _LEAVING:
                continue
            own = phrases(line.text)
            if keys := [key for key, words in away if likeness(words, own) >= _ALIKE_SKETCH]:
                self._findings.note("reworded", [line], 0)
                self._findings.taken_back += [line._replace(key=key) for key in keys]

    def _note_entered(self, entered: Sequence[Line], kind: ChangeKind) -> None:
        for line in entered:
            if line.role != "reasoning":
                own = "summary" if line.role == "summary" else kind
                self._findings.note(own, [line], self._origin_of(line))

    def _origin_of(self, line: Line) -> int:
        """Where the stored version has the last line that both have ahead of this one."""
        earlier = (each.key for each in self._new.outline.lines[::-1] if each.start < line.start)
        key = next((key for key in earlier if key in self._old.outline.keys), None)
        return next((old.start + old.size for old in self._old.outline.lines if old.key == key), 0)

    def _note_moved(self) -> None:
        """A line has moved if it follows another line of the conversation than it did."""
        old, new = (_anchors(side) for side in (self._old, self._new))
        for line in self._old.frame:
            was, now = old[line.key], new.get(line.key)
            if was in self._new.outline.keys and now not in (None, was):
                self._findings.note("moved", [line], line.start)


def _lines_in(pairs: Sequence[_Pair]) -> set[Line]:
    return {line for pair in pairs for line in (pair.old, pair.new)}


def _is_long(line: Line) -> bool:
    return len(phrases(line.text)) > _LONG_LINE_WORDS


def _in_blocks(changed: Sequence[Line], frame: Sequence[Line]) -> set[Line]:
    wanted, blocks, last = set(changed), list[list[Line]](), -_BLOCK_LINES
    for number, line in enumerate(frame):
        if line in wanted:
            blocks += [[]] if number - last > 2 else []
            blocks[-1].append(line)
            last = number
    return {line for block in blocks if len(block) >= _BLOCK_LINES for line in block}


def _is_renaming(rewording: Rewording, names: set[str]) -> bool:
    return bool(rewording.old and rewording.new) and names >= {*rewording.old, *rewording.new}


def _anchors(side: Side) -> dict[int, int | None]:
    """For each line of the frame, the key of the conversation's last line ahead of it."""
    anchors: dict[int, int | None] = {}
    talk, last = {line.start for line in side.talk}, None
    for line in side.outline.lines:
        if line.start in talk:
            last = line.key
        else:
            anchors[line.key] = last
    return {line.key: anchors.get(line.key) for line in side.frame}
