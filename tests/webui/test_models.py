"""The Models screen, and the routes of other servers that do the same."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.support.apis import ask, call
from tests.support.page import button, send, settle
from tests.support.server import events, no_downloads, tapster
from tests.support.site import OpenChat, submit
from tests.support.stand_in_hub import StandInHub
from tests.support.waiting import until

pytestmark = pytest.mark.slow

STORY = "The ferry leaves at ten, and the river is high. " * 8
REPO = "maker/Tiny-GGUF"


@pytest.fixture
def hub(tiny_model):
    hub = StandInHub()
    hub.repos[REPO] = {
        "Tiny-Q4_K_M.gguf": tiny_model(layers=4).read_bytes(),
        "Tiny-IQ3_M.gguf": tiny_model(layers=1).read_bytes(),
        "Tiny-Q8_0.gguf": tiny_model().read_bytes()[:300],
    }
    yield hub
    hub.stop()


@pytest.fixture
def start(tiny_model, tmp_path, hub):
    shelf = tmp_path / "shelf"
    shelf.mkdir()
    shutil.copy(tiny_model(), shelf / "two.gguf")
    shutil.copy(tiny_model(layers=1), shelf / "one.gguf")
    (shelf / "cut.gguf").write_bytes(tiny_model().read_bytes()[:200_000])

    def start(*flags):
        server = tapster(tmp_path / "data", "-t", 1, *flags, env=hub.environment(tmp_path / "hf"))
        # /health tells whether a model is ready.
        server.health = "/health" if "--config" in flags else "/v1/models"
        return server

    start.shelf = shelf
    return start


def states(server):
    listed = server.client.get("/models").json()["data"]
    return {model["id"]: model["status"] for model in listed if "/" not in model["id"]}


def wait_for(server, name, value="loaded"):
    until(lambda: states(server).get(name, {}).get("value") == value)


def address(server, name, screen="/ui/models"):
    pattern = rf"(?s)<b>{re.escape(name)}</b>.*?(/ui/models/files/\w+)"
    return re.search(pattern, server.client.get(screen).text)[1]


def writer(server):
    return server.post("/api/v1/generate", prompt="Hi", max_length=1)["model"]


def fit_lines(server, url, **settings):
    return re.findall(r"<li>(.*?)</li>", submit(server, f"{url}/fit", **settings).text)


def test_switching_unloading_and_a_failed_load_lose_nothing_and_are_remembered(start, hub):
    with start(start.shelf) as server:
        refusal = server.client.post("/api/v1/generate", json={"prompt": "Hi"})
        assert refusal.status_code == 503 and "Choose one under Models" in refusal.text
        assert submit(server, address(server, "two") + "/load", ctx_size="2,048").is_success
        assert writer(server) == "two" and ask(server, "text", STORY, max_tokens=1)

        path, body = call("kobold", "Go", stream=True, max_length=1200, ignore_eos=True)
        with server.client.stream("POST", path, json=body) as response:
            next(stream := events(response))
            assert server.post("/models/load", model="one") == {"success": True}
            last = list(stream)[-1]
        assert (last["model"], last["timings"]["predicted_n"]) == ("two", 1200)
        assert writer(server) == "one"
        assert ask(server, "text", "Hi", model="two", max_tokens=1).last["model"] == "one"
        assert "asks for two, which is not loaded" in server.client.get("/ui/status").text

        server.post("/api/admin/reload_config", filename="cut")
        until(lambda: states(server)["cut"].get("failed"))
        assert "download it again" in server.client.get("/ui/models").text
        assert server.client.post("/api/v1/generate", json={"prompt": "Hi"}).status_code == 503

        server.post("/api/admin/reload_config", filename="initial_model")
        wait_for(server, "two")
        server.post("/models/unload", model="two")
        until(lambda: not server.engines())
        assert server.client.get("/api/v1/model").json()["result"] == "two"
        assert not server.engines()
        assert ask(server, "text", STORY, max_tokens=1).timings["cache_n"] > 300

    with start() as server:
        assert writer(server) == "two"
        assert server.client.get("/api/extra/true_max_context_length").json()["value"] == 2048
    with start("-c", 512) as server:
        assert server.client.get("/api/extra/true_max_context_length").json()["value"] == 512
        assert "A flag or the config file" in server.client.get(address(server, "two")).text
    (start.shelf / "two.gguf").unlink()
    with start() as server:
        until(lambda: "no such file" in server.client.get("/ui/models").text)
    assert hub.requests == []


def test_only_the_owner_switches_and_no_request_names_a_path(start, tiny_model):
    config = start.shelf / "config.toml"
    config.write_text("api_keys = ['owner', 'guest']\nmodels_dir = '.'")
    with start(start.shelf / "one.gguf", "--config", config) as server:
        pass_as = server.client.headers.update
        pass_as({"X-API-Key": "guest"})
        assert "two" not in states(server)
        assert server.client.post("/models/load", json={"model": "two"}).status_code == 403
        assert server.client.get("/api/admin/list_options").status_code == 403

        pass_as({"X-API-Key": "owner"})
        options = server.client.get("/api/admin/list_options").json()
        assert options == ["one", "cut", "two", "initial_model", "unload_model"]
        for name in (str(tiny_model()), str(start.shelf / "two.gguf"), REPO):
            assert server.client.post("/models/load", json={"model": name}).status_code == 404
        assert str(start.shelf.name) not in server.client.get("/models").text

        def add_folder(**headers):
            data = {"folder": f'"{tiny_model().parent}"'}
            return server.client.post("/ui/models/folders", data=data, headers=headers).status_code

        assert add_folder() == 403
        assert add_folder(Origin=server.url, **{"X-Forwarded-For": "192.168.1.9"}) == 403
        assert add_folder(Origin=server.url) == 204 and tiny_model().stem in states(server)
        assert submit(server, address(server, "two") + "/delete").status_code == 400


def test_a_quant_is_measured_from_its_header_and_its_download_can_be_paused(start, hub, tmp_path):
    name, data = "Tiny-Q4_K_M.gguf", hub.repos[REPO]["Tiny-Q4_K_M.gguf"]
    # The larger quant's layers do not all fit.
    flags = ("--models-dir", start.shelf, "--gpu-memory", 4, "--fit-target", 0, "-c", 512)
    screen = f"/ui/models/repo?name={REPO}"
    with start(*flags) as server:
        assert REPO in submit(server, "/ui/models/find", query="tiny").text
        hub.cut_at[name] = len(data) // 2
        submit(server, "/ui/models/find", query=f"https://huggingface.co/{REPO}/tree/main")
        until(lambda: "Measuring" not in server.client.get(screen).text)
        shown = server.client.get(screen).text
        assert re.search("Tiny-IQ3_M</b> <mark>Recommended", shown)
        assert "Fits partly" in shown and "it is cut short" in shown
        url = address(server, "Tiny-Q4_K_M", screen)
        promised = fit_lines(server, url, cache_type="q8_0")

        submit(server, f"{url}/load", cache_type="q8_0")
        download = url.replace("files", "downloads")
        until(lambda: "Downloading, at 1 MB" in server.client.get("/ui/models").text)
        submit(server, download, to="pause")
        until(lambda: "Paused at" in server.client.get("/ui/models").text)
    del hub.cut_at[name]
    with start(*flags) as server:
        submit(server, download, to="resume")
        wait_for(server, "Tiny-Q4_K_M")
        assert hub.starts[-1] == len(data) // 2
        chat = OpenChat.start(server, "pell-hartwick")

        command = [sys.executable, "-m", "tapster", "--data-dir", tmp_path / "data", "--dry-run"]
        words = [*map(str, [*command, *flags, "-t", 1, *no_downloads()])]
        printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        assert promised == [line.strip() for line in printed.splitlines()[1:]] != []

        assert submit(server, f"{url}/delete").is_success
        assert not list((tmp_path / "hf").glob("hub/*/blobs/*")) and not server.engines()
        assert "bars the door" in chat.page
    assert json.loads((tmp_path / "data/remembered.json").read_text()) == {}


def test_clicking_load_many_times_leaves_one_model_in_memory(start):
    with start(start.shelf) as server, ThreadPoolExecutor(4) as pool:
        urls = [address(server, name) + "/load" for name in ("one", "two", "cut")]
        list(pool.map(lambda url: submit(server, url), urls * 2))
        submit(server, urls[0])

        assert writer(server) == "one"
        until(lambda: "loading" not in str(states(server)))
        assert len(server.engines()) == 1 and "Traceback" not in server.log


def test_from_the_screen_to_a_reply_that_names_its_model(start, open_page):
    with start("--models-dir", start.shelf) as server:
        page = open_page(server)
        page.goto("/ui/models")
        page.get_by_label("Search Hugging Face").fill(REPO)
        page.keyboard.press("Enter")
        page.locator(".recommended").get_by_text("Settings").click()
        page.get_by_label("Context").fill("768")
        expect(page.locator("#fit")).to_contain_text("with 768 tokens of context")
        button(page, "Download and load").click()
        button(page, "Chat").click()
        send(page, "Hello")

        settle(page, 2)
        expect(page.locator(".line:last-child")).to_contain_text("Tiny-Q4_K_M")
