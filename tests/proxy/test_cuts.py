"""A prompt that is too long loses its oldest messages, and never its character."""

import pytest

from tests.support.frontend import FORMATS
from tests.support.prose import prose
from tests.support.server import events, tapster

CARD = f"{prose('card', 3)}\n{prose('scenario')}"
MESSAGES = [{"role": ("user", "assistant")[n % 2], "content": prose(n)} for n in range(31)]


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with tapster(tmp_path_factory.mktemp("data"), tiny_model(), "-c", 1024, "-t", 1) as running:
        yield running


def laid_out(form, count, card=CARD):
    turns = [(form.user, form.reply)[n % 2].format(prose(n)) for n in range(count)]
    return form.system.format(card), turns


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("count", [31, 601])
@pytest.mark.parametrize("path", ["/api/v1/generate", "/completion"])
def test_a_frontend_with_a_larger_context_keeps_its_card(server, name, count, path):
    form = FORMATS[name]
    head, turns = laid_out(form, count)

    answer = server.post(
        path, prompt=head + "".join(turns) + form.cue, max_tokens=1, max_context_length=65536
    )

    seen = server.client.get("/tapster/last-prompt").json()["prompt"]
    kept = [turn for n, turn in enumerate(turns) if prose(n) in seen]
    assert answer["truncated"] and len(kept) >= 4
    assert seen.endswith(head + "".join(kept) + form.cue)


def test_a_card_that_takes_most_of_the_context_stays_with_the_last_message(server):
    head, turns = laid_out(FORMATS["chatml"], 9, prose("card", 18))

    server.post("/api/v1/generate", prompt=head + "".join(turns), max_length=512)

    seen = server.client.get("/tapster/last-prompt").json()["prompt"]
    assert len(head) > 600 and head in seen and seen.endswith(turns[-1])


def test_a_card_that_cannot_fit_is_refused_by_name(server):
    head, turns = laid_out(FORMATS["chatml"], 9, prose("card", 40))

    refused = server.client.post("/api/v1/generate", json={"prompt": head + "".join(turns)})

    assert refused.status_code == 400 and "The system prompt with the card alone" in refused.text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 1}),
        ("/v1/responses", {"input": MESSAGES, "max_output_tokens": 1, "truncation": "auto"}),
    ],
)
def test_every_chat_route_reports_a_cut(server, path, body):
    whole = server.post(path, **body)
    with server.client.stream("POST", path, json=body | {"stream": True}) as response:
        (last,) = [event for event in events(response) if "truncated" in event]

    assert whole["truncated"] and whole["truncated_tokens"] == last["truncated_tokens"] > 1000


def test_with_truncation_disabled_a_chat_that_does_not_fit_is_refused(server):
    def ask(messages, truncation="disabled"):
        body = {"input": messages, "max_output_tokens": 1, "truncation": truncation}
        return server.client.post("/v1/responses", json=body)

    assert ask(MESSAGES[:3]).json()["truncated"] is False
    assert ask(MESSAGES).status_code == 400 and "leaves no room" in ask(MESSAGES).text
    assert "truncation" in ask(MESSAGES, "middle").text
