"""Scripted models with real tokenizers, through every route, streamed and not."""

from types import SimpleNamespace

import pytest

from tapster.native.libllama.model import Model
from tapster.native.libllama.vocabulary import Vocabulary
from tests.support.apis import APIS, ask
from tests.support.llama_source import llama_source
from tests.support.scripted_model import write_scripted_model
from tests.support.server import tapster

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


def vocabulary_of(name):
    return Vocabulary(Model(llama_source() / f"models/ggml-vocab-{name}.gguf"))


@pytest.fixture(scope="module", params=["llama-spm", "llama-bpe"])
def scripted(request, tmp_path_factory):
    vocabulary, folder = vocabulary_of(request.param), tmp_path_factory.mktemp("scripted")
    ids = {vocabulary.piece(token): token for token in reversed(range(vocabulary.size))}

    def script(prompt, *pieces):
        return [
            vocabulary.tokenize(prompt)[-1],
            *(ids[p.encode() if isinstance(p, str) else p] for p in pieces),
        ]

    # Llama 3 has a token that is a space and the first bytes of an emoji.
    fox = [b" \xf0\x9f"] if b" \xf0\x9f" in ids else [b" ", b"\xf0", b"\x9f"]
    bos = vocabulary.spelling(vocabulary.bos)
    other_end = max(vocabulary.endings, key=lambda token: token != vocabulary.eos)
    scripts = [
        script("I J K", *(f" {letter}" for letter in "LMNOPQRSTU")),
        script("We count", " one", " two"),
        script("Say hello", " Mi", "ra", "!"),
        script("Some fruit", b"\xe3", b"\x83", b"\xaa", *fox, b"\xa6", b"\x8a"),
        script("My name is", " J", "ill"),
        script("<think>Hmm,", " yes"),
        script("A speech", " ends", "\n", bos, "user", " again"),
        [*script("The story", " stops"), other_end, ids[b" anyway"]],
    ]
    model = write_scripted_model(
        request.param, scripts, folder / "model.gguf", TEMPLATE, add_bos=True
    )
    with tapster(folder, "--model", model, "--ctx-size", 256, "--threads", 1) as server:
        yield SimpleNamespace(server=server, bos=bos, bos_id=vocabulary.bos)


@pytest.fixture(params=APIS)
def say(request, scripted):
    def both_ways(prompt, **fields):
        streamed = ask(scripted.server, request.param, prompt, stream=True, **fields)
        whole = ask(scripted.server, request.param, prompt, **fields)
        assert (streamed.text, streamed.finish) == (whole.text, whole.finish)
        return streamed

    return both_ways


@pytest.mark.slow
def test_a_stop_across_tokens_halts_generation(say):
    answer = say("A B C D E F G H I J K", stop=["O P Q"])

    assert (answer.text, answer.finish) == (" L M N ", "stop")
    assert answer.timings["predicted_n"] == 6
    assert say("I J K", stop=["O P Q"], trim_stop=False).text == " L M N O P Q"


def test_a_stop_inside_a_token(say):
    assert say("We count", stop="w").text == " one t"


def test_text_held_for_a_stop_that_never_came_is_sent_once(say):
    assert say("We count", stop=["two\nX"]).text == " one two"
    assert say("We count", stop=["two\nX"], max_tokens=2).text == " one two"
    assert say("Say hello", stop=["Mira:"]).text == " Mira!"


def test_a_prompt_that_ends_in_a_stop_still_gets_a_reply(say):
    assert say("We count", stop=["count", "count one"]).text == " one two"


def test_characters_are_never_split(say):
    whole = say("Some fruit")

    assert whole.text == "リ 🦊"
    assert say("Some fruit", max_tokens=5).text == "リ "


def test_a_leading_space_is_kept(say):
    assert say("My name is").text == " Jill"
    assert say("<think>Hmm,").text == " yes"


def test_a_control_token_is_hidden_but_matches_a_stop(say, scripted):
    assert say("A speech").text == " ends\nuser again"
    assert say("A speech", stop=[f"\n{scripted.bos}user"]).text == " ends"
    assert say("A speech", skip_special_tokens=False).text == f" ends\n{scripted.bos}user again"


def test_any_end_token_ends_the_reply_and_adds_nothing(say):
    answer = say("The story", render_special=True)

    assert (answer.text, answer.finish) == (" stops", "stop")
    assert say("The story", bypass_eos=True, max_tokens=3).text == " stops anyway"


def test_the_length_limit_counts_new_tokens(say):
    answer = say("I J K", max_tokens=3)

    assert (answer.text, answer.finish, answer.timings["predicted_n"]) == (" L M N", "length", 3)


def test_a_banned_phrase_is_never_sent_and_the_line_goes_on(say):
    fields = {"max_new_tokens": 9, "typical": 1, "typical_p": 1, "dry_sequence_breakers": '["x"]'}
    # Where its script is banned, the model takes the best of the rest: the token that we favour.
    detour = {"logit_bias": [[" R", 20]], "stop": ["\n"], **fields}

    assert say("I J K", banned_strings=["m n x"], **detour).text == " L M N O P Q R S T"
    assert say("I J K", banned_strings=["m n o"], **detour).text == " L R S T U"


def test_reasoning_comes_apart_on_the_chat_route(scripted):
    def message(**fields):
        messages = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "<think>Hmm,"},
        ]
        return scripted.server.post("/v1/chat/completions", messages=messages, **fields)["choices"][
            0
        ]["message"]

    assert message() == {"role": "assistant", "content": "", "reasoning_content": " yes"}
    assert message(reasoning_format="none") == {"role": "assistant", "content": " yes"}
    assert "reasoning_content" not in message(reasoning_effort="none")
    assert (
        scripted.server.client.get("/tapster/last-prompt").json()["prompt"].endswith("</think>\n\n")
    )


def test_probabilities_do_not_give_a_stop_away(scripted):
    answer = scripted.server.post("/completion", prompt="I J K", stop=[" O P"], n_probs=1)

    assert [entry["token"] for entry in answer["completion_probabilities"]] == [" L", " M", " N"]


def test_a_prompt_has_one_bos(scripted):
    server, bos = scripted.server, scripted.bos
    messages = [{"role": "user", "content": "Hi"}]
    rendered = server.post("/apply-template", messages=messages)["prompt"]

    for text in ("Hi", f"{bos}Hi", f"{bos}{bos}Hi", rendered):
        ids = server.post("/api/extra/tokencount", prompt=text)["ids"]
        assert (ids[0], ids.count(scripted.bos_id)) == (scripted.bos_id, 1)
        assert server.post("/completion", prompt=text)["tokens_evaluated"] == len(ids)
    assert rendered.startswith(bos)
    assert server.post("/v1/chat/completions", messages=messages)["usage"]["prompt_tokens"] == len(
        ids
    )
    assert server.post("/completion", prompt=ids[1:])["tokens_evaluated"] == len(ids) - 1


def test_no_bos_is_added_if_the_model_says_so(rig, tmp_path):
    engine = rig(write_scripted_model("llama-spm", [], tmp_path / "model.gguf", add_bos=False))

    assert engine.vocabulary.bos not in engine.submit("Hi").job.prompt.tokens
