"""Finds lore keys in a text, without trying each of thousands on it."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import regex

from tapster.native.warn_once import warn_once
from tapster.presets.building.js_regex import compile_key

_KEY_SECONDS, _ALL_KEYS_SECONDS = 0.05, 1.0
_START = 4
# ASCII word edges, as in SillyTavern, so that keys work in scripts without spaces.
_WORD_CHARACTER = re.compile(r"\w", re.ASCII)


class Key(NamedTuple):
    text: str
    case_sensitive: bool
    whole_words: bool


class KeyFinder:
    """For plain keys. Only those are tried whose first letters stand somewhere in the text."""

    def __init__(self, keys: Iterable[Key]) -> None:
        self._by_start: dict[str, list[tuple[str, Key]]] = defaultdict(list)
        for key in set(keys):
            lower = key.text.lower()
            self._by_start[lower[:_START]].append((lower, key))
        self._lengths = {len(start) for start in self._by_start}
        self._found: dict[str, set[Key]] = {}

    def find(self, text: str) -> set[Key]:
        if text not in self._found:
            lower = text.lower()
            starts = {lower[at : at + n] for n in self._lengths for at in range(len(lower))}
            self._found[text] = {
                key
                for start in self._by_start.keys() & starts
                for needle, key in self._by_start[start]
                if needle in lower
                and (
                    _holds(text, key.text, key)
                    if key.case_sensitive
                    else _holds(lower, needle, key)
                )
            }
        return self._found[text]


def _holds(text: str, needle: str, key: Key) -> bool:
    at = text.find(needle)
    if key.whole_words and len(needle.split()) == 1:
        while at >= 0 and _is_in_a_word(text, at, at + len(needle)):
            at = text.find(needle, at + 1)
    return at >= 0


def _is_in_a_word(text: str, start: int, end: int) -> bool:
    return bool(_WORD_CHARACTER.search(text[max(0, start - 1) : start] + text[end : end + 1]))


@lru_cache(maxsize=16384)
def pattern_of(key: str) -> regex.Pattern[str] | None:
    try:
        return compile_key(key)
    except ValueError as error:
        warn_once(f"The lore key {key[:80]!r} is matched as plain text: {error}.")
        return None


class PatternClock:
    """Runs one request's /regex/ keys, for no longer than they may take together."""

    def __init__(self) -> None:
        self._seconds = _ALL_KEYS_SECONDS

    @property
    def has_time(self) -> bool:
        return self._seconds > 0

    def search(self, key: str, text: str) -> bool:
        if not self.has_time:
            return False
        # By the thread's own clock, which stands while other threads run.
        pattern, started = pattern_of(key), time.thread_time()
        try:
            return bool(pattern and pattern.search(text, timeout=_KEY_SECONDS, concurrent=True))
        except TimeoutError:
            warn_once(f"The lore key {key[:80]!r} ran out of time and did not fire.")
            return False
        finally:
            self._seconds -= time.thread_time() - started
            if not self.has_time:
                warn_once("A lorebook's /regex/ keys ran out of time, and the rest did not fire.")
