"""`tapster check --report`: plays two recorded chats, and prints a table to paste into an issue."""

import json
import lzma
import math
import platform
import re
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata, resources

from tapster.native import pinned
from tapster.presets.settings.forms import Json
from tapster.proxy.dialects import openai_calls
from tapster.proxy.serving import encoding
from tapster.proxy.serving.service import Service

# Nearly always the likeliest token. With none at all, a request would never be spliced.
_SAMPLING = {"temperature": 0.01, "ignore_eos": True}
_COMPARED = {"max_tokens": 8, "logprobs": True, "top_logprobs": 20}
_LEAST_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Played:
    seconds: float
    timings: Json
    # What the model predicted at the reply's first tokens.
    predictions: list[Json]


def recorded_chats() -> dict[str, list[list[Json]]]:
    """The messages of each turn: the first seven of the benchmarks' `group` and `lorebook`."""
    packed = resources.files(__package__).joinpath("recorded_chats.json.xz").read_bytes()
    chats: dict[str, list[list[Json]]] = json.loads(lzma.decompress(packed))
    return chats


async def ask(service: Service, messages: list[Json], **fields: object) -> tuple[float, Json]:
    started, body = time.perf_counter(), {"messages": messages, **_SAMPLING, **fields}
    batch, encoder = await openai_calls.read_call(body, "", service, chat=True)
    encoder.attach(completion := await service.complete(batch, "Report"))
    answer = await encoding.whole(completion, encoder)
    assert isinstance(answer, dict)
    return time.perf_counter() - started, answer


async def _play(
    service: Service, name: str, turns: Sequence[list[Json]], mode: str
) -> list[Played]:
    """With no pause. The first turn is cold in any mode, and is left out."""
    await service.forget_all()
    played = []
    print(f"Playing the {name} chat in the mode {mode}", end="", file=sys.stderr, flush=True)
    for messages in turns:
        seconds, first = await ask(service, messages, cache_mode=mode, max_tokens=1)
        _, again = await ask(service, messages, cache_mode=mode, **_COMPARED)
        predictions = (again["choices"][0]["logprobs"] or {}).get("content") or []
        played.append(Played(seconds, first["timings"], predictions))
        print(".", end="\n" * (len(played) == len(turns)), file=sys.stderr, flush=True)
    return played[1:]


def drifts(exact: Sequence[Json], spliced: Sequence[Json]) -> Iterator[float]:
    """KL divergences for as long as the replies agree, with all unlikely tokens counted as one."""
    for pair in zip(exact, spliced, strict=False):
        wanted, found = (
            {tuple(top["bytes"]): math.exp(top["logprob"]) for top in each["top_logprobs"]}
            for each in pair
        )
        shared = [(wanted[token], found[token]) for token in wanted.keys() & found.keys()]
        shared.append((1 - sum(p for p, _ in shared), 1 - sum(q for _, q in shared)))
        floored = ((max(p, _LEAST_PROBABILITY), max(q, _LEAST_PROBABILITY)) for p, q in shared)
        yield max(0, sum(p * math.log(p / q) for p, q in floored))
        if pair[0]["bytes"] != pair[1]["bytes"]:
            return


def _row(name: str, exact: Sequence[Played], auto: Sequence[Played]) -> str:
    theirs, ours = (statistics.fmean(turn.seconds for turn in side) for side in (exact, auto))
    tokens = [
        round(statistics.fmean(t.timings["prompt_n"] for t in side)) for side in (exact, auto)
    ]
    spliced = [(e, a) for e, a in zip(exact, auto, strict=True) if a.timings["cache_moved_n"]]
    each = [drift for e, a in spliced for drift in drifts(e.predictions, a.predictions)]
    cells = (
        name,
        f"{theirs:.2f} s, {tokens[0]:,} tokens",
        f"{ours:.2f} s, {tokens[1]:,} tokens",
        f"{theirs / ours:.1f}",
        f"{len(spliced)} of {len(auto)}",
        f"{statistics.fmean(each):.3f}" if each else "none",
    )
    return f"| {' | '.join(cells)} |"


async def report(service: Service, self_check: str) -> str:
    """It holds no path, no address and none of the user's text."""
    rows = []
    for name, turns in recorded_chats().items():
        exact, auto = [await _play(service, name, turns, mode) for mode in ("exact", "auto")]
        rows.append(_row(name, exact, auto))
    async with service.models.using() as model:
        status, name, fit = await model.status(), model.info.name, model.info.fit
    assert fit
    facts = {
        "Tapster": f"{metadata.version('tapster')}, with llama.cpp {pinned.RELEASE}",
        "System": f"{platform.system()} {platform.release()}, {platform.machine()}",
        "Machine": fit.machine,
        "Model": name,
        "Placement": re.sub(r"(RPC\d+) \(.*?\)", r"\1", "<br>".join(fit.lines())),
        "Measured speeds": dict(status.facts)["Measured speeds"],
        "Self-check": self_check,
    }
    lines = ["| | |", "|---|---|", *(f"| {label} | {text} |" for label, text in facts.items())]
    head = "| chat | a turn, reusing only the prefix | in `auto` | times faster | spliced | drift |"
    return "\n".join([*lines, "", head, "|---" * 6 + "|", *rows])
