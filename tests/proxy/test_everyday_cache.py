"""What the cache does for whole requests: cuts in steps, its drift, and `tapster check`."""

import pytest

from tapster.cli import check
from tapster.cli.main import main
from tests.support.chats import words
from tests.support.models import smol_model
from tests.support.server import tapster
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def text(seed, count):
    return bytes(words(seed, count)).decode()


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with tapster(
        tmp_path_factory.mktemp("data"), tiny_model(), "-a", "tiny", "-c", 4096, "-t", 1
    ) as running:
        yield running


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/api/v1/generate"])
@pytest.mark.parametrize("exact", [{"temperature": 0}, {"seed": 1}, {"cache_mode": "exact"}])
def test_a_chat_that_cannot_splice_is_cut_in_steps(server, route, exact):
    lines = [text((route, str(exact), number), 60) for number in range(131)]
    timings = []
    for count in range(81, 132, 2):
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": line}
            for n, line in enumerate(lines[:count])
        ]
        body = {"messages": messages} if "chat" in route else {"prompt": "\n".join(lines[:count])}
        answer = server.post(route, **body, max_tokens=1, **exact)
        timings.append(answer["timings"])

    sizes = [t["prompt_n"] + t["cache_n"] for t in timings]
    assert answer["truncated"] and min(sizes) > 0.7 * 4096
    assert sum(t["prompt_n"] for t in timings[1:]) < 0.4 * sum(sizes[1:])


def test_drift_is_shown_in_the_log_the_metrics_and_status(server):
    for lore in ("first", "second"):
        server.post(
            "/completion", prompt=text("card", 99) + text(lore, 80) + text("chat", 900), n_predict=4
        )

    until(lambda: "from the exact one" in server.log)

    assert 'tapster_drift{model="tiny"} 0.' in server.client.get("/metrics").text
    assert "after 1 audits" in server.client.get("/ui/status").text


def test_the_check_gives_a_verdict_on_a_real_model(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("tapster.cli.check._SECONDS", 0)

    assert main(["check", str(smol_model()), "-c", "2048", "--data-dir", str(tmp_path)]) == 0

    said = capsys.readouterr().out
    assert (
        "of 3 answers" in said
        and "times as fast as cold" in said
        and "Verdict: splicing suits this model." in said
    )


def test_the_check_says_if_a_model_does_not_splice(capsys, tmp_path, tiny_model):
    assert (
        main(["check", str(tiny_model("recurrent")), "-t", "1", "--data-dir", str(tmp_path)]) == 0
    )

    assert "Nothing was spliced" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("agrees", "drift", "code", "verdict"),
    [
        (True, 0.01, 0, "splicing suits this model."),
        (False, 0.01, 0, "splicing shows on this model."),
        (True, 0.15, 0, "splicing shows on this model."),
        (True, 0.3, 1, "splicing changes this model's replies too much."),
    ],
)
def test_the_verdict_follows_what_was_measured(
    capsys, tmp_path, tiny_model, monkeypatch, agrees, drift, code, verdict
):
    monkeypatch.setattr(check, "_run_case", lambda *_: check._Result(agrees, drift, 2, 1))

    assert main(["check", str(tiny_model()), "-t", "1", "--data-dir", str(tmp_path)]) == code

    assert f"Verdict: {verdict}" in capsys.readouterr().out
