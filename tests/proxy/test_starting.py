"""What the terminal and the log say, and what happens when the engine or the user breaks off."""

import re
import sys

import pytest

from tests.support.server import ServerProcess, no_downloads
from tests.support.waiting import until

ENGINE, SERVER = "tapster.native.process.worker", "tapster"


def with_fault(model, folder, fault, *flags, process=ENGINE):
    """That process runs `fault` as it starts."""
    (folder / "sitecustomize.py").write_text(
        f"import os, sys, time\nif {process!r} in sys.orig_argv:\n    {fault}\n"
    )
    command = [sys.executable, "-m", "tapster", model, "-t", 1, "--data-dir", folder, *flags]
    return ServerProcess([*command, *no_downloads()], folder, {"PYTHONPATH": str(folder)})


def test_a_crash_that_is_not_understood_says_so_and_its_log_has_the_last_words(
    tiny_model, tmp_path
):
    fault = "from tapster.native.loading import loader; loader.choose_reuse = lambda *_: os.write(2, b'odd last words') and os._exit(77)"
    server = with_fault(tiny_model(), tmp_path, fault)

    assert server.process.wait(120) == 1
    said, log = server.log, tmp_path / "tapster.log"
    assert "exited with code 77. Tapster does not know why" in said
    assert said.strip().endswith("tapster.log.") and "--ctx-size" not in said
    assert "odd last words" not in said
    assert re.search("(?s)llama_context.*odd last words.*code 77", log.read_text("utf-8"))


@pytest.mark.slow
def test_a_slow_load_and_a_long_prompt_are_reported_as_they_go(tiny_model, tmp_path):
    fault = (
        "from tapster.proxy import progress; from tapster.proxy.serving import completion; "
        "progress.QUIET_SECONDS = completion._QUIET_SECONDS = 0.02"
    )
    with with_fault(tiny_model(), tmp_path, fault, "-b", 32, process=SERVER) as server:
        server.post("/completion", prompt="Private words. " * 500, n_predict=1)

    assert "Loading llama-2, as it was named." in server.log
    assert re.search(r"Loading llama-2: .*\d+ s so far", server.log)
    assert re.search(r"Reading a prompt: \d+ of 7500 tokens, about \d+ s to go", server.log)
    written = (tmp_path / "tapster.log").read_text("utf-8")
    assert "Prompt of 7500 tokens" in written and "Private" not in written


@pytest.mark.slow
def test_an_engine_whose_thread_dies_is_started_again(tiny_model, tmp_path):
    fault = "from tapster.native.engine.scheduler import Scheduler as S; step = S.step; S.step = lambda s: sys.modules['_thread'].exit() if s.waiting and s.waiting[0].max_tokens == 7 else step(s)"
    with with_fault(tiny_model(), tmp_path, fault) as server:
        failed = server.client.post(
            "/completion", json={"prompt": "Hi", "n_predict": 7}, timeout=30
        )

        assert failed.status_code == 500 and "The engine stopped" in failed.text
        assert server.post("/completion", prompt="Hi", n_predict=1)["stop"]


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_the_disk(tiny_model, tmp_path):
    fault = "from tapster.native.cache.cache import Cache; Cache.write_next_entry = lambda _: __import__('logging').getLogger('tapster').warning('Writing') or time.sleep(600)"
    with with_fault(tiny_model(), tmp_path, fault) as server:
        (engine,) = server.engines()
        server.interrupt()
        until(lambda: "Writing" in server.log)
        server.interrupt()

        assert server.process.wait(30) == 0
        until(lambda: not engine.is_running() or engine.status() == "zombie")
