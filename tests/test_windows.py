"""What tends to go wrong on Windows. These run everywhere, and `.ci/run` runs them under Wine."""

import shutil
import subprocess
import sys
import threading

import pytest

from tapster.presets.files.library import Library
from tapster.presets.managing import characters
from tests.proxy.test_starting import SERVER, with_fault
from tests.support.apis import ask, call
from tests.support.llama_source import llama_library
from tests.support.server import events, tapster

pytestmark = pytest.mark.slow

STORY = "The ferry leaves at ten, and the river is high. " * 8
ODD = "Zoë's 猫 & [models]"
OLD_CONSOLE = {"PYTHONIOENCODING": "cp437", "PYTHONUTF8": "0"}


def test_odd_paths_and_an_old_console_serve_and_ctrl_c_keeps_the_cache(tiny_model, tmp_path):
    (folder := tmp_path / ODD).mkdir()
    model = shutil.copy(tiny_model(), folder / "тест 猫.gguf")
    build = shutil.copytree(llama_library().folder, folder / "llama cpp", symlinks=True)

    def start():
        return tapster(folder / "данные", model, "-t", 1, "--llama-dir", build, env=OLD_CONSOLE)

    with start() as server:
        path, body = call("text", STORY, stream=True, max_tokens=8000, ignore_eos=True)
        with server.client.stream("POST", path, json=body) as response:
            next(stream := events(response))
            server.interrupt()
            assert "shutting down" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(60) == 0
    assert "Tapster is serving" in server.log and "Traceback" not in server.log
    assert "Loading тест 猫" in (folder / "данные/tapster.log").read_text("utf-8")

    with start() as server:
        assert ask(server, "text", STORY, max_tokens=1).timings["prompt_n"] == 1


def test_the_commands_print_any_name_to_an_old_console(tmp_path, monkeypatch):
    for name, value in OLD_CONSOLE.items():
        monkeypatch.setenv(name, value)
    (card := tmp_path / "猫.json").write_text('{"name": "猫", "description": "🦊"}', "utf-8")

    def run(*words):
        command = [sys.executable, "-m", "tapster", *words, "--data-dir", tmp_path / ODD]
        return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)

    imported, listed, missing = (
        run("import", card),
        run("list"),
        run("import", tmp_path / "犬.json"),
    )

    assert (imported.returncode, listed.returncode, missing.returncode) == (0, 0, 1)
    assert rb"\u732b" in listed.stdout and rb"\u72ac" in missing.stderr


def test_a_file_that_a_scanner_holds_for_a_moment_is_still_replaced(tmp_path):
    library = Library(tmp_path)
    characters.rename(library, "pell-hartwick", "Pell")
    held = [file.open("rb") for file in tmp_path.glob("*/*")]
    threading.Timer(0.5, lambda: [file.close() for file in held]).start()

    characters.rename(library, "pell-hartwick", "Wren")

    assert held and [file.stem for file in tmp_path.glob("characters/*.toml")] == ["wren"]


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere a closed terminal sends SIGHUP")
def test_closing_the_console_writes_the_cache(tiny_model, tmp_path):
    # Wine sends no event for a closed window, so the handler is called as Windows would call it.
    fault = (
        "import threading; from tapster.native import stop_signals; "
        f"threading.Thread(target=lambda: [time.sleep(0.05) for _ in iter(lambda: os.path.exists({str(tmp_path / 'close')!a}), True)] and stop_signals._handlers[0](2), daemon=True).start()"
    )
    with with_fault(tiny_model(), tmp_path, fault, "--idle-seconds", 0, process=SERVER) as server:
        ask(server, "text", STORY, max_tokens=1)
        (tmp_path / "close").touch()

        assert server.process.wait(30) == 0
    assert len(list(tmp_path.glob("cache/*.kv"))) == 1
