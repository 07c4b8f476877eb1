"""A frontend of a few lines: it keeps a chat, and lays it out anew for every request."""

import random
from dataclasses import dataclass, field

_WORDS = [
    "river",
    "barge",
    "lantern",
    "eel",
    "toll",
    "rope",
    "weir",
    "mist",
    "heron",
    "oar",
    "salt",
    "ferry",
    "drum",
    "map",
    "key",
]


@dataclass(frozen=True)
class Format:
    system: str
    user: str
    reply: str
    cue: str
    endings: tuple[str, ...] = ()


FORMATS = {
    "chatml": Format(
        *(f"<|im_start|>{role}\n{{}}<|im_end|>\n" for role in ("system", "user", "assistant")),
        "<|im_start|>assistant\n",
        ("<|im_end|>",),
    ),
    "chatml that opens the reasoning": Format(
        *(f"<|im_start|>{role}\n{{}}<|im_end|>\n" for role in ("system", "user", "assistant")),
        "<|im_start|>assistant\n<think>\n",
        ("<|im_end|>",),
    ),
    "llama 3": Format(
        *(
            f"<|start_header_id|>{role}<|end_header_id|>\n\n{{}}<|eot_id|>"
            for role in ("system", "user", "assistant")
        ),
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ("<|eot_id|>",),
    ),
    "gemma": Format(
        *(f"<start_of_turn>{role}\n{{}}<end_of_turn>\n" for role in ("user", "user", "model")),
        "<start_of_turn>model\n",
        ("<end_of_turn>",),
    ),
    "mistral": Format(
        "[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "{}</s>", "", ("</s>",)
    ),
    "glm": Format(
        "<|system|>\n{}", "<|user|>\n{}", "<|assistant|>\n{}", "<|assistant|>", ("<|user|>",)
    ),
    "alpaca": Format(
        "\n\n### Input:\n{}",
        "\n\n### Instruction:\n{}",
        "\n\n### Response:\n{}",
        "\n\n### Response:\n",
    ),
    "vicuna": Format("\nSYSTEM: {}", "\nUSER: {}", "\nASSISTANT: {}", "\nASSISTANT:"),
    "names": Format("\n[{}]", "\nRobin: {}", "\nMaren: {}", "\nMaren:"),
}


def sentence(seed: object, count: int = 8) -> str:
    return " ".join(random.Random(repr(seed)).choices(_WORDS, k=count)).capitalize() + "."


@dataclass
class Frontend:
    format: Format = FORMATS["chatml"]
    note: str | None = None
    note_depth: int = 4
    card: str = sentence("card", 20)
    history: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for number in range(2):
            self.history.append(self.format.user.format(sentence(("old question", number))))
            self.keep(sentence(("old reply", number)))

    def send(self, text: str) -> str:
        self.history.append(self.format.user.format(text))
        messages = list(self.history)
        if self.note:
            messages.insert(len(messages) - self.note_depth, self.format.system.format(self.note))
        return self.format.system.format(self.card) + "".join(messages) + self.format.cue

    def keep(self, reply: str) -> None:
        self.history.append(self.format.reply.format(reply))
