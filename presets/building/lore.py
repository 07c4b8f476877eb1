"""Decides which lore entries a chat calls up, by SillyTavern's rules and with its defaults."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tapster.native.backend import TokenCounter
from tapster.presets.building.lore_scan import Index, Scan, Setting
from tapster.presets.building.macros import expand
from tapster.presets.files.lorebooks import LoreEntry

# Earlier turns are scanned from a multiple of this, so that each turn finds the same past.
_REPLAY_STRIDE = 64
_LONGEST_EFFECT = 256
_USUAL_DENSITY = 4


@dataclass(frozen=True)
class Verdict:
    uid: str
    title: str
    fires: bool
    reason: str


async def activate(
    entries: Sequence[LoreEntry],
    chat: Sequence[str],
    replies: Sequence[int],
    setting: Setting,
    budget: int,
    counter: TokenCounter,
) -> list[LoreEntry]:
    """The entries that fire, their macros expanded, in the order in which they are placed.

    `replies` are the places in `chat` of the messages that were written from a prompt.
    """
    if not entries:
        return []
    index = await asyncio.to_thread(Index, entries, setting)
    scan = await asyncio.to_thread(_scan_after, index, chat, replies, budget)
    room, texts = _Room(budget, counter), dict[int, str]()

    def expanded(number: int) -> str:
        return expand(index.entries[number].content, setting.values, setting.variables)

    while not scan.is_over:
        contents = {}
        for number in await asyncio.to_thread(scan.next_round):
            is_free = index.entries[number].ignore_budget
            if is_free or not room.is_full:
                has_macros = "{{" in index.entries[number].content
                text = await asyncio.to_thread(expanded, number) if has_macros else expanded(number)
                if is_free or await room.take(text):
                    contents[number] = text
        await asyncio.to_thread(scan.accept, contents, is_full=room.is_full)
        texts |= contents
    # Of two with one order, the one that fired later stands first.
    placed = sorted(scan.fired, key=lambda number: -index.entries[number].order)
    placed.reverse()
    return [index.entries[n].model_copy(update={"content": texts[n]}) for n in placed if texts[n]]


class _Room:
    """No token is shorter than a byte, so nothing is counted until the bytes would not fit."""

    def __init__(self, tokens: int, counter: TokenCounter) -> None:
        self._tokens, self._counter, self._uncounted = tokens, counter, ""
        self.is_full = False

    async def take(self, text: str) -> bool:
        self._uncounted += f"{text}\n"
        if len(self._uncounted.encode(errors="replace")) >= self._tokens:
            self._tokens -= await self._counter.count_tokens(self._uncounted, add_bos=False)
            self._uncounted, self.is_full = "", self._tokens <= 0
        return not self.is_full


def _scan_after(index: Index, chat: Sequence[str], replies: Sequence[int], budget: int) -> Scan:
    """Nothing is kept between requests, so earlier turns tell what is sticky or resting."""
    timed = {n: e for n, e in enumerate(index.entries) if e.sticky or e.cooldown}
    reach = max((entry.sticky + entry.cooldown for entry in timed.values()), default=0)
    start = (len(chat) - 2 * min(reach, _LONGEST_EFFECT)) // _REPLAY_STRIDE * _REPLAY_STRIDE
    # The lengths of the chat at which each effect ends.
    sticky: dict[int, int] = {}
    resting: dict[int, int] = {}

    def scan_at(length: int) -> Scan:
        for number in [number for number, end in sticky.items() if end <= length]:
            del sticky[number]
            resting[number] = length + timed[number].cooldown
        still = {number for number, end in resting.items() if end > length}
        return Scan(index, chat[:length], set(sticky), still)

    for length in replies if timed else ():
        if length >= start:
            scan = scan_at(length)
            _run(scan, index, _USUAL_DENSITY * budget)
            for number in timed.keys() & scan.fired - sticky.keys():
                sticky |= {number: length + timed[number].sticky} if timed[number].sticky else {}
                resting[number] = length + timed[number].cooldown
    return scan_at(len(chat))


def _run(scan: Scan, index: Index, characters: float) -> None:
    """To its end, with no model to count tokens and no effect on the chat's variables."""
    while not scan.is_over:
        contents = {}
        for number in scan.next_round():
            entry = index.entries[number]
            characters -= 0 if entry.ignore_budget else len(entry.content)
            if characters > 0 or entry.ignore_budget:
                contents[number] = expand(entry.content, index.setting.values)
        scan.accept(contents, is_full=characters <= 0)


def try_entries(entries: Sequence[LoreEntry], text: str, names: Mapping[str, str]) -> list[Verdict]:
    """For a chat of this one message, with room for all. Those that fire come first."""
    index = Index((entry for entry in entries if entry.enabled and entry.content), Setting(names))
    scan = Scan(index, [text], set(), set())
    _run(scan, index, float("inf"))
    fired = {index.entries[number].uid for number in scan.fired}
    reasons = {index.entries[number].uid: reason for number, reason in scan.reasons.items()}
    verdicts = (
        Verdict(entry.uid, entry.title, entry.uid in fired, reasons.get(entry.uid) or _unmet(entry))
        for entry in entries
    )
    return sorted(verdicts, key=lambda verdict: (not verdict.fires, verdict.uid not in reasons))


def _unmet(entry: LoreEntry) -> str:
    if not entry.enabled:
        return "It is switched off."
    if not entry.content:
        return "It has no text."
    return "None of its keys is in the text." if entry.keys else "It has no keys."
