"""What a large recursive lorebook costs a request, beside SillyTavern's own scan of it.

Run it with `python -m bench.lore`. Both sides estimate their tokens, so no model is timed.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from tapster.native.backend import ModelInfo
from tapster.presets.building.lore import activate
from tapster.presets.building.lore_scan import Setting
from tapster.presets.files.lorebooks import read_lorebook
from tests.support.sillytavern import Tavern

_CONTEXT = 32_768
_CHAT = ["Maren: Morning.", "User: Tell me of k0x."]
_THEIR_SCAN = """
context.powerUserSettings.tokenizer = 0;
const lore = await import('/scripts/world-info.js');
const full = args.entries.map((entry, uid) => [uid, {...lore.newWorldInfoEntryTemplate, ...entry, uid}]);
lore.worldInfoCache.set('book', {entries: Object.fromEntries(full)});
lore.selected_world_info.splice(0, Infinity, 'book');
console.debug = console.log = () => {};
const started = performance.now();
const found = await lore.checkWorldInfo(args.chat.reverse(), args.context, true);
return [(performance.now() - started) / 1000, found.allActivatedEntries.size];
"""  # noqa: E501


class _Estimate:
    info = ModelInfo("none", _CONTEXT, 1, None, "", "", ())

    async def count_tokens(self, text: str, *, add_bos: bool) -> int:
        # SillyTavern's figure.
        return round(len(text) / 3.35)


def _book(size: int) -> list[dict[str, Any]]:
    """Each entry calls up the next, so that a scan has as many rounds as the budget allows."""
    chance, words = random.Random(0), ["river", "mill", "old", "the", "of", "barge", "and", "reed"]
    return [
        {
            "key": [f"k{n}x", f"name {n}x"],
            "content": " ".join([*chance.choices(words, k=20), f"k{n + 1}x"]),
        }
        for n in range(size)
    ]


async def _our_scan(book: list[dict[str, Any]]) -> tuple[float, int, float]:
    """Its seconds, the entries that fired, and the longest that the event loop stood still."""
    entries, pauses = read_lorebook({"entries": book}), [0.0]
    started = time.perf_counter()
    scan = asyncio.create_task(
        activate(entries, _CHAT, [], Setting({}), _CONTEXT // 4, _Estimate())
    )
    while not scan.done():
        before = time.perf_counter()
        await asyncio.wait([scan], timeout=0.005)
        pauses.append(time.perf_counter() - before)
    return time.perf_counter() - started, len(scan.result()), max(pauses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    book, repeats = _book(options.entries), range(options.repeats)
    ours = [asyncio.run(_our_scan(book)) for _ in repeats]
    with tempfile.TemporaryDirectory() as folder, Tavern(Path(folder)) as tavern:
        theirs = [
            tavern._run(_THEIR_SCAN, entries=book, chat=_CHAT, context=_CONTEXT) for _ in repeats
        ]
    our_seconds, their_seconds = (
        statistics.median(run[0] for run in runs) for runs in (ours, theirs)
    )
    print(f"Tapster: {our_seconds:.3f} s, {ours[0][1]} entries fired")
    print(f"SillyTavern: {their_seconds:.3f} s, {theirs[0][1]} entries fired")
    print(f"Ratio: {our_seconds / their_seconds:.2f}")
    print(f"Longest pause of the event loop: {max(run[2] for run in ours):.3f} s")


if __name__ == "__main__":
    main()
