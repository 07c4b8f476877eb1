"""What Send costs in SillyTavern with Tapster's extension, against llama-server.

With --live it types into a real SillyTavern, and records the requests. Without, it replays those
recordings at their own pace, and needs no browser. llama-server then gets the same prompts.
"""

import argparse
import json
import lzma
import statistics
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from bench.cache_runs import SELF_CHECK_SECONDS, Bench, seconds, wait_out
from bench.replay import FirstToken, play
from bench.traces import Turn
from bench.typed_chats import CHATS, Typist
from tapster.native.loading.hardware import default_threads
from tests.support.models import smol_model
from tests.support.relay import Call, Relay
from tests.support.server import ServerProcess, idle_tokens, tapster
from tests.support.sillytavern import Tavern

RECORDINGS = Path(__file__).with_name("typed")
_FEW_TOKENS = 16

# A request, with the seconds since the last reply ended. One that was sent also has its `reply`.
Row = dict[str, Any]


def _first_token(call: Call) -> FirstToken:
    has_text = (at for at, piece in call.pieces if b'"content": ""' not in piece and b"{" in piece)
    return FirstToken(next(has_text, call.pieces[-1][0]) - call.arrived, call.timings)


@dataclass(frozen=True)
class Sent:
    first_token: FirstToken
    # From the press of Send to the request's arrival. Send tells the last prompt.
    tokens_before: int

    @property
    def tokens(self) -> int:
        return self.tokens_before + int(self.first_token.timings["prompt_n"])


def live(
    server: ServerProcess, name: str, turns: int, folder: Path
) -> tuple[list[Row], list[Sent]]:
    idle: dict[Call, int] = {}

    def count(call: Call) -> None:
        if call in (*relay.told, *relay.asked):
            idle[call] = idle_tokens(server)

    with Relay(server.url, count) as relay, Tavern(folder, with_extension=True) as tavern:
        typist = Typist(tavern, relay.url, CHATS[name])
        for _ in range(1 + turns):
            typist.take_turn()
    rows, results, since = [], [], relay.told[0].arrived
    calls = sorted([*relay.told, *relay.asked], key=lambda call: call.arrived)
    for before, call in pairwise([calls[0], *calls]):
        row = {"after": round(call.arrived - since, 3), "path": call.path, "body": call.body}
        if call in relay.asked:
            row["reply"], since = "".join(e["content"] for e in call.events), call.pieces[-1][0]
            results.append(Sent(_first_token(call), idle[call] - idle[before]))
        rows.append(json.loads(json.dumps(row).replace(relay.url, "")))
    return rows, results


def _turn(row: Row) -> Turn:
    return Turn("send", row["body"]["prompt"], row["reply"])


def replayed(server: ServerProcess, rows: list[Row]) -> list[Sent]:
    results, since, idle = [], time.monotonic(), 0
    for row in rows:
        time.sleep(max(0, since + row["after"] - time.monotonic()))
        if "reply" in row:
            results.append(Sent(play(server, _turn(row)), idle_tokens(server) - idle))
            since = time.monotonic()
        else:
            server.post(row["path"], **row["body"])
            idle = idle_tokens(server)
    return results


def _prompt_tokens(sent: Sent) -> int:
    return int(sent.first_token.timings["prompt_n"] + sent.first_token.timings["cache_n"])


def measure(bench: Bench, name: str, live_turns: int | None) -> str:
    """The first turn is left out, since it is cold for llama-server."""
    file = RECORDINGS / f"{name}.jsonl.xz"
    with tapster(bench.scratch / name, *bench.flags(smol_model())) as server:
        wait_out(server, SELF_CHECK_SECONDS)
        if live_turns:
            rows, ours = live(server, name, live_turns, bench.scratch / f"{name}-tavern")
            file.write_bytes(lzma.compress("\n".join(map(json.dumps, rows)).encode()))
        else:
            rows = list(map(json.loads, lzma.decompress(file.read_bytes()).splitlines()))
            ours = replayed(server, rows)
        idle = idle_tokens(server) / sum(map(_prompt_tokens, ours))
    with bench.peer(smol_model(), ("--cache-reuse", 32)) as peer:
        theirs = seconds([play(peer, _turn(row)) for row in rows if "reply" in row][1:])
    counts, wait = [sent.tokens for sent in ours[1:]], seconds([s.first_token for s in ours[1:]])
    moved = (s.first_token.timings["cache_moved_n"] / _prompt_tokens(s) for s in ours[1:])
    few = f"{sum(count <= _FEW_TOKENS for count in counts)} of {len(counts)}"
    cells = [name, few, f"{statistics.median(counts):.0f}", max(counts), f"{theirs:.1f}"]
    cells += [
        f"{wait:.2f}",
        f"{theirs / wait:.1f}",
        f"{idle:.2f}",
        f"{statistics.fmean(moved):.0%}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CHATS))
    parser.add_argument("--live", type=int, nargs="?", const=10, metavar="TURNS")
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    print(
        f"| chat | at most {_FEW_TOKENS} tokens | median | most | llama-server, s | Tapster, s "
        "| times faster | idle work / prompts | spliced |"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names:
            print(measure(Bench(Path(scratch), options.threads), name, options.live), flush=True)


if __name__ == "__main__":
    main()
