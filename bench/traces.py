"""Chats recorded from SillyTavern 1.19.0: each request as it was sent, and the reply it got."""

import json
import lzma
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).with_name("traces")
CONTEXT = 4096


@dataclass(frozen=True)
class Turn:
    action: str
    prompt: str
    reply: str


def trace_names(folder: Path) -> list[str]:
    return sorted(path.name.split(".")[0] for path in folder.glob("*.jsonl*"))


def read_trace(name: str, folder: Path = BUILT_IN) -> list[Turn]:
    path = next(folder.glob(f"{name}.jsonl*"))
    raw = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    rows = map(json.loads, raw.splitlines())
    return [Turn(row["action"], _prompt(row["body"]), row["reply"]) for row in rows]


def chatml(role: str, text: str) -> str:
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def _prompt(body: dict[str, Any]) -> str:
    if "prompt" in body:
        return str(body["prompt"])
    turns = "".join(chatml(message["role"], message["content"]) for message in body["messages"])
    return turns + "<|im_start|>assistant\n"
