"""Says what has changed since a chat's last version, and which stored cells may still be moved."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tapster.native.cache.planning.changes.findings import LEAST_TELLING_TOKENS, Findings, Side
from tapster.native.cache.planning.changes.frame import LONGEST_STAY, Frame
from tapster.native.cache.planning.changes.lineage import HABIT, Lineage, latest
from tapster.native.cache.planning.changes.outline import Outline
from tapster.native.cache.planning.changes.talk import Talk
from tapster.native.cache.planning.changes.words import key_of, sketch
from tapster.native.events import Change, ChangeKind
from tapster.native.request import Edition

# The lines of a chat's first prompt were not seen to enter, so few of them are lore.
_FIRST_STAY = LONGEST_STAY - 3
# A macro that gives the same words twice in a row is still a macro.
_MOST_MACRO_SCORE = HABIT + 2
_LATE_LINES = 64


@dataclass(frozen=True)
class Sender:
    """What is known of a prompt besides its tokens. It helps to tell who made a change."""

    # The frontend sends up to this many tokens, or more. None has a smaller context than this.
    limit: int = 2048
    # Texts that are no part of the conversation. A template may have merged them into it.
    system_texts: tuple[str, ...] = ()
    # Whether those are all.
    knows_roles: bool = False
    edition: Edition | None = None


@dataclass(frozen=True, eq=False)
class Version:
    outline: Outline
    lineage: Lineage

    @cached_property
    def talk(self) -> frozenset[int]:
        lines = Side(self.outline, self.lineage.stays).talk
        return frozenset(line.key for line in lines if line.size >= LEAST_TELLING_TOKENS)

    @cached_property
    def reply_gists(self) -> frozenset[str]:
        return frozenset(line.gist for line in self.outline.reply)


class Review:
    def __init__(self, prompt: Outline, asked: Sequence[Version], sender: Sender) -> None:
        """`asked` are the versions that requests have left, newest first."""
        self._limit = sender.limit
        self.previous = _previous(prompt, asked)
        self._past = self.previous.lineage if self.previous else Lineage()
        framing = {key_of(line) for text in sender.system_texts for line in text.split("\n")}
        if not sender.knows_roles:
            framing |= {line.key for line in prompt.lines if line.role == "opening"}
        self._side = Side(prompt, framing | self._past.stays.keys())
        self._findings = self._compare(self.previous, self._past) if self.previous else Findings()
        self._editions = {**self._past.editions, **dict(filter(None, [sender.edition]))}
        if self.previous and self._is_outdated(self.previous):
            self._findings.note("reworded", [], 0)
        self._lineage = self._learn()

    def _is_outdated(self, version: Version) -> bool:
        editions = version.lineage.editions.items()
        return any(self._editions.get(speaker, texts) != texts for speaker, texts in editions)

    def _compare(self, version: Version, lineage: Lineage) -> Findings:
        findings = Findings()
        old = Side(version.outline, version.lineage.stays.keys() | lineage.stays.keys())
        Talk(old, self._side, lineage, self._limit, findings).compare()
        Frame(old, self._side, lineage, findings).compare(is_latest=version is self.previous)
        return findings

    @cached_property
    def changes(self) -> tuple[Change, ...]:
        sizes = Counter[ChangeKind]()
        for kind, tokens, _ in self._findings.found:
            sizes[kind] += tokens
        return tuple(Change(kind, tokens) for kind, tokens in sizes.items())

    def first_change(self, version: Version, kinds: Collection[ChangeKind]) -> int | None:
        """Where a stored version first differs from the prompt by one of these."""
        is_previous = version is self.previous
        findings = self._findings if is_previous else self._compare(version, self._lineage)
        origins = [each.origin for each in findings.found if each.kind in kinds]
        return min(
            (at for at in (*origins, findings.unjudged_from) if at is not None), default=None
        )

    def is_tainted(self, version: Version) -> bool:
        """Whether its moved cells may have seen text that it lacks, and that was taken back."""
        has_seen = not version.lineage.gone.keys().isdisjoint(self._lineage.taken_back)
        return has_seen or self._is_outdated(version)

    def lineage(self, moved_from: Iterable[tuple[Version, int]]) -> Lineage:
        """For the prompt's own cells. `moved_from` has each source, and where its last run ends."""
        gone, present = dict(self._lineage.gone), self._side.outline.keys
        for version, stop in moved_from:
            seen = [line.key for line in version.outline.lines if line.start < stop]
            for key in (*version.lineage.gone, *seen):
                if key not in present:
                    gone.setdefault(key, version.lineage.gone.get(key, ()))
        return replace(self._lineage, gone=latest(gone))

    def _learn(self) -> Lineage:
        past, findings, present = self._past, self._findings, self._side.outline.keys
        taken_back = {**past.taken_back, **dict.fromkeys(line.key for line in findings.taken_back)}
        taken_back = {key: None for key in taken_back if key not in present}
        gone = {**past.gone, **{line.key: () for line in findings.gone}}
        gone |= {line.key: sketch(line.text) for line in findings.away}
        frame = [*self._side.frame, *findings.inserted]
        keys = {line.key for line in frame}
        stays = {key: 0 for key in past.stays if key not in keys}
        for line in frame:
            stay = past.stays.get(line.key, 0 if self.previous else _FIRST_STAY)
            stays[line.key] = stay + findings.has_moved_on
        returned = [key for key in keys if past.gone.get(key) or key in past.taken_back]
        return Lineage(
            stays=latest(stays),
            returned=latest({**past.returned, **dict.fromkeys(returned)}),
            gone=latest(
                {k: v for k, v in gone.items() if k not in present and k not in taken_back}
            ),
            taken_back=latest(taken_back),
            editions=self._editions,
            macros=latest(self._macros()),
            drops=latest({**past.drops, **{n: past.drops.get(n, 0) + 1 for n in findings.drops}}),
        )

    def _macros(self) -> dict[int, int]:
        """Only new turns count, since a person may change a word for swipe after swipe."""
        scores, changed = self._past.macros, self._findings.macros
        if not self._findings.has_moved_on:
            return dict(scores)
        rested = {slot: max(1, score - 1) for slot, score in scores.items() if slot not in changed}
        return rested | {n: min(_MOST_MACRO_SCORE, scores.get(n, 0) + 1) for n in changed}


def _previous(prompt: Outline, asked: Sequence[Version]) -> Version | None:
    """Of the versions that hold much of the prompt's conversation, the one that gets furthest."""
    talk = [
        line
        for line in prompt.lines
        if line.role in ("user", "other") and line.size >= LEAST_TELLING_TOKENS
    ]
    places = {line.key: line.start for line in talk}
    # A reply may have been tidied since.
    late = {line.gist: line.start for line in talk[-_LATE_LINES:]}
    reach: dict[Version, tuple[int, int]] = {}
    for version in asked:
        shared = {*map(places.__getitem__, version.talk & places.keys())}
        shared |= {late[gist] for gist in version.reply_gists if gist in late}
        # A side request may quote one message of a chat, and is no version of it.
        if shared and 4 * len(shared) >= len(version.talk):
            reach[version] = len(shared), max(shared)
    most = max((count for count, _ in reach.values()), default=0)
    alike = (version for version, (count, _) in reach.items() if 2 * count >= most)
    return max(alike, key=lambda version: reach[version][1], default=None)
