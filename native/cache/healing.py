"""Evaluates spliced chats again in idle time, and audits their replies on the way."""

import statistics
from collections.abc import Callable, Sequence

from tapster.native.arrays import shared_prefix_length
from tapster.native.cache.cache import Cache
from tapster.native.cache.entry import Entry
from tapster.native.cache.planning.matching import WindowIndex
from tapster.native.cache.planning.tuning import TUNING
from tapster.native.fidelity.audit import Audit

# Enough for the versions of a chat that take turns, and a side request or two.
_MOST_CHATS = 6


class Healer:
    def __init__(self, cache: Cache, audit: Audit) -> None:
        self._cache, self._audit = cache, audit

    def next_chat(self) -> Entry | None:
        """The latest chat that is not exact, unless a later version goes the same way."""
        asked = [entry for entry in self._cache.store.entries if not entry.is_provisional]
        recent = asked[::-1][:_MOST_CHATS]
        for number, entry in enumerate(recent):
            if self.is_due(entry) and not any(
                _goes_the_same_way(e, entry) for e in recent[:number]
            ):
                return entry
        return None

    def _pictures(self, entry: Entry) -> Sequence[object] | None:
        """Those that healing will read. None if one has gone, until a request brings it again."""
        gallery = self._cache.pool.gallery
        return gallery.holding(entry.tokens) if gallery else ()

    def is_due(self, entry: Entry) -> bool:
        is_inexact = entry.exact < len(entry.tokens) and not entry.is_retracted
        return is_inexact and self._cache.can_heal(entry) and self._pictures(entry) is not None

    @property
    def unhealed(self) -> int:
        """The tokens that are left of the chat whose turn it is."""
        entry = self.next_chat()
        return len(entry.tokens) - entry.exact if entry else 0

    def heal(self, entry: Entry, count: int, interrupted: Callable[[], bool]) -> int:
        """Returns how many tokens it made exact."""
        # Held to the end, since a request that arrives meanwhile may push them out.
        pictures = self._pictures(entry)
        if pictures is None or not self._cache.prepare_healing(entry):
            return 0
        start, reply = entry.exact, entry.spliced_reply
        predictions = reply.predictions if reply else {}
        stop = min([start + count, len(entry.tokens), *(at for at in predictions if at > start)])
        logits = self._cache.pool.heal(entry, stop, interrupted, wants_logits=stop in predictions)
        entry.written_to_disk &= entry.exact == start
        if reply and logits is not None:
            reply.drifts.append(predictions.pop(stop).drift_from(logits))
        if reply and reply.drifts and entry.exact == len(entry.tokens):
            self._audit.record(statistics.fmean(reply.drifts), is_judged=reply.is_judged)
            entry.spliced_reply = None
        self._cache.store.trim()
        return entry.exact - start


def _goes_the_same_way(later: Entry, entry: Entry) -> bool:
    """Whether one chat's two versions agree up to the first moved run."""
    return (
        later.is_like(entry.owner, entry.adapters)
        and shared_prefix_length(later.tokens, entry.tokens) + TUNING.late_seam >= entry.first_moved
        and entry.is_version_of(WindowIndex(later.tokens))
    )
