"""What the chat page costs: a send after typing, and a long chat against a short one."""

import argparse
import json
import re
import statistics
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from websockets.sync.client import ClientConnection

from bench.traces import CONTEXT, read_trace
from tests.support.models import one_layer_model, smol_model
from tests.support.server import ServerProcess, tapster
from tests.support.site import OpenChat, chat_file
from tests.support.waiting import until

MESSAGE = (
    "I set my pack down by the fire and ask whether the chapel on the flats is still standing, "
    "because my grandmother was married there and "
    "always said that the bell could be heard from "
    "this very room. Then I order soup, some bread, and "
    "whatever she herself would drink on such a night."
)
# Sixty words a minute. The page sends the draft four times a second.
_CHARACTERS_A_SECOND, _DRAFT_SECONDS = 5, 0.25
_CHARACTER = '[sampling]\nmax_tokens = 1\nlogit_bias = [[" yes", 1000]]\n'
_NEW_REPLY = re.compile(r'"beforeend">\s*<article [^>]*class="line assistant')


def _texts(count: int) -> list[str]:
    replies = [turn.reply.strip() for turn in read_trace("long")]
    return [f"{text} ({n})" for n, text in enumerate(islice(cycle(replies), count))]


def _serve(folder: Path, model: Path) -> ServerProcess:
    (folder / "characters").mkdir(exist_ok=True)
    (folder / "characters/maren.toml").write_text(_CHARACTER)
    return tapster(folder, "-m", model, "-c", CONTEXT)


def _send_seconds(chat: OpenChat, socket: ClientConnection, text: str) -> float:
    """Until the first token is on its way to the page."""
    started = time.perf_counter()
    chat.do("send", text=text)
    while not _NEW_REPLY.search(socket.recv()):
        pass
    seconds = time.perf_counter() - started
    until(lambda: " read<" in chat.inspection)
    return seconds


def typing(server: ServerProcess) -> None:
    def tokens(text: str) -> int:
        return server.post("/extras/tokenize/count", input=text)["count"]

    texts = _texts(200)
    count = next(n for n in range(200) if tokens("\n".join(texts[:n])) + 5 * n >= 3000)
    chat = OpenChat.start(server, "maren", chat_file(texts[:count]))
    with chat.socket() as socket:
        _send_seconds(chat, socket, "Good evening.")
        step = _CHARACTERS_A_SECOND * _DRAFT_SECONDS
        for tick in range(int(len(MESSAGE) / step)):
            socket.send(json.dumps({"text": MESSAGE[: int(tick * step)]}))
            time.sleep(_DRAFT_SECONDS)
        for label, text in (
            ("typed, sent with no pause", MESSAGE),
            ("pasted", f"Again: {MESSAGE}"),
        ):
            seconds = _send_seconds(chat, socket, text)
            reused = re.findall(r"([\d,]+) reused", chat.inspection)[0]
            print(
                f"{tokens(text)} tokens {label}: "
                f"{chat.evaluated} evaluated, {reused} reused, {seconds:.2f} s"
            )


def long_chats(server: ServerProcess, rounds: int) -> None:
    chats = {
        count: OpenChat.start(server, "maren", chat_file(_texts(count))) for count in (100, 10_000)
    }
    times: dict[tuple[str, int], list[float]] = {
        (act, n): [] for act in ("open", "send") for n in chats
    }
    for number in range(rounds):
        for count, chat in chats.items():
            started = time.perf_counter()
            assert chat.page
            times["open", count].append(time.perf_counter() - started)
            with chat.socket() as socket:
                socket.recv()
                time.sleep(0.5)
                times["send", count].append(_send_seconds(chat, socket, f"Question {number}?"))
    for act in ("open", "send"):
        short, long = (1000 * statistics.median(times[act, count]) for count in chats)
        print(
            f"{act}: {short:.1f} ms with 100 messages, "
            f"{long:.1f} ms with 10,000, {long / short:.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        # With one layer, the model's own time hides little of the page's.
        with _serve(Path(name), one_layer_model()) as server:
            long_chats(server, options.rounds)
        with _serve(Path(name), smol_model()) as server:
            typing(server)


if __name__ == "__main__":
    main()
