"""The table of families, and whether llama-server lays the same chats out alike."""

import re
import tempfile
from collections import defaultdict
from pathlib import Path

from bench.peer import llama_server
from tapster.presets.families.sandbox import Sandbox
from tests.support.families import (
    ASKED,
    RESULT,
    TOOLS,
    Speaker,
    calling,
    say,
    template_names,
    template_path,
)
from tests.support.scripted_model import write_babbling_model

_TURNS = [*ASKED, say("assistant", "Text3", reasoning_content="Thought"), say("user", "Text4")]
_ROUND = [*ASKED, calling(reasoning_content="Thought"), RESULT]
# Each case's messages, its tools, and whether reasoning is on.
_CASES = {
    "on": (_TURNS, [], True),
    "off": (_TURNS, [], False),
    "prefill": ([*ASKED, say("assistant", "Text3")], [], False),
    "tools": (_ROUND, TOOLS, True),
}


def _alike(ours: str, theirs: str) -> bool:
    """llama-server leaves the first token to its tokenizer."""
    first, second = (re.sub(r"\s+|\A\s*<s>", "", text) for text in (ours, theirs))
    return first == second


def _differences(speaker: Speaker, model: Path, scratch: Path) -> list[str]:
    flags = (
        "-m",
        model,
        "-c",
        256,
        "-t",
        1,
        "--chat-template-file",
        template_path(speaker.info.name),
    )
    differing = []
    with llama_server(scratch, *flags) as peer:
        for name, (messages, tools, thinks) in _CASES.items():
            body = {"tools": tools, "chat_template_kwargs": {"enable_thinking": thinks}}
            theirs = peer.client.post("/apply-template", json={"messages": messages, **body})
            if theirs.is_success and not _alike(
                speaker.prompt(messages, **body), theirs.json()["prompt"]
            ):
                differing.append(name)
    return differing


def _row(title: str, speakers: list[Speaker], model: Path) -> str:
    differing = {case for s in speakers for case in _differences(s, model, model.parent)}
    markers = {f"`{s.family.open.strip()}`" for s in speakers if s.family.thinks}
    cells = (
        title or "All others",
        str(len(speakers)),
        ", ".join(sorted(markers)).replace("|", "\\|") if title else "what a test chat shows",
        ", ".join(sorted({speaker.template.call_format.name for speaker in speakers})),
        ", ".join(case for case in _CASES if case in differing),
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    sandbox, families = Sandbox(), defaultdict(list)
    for name in template_names():
        speaker = Speaker(name, sandbox)
        families[speaker.family.title].append(speaker)
    print(
        "| family | templates | reasoning opens with | tool calls | differs from llama-server in |"
    )
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = write_babbling_model(Path(folder, "model.gguf"))
        for title in sorted(families, key=lambda title: (not title, title.lower())):
            print(_row(title, families[title], model), flush=True)
    sandbox.close()


if __name__ == "__main__":
    main()
