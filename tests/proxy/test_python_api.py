import subprocess
import sys

import numpy as np
import pytest

from tapster.proxy.api import RequestError, TapsterError, open_model
from tests.support.models import smol_model

PROMPTS = ["Paris is the capital of", "Madrid is the capital of"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with open_model(
        smol_model(), ctx_size=512, threads=1, data_dir=tmp_path_factory.mktemp("data")
    ) as opened:
        yield opened


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_prompts_in_any_container(model, container):
    answer = model.create_completion(
        container(PROMPTS), max_tokens=4, stop=(".", ",", " and"), echo=True, temperature=0
    )

    assert [choice["text"] for choice in answer["choices"]] == [
        f"{PROMPTS[0]} France",
        f"{PROMPTS[1]} Spain",
    ]


def test_a_stream_a_chat_and_the_cache(model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]

    whole = model.create_chat_completion(messages, max_tokens=9, temperature=0)
    chunks = list(model.create_chat_completion(messages, max_tokens=9, temperature=0, stream=True))

    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    assert "Paris" in text == whole["choices"][0]["message"]["content"]
    assert chunks[-1]["timings"]["prompt_n"] == 1


def test_choose(model):
    assert model.choose(np.array(PROMPTS), [" Spain", " France"]) == [" France", " Spain"]
    assert model.choose(PROMPTS[1], (" Spain", " France")) == [" Spain"]
    with pytest.raises(RequestError, match="whole choice"):
        model.choose(PROMPTS, ["a long answer indeed"], max_tokens=1)


def test_errors_name_their_cause(model, tmp_path):
    with pytest.raises(RequestError, match="top_p"):
        model.create_completion("Hi", top_p=7)
    with pytest.raises(TapsterError, match="no such file"):
        open_model(tmp_path / "absent.gguf", data_dir=tmp_path)


def test_a_script_loads_no_web_server_and_exits_with_a_stream_left_open(tiny_model, tmp_path):
    script = (
        "import sys; from tapster.proxy.api import open_model\n"
        "model = open_model(sys.argv[1], data_dir=sys.argv[2], threads=1)\n"
        "stream = model.create_completion('Hi', stream=True, ignore_eos=True); next(stream)\n"
        "print(sorted({'starlette', 'uvicorn', 'tapster.native.libllama'} & set(sys.modules)))"
    )

    ran = subprocess.run(
        [sys.executable, "-c", script, tiny_model(), tmp_path],
        capture_output=True,
        text=True,
        timeout=120,
    )

    assert (ran.returncode, ran.stdout.strip()) == (0, "[]") and "Traceback" not in ran.stderr
