"""The service with a broken first model: its default, and the records behind the status page."""

import asyncio

import pytest

from tapster.native.errors import TapsterError
from tapster.presets.request import Request
from tapster.presets.settings.values import RequestSettings
from tapster.proxy.config import load_config
from tapster.proxy.serving.batch import Batch
from tapster.proxy.serving.service import Service


@pytest.fixture(scope="module")
def running(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "cut.gguf").write_bytes(tiny_model().read_bytes()[:200_000])
    entries = {"cut": folder / "cut.gguf", "good": tiny_model(layers=1)}
    tables = (
        f"[[models]]\nalias = '{alias}'\nmodel = '{path}'\nthreads = 1\nctx_size = 256\n"
        for alias, path in entries.items()
    )
    (folder / "c.toml").write_text("".join(tables), "utf-8")
    flags = {"data_dir": folder, "show_prompts": True}
    with asyncio.Runner() as runner:
        service = Service(load_config(folder / "c.toml", flags), None)
        runner.run(service.models.start())

        async def ask(prompt, **fields):
            request = Request(prompt=(prompt,), settings=RequestSettings(max_tokens=1), **fields)
            completion = await service.complete(Batch([request]), "Test")
            while await completion.next_event():
                pass

        yield service, runner.run, ask
        runner.run(service.close())


def test_the_model_that_loaded_is_the_default(running):
    service, run, ask = running

    for name in ("", "auto", "character/pell-hartwick"):
        run(ask("Hi", model=name))

    assert [record.model for record in service.history.recent][-3:] == ["good"] * 3
    assert service.models.named("").is_ready


@pytest.mark.parametrize(
    ("prompt", "model", "error", "reason"),
    [
        ("Hi", "character/nobody", "no character 'nobody'", "before a preset was chosen"),
        ("x" * 300 + "\nPell Hartwick:", "", "no room", "ends with Pell Hartwick's name"),
    ],
)
def test_a_failed_request_is_recorded_once_with_its_reasons(running, prompt, model, error, reason):
    service, run, ask = running
    before = len(service.history.recent)

    with pytest.raises(TapsterError):
        run(ask(prompt, model=model))

    (record,) = list(service.history.recent)[before:]
    assert record.done is None and error in record.error and reason in record.reason


def test_forgetting_an_owner_drops_its_prompts_alone(running):
    service, run, ask = running
    run(ask("Kept.", owner="chat/1"))
    run(ask("Secret.", owner="chat/2"))

    run(service.forget("chat/3"))
    assert service.history.last_prompt == "Secret."
    run(service.forget("chat/2"))

    assert service.history.last_prompt is None
    assert [record.prompt for record in service.history.recent][-2:] == ["Kept.", None]
