"""How often `auto` misjudges a change, in chats that are played at random in a real SillyTavern.

Each seed gives other chats. The one-layer model answers with random words.
"""

import argparse
import json
import random
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.support.models import one_layer_model
from tests.support.server import COUNTING_FLAGS, ServerProcess, tapster
from tests.support.sillytavern import Tavern

_VOCABULARY = (
    "the a and of to in she he they it was had with on at from over under old new cold warm dark "
    "green small river boat rope door window bread fire road hill bell coat letter horse garden "
    "morning rain key table walked said looked found carried opened waited turned smiled asked"
)
_WORDS = _VOCABULARY.split()
_TOPICS = ("Saltgate", "Quince", "Heron", "Aldous", "Gullwick")
_CONTEXT = 1536
_EDIT_WORDS = re.compile("you edited|you deleted|words changed")
_EDITS = ("word", "sentence", "rewrite", "delete", "card", "note", "lore")
_ROUTINES = ("send",) * 7 + ("swipe", "regenerate", "continue")


class Setup(NamedTuple):
    mode: str
    format: str | None
    speakers: int = 1


SETUPS = (
    Setup("text-koboldcpp", "ChatML"),
    Setup("text-llamacpp", "Gemma 4", 3),
    Setup("text-llamacpp", "Gemma 2"),
    Setup("text-koboldcpp", "Mistral V7-Tekken"),
    Setup("text-generic", "Llama 3 Instruct", 2),
    Setup("text-koboldcpp", "Alpaca"),
    Setup("kobold-classic", None),
    Setup("chat-custom", None),
    Setup("chat-custom", None, 3),
)


class Player:
    def __init__(self, tavern: Tavern, chance: random.Random, setup: Setup) -> None:
        self._tavern, self._chance = tavern, chance
        names = ["".join(chance.sample("aeioulmnrst", 6)).title() for _ in range(setup.speakers)]
        self._cards = {name: f"{name} {self._text(3)}\n{self._text(3)}" for name in names}
        for name, card in self._cards.items():
            tavern.start_chat(name, card, self._text(2))
        if len(names) > 1:
            tavern.start_group(names)
        # Before the card, after it, and among the last messages.
        places = [{"position": 0}, {"position": 1}, {"position": 4, "depth": 2}] * 2
        self._lore = [
            {"key": [topic], "content": f"{topic} {self._text(3)}", **place}
            for topic, place in zip(_TOPICS, places, strict=False)
        ]
        tavern.use_lore(self._lore)
        self._note, self._topic = self._text(2), 0
        tavern.set_note(self._note, 4)
        for _ in range(14):
            tavern.add_message(self._text(4))

    def _text(self, sentences: int) -> str:
        chance = self._chance
        parts = (
            " ".join(chance.choices(_WORDS, k=chance.randint(6, 14))) for _ in range(sentences)
        )
        return " ".join(f"{part.capitalize()}." for part in parts)

    def _reworded(self, text: str) -> str:
        words = text.split(" ")
        words[self._chance.randrange(len(words))] = f"secret{self._chance.randrange(999)}"
        return " ".join(words)

    def play(self, action: str, prompt: str) -> bool:
        """False if the action is not possible now. `prompt` is the last that was sent."""
        tavern, chance = self._tavern, self._chance
        if action in _EDITS and not self._edit(action, prompt):
            return False
        if action == "swipe":
            tavern.swipe()
        elif action in ("regenerate", "continue"):
            tavern.generate(action)
        else:
            if action != "lore":
                self._topic = chance.randrange(2 * len(_TOPICS))
            topic = _TOPICS[self._topic : self._topic + 1]
            tavern.send(" ".join([self._text(chance.randint(1, 4)), *topic]))
        return True

    def _edit(self, action: str, prompt: str) -> bool:
        tavern, chance = self._tavern, self._chance
        if action == "card":
            name, card = next(iter(self._cards.items()))
            self._cards[name] = self._reworded(card)
            tavern.describe(name, self._cards[name])
        elif action == "note":
            self._note = self._reworded(self._note)
            tavern.set_note(self._note, 4)
        elif action == "lore":
            if self._topic >= len(_TOPICS) or self._lore[self._topic]["content"] not in prompt:
                return False
            self._lore[self._topic]["content"] = self._reworded(self._lore[self._topic]["content"])
            tavern.use_lore(self._lore)
        else:
            chat = tavern.chat()
            # One of the oldest may drop out of the next prompt, where no change to it would show.
            seen = [n for n, message in enumerate(chat) if message.text in prompt][6:]
            at = chance.choice([*seen, len(chat) - 1])
            text = chat[at].text
            if action == "delete":
                tavern.delete(at)
            else:
                changed = {"word": self._reworded(text), "rewrite": self._text(2)}
                tavern.edit(at, changed.get(action, f"{text} {self._text(1)}"))
        return True


def _replies(server: ServerProcess) -> list[str]:
    return re.findall(r"Prompt of .*", server.log)


def run(tavern: Tavern, server: ServerProcess, setup: Setup, seed: int, turns: int) -> Counter[str]:
    chance, counts = random.Random(f"{seed} {setup}"), Counter[str]()
    tavern.connect(setup.mode, server.url, context=_CONTEXT, response=48)
    tavern.use_format(setup.format)
    player = Player(tavern, chance, setup)
    player.play("send", "")
    while counts["turns"] < turns:
        before, prompt = len(_replies(server)), server.client.get("/tapster/last-prompt").json()
        action = chance.choice(_EDITS if chance.random() < 0.3 else _ROUTINES)
        counts["turns"] += player.play(action, prompt["prompt"])
        for number, line in enumerate(_replies(server)[before:]):
            is_edit = action in _EDITS and not number
            is_wrong = " 0 moved" not in line if is_edit else bool(_EDIT_WORDS.search(line))
            counts["edits" if is_edit else "routine"] += 1
            counts["spliced" if is_edit else "made exact"] += is_wrong
            if is_wrong:
                print(f"  misjudged, turn {counts['turns']}, {action}: {line}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--only", type=int, nargs="*", default=range(len(SETUPS)))
    options, total = parser.parse_args(), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "data")
        (folder / "characters").mkdir(parents=True)
        biases = json.dumps([[piece, 1e4] for piece in (*(f" {w}" for w in _WORDS), *".,!?")])
        (folder / "characters/default.toml").write_text(
            f"[sampling]\nlogit_bias = {biases}\nmin_p = 0\ntop_p = 1\n"
            f"top_k = {len(_WORDS) + 4}\ntemperature = 100\n"
        )
        flags = (one_layer_model(), "-c", 2048, "-t", 1, *COUNTING_FLAGS)
        with tapster(folder, *flags) as server, Tavern(Path(scratch, "tavern")) as tavern:
            for setup in (SETUPS[number] for number in options.only):
                counts = run(tavern, server, setup, options.seed, options.turns)
                print(*setup, dict(counts), flush=True)
                total.update(counts)
    print(
        f"{total['spliced']} of {total['edits']} edits were spliced, and {total['made exact']} of "
        f"{total['routine']} routine requests were made exact."
    )


if __name__ == "__main__":
    main()
