"""Offers the planner only those stored cells that a prompt may use, given what has changed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tapster.native.arrays import Tokens, shared_prefix_length
from tapster.native.cache.entry import Entry
from tapster.native.cache.planning.changes.lineage import Lineage
from tapster.native.cache.planning.changes.outline import Outliner
from tapster.native.cache.planning.changes.review import Review, Sender, Version
from tapster.native.cache.planning.matching import WindowIndex, anchors_of
from tapster.native.cache.planning.plan import Plan, Source, SpliceRules
from tapster.native.cache.planning.planner import plan_reuse
from tapster.native.events import EDITS, Change

EDITED = "text was changed by hand"
FAILED_KIND = "this model failed its check for such a change"
# Reading a stored chat takes time, and one that shares less than this is another chat.
_LEAST_SHARE = 0.1


class Choice(NamedTuple):
    plan: Plan
    changes: tuple[Change, ...]
    lineage: Lineage
    previous: Entry | None


class Chooser:
    def __init__(self, outliner: Outliner) -> None:
        self._outliner = outliner

    def choose(
        self,
        prompt: Tokens,
        stored: Sequence[tuple[Entry, Source]],
        rules: SpliceRules,
        sender: Sender,
    ) -> Choice:
        """`stored` comes newest first."""
        entries, sources = [entry for entry, _ in stored], [source for _, source in stored]
        review, previous = self._review(prompt, entries, sender)
        changes = review.changes
        if previous and previous.is_retracted and all(each.kind not in EDITS for each in changes):
            changes += (Change("edited", 0),)
        if barred := rules.barred.intersection(change.kind for change in changes):
            reason = FAILED_KIND if barred.isdisjoint(EDITS) else EDITED
            rules = replace(rules, ban=rules.ban or reason)
        if rules.is_thorough:
            # Their moved cells may stem from a chat that has healed since.
            sources = [_shortened(s, s.exact) if e.is_provisional else s for e, s in stored]
        judged: set[int] = set()
        while True:
            plan = plan_reuse(prompt, sources, rules)
            # For each source, where the last of its moved cells stand in it.
            runs = sorted(plan.runs, key=lambda run: run.origin + run.length)
            moved = {r.source: r.origin + r.length for r in runs if r.end > plan.exact}
            # Judging every source would take longer than planning again.
            limits = {
                n: self._limit(review, prompt, entries[n], rules) for n in moved.keys() - judged
            }
            judged |= limits.keys()
            for number, limit in limits.items():
                sources[number] = _shortened(sources[number], limit)
            if all(moved[number] <= limit for number, limit in limits.items()):
                seen = ((self._version(entries[n]), stop) for n, stop in moved.items())
                return Choice(plan, changes, review.lineage(seen), previous)

    def _review(
        self, prompt: Tokens, entries: Sequence[Entry], sender: Sender
    ) -> tuple[Review, Entry | None]:
        index = WindowIndex(prompt)
        asked = {
            self._version(entry): entry
            for entry in entries
            if not entry.is_provisional and index.share_found(entry.anchors) >= _LEAST_SHARE
        }
        review = Review(self._outliner.outline(prompt), list(asked), sender)
        return review, asked[review.previous] if review.previous else None

    def _limit(self, review: Review, prompt: Tokens, entry: Entry, rules: SpliceRules) -> int:
        """How many of the entry's leading cells the prompt may use."""
        shared = shared_prefix_length(entry.tokens, prompt)
        version = self._version(entry)
        if entry.is_retracted or (rules.barred and review.is_tainted(version)):
            return min(shared, entry.exact)
        origin = review.first_change(version, rules.barred) if rules.barred else None
        return len(entry.tokens) if origin is None else max(origin, shared)

    def read_ahead(self, entry: Entry) -> bool:
        """Spares the next request the reading of this one. False if it has been read."""
        is_unread = entry.version is None
        self._version(entry)
        return is_unread

    def _version(self, entry: Entry) -> Version:
        if entry.version is None:
            outline = self._outliner.outline(entry.tokens, entry.prompt_length)
            entry.version = Version(outline, entry.lineage)
        return entry.version


def _shortened(source: Source, length: int) -> Source:
    if length >= len(source.tokens):
        return source
    tokens = source.tokens[:length]
    return replace(
        source, tokens=tokens, anchors=anchors_of(tokens), exact=min(source.exact, length)
    )
