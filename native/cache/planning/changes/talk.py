"""Compares the conversations of two versions of a chat.

A frontend adds messages at the end, drops the oldest from a full context, and tidies the last
reply. In a format with no system role it also puts notes and lore among them. Whatever else
happens to a message is a person's doing.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import dropwhile, groupby

from rapidfuzz.distance import Indel

from tapster.native.cache.planning.changes.findings import ALIKE, NUDGE, Findings, Side
from tapster.native.cache.planning.changes.lineage import HABIT, Lineage
from tapster.native.cache.planning.changes.outline import Line
from tapster.native.cache.planning.changes.replies import FEWEST_LETTERS, fate_of
from tapster.native.cache.planning.changes.words import key_of, letters, likeness, phrases
from tapster.native.events import ChangeKind
from tapster.native.message_roles import without_label

# A frontend may count tokens otherwise, but not so badly that it drops from a context this empty.
_FULL_SHARE = 0.5
# People repeat short messages, so only a longer line that comes again is lore.
_LEAST_LORE_TOKENS = 16
# A shorter reply that is not kept was a trial, or was stopped at once.
_LEAST_REWRITTEN_TOKENS = 40
# The slots of the oldest message, and of the last reply.
_TOP = _REPLY = 0
_UNHARMED = ("kept", "tidied", "extended")


class Talk:
    def __init__(
        self, old: Side, new: Side, lineage: Lineage, limit: int, findings: Findings
    ) -> None:
        """`limit` is the most tokens that the frontend sends, as far as that is known."""
        self._old, self._new, self._lineage = old, new, lineage
        self._limit, self._findings = limit, findings
        self._before = [line for line in old.talk if line.message != old.outline.last_message]
        self._kept = _aligned(self._before, new.talk)
        self._sizes = Counter(line.message for line in new.outline.lines)
        left = set(range(len(self._before))) - {a for a, _ in self._kept}
        entered = set(range(len(new.talk))) - {b for _, b in self._kept}
        self._left, self._entered = sorted(left), sorted(entered)
        self._is_reply_found = False

    def compare(self) -> None:
        last_kept = self._kept[-1][1] if self._kept else -1
        last_message = self._new.talk[last_kept].message if self._kept else -1
        moved = self._take_moved()
        self._take_continuation(last_kept)
        tail = [n for n in self._entered if self._new.talk[n].message > last_message]
        self._findings.has_moved_on = any(
            self._new.talk[n].message != self._new.outline.last_message for n in tail
        )
        # A note keeps its distance from the end, so it moves only when the end does.
        is_end_new = tail or self._old.outline.is_continued or not self._kept
        for line in moved:
            self._findings.note("moved" if is_end_new else "edited", [line], line.start)
        tail = self._follow_reply(tail)
        self._entered = sorted(set(self._entered) - set(tail))
        self._judge_left([self._new.talk[n] for n in tail])
        self._judge_entered()
        self._note_returned([self._new.talk[n] for n in tail])

    def _take_moved(self) -> list[Line]:
        """Takes the lines that both sides have out of the comparison, and gives the moved."""
        old, new = self._before, self._new.talk
        both = Counter(old[n].key for n in self._left) & Counter(new[n].key for n in self._entered)
        moved = [old[n] for n in self._left if old[n].key in both]
        # Vector storage lifts messages into the frame, under their speakers' names.
        framed = _keys_of(self._new.frame, self._old), _keys_of(self._old.frame, self._new)
        self._left = [n for n in _without(self._left, old, both) if old[n].key not in framed[0]]
        self._entered = [
            n for n in _without(self._entered, new, both) if new[n].key not in framed[1]
        ]
        return moved

    def _take_continuation(self, last_kept: int) -> None:
        """Chat Completion asks for a continuation as a new reply, and then joins the two."""
        new, reply = self._new.talk, self._old.outline.reply
        after = [n for n in self._entered if n > last_kept]
        if not (
            after and letters(_text(reply)) and self._before and self._before[-1].role == "other"
        ):
            return
        left = [n for n in self._left if self._before[n].message == self._before[-1].message]
        joined = [n for n in after if new[n].message == new[after[0]].message]
        if not left and len(joined) == self._sizes[new[after[0]].message]:
            return
        begun = [self._before[n] for n in left]
        message = _text(new[n] for n in joined)
        is_whole = letters(message).startswith(letters(_text(begun)))
        if is_whole and fate_of(_text([*begun, *reply]), message, "") in _UNHARMED:
            self._left = [n for n in self._left if n not in left]
            self._entered = [n for n in self._entered if n not in joined]
            for line in begun:
                self._findings.note_leaving("tidied", line)
            self._is_reply_found = True

    def _follow_reply(self, tail: list[int]) -> list[int]:
        """Judges what became of the reply, and gives the tail from there on."""
        reply, new = self._old.outline.reply, self._new.talk
        written, last = letters(_text(reply)), self._new.outline.last_message
        if self._is_reply_found or len(written) < FEWEST_LETTERS:
            return tail
        if written in letters(_text(line for line in self._new.frame if line.role == "summary")):
            return tail
        # Its cells may be moved only to a message that proves to be the same.
        self._findings.unjudged_from = reply[0].start
        is_users = reply[0].role == "user"
        rest = [new[n] for n in dropwhile(lambda n: (new[n].role == "user") != is_users, tail)]
        message = [line for line in rest if line.message == rest[0].message]
        fate = fate_of(_text(reply), _text(message), _text(rest[len(message) :]))
        is_cue = bool(rest) and rest[0].message == last
        is_begun = is_cue and written.startswith(letters(_text(message)))
        if not rest or is_begun or (is_cue and fate == "replaced"):
            if self._findings.has_moved_on and not (is_users or self._was_an_aside()):
                self._findings.note("deleted", reply, reply[0].start)
            return tail
        generated = reply[-1].start + reply[-1].size - self._old.outline.prompt_length
        if fate == "replaced":
            self._judge_replaced(reply, generated)
            return tail
        # Text that the frontend itself has sent may be only the start of a message.
        if fate == "edited" or (fate == "extended" and generated > 0):
            self._findings.note("edited", message, reply[0].start)
            self._findings.taken_back += reply
        else:
            self._findings.unjudged_from = None
            if fate == "tidied":
                self._findings.note("tidied", [], reply[0].start)
        return tail[-len(rest) :]

    def _was_an_aside(self) -> bool:
        """Whether it answered an extension's instruction. Such a reply is never kept."""
        old, keys = self._old.outline, self._new.outline.keys
        asking = (line for line in old.lines if line.message == old.last_message - 1)
        return any(line.key not in keys and not line.text.startswith(NUDGE) for line in asking)

    def _judge_replaced(self, reply: list[Line], generated: int) -> None:
        """No cell that is reused has seen it. A program may never keep a reply, or translate it."""
        if generated >= _LEAST_REWRITTEN_TOKENS:
            self._findings.macros.add(_REPLY)
            if not self._lineage.are_macros([_REPLY]):
                self._findings.note("edited", reply, reply[0].start)
                self._findings.taken_back += reply

    def _judge_left(self, tail: Sequence[Line]) -> None:
        kept, kept_new = [a for a, _ in self._kept], [b for _, b in self._kept]
        by_gap = groupby(self._entered, lambda n: bisect_left(kept_new, n))
        entered = {gap: list(numbers) for gap, numbers in by_gap}
        for gap, numbers in groupby(self._left, lambda n: bisect_left(kept, n)):
            lines = []
            for line in (self._before[n] for n in numbers):
                if line.key in self._lineage.taken_back:
                    self._findings.note_leaving("deleted", line)
                elif line.key in self._lineage.gone:
                    self._findings.note_leaving("dropped", line)
                else:
                    lines.append(line)
            if lines:
                self._judge_gap(gap, lines, [self._new.talk[n] for n in entered.pop(gap, ())], tail)
        self._entered = [number for numbers in entered.values() for number in numbers]

    def _judge_gap(
        self, gap: int, lines: list[Line], entered: list[Line], tail: Sequence[Line]
    ) -> None:
        """`lines` have left from ahead of the kept line with the number `gap`."""
        # Some frontends cut the oldest message off at any letter.
        is_cut = len(entered) == 1 and lines[-1].text.endswith(entered[0].text)
        kind: ChangeKind
        if gap < len(self._kept) and (is_cut or not entered):
            kind = "dropped" if self._is_drop(gap, lines, is_cut=is_cut) else "deleted"
        else:
            # One of the last messages was edited, and so stands at the start of the new ones.
            first = phrases(lines[0].text)
            is_retyped = any(likeness(first, phrases(line.text)) >= ALIKE for line in tail[:8])
            kind = "edited" if entered or is_retyped else "deleted"
        for line in lines:
            self._findings.note_leaving(kind, line)

    def _is_drop(self, gap: int, lines: Sequence[Line], *, is_cut: bool) -> bool:
        old, new = self._old.outline, self._new.outline
        is_whole = lines[0].message != self._before[self._kept[gap][0]].message
        is_whole &= not is_cut or lines[0].message != lines[-1].message
        # With the markup of the messages that left.
        size = old.starts[self._before[self._kept[gap][0]].message] - old.starts[lines[0].message]
        has_grown = self._findings.has_moved_on or new.prompt_length + size > old.prompt_length
        is_full = new.prompt_length + size >= _FULL_SHARE * self._limit
        if not has_grown or (gap and not is_full):
            return False
        if not gap and is_whole and is_full:
            return True
        # A frontend may keep examples or a greeting on top, or send only so many messages.
        slot = self._before[self._kept[gap - 1][0]].key if gap else _TOP
        if 2 * gap < len(self._kept):
            self._findings.drops.add(slot)
        return self._lineage.drops.get(slot, 0) >= HABIT

    def _judge_entered(self) -> None:
        kept = [b for _, b in self._kept]
        for message, group in groupby(self._entered, lambda n: self._new.talk[n].message):
            numbers = list(group)
            lines, gap = [self._new.talk[n] for n in numbers], bisect_left(kept, numbers[0])
            after = self._before[self._kept[gap - 1][0]] if gap else None
            origin = after.start + after.size if after else 0
            is_whole = len(lines) == self._sizes[message]
            if not gap and (is_whole or all(line.key in self._lineage.gone for line in lines)):
                self._findings.note("returned", lines, origin)
            elif is_whole and lines[0].role == "user":
                self._findings.inserted += lines
            else:
                self._findings.note("edited", lines, origin)

    def _note_returned(self, tail: Sequence[Line]) -> None:
        """An extension's question, or lore among the last messages, first passes for a deletion."""
        self._findings.typed = [line for line in tail if line.role == "user"]
        self._findings.inserted += [
            line
            for line in self._findings.typed
            if line.key in self._lineage.taken_back
            and line.size >= _LEAST_LORE_TOKENS
            and not self._findings.has_edit
        ]


def _text(lines: Iterable[Line]) -> str:
    return "\n".join(line.text for line in lines)


def _aligned(old: Sequence[Line], new: Sequence[Line]) -> list[tuple[int, int]]:
    """The numbers of the lines that stay, on both sides."""
    edits = Indel.editops([line.key for line in old], [line.key for line in new])
    pairs = [(a + n, b + n) for a, b, size in edits.as_matching_blocks() for n in range(size)]
    # Messages may open with the same line. It goes with the rest of its message, if that stays.
    for number in reversed(range(len(pairs) - 1)):
        (a, b), (next_a, next_b) = pairs[number : number + 2]
        if b + 1 == next_b and old[next_a - 1].key == old[a].key:
            pairs[number] = next_a - 1, b
    return _without_trailing_notes(pairs, old, new)


def _without_trailing_notes(
    pairs: list[tuple[int, int]], old: Sequence[Line], new: Sequence[Line]
) -> list[tuple[int, int]]:
    """What seems to stay at the end, below a new reply, is a note that has moved."""
    replies = [(a, b) for a, b in pairs if new[b].role != "user"]
    last_old, last_new = replies[-1] if replies else (-1, -1)
    if any(line.role != "user" for line in old[last_old + 1 :]):
        return pairs
    message = new[last_new].message if replies else -1
    later = (n for n, line in enumerate(new) if line.message > message and line.role != "user")
    reply = next(later, len(new))
    return [(a, b) for a, b in pairs if b < reply]


def _keys_of(frame: Sequence[Line], other: Side) -> set[int]:
    """Of the frame's lines that the other side's frame lacks, with their labels and without."""
    others = {line.key for line in other.frame}
    own = [line for line in frame if line.key not in others]
    return {key for line in own for key in (line.key, key_of(without_label(line.text)))}


def _without(numbers: Sequence[int], lines: Sequence[Line], keys: Counter[int]) -> list[int]:
    """Each key takes as many lines out as it is counted."""
    left, rest = keys.copy(), []
    for number in numbers:
        left[lines[number].key] -= 1
        if left[lines[number].key] < 0:
            rest.append(number)
    return rest
