"""A real, quantised model behind the real command: a splice, each API, and the page."""

import pytest

from tests.support.apis import APIS, ask
from tests.support.models import smol_model
from tests.support.server import tapster
from tests.support.site import OpenChat
from tests.support.waiting import until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
NAMES = ("Bram", "Tilda", "Corwin", "Hanne", "Mara")


def start(folder):
    return tapster(folder, smol_model(), "-c", 1024, "-t", 1, "--idle-seconds", 0)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start(tmp_path_factory.mktemp("data")) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_each_api_answers(server, api, stream):
    answer = ask(server, api, "The capital of France is", stream=stream, max_tokens=1)

    assert answer.text == " Paris"


def test_the_apis_of_blocks_answer(server):
    message = server.post("/v1/messages", messages=QUESTION, max_tokens=10, temperature=0)
    response = server.post("/v1/responses", input=QUESTION, max_output_tokens=16, temperature=0)

    assert "Paris" in message["content"][0]["text"]
    assert "Paris" in response["output"][0]["content"][0]["text"]


def test_lore_that_enters_is_spliced_in_and_known(server):
    opening = "This is the diary of the inn at the ford, as its keeper wrote it down.\n"
    days = "".join(f"On day {n}, {NAMES[n % 5]} went to the mill.\n" for n in range(24))
    lore, question = "The name of the inn's cat is Pepper.\n", "The name of the inn's cat is"

    def answer(prompt):
        return ask(server, "text", prompt, max_tokens=1, cache_mode="splice")

    before, after = answer(opening + days + question), answer(opening + lore + days + question)

    assert before.text != after.text == " Pepper"
    assert after.timings["cache_moved_n"] > 2 * after.timings["prompt_n"]


def test_the_page_keeps_a_chat_across_a_restart(tmp_path):
    (tmp_path / "characters").mkdir()
    (tmp_path / "characters/zoë.toml").write_text(
        'name = "Zoë"\n[sampling]\nmax_tokens = 6\ntemperature = 0', "utf-8"
    )
    with start(tmp_path) as first:
        chat = OpenChat.start(first, "zoë")
        chat.do("send", text="Good evening. 🌉")
        until(lambda: "Reply of" in first.log)
        rows = until(lambda: chat.rows[-1]["mes"] and "evaluated" in chat.page and chat.rows)

    with start(tmp_path) as second:
        assert OpenChat(second, chat.url).rows == rows and rows[0]["mes"] == "Good evening. 🌉"
