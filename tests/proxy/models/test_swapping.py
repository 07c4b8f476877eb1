"""Several local models under one server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tapster.proxy.config import load_config
from tapster.proxy.models.manager import ModelManager
from tests.support.apis import ask, call
from tests.support.server import events, tapster
from tests.support.site import OpenChat
from tests.support.tiny_models import write_tiny_model
from tests.support.waiting import until

pytestmark = pytest.mark.slow

STORY = "The ferry leaves at ten, and the river is high. " * 8


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "cut.gguf").write_bytes(tiny_model().read_bytes()[:200_000])
    entries = {
        "two": tiny_model(),
        "one": tiny_model(layers=1),
        "cut": folder / "cut.gguf",
        "idle": tiny_model(),
    }
    tables = (
        f"[[models]]\nalias = '{alias}'\nmodel = '{path}'\nthreads = 1\n"
        for alias, path in entries.items()
    )
    (folder / "c.toml").write_text(
        "".join(tables) + "unload_after = 0.3\nctx_size = 256\n", "utf-8"
    )
    (folder / "characters").mkdir()
    (folder / "characters/maren.toml").write_text(
        'model = "One"\n[sampling]\nmax_tokens = 9\nlogit_bias = {"120" = 99}'
    )
    with tapster(folder, "--config", folder / "c.toml") as running:
        yield running


def test_a_request_a_preset_or_a_chat_picks_the_model_and_one_is_in_memory(server):
    listed = [model["id"] for model in server.client.get("/v1/models").json()["data"]]
    picked = [
        ask(server, "text", "Hi", model=name, max_tokens=1).last["model"]
        for name in ("unknown", "ONE", "character/maren")
    ]
    chat = OpenChat.start(server, "maren")
    chat.do("settings", model="two")
    chat.do("send", text="Hi")
    until(lambda: len(chat.rows) == 2)

    assert listed[:4] == ["two", "one", "cut", "idle"] and picked == ["two", "one", "one"]
    assert server.client.get("/api/v1/model").json()["result"] == "two"
    assert len(server.engines()) == 1


def test_a_swap_waits_for_running_replies_and_caches_do_not_mix(server):
    def cached(model):
        return ask(server, "text", STORY, model=model, max_tokens=1).timings["cache_n"] > 300

    assert not cached("two")
    path, body = call("kobold", "Go", stream=True, model="two", max_length=1500, ignore_eos=True)
    with server.client.stream("POST", path, json=body) as response, ThreadPoolExecutor() as pool:
        next(stream := events(response))
        other = pool.submit(cached, "one")
        assert list(stream)[-1]["timings"]["predicted_n"] == 1500

    assert [other.result(), cached("two"), cached("one")] == [False, True, True]


def test_a_model_that_fails_to_load_says_why_and_the_others_go_on(server):
    answer = server.client.post("/v1/completions", json={"model": "cut", "prompt": "Hi"})

    assert answer.status_code == 503 and "download it again" in answer.text
    assert ask(server, "text", "Hi", model="two", max_tokens=1).last["model"] == "two"
    assert len(server.engines()) == 1


def test_a_request_that_names_no_model_gets_the_loaded_one(server):
    for name in ("one", "two"):
        ask(server, "text", "Hi", model=name, max_tokens=1)

        assert server.post("/api/v1/generate", prompt="Hi", max_length=1)["model"] == name


def test_an_idle_model_gives_its_memory_back_and_polling_does_not_load_it(server):
    ask(server, "text", "Hi", model="idle", max_tokens=1)
    until(lambda: not server.engines())

    assert {
        server.client.get(path).status_code for path in ("/health", "/props", "/v1/models")
    } == {200}
    assert not server.engines()
    assert ask(server, "text", "Hi", model="idle", max_tokens=1).last["model"] == "idle"


def test_a_model_that_is_overwritten_in_place_is_loaded_again_and_keeps_no_old_cells(tmp_path):
    path, prompt = (
        write_tiny_model("llama", tmp_path / "model.gguf"),
        "The ferry leaves at ten. " * 9,
    )
    original = path.read_bytes()
    # The same size, with the signs of the later weights turned.
    values = np.frombuffer(original[-600_000:], np.float32)
    changed = original[:-600_000] + (values * np.float32(-1)).tobytes()

    def answer(server):
        result = server.post("/completion", prompt=prompt, n_predict=1, n_probs=1, temperature=0)
        return result["timings"]["prompt_n"], result["completion_probabilities"][0]["logprob"]

    with tapster(tmp_path / "data", path, "-t", 1) as server:
        before, swipe = answer(server), answer(server)
        with path.open("r+b") as file:
            file.write(changed)
        after = answer(server)
    with tapster(tmp_path / "other", path, "-t", 1) as server:
        cold = answer(server)

    assert (before[0], swipe[0]) == (len(prompt), 1)
    assert after == cold != before


def test_a_model_is_not_unloaded_under_a_token_count(tiny_model, tmp_path):
    tables = (f"[[models]]\nalias = '{n}'\nmodel = '{tiny_model()}'\nthreads = 1\n" for n in "ab")
    (tmp_path / "c.toml").write_text("".join(tables), "utf-8")
    manager = ModelManager(load_config(tmp_path / "c.toml", {"data_dir": tmp_path}), None)
    first, second = manager.configured

    async def count_as_a_reply_ends():
        try:
            await manager.start()
            await manager.acquire(first)
            swapping = asyncio.create_task(manager.acquire(second))
            while not manager._memory.locked():
                await asyncio.sleep(0.01)
            manager.release(first)
            async with manager.using("a") as model:
                await asyncio.sleep(0.1)
                count = await model.backend.count_tokens("four", add_bos=False)
            await swapping
            return count
        finally:
            await manager.close()

    assert asyncio.run(count_as_a_reply_ends()) == 4
