"""How Tapster's own work grows with a request, and what the engine's own process costs."""

import json
import random
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from bench.overhead import median_seconds
from tapster.native.engine.engine import Engine
from tapster.native.events import Done
from tapster.native.request import EngineRequest, Sampling
from tapster.native.settings import EngineSpec, ModelSettings
from tapster.proxy.api import open_model
from tests.support.llama_source import llama_library
from tests.support.models import smol_model
from tests.support.server import ServerProcess, tapster
from tests.support.tiny_models import write_tiny_model

_REPLY_TOKENS = 48
_PAIRS = 100


def _compare(label: str, sizes: tuple[int, int], seconds: Callable[[int], float]) -> None:
    small, large = (1000 * seconds(size) for size in sizes)
    print(
        f"{label}: {small:.1f} ms at {sizes[0]:,}, "
        f"{large:.1f} ms at {sizes[1]:,}, {large / small:.1f}x"
    )


def _swipe_seconds(server: ServerProcess, **body: object) -> float:
    """A cached request leaves the model one token of work."""

    def swipe() -> None:
        server.post("/v1/chat/completions", max_tokens=1, rep_pen=1.1, **body)

    swipe()
    return median_seconds(swipe)


def growth(folder: Path) -> None:
    chance = random.Random(0)
    model = write_tiny_model("llama", folder / "tiny.gguf", layers=1)
    for kind in ("characters", "lorebooks"):
        (folder / kind).mkdir()

    def text(length: int) -> str:
        return "".join(chance.choices("abcdefgh  ", k=length))

    def with_tokens(count: int) -> float:
        turns = [
            {"role": ("user", "assistant")[n % 2], "content": text(188)}
            for n in range(count // 200 - 1)
        ]
        return _swipe_seconds(server, messages=turns)

    def with_characters(count: int) -> float:
        for number in range(count):
            (folder / f"characters/c{number}.toml").write_text(
                f'name = "C{number}"\nmatch = "m{number}!"'
            )
        return _swipe_seconds(server, messages=[{"role": "system", "content": text(2000)}])

    def with_lore(count: int) -> float:
        entries = [{"keys": [f"key{n}", f"other{n}"], "content": text(200)} for n in range(count)]
        (folder / f"lorebooks/b{count}.json").write_text(json.dumps({"entries": entries}))
        (folder / f"characters/l{count}.toml").write_text(f'lorebooks = "b{count}"')
        asked = [{"role": "user", "content": f"key7 {text(500)}"}]
        return _swipe_seconds(server, model=f"character/l{count}", messages=asked)

    with tapster(folder, "-m", model, "-c", 81_000, "--idle-seconds", 0) as server:
        _compare("prompt tokens", (8_000, 80_000), with_tokens)
        _compare("lore entries", (100, 1_000), with_lore)
        _compare("characters", (100, 1_000), with_characters)


class _Ending(Future[Done]):
    def append(self, event: object) -> None:
        if isinstance(event, Done):
            self.set_result(event)


def process_boundary(folder: Path) -> None:
    """The same engine on a thread of this process, and behind its pipe and the service."""
    path = smol_model()
    engine = Engine(
        EngineSpec(path, "smol", ModelSettings(ctx_size=512), llama_library()), lambda _: None
    )
    sampling = Sampling(top_k=40, top_p=0.95, min_p=0.05, temperature=0.8, ban_eos=True)

    def inside() -> float:
        ending = _Ending()
        request = EngineRequest(prompt=("Once",), max_tokens=_REPLY_TOKENS, sampling=sampling)
        engine.submit(request, ending)
        return ending.result().usage.seconds_per_reply_token

    def outside() -> float:
        answer = model.create_completion("Once", max_tokens=_REPLY_TOKENS, ignore_eos=True)
        return answer["timings"]["predicted_per_token_ms"] / 1000

    with open_model(path, ctx_size=512, data_dir=folder) as model:
        ratios = [inside() / outside() for _ in range(_PAIRS)]
    engine.close()
    low, middle, high = statistics.quantiles(ratios)
    print(f"speed behind the process boundary: {middle:.3f}x (quartiles {low:.3f} and {high:.3f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        process_boundary(Path(name))
        growth(Path(name))
