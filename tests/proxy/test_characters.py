import pytest

from tapster.cli.main import main
from tests.support.apis import APIS, ask
from tests.support.server import tapster

MAREN = """name = "Maren"
reply_prefix = " Aye,"
[rules]
drop_unfinished_sentence = true
letter_by_letter = true
[sampling]
max_tokens = 40
temperature = 1
seed = 3
logit_bias = { "a" = 50, "b" = 50, "." = 49 }
banned_strings = ["aaa", ".."]
"""


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with tapster(folder, "--model", tiny_model(), "--threads", 1) as running:
        (folder / "characters").mkdir()
        (folder / "characters/maren.toml").write_text(MAREN)
        yield running


def test_a_new_file_is_listed_with_no_restart(server):
    assert "character/maren" in [
        model["id"] for model in server.client.get("/v1/models").json()["data"]
    ]


@pytest.mark.parametrize("api", APIS)
def test_a_preset_applies_on_every_api_and_stream_equals_whole(server, api):
    streamed, whole = (ask(server, api, "Maren:", stream=s, max_tokens=2) for s in (True, False))

    assert streamed.text == whole.text
    assert whole.text.startswith(" Aye,") and whole.text.endswith(".")
    assert "aaa" not in whole.text and whole.timings["predicted_n"] == 40
    assert {len(chunk) for chunk in streamed.chunks} == {0, 1}
    assert server.log.splitlines()[-1].endswith("Preset: maren.")


def test_the_last_prompt_is_shown_when_asked_and_never_logged(server, capsys):
    ask(server, "kobold", "Cut me. 0123456789 A secret.\nMaren:", max_context_length=63)

    assert main(["last-prompt", "--port", str(server.port)]) == 0

    assert capsys.readouterr().out == "0123456789 A secret.\nMaren: Aye,"
    assert "secret" not in server.log
    relayed = server.client.get("/tapster/last-prompt", headers={"X-Forwarded-For": "192.0.2.1"})
    assert relayed.status_code == 403
