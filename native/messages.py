"""Cuts a prompt into its messages, whatever its format. Joined, they are the prompt again."""

import re
from collections.abc import Iterable
from itertools import pairwise

_ROLE = r"<[|｜](?i:user|assistant|system|observation|model)[|｜]>|\[(?:INST|SYSTEM_PROMPT)\]"
# The first three end no reply, and a frontend may use the others with a model that lacks them.
_OTHER_CLOSERS = (
    *("[/INST]", "[/SYSTEM_PROMPT]", "<|end|>"),
    *("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<turn|>"),
)
_HEADING = re.compile(r"(?<!\n)(?=\n+### )")
_ROLE_LABEL = re.compile(r"(?<![\n ])(?=[\n ]+(?:SYSTEM|USER|ASSISTANT|GPT):)")
# A line that starts with a name, or with the bracket of a note.
_SPEAKER = re.compile(r"(?<!\n)(?=\n+(?:[^\n:.!?\"*]{1,40}:(?!\d)|\[))")
_FEWEST_CUTS = 2
# A message up to the end of its reasoning.
REASONING = re.compile(
    r"(?s).*(?:</(?:\w+:)?think(?:ing)?>|\[/THINK\]|<channel\|>|final<\|message\|>)"
)


def shared_start(first: str, second: str) -> str:
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, len(second))]


class MessageCutter:
    def __init__(self, endings: Iterable[str]) -> None:
        """`endings` spell the model's tokens that end a reply."""
        closers = [e for e in (*endings, *_OTHER_CLOSERS) if e and not re.fullmatch(_ROLE, e)]
        # Looking at the first character before all else makes it several times as fast.
        firsts = re.escape("".join({"<", "[", *(closer[0] for closer in closers)}))
        marks = "|".join([*map(re.escape, closers), f"(?={_ROLE})"])
        self._markup = re.compile(f"(?=[{firsts}])(?:{marks})")

    def cut(self, prompt: str) -> tuple[str, ...]:
        """The last is the cue: the start of the message that the model is to write."""
        for pattern in (self._markup, _HEADING, _ROLE_LABEL, _SPEAKER):
            cuts = [found.end() for found in pattern.finditer(prompt)]
            if len(cuts) >= _FEWEST_CUTS:
                break
        kept = [0]
        for cut in cuts:
            if prompt[kept[-1] : cut].strip():
                kept.append(cut)
        return tuple(prompt[start:stop] for start, stop in pairwise([*kept, len(prompt)]))
