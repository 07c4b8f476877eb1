"""What the cache does for whole requests: cuts in steps, its drift, and `tapster check`."""

import math
import re

import pytest

from tapster.cli.main import main
from tapster.cli.report import drifts
from tapster.native.fidelity.cases import CASES
from tests.support.chats import words
from tests.support.models import one_layer_model, smol_model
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
        prompt = text("card", 99) + text(lore, 80) + text("chat", 900)
        server.post("/completion", prompt=prompt, n_predict=4, cache_mode="splice")

    until(lambda: "A reply from moved text was" in server.log)

    assert 'tapster_drift{model="tiny"} 0.' in server.client.get("/metrics").text
    assert "a full read (a drift of 0." in server.client.get("/ui/status").text


def test_the_check_runs_every_case_on_a_real_model_and_shows_its_answers(capsys, tmp_path):
    flags = ["-c", "2048", "-t", "1", "--cache-type-k", "bf16", "--data-dir", str(tmp_path)]
    assert main(["check", str(smol_model()), *flags]) == 0

    said = capsys.readouterr().out
    assert all(f"When {case.name}: " in said for case in CASES)
    assert "Right: 'green'. Cold: 'green" in said and "times as fast as cold" in said
    assert said.count(": passed.") >= 4 and ": failed" not in said
    assert ("Verdict: splicing suits" in said) == (said.count(": passed.") == len(CASES))


def test_the_check_gives_no_verdict_on_a_model_that_writes_gibberish(capsys, tmp_path, tiny_model):
    assert main(["check", str(tiny_model(layers=1)), "-t", "1", "--data-dir", str(tmp_path)]) == 0

    said = capsys.readouterr().out
    assert "0 right of 0 that count" in said and "Verdict: none, as 6 of the 6 cases" in said


def test_the_report_compares_both_chats_and_gives_nothing_private(capsys, tmp_path):
    flags = ["--report", "-t", "1", "--cache-noticed-seconds", "0", "--data-dir", str(tmp_path)]
    assert main(["check", str(one_layer_model()), *flags]) == 0

    said = capsys.readouterr().out
    row = r"\| (\w+) \| .*? s, ([\d,]+) tokens \| .*? s, ([\d,]+) tokens \| .* \| (\d) of 6 \| ([\d.]+) \|"
    rows = re.findall(row, said)
    assert [name for name, *_ in rows] == ["group", "lore"]
    for _, exact, auto, spliced, drift in rows:
        assert int(exact.replace(",", "")) > 4 * int(auto.replace(",", ""))
        # With one layer, a splice differs from a cold run only by rounding.
        assert int(spliced) >= 4 and float(drift) < 0.01
    assert "Layers on the GPU: 0 of 2" in said and "llama.cpp b" in said
    assert str(one_layer_model().parent) not in said and str(tmp_path) not in said


def test_the_reports_drift_ends_where_the_replies_part():
    def position(chosen, *chances):
        tops = [{"bytes": [n], "logprob": math.log(chance)} for n, chance in enumerate(chances)]
        return {"bytes": [chosen], "top_logprobs": tops}

    exact = [position(0, 0.9, 0.1), position(0, 0.5, 0.25), position(0, 1)]
    spliced = [position(0, 0.9, 0.1), position(1, 0.25, 0.5), position(0, 1)]

    assert list(drifts(exact, spliced)) == pytest.approx([0, 0.25 * math.log(2)])


def test_the_check_says_if_a_model_does_not_splice(capsys, tmp_path, tiny_model):
    assert (
        main(["check", str(tiny_model("recurrent")), "-t", "1", "--data-dir", str(tmp_path)]) == 0
    )

    assert "Nothing was checked" in capsys.readouterr().out


def test_a_chat_is_cut_in_steps_once_the_audit_has_stopped_splicing(tiny_model, tmp_path):
    def evaluated(server, name):
        roles = ("user", "assistant")
        messages = [{"role": roles[n % 2], "content": text((name, n), 60)} for n in range(61)]
        answers = (
            server.post("/v1/chat/completions", messages=messages[:count], max_tokens=1)
            for count in range(41, 62, 2)
        )
        return [answer["timings"] for answer in answers][1:]

    flags = (tiny_model(layers=1), "-c", 2048, "-t", 1)
    with tapster(tmp_path, *flags) as server:
        until(lambda: "In the self-check" in server.log)
        assert all(timings["cache_moved_n"] for timings in evaluated(server, "first"))
    (record,) = tmp_path.glob("cache/*.audit")
    record.write_text(record.read_text().replace('"usual"', '"stopped"'))

    with tapster(tmp_path, *flags) as server:
        stopped = evaluated(server, "second")

    assert not any(timings["cache_moved_n"] for timings in stopped)
    assert sum(timings["prompt_n"] < 200 for timings in stopped) >= 5
