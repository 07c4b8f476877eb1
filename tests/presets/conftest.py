import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tapster.native.process.supervisor import LocalBackend
from tapster.native.settings import EngineSpec, ModelSettings
from tapster.presets.building.builder import PromptBuilder
from tapster.presets.building.selection import select_preset
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.families.sandbox import Sandbox
from tapster.presets.files.library import Library
from tapster.proxy.dialects.openai_shapes import DIALECT
from tapster.proxy.dialects.reading import read_chat, read_prompts
from tests.support.llama_source import llama_library
from tests.support.rig import Rig


@pytest.fixture
def samples():
    folder = Path(__file__).parents[3] / "shared/samples"
    if not folder.is_dir():
        pytest.skip("other people's sample files are not beside the repository")
    return folder


@pytest.fixture(scope="package")
def backend(tiny_model, sandbox):
    spec = EngineSpec(tiny_model(), "tiny", ModelSettings(threads=1), llama_library())
    loop = asyncio.new_event_loop()
    # On a thread of its own, since Playwright keeps a loop running on this one.
    with ThreadPoolExecutor(1) as thread:

        def run(work):
            return thread.submit(loop.run_until_complete, work).result()

        engine = run(LocalBackend.open(spec, lambda _: None, pytest.fail))
        yield run, engine, ChatTemplate(engine.info, sandbox)
        run(engine.close())
    loop.close()


@pytest.fixture(scope="package")
def sandbox():
    running = Sandbox()
    yield running
    running.close()


@pytest.fixture(scope="package")
def shared_rig(tiny_model):
    with Rig(tiny_model(), threads=1) as running:
        yield running


class Home:
    """A data folder, and what becomes of requests there. One token is one byte."""

    def __init__(self, folder, run, engine, template):
        self._run = run
        self.folder = folder
        self.library = Library(folder)
        self._builder = PromptBuilder(template, engine)
        self._clock = 0

    def write(self, place, content):
        path = self.folder / place
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(content) if isinstance(content, dict | list) else content
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        # Two writes may fall within one tick of the file system's clock.
        self._clock += 1
        os.utime(path, (self._clock, self._clock))
        return path

    def prepare(self, *turns, **body):
        if turns:
            keys = ("role", "content", "name")
            body["messages"] = [dict(zip(keys, turn, strict=False)) for turn in turns]
        (request,) = (read_chat if "messages" in body else read_prompts)(body, DIALECT, "").requests
        return self.build(request)

    def build(self, request):
        return self._run(self._builder.prepare(request, select_preset(request, self.library)))

    def prompt(self, *turns, **body):
        return self.prepare(*turns, **body).request.prompt[0]


@pytest.fixture
def home(tmp_path, backend):
    return Home(tmp_path / "data", *backend)
