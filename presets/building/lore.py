"""Decides which lore entries a chat calls up, by SillyTavern's rules and with its defaults."""

import asyncio
import random
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache

import regex

from tapster.native.backend import TokenCounter
from tapster.native.warn_once import warn_once
from tapster.presets.building.macros import expand
from tapster.presets.files.lorebooks import Logic, LoreEntry

SCAN_DEPTH = 2
_REGEX_KEY = regex.compile(r"/(.+)/([gimsuy]*)", regex.DOTALL)
_FLAGS = {"i": regex.IGNORECASE, "m": regex.MULTILINE, "s": regex.DOTALL}
_KEY_SECONDS, _ALL_KEYS_SECONDS = 0.05, 1.0
# Compiling unrolls counted repeats, and no timeout covers that.
_MOST_REPEATS = 10_000


async def activate(
    entries: Sequence[LoreEntry],
    chat: Sequence[str],
    names: Mapping[str, str],
    budget: int,
    counter: TokenCounter,
) -> list[LoreEntry]:
    """The entries that fire, their macros expanded, in the order in which they are placed."""
    scanner = _Scanner(chat, names)
    waiting = {n: entry for n, entry in enumerate(entries) if entry.delay <= len(chat)}
    fired: dict[int, LoreEntry] = {}
    groups, is_full = set(), False
    while not is_full and (found := await asyncio.to_thread(scanner.matching, waiting)):
        for number in sorted(found, key=lambda n: (not waiting[n].constant, -waiting[n].order, n)):
            entry = waiting.pop(number)
            unlucky = entry.use_probability and 100 * random.random() >= entry.probability
            if unlucky or entry.group in groups or (is_full and not entry.ignore_budget):
                continue
            content = expand(entry.content, names)
            if not entry.ignore_budget:
                budget -= await counter.count_tokens(content, add_bos=False)
                if is_full := budget < 0:
                    continue
            fired[number] = entry.model_copy(update={"content": content})
            groups |= {entry.group} - {""}
            scanner.recursed += "" if entry.prevent_recursion else f"\n{content}"
    return [fired[number] for number in sorted(fired, key=lambda n: (fired[n].order, n))]


class _Scanner:
    def __init__(self, chat: Sequence[str], names: Mapping[str, str]) -> None:
        self._chat, self._names = chat, names
        self._regex_seconds = _ALL_KEYS_SECONDS
        self.recursed = ""

    def matching(self, entries: dict[int, LoreEntry]) -> list[int]:
        return [number for number, entry in entries.items() if self._fires(entry)]

    def _fires(self, entry: LoreEntry) -> bool:
        if entry.exclude_recursion if self.recursed else entry.delay_until_recursion:
            return False
        if entry.constant:
            return True
        # Nothing is kept between requests, so a sticky entry looks further back instead.
        depth = (SCAN_DEPTH if entry.scan_depth is None else entry.scan_depth) + entry.sticky
        text = "\n".join(self._chat[-depth:] if depth else ()) + self.recursed
        if not any(self._holds(text, key, entry) for key in entry.keys):
            return False
        if not (entry.selective and entry.secondary_keys):
            return True
        held = [self._holds(text, key, entry) for key in entry.secondary_keys]
        return {
            Logic.ANY: any(held),
            Logic.ALL: all(held),
            Logic.NOT_ALL: not all(held),
            Logic.NONE: not any(held),
        }[entry.selective_logic]

    def _holds(self, text: str, key: str, entry: LoreEntry) -> bool:
        key = expand(key, self._names) if "{{" in key else key
        if pattern := _compiled(key):
            return self._search(pattern, text)
        if not entry.case_sensitive:
            text, key = text.lower(), key.lower()
        if key not in text or not entry.match_whole_words or " " in key:
            return key in text
        # ASCII word edges, as in SillyTavern, so that keys work in scripts without spaces.
        return bool(regex.search(rf"(?a)(?<!\w){regex.escape(key)}(?!\w)", text))

    def _search(self, pattern: regex.Pattern[str], text: str) -> bool:
        started = time.monotonic()
        try:
            if self._regex_seconds <= 0:
                raise TimeoutError
            return bool(pattern.search(text, timeout=_KEY_SECONDS, concurrent=True))
        except TimeoutError:
            warn_once(f"The lore key {pattern.pattern[:80]!r} ran out of time and did not fire.")
            return False
        finally:
            self._regex_seconds -= time.monotonic() - started


@lru_cache(maxsize=4096)
def _compiled(key: str) -> regex.Pattern[str] | None:
    if not (written := _REGEX_KEY.fullmatch(key)):
        return None
    repeats = 1
    for count in regex.findall(r"\{\s*(\d{1,9})", written[1]):
        repeats = min(repeats * max(1, int(count)), _MOST_REPEATS + 1)
    try:
        if repeats > _MOST_REPEATS:
            raise regex.error("it repeats too often")
        return regex.compile(written[1], sum({_FLAGS.get(flag, 0) for flag in written[2]}))
    except (regex.error, RecursionError) as error:
        warn_once(f"The lore key {key[:80]!r} is matched as plain text: {error}.")
        return None
