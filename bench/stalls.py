"""The longest gap in one user's stream while another does heavy things on the chat page."""

import argparse
import io
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import cycle, islice, pairwise
from pathlib import Path

import httpx2
import numpy as np
from PIL import Image

from bench.traces import read_trace
from tests.support.models import one_layer_model
from tests.support.server import ServerProcess, events, tapster
from tests.support.site import chat_file

_LORE_ENTRIES = 5000
_STREAM = {"prompt": "Once", "n_predict": 3000, "ignore_eos": True, "stream": True}
_STREAM |= {"logit_bias": [[" tide", 100], [" rope", 100]]}


def _write_files(folder: Path, megabytes: int) -> None:
    replies = [turn.reply.strip() for turn in read_trace("long")]
    count = megabytes * 10**6 * len(replies) // len(chat_file(replies))
    (folder / "long.jsonl").write_bytes(chat_file(list(islice(cycle(replies), count))))
    entries = [
        {"keys": [f"key{number}x"], "content": f"key{number + 1}x {text}"}
        for number, text in enumerate(islice(cycle(replies), _LORE_ENTRIES))
    ]
    (folder / "world.json").write_text(json.dumps({"entries": entries}))
    card = {"name": "Lorekeeper", "description": "Knows.", "first_mes": "Tell me of key0x."}
    card["character_book"] = {"entries": entries, "recursive_scanning": True}
    (folder / "card.json").write_text(json.dumps({"spec": "chara_card_v2", "data": card}))
    photo = io.BytesIO()
    pixels = np.random.default_rng(0).integers(0, 256, (3000, 4000, 3), np.uint8)
    Image.fromarray(pixels).save(photo, "JPEG")
    (folder / "photo.jpg").write_bytes(photo.getvalue())


def _ask(
    url: str, fields: dict[str, str] | None = None, file: tuple[str, Path] | None = None
) -> str:
    """Runs in another process, so that it takes no time from the one that reads the stream."""
    with httpx2.Client(headers={"HX-Request": "true"}, timeout=600, trust_env=False) as client:
        if fields is None and file is None:
            answer = client.get(url)
        else:
            files = file and {file[0]: (file[1].name, file[1].read_bytes())}
            answer = client.post(url, data=fields, files=files)
    assert answer.is_success, answer.text
    return answer.headers.get("hx-redirect", "")


def _longest_gap(server: ServerProcess, start: Callable[[], Future[str]]) -> tuple[float, str]:
    gaps, work = [], None
    while not (work and work.done()):
        arrivals = []
        with server.client.stream("POST", "/completion", json=_STREAM) as response:
            for _ in events(response):
                arrivals.append(time.perf_counter())
                work = work or start()
                if work.done() and len(arrivals) > 10:
                    break
        gaps += [later - earlier for earlier, later in pairwise(arrivals)]
    return max(gaps), work.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=48)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as name,
        tapster(folder := Path(name), "-m", one_layer_model(), "-c", 8192, "-t", 1) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other,
    ):
        _write_files(folder, options.megabytes)
        other.submit(_ask, f"{server.url}/").result()

        def measure(label: str, path: str, **body: object) -> str:
            started = time.perf_counter()
            gap, address = _longest_gap(
                server, lambda: other.submit(_ask, server.url + path, **body)
            )
            print(f"| {label} | {time.perf_counter() - started:.1f} | {gap:.3f} |", flush=True)
            return address

        print("| the other user's action | takes, s | longest gap, s |")
        measure("next to nothing", "/health")
        upload, size = ("file", folder / "long.jsonl"), f"{options.megabytes} MB"
        chat = measure(
            f"importing a chat of {size}", "/ui/characters/pell-hartwick/import", file=upload
        )
        measure("opening it", chat)
        measure("searching it", "/ui/search?q=zeppelin")
        measure("exporting it", f"{chat}/export")
        measure(
            "adding a photo of 12 megapixels",
            f"{chat}/pictures",
            file=("pictures", folder / "photo.jpg"),
        )
        measure("deleting it", f"{chat}/delete", fields={})
        entries = f"{_LORE_ENTRIES:,} entries"
        measure(
            f"importing a lorebook of {entries}",
            "/ui/import",
            file=("files", folder / "world.json"),
        )
        measure("opening it", "/ui/lorebooks/world")
        measure("trying a text on it", "/ui/lorebooks/world/try", fields={"text": "key0x"})
        measure(
            f"importing a card with {entries}", "/ui/import", file=("files", folder / "card.json")
        )
        measure("Status", "/ui/status")


if __name__ == "__main__":
    main()
