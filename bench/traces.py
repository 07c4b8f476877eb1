"""Chats recorded from SillyTavern 1.19.0: each request as it was sent, and the reply it got."""

import json
import lzma
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).with_name("traces")
CONTEXT = 4096
# The recorded "authors-note" holds no note, so this one is "growing" with a note put in.
MOVING_NOTE = "moving-note"
_NOTE_DEPTH = 4
_NOTE = (
    "[Keep the mood gentle. Describe the weather and the sounds of the river, and let small things "
    "go wrong. Never speak or act for Robin, and keep each reply to two short paragraphs.]"
)
_TURN_START = "<|im_start|>"


@dataclass(frozen=True)
class Turn:
    action: str
    prompt: str
    reply: str


def trace_names(folder: Path) -> list[str]:
    names = sorted(path.name.split(".")[0] for path in folder.glob("*.jsonl*"))
    return [*names, MOVING_NOTE] if "growing" in names else names


def read_trace(name: str, folder: Path = BUILT_IN) -> list[Turn]:
    if name == MOVING_NOTE:
        return [_with_note(turn) for turn in read_trace("growing", folder)]
    path = next(folder.glob(f"{name}.jsonl*"))
    raw = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    rows = map(json.loads, raw.splitlines())
    return [Turn(row["action"], _prompt(row["body"]), row["reply"]) for row in rows]


def chatml(role: str, text: str) -> str:
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def _with_note(turn: Turn) -> Turn:
    *earlier, _ = parts = turn.prompt.split(_TURN_START)
    at = max(2, len(earlier) - _NOTE_DEPTH)
    parts.insert(at, chatml("system", _NOTE).removeprefix(_TURN_START))
    return replace(turn, prompt=_TURN_START.join(parts))


def _prompt(body: dict[str, Any]) -> str:
    if "prompt" in body:
        return str(body["prompt"])
    turns = "".join(chatml(message["role"], message["content"]) for message in body["messages"])
    return turns + "<|im_start|>assistant\n"
