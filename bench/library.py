"""What a large library and a large photo cost: the gallery, an API request, and memory."""

import base64
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import psutil
from PIL import Image

from tapster.cli.main import main as run_command
from tests.support.server import ServerProcess, tapster
from tests.support.site import OpenChat, submit
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_projector import write_tiny_projector

_CHARACTERS, _ROUNDS = 2000, 50


def _import_cards(folder: Path, count: int) -> None:
    (cards := folder / "cards-to-import").mkdir(parents=True)
    for number in range(count):
        card = {"name": f"Elf {number}", "first_mes": "Hi.", "tags": [f"tag {number % 40}"]}
        card["description"] = f"Elf {number} keeps the ferry. " * 120
        (cards / f"{number}.json").write_text(json.dumps(card))
    began = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        assert run_command(["import", str(cards), "--data-dir", str(folder)]) == 0
    print(f"Importing {count:,} cards took {time.perf_counter() - began:.1f} s.")


def _cpu_seconds(server: ServerProcess, path: str) -> float:
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    server.client.get(path).raise_for_status()
    return sum(process.cpu_times()[:2]) - before


def _ask(server: ServerProcess) -> float:
    began, system = time.perf_counter(), "Write Elf 0's next reply in a chat."
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hello."}]
    server.post("/v1/chat/completions", messages=messages, max_tokens=1)
    return time.perf_counter() - began


def _scale(folder: Path, model: Path) -> None:
    for count in (1, _CHARACTERS):
        _import_cards(folder / str(count), count)
    flags = ("-m", model, "-t", 1, "-c", 8192, "--idle-seconds", 0)
    with tapster(folder / "1", *flags) as few, tapster(folder / str(_CHARACTERS), *flags) as many:
        for path in ("/", "/", "/?q=elf+1999", "/?tag=tag+7"):
            print(f"GET {path} with {_CHARACTERS:,}: {_cpu_seconds(many, path):.2f} CPU s")
        rounds = [(_ask(few), _ask(many)) for _ in range(_ROUNDS)]
    one, other = (1000 * statistics.median(side) for side in zip(*rounds, strict=True))
    print(f"A request: {one:.1f} ms with one character, {other:.1f} ms with {_CHARACTERS:,}.")


def _peaks(server: ServerProcess) -> list[int]:
    """In MiB, of the server and of its engine. Linux keeps these."""
    statuses = (
        Path(f"/proc/{p.pid}/status").read_text() for p in (server.process, *server.engines())
    )
    return [int(status.partition("VmHWM:")[2].split()[0]) >> 10 for status in statuses]


def _photo(folder: Path, model: Path) -> None:
    photo = io.BytesIO()
    Image.effect_noise((2312, 1734), 20).convert("RGB").resize((9248, 6936)).save(photo, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(photo.getvalue()).decode()}"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    ways: dict[str, Callable[[ServerProcess], object]] = {
        "the API": lambda s: s.post("/v1/chat/completions", messages=[message], max_tokens=1),
        "the page": lambda s: submit(
            s,
            f"{OpenChat.start(s, 'pell-hartwick').url}/pictures",
            {"pictures": ("a.jpg", photo.getvalue())},
        ).raise_for_status(),
    }
    flags = ("-m", model, "--mmproj", write_tiny_projector(folder / "p.gguf"), "-c", 8192)
    for name, send in ways.items():
        with tapster(folder / name, *flags, "--image-max-tokens", 1024) as server:
            _ask(server)
            before = _peaks(server)
            send(server)
            more = [after - earlier for after, earlier in zip(_peaks(server), before, strict=True)]
        print(
            f"64 megapixels ({photo.tell() >> 20} MiB) through {name}: {more} MiB more at the peak."
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = write_tiny_model("llama", folder / "tiny.gguf")
        _scale(folder, model)
        _photo(folder, model)


if __name__ == "__main__":
    main()
