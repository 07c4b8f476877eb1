"""Of the entries that share a group, one fires."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Set

from tapster.presets.files.lorebooks import LoreEntry


def group_losers(
    found: Mapping[int, LoreEntry],
    sticky: Set[int],
    spent: Set[str],
    score: Callable[[int], int],
    chance: Callable[[list[int]], random.Random],
) -> dict[int, str]:
    """Each entry that must go, with its group. A `spent` group has had its entry already."""
    groups = defaultdict(list)
    for number, entry in found.items():
        for name in entry.groups:
            groups[name].append(number)
    losers: dict[int, str] = {}
    for name, members in groups.items():
        winners = [number for number in members if number in sticky]
        if not winners and name not in spent:
            winners = [_winner({n: found[n] for n in members}, score, chance(members))]
        losers |= dict.fromkeys(set(members) - set(winners), name)
    return losers


def _winner(members: dict[int, LoreEntry], score: Callable[[int], int], dice: random.Random) -> int:
    if any(entry.use_group_scoring for entry in members.values()):
        best = max(map(score, members))
        members = {n: e for n, e in members.items() if not e.use_group_scoring or score(n) == best}
    if first := [number for number, entry in members.items() if entry.group_override]:
        return max(first, key=lambda number: members[number].order)
    weights = [entry.group_weight for entry in members.values()]
    return dice.choices(list(members), weights)[0] if any(weights) else next(iter(members))
