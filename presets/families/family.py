"""The families of models, as families.toml describes them."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from tapster.native.frozen import Frozen
from tapster.native.request import Thinking
from tapster.native.sampling.splitter import ReasoningSplitter
from tapster.presets.settings.forms import Json

# Fine-tunes of every family are taught these.
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class WrittenReply:
    """An assistant's message, taken apart."""

    reasoning: str
    answer: str
    # Whether it breaks off inside its reasoning.
    is_open: bool


class Family(Frozen):
    title: str = ""
    signs: tuple[str, ...] = ()
    thinks: bool = True
    open: str = f"{THINK_OPEN}\n"
    close: str = f"\n{THINK_CLOSE}\n\n"
    also_opens: tuple[str, ...] = ()
    also_closes: tuple[str, ...] = ()
    answer_start: str = ""
    markup: tuple[str, ...] = ()
    prefill: str = ""
    on: Json = Field(default_factory=dict)
    off: Json = Field(default_factory=dict)
    must_open: bool = False
    efforts: tuple[str, ...] = ()
    effort_variable: str = "reasoning_effort"
    history: Literal["field", "always", "alone", "inline"] = "field"
    calls: tuple[str, ...] = ()
    interruption: str = ""

    @property
    def markers(self) -> Thinking:
        def bare(*texts: str) -> tuple[str, ...]:
            return tuple(dict.fromkeys(filter(None, map(str.strip, texts))))

        return Thinking(
            opens=bare(self.open, *self.also_opens, THINK_OPEN),
            closes=bare(self.close, *self.also_closes, THINK_CLOSE),
            markup=bare(self.answer_start, *self.markup),
        )

    def ends_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.markers.opens)

    def take_apart(self, text: str, reasoning: str = "") -> WrittenReply:
        """The reasoning may stand in the text, between markers, or be given beside it."""
        splitter = ReasoningSplitter(self.markers)
        spans = [*splitter.feed(text), *splitter.flush()]
        written, answer = (
            "".join(span.text for span in spans if span.kind == kind)
            for kind in ("reasoning", "answer")
        )
        is_open = splitter.phase == "reasoning" or bool(reasoning and not text)
        return WrittenReply(written or reasoning, answer, is_open)


_TABLES = tomllib.loads(Path(__file__).with_name("families.toml").read_text(encoding="utf-8"))
FAMILIES = {name: Family.model_validate(table) for name, table in _TABLES.items()}


def known_family(template: str) -> Family | None:
    return next((f for f in FAMILIES.values() if all(s in template for s in f.signs)), None)
