"""One scan of a chat for lore: a first round, and more for as long as entries call up others."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from tapster.presets.building.lore_groups import group_losers
from tapster.presets.building.lore_keys import Key, KeyFinder, PatternClock, pattern_of
from tapster.presets.building.macros import expand
from tapster.presets.building.variables import Variables
from tapster.presets.files.lorebooks import Logic, LoreEntry

SCAN_DEPTH, DEEPEST_SCAN = 2, 1000
# SillyTavern starts each message with this, and users' patterns rely on it.
_MESSAGE_START = "\x01"
_DICE = random.Random()
_UNMET = {
    Logic.ANY: "none of its second keys is",
    Logic.ALL: "not all of its second keys are",
    Logic.NOT_ALL: "all of its second keys are too",
    Logic.NONE: "one of its second keys is too",
}


@dataclass(frozen=True)
class Setting:
    """What a scan knows besides the chat."""

    values: Mapping[str, str]
    variables: Variables = field(default_factory=dict)
    # Texts that an entry may ask to have scanned, by the name of its switch.
    sources: Mapping[str, str] = field(default_factory=dict)


class Index:
    """The entries from the highest order down, by whose places a scan knows them."""

    def __init__(self, entries: Iterable[LoreEntry], setting: Setting) -> None:
        self.entries = sorted(entries, key=lambda entry: -entry.order)
        self.setting, self.clock = setting, PatternClock()
        self.keys = [self._keys(entry, entry.keys) for entry in self.entries]
        self.second_keys = [
            self._keys(entry, entry.secondary_keys) if entry.selective else ()
            for entry in self.entries
        ]
        self.users: dict[Key, list[int]] = defaultdict(list)
        self.patterns: set[Key] = set()
        # No plain key tells when these are worth a look.
        self.with_patterns: set[int] = set()
        for number, keys in enumerate(self.keys):
            for key in (*keys, *self.second_keys[number]):
                self.users[key].append(number)
                if key.text.startswith("/") and pattern_of(key.text):
                    self.patterns.add(key)
                    self.with_patterns.add(number)
        self.finder = KeyFinder(self.users.keys() - self.patterns)
        self.constant = {n for n, entry in enumerate(self.entries) if entry.constant}
        self.delayed = {n for n, entry in enumerate(self.entries) if entry.delay_until_recursion}
        self.depth = max(map(scan_depth, self.entries), default=0)

    def _keys(self, entry: LoreEntry, texts: Sequence[str]) -> list[Key]:
        values, variables = self.setting.values, self.setting.variables
        expanded = (
            expand(t, values, variables).strip() if "{{" in t or "<" in t else t for t in texts
        )
        return [
            Key(text, entry.case_sensitive, entry.match_whole_words) for text in expanded if text
        ]


def scan_depth(entry: LoreEntry) -> int:
    return min(DEEPEST_SCAN, SCAN_DEPTH if entry.scan_depth is None else entry.scan_depth)


class Scan:
    def __init__(
        self, index: Index, chat: Sequence[str], sticky: Set[int], resting: Set[int]
    ) -> None:
        self._index, self._length, self._sticky, self._resting = index, len(chat), sticky, resting
        self._newest_first = [text.strip() for text in chat[: -max(1, index.depth) - 1 : -1]]
        # For each key in the chat, how many messages back it last stands.
        self._depths: dict[Key, int] = {}
        for depth, text in reversed(list(enumerate(self._newest_first))):
            self._depths |= dict.fromkeys(index.finder.find(text), depth)
        self._recursed: list[str] = []
        self._recursed_keys: set[Key] = set()
        self._haystacks: dict[tuple[object, ...], str] = {}
        self._levels = sorted({index.entries[n].delay_until_recursion for n in index.delayed})
        self._is_first = True
        self._settled: set[int] = set()
        self._spent_groups: set[str] = set()
        sourced = (
            key for text in index.setting.sources.values() for key in index.finder.find(text)
        )
        self._worth_a_look = self._users([*self._depths, *sourced]) | index.constant | set(sticky)
        self.is_over = False
        self.fired: list[int] = []
        self.reasons: dict[int, str] = {}

    def _users(self, keys: Iterable[Key]) -> set[int]:
        return {number for key in keys for number in self._index.users[key]}

    def next_round(self) -> list[int]:
        """The entries that fire if there is room, those that have the first claim to it first."""
        index = self._index
        with_patterns = index.with_patterns if index.clock.has_time else set()
        waiting = (self._worth_a_look | with_patterns) - self._settled
        ranked = sorted(waiting, key=lambda number: (number not in self._sticky, number))
        found = {number: index.entries[number] for number in ranked if self._is_called(number)}
        losers = group_losers(found, self._sticky, self._spent_groups, self._score, self._dice)
        for number, group in losers.items():
            self.reasons[number] += f" But another entry won the group {group!r}."
        return [number for number in found if number not in losers and self._is_lucky(number)]

    def accept(self, contents: Mapping[int, str], *, is_full: bool) -> None:
        """Ends a round with the entries that had room, and their texts."""
        entries = self._index.entries
        self.fired += contents
        self._settled |= contents.keys()
        self._spent_groups |= {name for number in contents for name in entries[number].groups}
        texts = [text for n, text in contents.items() if not entries[n].prevent_recursion]
        level = self._level
        if is_full or not texts:
            self._levels = self._levels[1:]
            self.is_over = is_full or not self._levels
        new_keys = {key for text in texts for key in self._index.finder.find(text)}
        self._worth_a_look = self._users(new_keys - self._recursed_keys)
        self._recursed_keys |= new_keys
        self._recursed += ["\n".join(texts)] if texts else []
        self._is_first, self._haystacks = False, {}
        if self._level != level:
            self._worth_a_look |= self._index.delayed

    @property
    def _level(self) -> int:
        """Entries that wait for recursion may fire up to this level."""
        return 0 if self._is_first or not self._levels else self._levels[0]

    def _dice(self, numbers: list[int]) -> random.Random:
        """A timed entry's luck follows from the chat, so that later turns can work it out again."""
        entries = [self._index.entries[number] for number in numbers]
        if not any(entry.sticky or entry.cooldown for entry in entries):
            return _DICE
        return random.Random(ascii((self._newest_first[:2], entries[0].content)))

    def _is_lucky(self, number: int) -> bool:
        entry = self._index.entries[number]
        if not entry.use_probability or entry.probability >= 100 or number in self._sticky:
            return True
        is_lucky = 100 * self._dice([number]).random() < entry.probability
        luck = "had" if is_lucky else "missed"
        self.reasons[number] += f" It {luck} its chance of {entry.probability:g}% this time."
        self._settled |= set() if is_lucky else {number}
        return is_lucky

    def _is_called(self, number: int) -> bool:
        entry = self._index.entries[number]
        is_called, reason = self._by_keys(number)
        if is_called and (obstacle := self._obstacle(number, entry)):
            is_called, reason = False, f"{reason} But {obstacle}."
        if reason:
            self.reasons[number] = reason
        return is_called

    def _obstacle(self, number: int, entry: LoreEntry) -> str:
        if self._length < entry.delay:
            return f"it waits until the chat has {entry.delay} messages"
        if number in self._sticky:
            return ""
        if number in self._resting:
            return "it is resting after its last use"
        if entry.delay_until_recursion > self._level:
            return "it waits for other entries to fire first"
        return (
            "other entries may not call it up"
            if entry.exclude_recursion and not self._is_first
            else ""
        )

    def _by_keys(self, number: int) -> tuple[bool, str]:
        entry = self._index.entries[number]
        if entry.constant:
            return True, "It is always in the prompt."
        if number in self._sticky:
            return True, "It stays on from an earlier message."
        key = next((key for key in self._index.keys[number] if self._holds(key, entry)), None)
        if key is None:
            return False, ""
        is_direct = self._is_first or key in self._depths
        reason = f"Its key {key.text!r} is in {'the text' if is_direct else 'another entry'}"
        held = [self._holds(second, entry) for second in self._index.second_keys[number]]
        is_met = {
            Logic.ANY: any(held),
            Logic.ALL: all(held),
            Logic.NOT_ALL: not all(held),
            Logic.NONE: not any(held),
        }[entry.selective_logic]
        if held and not is_met:
            return False, f"{reason}, but {_UNMET[entry.selective_logic]}."
        return True, f"{reason}."

    def _score(self, number: int) -> int:
        index, entry = self._index, self._index.entries[number]
        first = sum(self._holds(key, entry) for key in index.keys[number])
        held = [self._holds(key, entry) for key in index.second_keys[number]]
        counts = entry.selective_logic == Logic.ANY or (
            entry.selective_logic == Logic.ALL and all(held)
        )
        return first + sum(held) * counts if index.keys[number] else 0

    def _holds(self, key: Key, entry: LoreEntry) -> bool:
        if not (depth := scan_depth(entry)):
            return False
        index = self._index
        sources = [text for name, text in index.setting.sources.items() if getattr(entry, name)]
        if key in index.patterns:
            if (view := (depth, *sources)) not in self._haystacks:
                texts = [*self._newest_first[:depth], *filter(None, sources), *self._recursed]
                self._haystacks[view] = "\n".join(_MESSAGE_START + text for text in texts)
            return index.clock.search(key.text, self._haystacks[view])
        return (
            self._depths.get(key, depth) < depth
            or key in self._recursed_keys
            or any(key in index.finder.find(text) for text in sources)
        )
