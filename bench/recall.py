"""Does a spliced answer follow a fact that was inserted, edited or removed, as a cold one does?

The answer is the likeliest of eight colours after "The door of the old lighthouse is painted".
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bench.traces import chatml, read_trace
from tests.support.models import smol_model
from tests.support.rig import Reply, Rig

COLOURS = [" red", " blue", " green", " yellow", " black", " white", " purple", " orange"]
_QUESTION = chatml("user", "What colour is the door of the old lighthouse?")
_ANSWER = "The door of the old lighthouse is painted"
_ASK = f"{_QUESTION}<|im_start|>assistant\n{_ANSWER}"
_MESSAGES = 9
_DEPTHS = (3, 6, 9)


@dataclass(frozen=True)
class Case:
    kind: str
    old: str
    new: str


def _card(name: str, colour: str | None = None) -> str:
    knows = (
        f" {name} knows that the door of the old lighthouse is painted{colour}." if colour else ""
    )
    return chatml("system", f"You are {name}, a storyteller on a river barge.{knows}")


def _fact(colour: str) -> str:
    return chatml("user", f"Remember this well: the door of the old lighthouse is painted{colour}.")


def cases(number: int) -> Iterator[Case]:
    chance = random.Random(number)
    before, after = chance.sample(COLOURS, 2)
    texts = chance.sample([turn.reply.strip() for turn in read_trace("long")], _MESSAGES)
    history = [chatml(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
    if number % 2:
        # The question and its old answer stay in the chat, as they do after an edit further up.
        history[-2] += _QUESTION + chatml("assistant", f"{_ANSWER}{before}.")

    def chat(depth: int, fact: str) -> str:
        return "".join([_card("Maren"), *history[:-depth], fact, *history[-depth:]])

    for depth in _DEPTHS:
        yield Case("inserted", chat(depth, ""), chat(depth, _fact(after)))
        yield Case("edited", chat(depth, _fact(before)), chat(depth, _fact(after)))
        yield Case("removed", chat(depth, _fact(before)), chat(depth, ""))
    story = "".join(history)
    yield Case("card swapped", _card("Maren", before) + story, _card("Tobias", after) + story)


def spliced_and_exact(rig: Rig, old: str, new: str) -> tuple[Reply, Reply]:
    rig.complete(old, cache_mode="exact")
    spliced = rig.complete_from(rig.set_aside(), new, cache_mode="splice")
    return spliced, rig.complete(new, cache_mode="exact")


def measure(size: str, chats: int, threads: int | None) -> None:
    agreed: dict[str, list[bool]] = defaultdict(list)
    with Rig(smol_model(size), {"ram_mib": 2048}, ctx_size=2048, threads=threads) as rig:
        colours = [rig.vocabulary.tokenize(colour)[0] for colour in COLOURS]
        for number in range(chats):
            for case in cases(number):
                for just_asked in ("", _ASK):
                    replies = spliced_and_exact(rig, case.old + just_asked, case.new + _ASK)
                    chances = [np.exp(reply.logprobs[0, colours]) for reply in replies]
                    picks = [int(row.argmax()) for row in chances]
                    if replies[0].usage.moved_tokens:
                        agreed[case.kind].append(picks[0] == picks[1])
                    if picks[0] != picks[1]:
                        rows = [np.round(row[picks] / row.sum(), 2) for row in chances]
                        names = [COLOURS[pick] for pick in picks]
                        print(
                            f"chat {number}, {case.kind}:{names} spliced {rows[0]}, cold {rows[1]}"
                        )
    agreed["all"] = [outcome for outcomes in agreed.values() for outcome in outcomes]
    for kind, outcomes in agreed.items():
        print(f"{size}, {kind}: {sum(outcomes)} of {len(outcomes)} spliced answers agree with cold")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["135M", "360M"])
    parser.add_argument("--chats", type=int, default=6)
    parser.add_argument("--quick", action="store_const", const=1, dest="chats")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    for size in options.sizes:
        measure(size, options.chats, options.threads)


if __name__ == "__main__":
    main()
