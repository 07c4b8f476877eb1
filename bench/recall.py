"""Does a spliced answer follow a fact that was inserted, edited or removed, as a cold one does?

The answer is the likeliest of eight colours after "The door of the old lighthouse is painted".
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from bench.quantized import q4_copy
from bench.traces import chatml, read_trace
from tests.support.models import smol_model
from tests.support.rig import Reply, Rig

COLOURS = [" red", " blue", " green", " yellow", " black", " white", " purple", " orange"]
_QUESTION = chatml("user", "What colour is the door of the old lighthouse?")
_ANSWER = "The door of the old lighthouse is painted"
_ASK = f"{_QUESTION}<|im_start|>assistant\n{_ANSWER}"
_MESSAGES = 9
_DEPTHS = (3, 6, 9)
_Q4 = "Q4 weights, no splice"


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


def _print_miss(label: str, other: np.ndarray, cold: np.ndarray) -> None:
    picks = [int(other.argmax()), int(cold.argmax())]
    shares = [np.round(row[picks] / row.sum(), 2) for row in (other, cold)]
    print(f"{label}: {[COLOURS[pick] for pick in picks]} {shares[0]}, cold {shares[1]}", flush=True)


def measure(size: str, chats: int, threads: int | None, with_q4: bool) -> None:
    agreed: dict[str, list[bool]] = defaultdict(list)
    with ExitStack() as stack:
        model, settings = smol_model(size), {"ctx_size": 2048, "threads": threads}
        rig = stack.enter_context(Rig(model, {"ram_mib": 4096}, **settings))
        q4 = stack.enter_context(Rig(q4_copy(model), **settings)) if with_q4 else None
        colours = [rig.vocabulary.tokenize(colour)[0] for colour in COLOURS]

        def compare(kind: str, number: int, reply: Reply, cold: Reply) -> None:
            rows = [np.exp(each.logprobs[0, colours]) for each in (reply, cold)]
            agreed[kind].append(rows[0].argmax() == rows[1].argmax())
            if not agreed[kind][-1]:
                _print_miss(f"chat {number}, {kind}", *rows)

        for number in range(chats):
            for case in cases(number):
                for just_asked in ("", _ASK):
                    spliced, cold = spliced_and_exact(rig, case.old + just_asked, case.new + _ASK)
                    if spliced.usage.moved_tokens:
                        compare(case.kind, number, spliced, cold)
                if q4:
                    compare(_Q4, number, q4.complete(case.new + _ASK, cache_mode="exact"), cold)
    agreed["all splices"] = [one for kind in agreed if kind != _Q4 for one in agreed[kind]]
    for kind, outcomes in agreed.items():
        print(f"{size}, {kind}: {sum(outcomes)} of {len(outcomes)} answers agree with cold")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["135M", "360M"])
    parser.add_argument("--chats", type=int, default=6)
    parser.add_argument("--quick", action="store_const", const=1, dest="chats")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--q4", action="store_true", help="also ask a copy with Q4 weights")
    options = parser.parse_args()
    for size in options.sizes:
        measure(size, options.chats, options.threads, options.q4)


if __name__ == "__main__":
    main()
