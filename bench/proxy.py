"""Tapster ahead of other servers: the time it adds, many streams, and chats over three Tapsters."""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path

import httpx2
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from bench.traces import BUILT_IN, CONTEXT, MOVING_NOTE, Turn, read_trace, trace_names
from tests.support.models import one_layer_model
from tests.support.server import ServerProcess, events, tapster

STREAMS, PIECES = 200, 40


async def _echo(request: Request) -> StreamingResponse:
    """Numbers its pieces after the prompt's last word. Long replies come at 20 pieces a second."""
    body = await request.json()
    word, count = body["prompt"].split()[-1], body["max_tokens"]

    async def frames() -> AsyncIterator[str]:
        for number in range(count):
            finish = "length" if number == count - 1 else None
            choice = {"index": 0, "text": f"{word}:{number} ", "finish_reason": finish}
            yield f"data: {json.dumps({'choices': [choice]})}\n\n"
            await asyncio.sleep(0.05 * (count > 1))

    return StreamingResponse(frames(), media_type="text/event-stream")


async def _models(_: Request) -> JSONResponse:
    return JSONResponse({"data": [{"id": "echo", "owned_by": "vllm", "max_model_len": 8192}]})


STAND_IN = Starlette(
    routes=[Route("/v1/models", _models), Route("/v1/completions", _echo, methods=["POST"])]
)


def added_time(direct: ServerProcess, proxy: ServerProcess) -> None:
    body = {"prompt": read_trace("lorebook")[5].prompt, "max_tokens": 1, "stream": True}

    def first_token_ms(server: ServerProcess) -> float:
        started = time.perf_counter()
        with server.client.stream("POST", "/v1/completions", json=body) as response:
            return next(iter([1000 * (time.perf_counter() - started) for _ in events(response)]))

    rows = [(first_token_ms(direct), first_token_ms(proxy), time.sleep(0.01)) for _ in range(300)]
    alone, behind = (statistics.median(row[column] for row in rows) for column in (0, 1))
    print(
        f"first token: {alone:.2f} ms direct, "
        f"{behind:.2f} ms through Tapster, +{behind - alone:.2f} ms"
    )


async def many_streams(url: str) -> None:
    open_now = most_open = 0

    async def is_whole(client: httpx2.AsyncClient, number: int) -> bool:
        nonlocal open_now, most_open
        body, text = {"prompt": f"s{number}", "max_tokens": PIECES, "stream": True}, ""
        async with client.stream("POST", "/v1/completions", json=body) as response:
            most_open = max(most_open, open_now := open_now + 1)
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    text += json.loads(line[6:])["choices"][0]["text"]
        open_now -= 1
        return text == "".join(f"s{number}:{n} " for n in range(PIECES))

    async with httpx2.AsyncClient(
        base_url=url, limits=httpx2.Limits(), timeout=120, trust_env=False
    ) as client:
        whole = await asyncio.gather(*(is_whole(client, number) for number in range(STREAMS)))
    print(f"{sum(whole)} of {STREAMS} streams whole and unmixed; {most_open} were open at once")


def _evaluated(server: ServerProcess, turn: Turn) -> int:
    count = server.post("/completion", prompt=turn.prompt, n_predict=1)["timings"]["prompt_n"]
    # The recorded reply stands in for a live one. A last one may not fit.
    server.client.post("/completion", json={"prompt": turn.prompt + turn.reply, "n_predict": 1})
    return int(count)


def three_tapsters(folder: Path) -> None:
    flags = (
        "-m",
        one_layer_model(),
        "-c",
        CONTEXT,
        "-t",
        1,
        "--idle-seconds",
        0,
        "--cache-disk",
        0,
    )
    traces = {name: read_trace(name) for name in trace_names(BUILT_IN) if name != MOVING_NOTE}
    alone: Counter[str] = Counter()
    for name, turns in traces.items():
        with tapster(folder / name, *flags) as server:
            alone[name] = sum([_evaluated(server, turn) for turn in turns][1:])
    mixed: Counter[str] = Counter()
    with ExitStack() as stack:
        fleet = [stack.enter_context(tapster(folder / str(number), *flags)) for number in range(3)]
        front = stack.enter_context(tapster(folder, "--backend", ",".join(s.url for s in fleet)))
        for number, turns in enumerate(zip_longest(*traces.values())):
            for name, turn in zip(traces, turns, strict=True):
                mixed[name] += _evaluated(front, turn) * (number > 0) if turn else 0
        print("requests to each:", [server.log.count("Prompt of") for server in fleet])
    for name in traces:
        print(
            f"{name}: {alone[name]} tokens alone, "
            f"{mixed[name]} interleaved, {mixed[name] / alone[name]:.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["stand-in", "fleet"])
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [sys.executable, "-m", "uvicorn", "bench.proxy:STAND_IN", "--no-access-log"]
        if only != "fleet":
            with (
                ServerProcess(command, folder, health="/v1/models") as direct,
                tapster(folder, "--backend", direct.url) as proxy,
            ):
                added_time(direct, proxy)
                asyncio.run(many_streams(proxy.url))
        if only != "stand-in":
            three_tapsters(folder)


if __name__ == "__main__":
    main()
