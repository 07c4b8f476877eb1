"""The `openai` package and SillyTavern, against the 135M model."""

import json
import os
import re

import httpx2
import openai
import pytest

from tapster.proxy.models.files.locate import locate_model
from tests.support.models import MODELS_DIR, one_layer_model, smol_model
from tests.support.prose import prose
from tests.support.server import one_word_tapster, tapster
from tests.support.sillytavern import MODES, Tavern, missing_tools
from tests.support.site import idle_work
from tests.support.smolvlm import drawing, quick_projector, smolvlm
from tests.support.waiting import until

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # One thread leaves a core for the browser.
    flags = ("--model", smol_model(), "--alias", "smol", "--ctx-size", 2048, "--threads", 1)
    embedder = locate_model("sentence-transformers/all-MiniLM-L6-v2", MODELS_DIR).path
    with tapster(tmp_path_factory.mktemp("data"), *flags, "--embedding-model", embedder) as running:
        yield running


@pytest.fixture
def client(server):
    direct = httpx2.Client(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=direct) as made:
        yield made


def test_openai_chat_streamed_and_not(client):
    settings = {"model": "any name", "messages": QUESTION, "temperature": 0, "max_tokens": 20}

    whole = client.chat.completions.create(**settings, logprobs=True, top_logprobs=2)
    with client.chat.completions.stream(
        **settings, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot

    choice = whole.choices[0]
    assert "Paris" in choice.message.content
    assert streamed.choices[0].message.content == choice.message.content
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_openai_continues_a_last_assistant_message(client):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]

    answer = client.chat.completions.create(
        model="x", messages=messages, temperature=0, max_tokens=1
    )

    assert answer.choices[0].message.content == " Paris"


@pytest.mark.filterwarnings("ignore:deprecated")
def test_openai_text_models_and_errors(client):
    settings = {"model": "x", "prompt": "1, 2, 3, 4,", "temperature": 0, "stop": "7"}

    streamed = "".join(
        part.choices[0].text for part in client.completions.create(**settings, stream=True)
    )

    assert streamed == client.completions.create(**settings).choices[0].text == " 5, 6, "
    assert [model.id for model in client.models.list()] == [
        "smol",
        "character/pell-hartwick",
        "auto",
    ]
    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(model="x", prompt="word " * 3000)
    assert refused.value.code == "context_length_exceeded"


@pytest.fixture(scope="module")
def tavern(tmp_path_factory):
    if (reason := missing_tools()) and not os.environ.get("CI"):
        pytest.skip(reason)
    with Tavern(tmp_path_factory.mktemp("tavern")) as running:
        running.use_chatml()
        yield running


@pytest.fixture
def quick_server(tmp_path):
    with one_word_tapster(tmp_path) as running:
        yield running


@pytest.mark.parametrize("mode", ["text-koboldcpp", "chat-custom"])
def test_what_is_edited_or_deleted_in_sillytavern_is_never_spliced(quick_server, tavern, mode):
    def send():
        tavern.send(f"And then? {len(tavern.chat())}")
        return re.findall(r"Prompt of .*", quick_server.log)[-1]

    tavern.start_chat(f"Odile of {mode}", "She keeps the inn.", "Good evening.")
    # Chat Completion does not tell its context's size, and a smaller one would not pass for full.
    tavern.connect(mode, quick_server.url, context=1280, response=16)
    for number in range(24):
        tavern.add_message(prose((mode, number), 3))
    send()
    tavern.add_message(prose(mode, 5))

    dropped = send()
    tavern.edit(-7, "I never said that.")
    edited = send()
    # Not a reply, which may by chance be much like the next one.
    tavern.delete(len(tavern.chat()) - 11)
    deleted = send()

    assert " 0 moved" not in dropped and "Changes: old messages dropped out" in dropped
    assert " 0 moved" in edited and "you edited a message" in edited
    assert " 0 moved" in deleted and "you deleted a message" in deleted


@pytest.mark.parametrize(
    ("mode", "name"), list(zip(MODES, ["Mara", "Tom", "Ines", "Owen", "Ruth"], strict=True))
)
def test_sillytavern_streams_a_chat_and_swipes(server, tavern, mode, name):
    tavern.start_chat(name, f"{name} runs a ferry and loves the river.", "Good morning!")
    tavern.connect(mode, server.url, response=32)
    tavern.streamed.clear()

    tavern.send("Hello! What is the river like today?")
    tavern.swipe()
    swipe_line = server.log.splitlines()[-1]
    # The model may answer with nothing at all, now and then.
    while (
        not any(text.strip(". \n") for text in tavern.chat()[-1].swipes)
        and len(tavern.streamed) < 8
    ):
        tavern.swipe()

    greeting, question, reply = tavern.chat()
    assert (greeting.is_user, question.is_user, reply.is_user) == (False, True, False)
    assert any(text.strip(". \n") for text in reply.swipes)
    assert len(tavern.streamed) >= 2 and all(tavern.streamed)
    assert " 1 read" in swipe_line
    assert not [toast for toast in tavern.take_toasts() if toast.kind == "error"]
    assert "does not support" not in server.log


@pytest.mark.parametrize(("source", "name"), [("koboldcpp", "Vera"), ("llamacpp", "Hugh")])
def test_sillytaverns_vector_storage_recalls_an_old_message(server, tavern, source, name):
    facts = [
        "The mill burned down in autumn.",
        "My sister keeps bees and sells honey.",
        "Wolves took three sheep.",
    ]
    tavern.start_chat(name, f"{name} runs a ferry.", "Good morning!")
    tavern.connect(f"text-{source}", server.url, response=4)
    for fact in facts:
        tavern.add_message(fact)
    tavern.use_vector_storage(source)

    tavern.send("Where could I buy a jar of honey?")
    prompt = server.client.get("/tapster/last-prompt").text
    tavern.use_vector_storage(source, enabled=False)

    assert 0 < prompt.index("Past events:") < prompt.index(facts[1]) < prompt.index(facts[0])
    assert not [toast for toast in tavern.take_toasts() if toast.kind == "error"]


def test_sillytavern_sends_a_picture_inline_and_has_it_captioned(tavern, tmp_path):
    flags = ("-m", smolvlm(), "--mmproj", quick_projector(), "-c", 2048, "--temp", 0, "-n", 12)
    question = "What colour is the shape?"
    with tapster(tmp_path, *flags) as seeing:
        tavern.start_chat("Iris", "Iris looks at pictures.", "Show me.")
        tavern.connect("chat-custom", seeing.url, response=4)
        tavern.attach(drawing("red", "circle"))
        tavern.send(question)
        assert "[picture]" in seeing.client.get("/tapster/last-prompt").text
        for api in ("llamacpp", "koboldcpp"):
            tavern.connect(f"text-{api}", seeing.url)
            # This model cannot name a colour when the question comes first, as it does here.
            assert tavern.caption(api, f"Asked of {api}: {question}").strip()
            prompt = seeing.client.get("/tapster/last-prompt").text
            assert f"Asked of {api}" in prompt and "[picture]" in prompt

    assert not [toast for toast in tavern.take_toasts() if toast.kind == "error"]


def test_sillytaverns_turns_with_a_note_are_guessed_and_its_swipes_written_ahead(tavern, tmp_path):
    words = json.dumps([[f" {word}", 1e4] for word in ("tide", "rope", "gull", "boat")])
    (tmp_path / "characters").mkdir()
    (tmp_path / "characters/default.toml").write_text(
        f"[sampling]\nlogit_bias = {words}\ntemperature = 100\ntop_k = 4\nmin_p = 0\ntop_p = 1\nmax_tokens = 40"
    )

    def evaluated():
        return int(re.findall(r"(\d+) read in", server.log)[-1])

    def pause():
        (engine,) = server.engines()
        until(lambda: engine.cpu_percent(0.5) < 10)

    with tapster(tmp_path, "-m", one_layer_model(), "-c", 2048, "-t", 1) as server:
        tavern.start_chat("Nell", "Nell reads the tide tables.", "Low water at six.")
        tavern.connect("text-koboldcpp", server.url)
        tavern.set_note("A storm is coming from the west, and everybody knows it.", depth=4)
        for day in range(6):
            pause()
            tavern.send(f"And on day {day}?")
        assert "A storm is coming" in server.client.get("/tapster/last-prompt").text
        # The message, and the header of the reply. Four messages have moved past the note.
        assert evaluated() <= 20
        for _ in range(2):
            pause()
            tavern.swipe()

        assert evaluated() == 0 and idle_work(server)["Swipes written ahead"][0] == 1
        assert len(set(tavern.chat()[-1].swipes)) == 3
