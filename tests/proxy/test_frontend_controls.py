"""What frontends can send by their own controls gets an answer."""

import json
import random
from pathlib import Path

import pytest

from tests.support.server import events

pytestmark = pytest.mark.slow

RECORDED = Path(__file__).parent / "sillytavern_requests"
# Both ends of each control in SillyTavern 1.19, with every field that it sets.
ENDS = {
    "temperature": (0, 5), "top_k": (-1, 500), "top_p": (0, 1), "typical typical_p": (0, 1),
    "min_p": (0, 1), "top_a": (0, 1), "tfs": (0, 1), "nsigma top_n_sigma": (0, 5),
    "min_keep": (0, 50), "rep_pen repetition_penalty repeat_penalty": (1, 3),
    "rep_pen_range repetition_penalty_range repeat_last_n": (-1, 8192), "rep_pen_slope": (0, 10),
    "frequency_penalty": (-2, 2), "presence_penalty": (-2, 2), "skew": (-5, 5),
    "min_tokens": (0, 2000), "max_tokens_second": (0, 20), "adaptive_target": (-0.01, 0, 1),
    "adaptive_decay": (0, 0.99), "smoothing_factor": (0, 10), "smoothing_curve": (1, 10),
    "xtc_threshold": (0, 0.5), "xtc_probability": (0, 1), "dry_multiplier": (0, 5),
    "dry_base": (1, 4), "dry_allowed_length": (1, 20), "dry_penalty_last_n": (0, 8192),
    "dynatemp_range": (-2.5, 2.5), "dynatemp_exponent": (0.001, 10),
    "mirostat mirostat_mode": (0, 1, 2), "mirostat_tau": (0, 20), "mirostat_eta": (0, 1),
    "seed sampler_seed": (0, 18446744073709552000), "guidance_scale": (0.1, 4),
    "ban_eos_token ignore_eos use_default_badwordsids": (False, True),
    "skip_special_tokens": (False, True), "add_bos_token": (False, True),
    "include_reasoning": (False, True), "logprobs n_probs": (10,),
    "grammar grammar_string": ("", "root ::= [a-z]+"), "grammar_retain_state": (True,),
    "custom_token_bans": ("", "-1,5,99999999"), "logit_bias": ({}, {"199999": -100, "70": 100}),
    "banned_strings": ([], ["", "a", "the end"]), "dry_sequence_breakers": ([], "", "\\n,:"),
    "truncation_length num_ctx max_context_length": (512, 204800),
    "reasoning_effort": ("minimal", "xhigh"),
}  # fmt: skip


@pytest.mark.parametrize("mode", [file.stem for file in sorted(RECORDED.glob("*.json"))])
def test_every_control_at_its_ends_and_in_odd_company(server, mode):
    recorded, chance = (
        json.loads((RECORDED / f"{mode}.json").read_text())["send"][-1],
        random.Random(mode),
    )
    short = dict.fromkeys(("max_tokens", "max_length", "n_predict"), 3) | {"stream": False}
    short |= (
        {"messages": [{"role": "user", "content": "Hi"}]} if "chat" in mode else {"prompt": "Hi"}
    )
    path = recorded["path"].replace("/extra/generate/stream", "/v1/generate")
    singles = [[(names, value)] for names, values in ENDS.items() for value in values]
    mixes = [
        [(names, chance.choice(ENDS[names])) for names in chance.sample(list(ENDS), 20)]
        for _ in range(40)
    ]

    for controls in (*singles, *mixes):
        changes = {name: value for names, value in controls for name in names.split()}
        response = server.client.post(path, json=recorded["body"] | short | changes)

        assert response.status_code == 200, (changes, response.text)


def test_the_fields_of_sillytaverns_other_types(server):
    order = ["dry", "top_nsigma", "temperature", "top_p_top_k", "quadratic", "no_repeat_ngram"]
    answer = server.post(
        "/completion",
        prompt="Hi",
        sampler_priority=order,
        grammar_string='root ::= "a"',
        json_schema={"const": 7},
    )

    assert answer["content"] == "7"
    assert answer["generation_settings"]["samplers"][:5] == [
        "dry",
        "top_n_sigma",
        "temperature",
        "top_k",
        "top_p",
    ]


def test_a_context_size_above_ours_cuts_the_prompt(server):
    answer = server.post("/v1/completions", prompt="a" * 900, max_tokens=12, truncation_length=8192)

    assert answer["truncated"] and answer["usage"]["prompt_tokens"] == 500
    assert "context size of 8,192 is over Tapster's 512" in server.log


def test_several_swipes_on_llama_cpps_route(server):
    body = {
        "prompt": "Hi",
        "n": 3,
        "n_predict": 6,
        "ignore_eos": True,
        "seed": 1,
        "regex": "[a-z]+",
    }

    whole = server.post("/completion", **body)
    with server.client.stream("POST", "/completion", json=body | {"stream": True}) as response:
        stream = list(events(response))

    texts = [result["content"] for result in whole]
    assert [result["index"] for result in whole] == [0, 1, 2] and len(set(texts)) == 3
    assert ["".join(e["content"] for e in stream if e["index"] == n) for n in range(3)] == texts
    assert (
        len({result["text"] for result in server.post("/api/v1/generate", **body)["results"]}) == 3
    )


def test_continue_goes_on_in_the_grammar(server):
    def write(prompt, count, **more):
        answer = server.post(
            "/v1/completions",
            prompt=prompt,
            grammar='root ::= " one two three"',
            max_tokens=count,
            **more,
        )
        return answer["choices"][0]["text"]

    assert write("Ada:", 5) == " one "
    # The frontend has trimmed the reply.
    assert write("Ada: one", 4, grammar_retain_state=True) == " two"
    assert write("Ada: one two", 20, grammar_retain_state=True) == " three"
    assert write("Ada: one two", 4) == " one"


def test_what_kobold_lite_and_horde_bridges_ask_for(server):
    get = server.client.get
    server.post(
        "/api/v1/generate",
        prompt="Hi",
        max_length=3,
        ban_eos_token=True,
        logprobs=True,
        genkey="lite",
    )

    listed = server.post("/api/extra/last_logprobs", genkey="lite")["logprobs"]["content"]

    assert [len(token["top_logprobs"]) for token in listed] == [5, 5, 5]
    assert server.post("/api/extra/last_logprobs", genkey="other") == {"logprobs": None}
    assert tuple(map(int, get("/api/extra/version").json()["version"].split("."))) >= (1, 104)
    assert get("/api/latest/config/soft_prompts_list").json() == {"values": []}
    assert get("/api/latest/config/soft_prompt").json() == {"value": ""}
    assert (
        server.client.put("/api/latest/config/soft_prompt", json={"value": "x.zip"}).status_code
        == 400
    )
    ids = server.post("/api/extra/tokenize", prompt="Hi", special=False)["ids"]
    assert server.post("/api/extra/detokenize", ids=ids)["result"] == "Hi"


def test_completions_answers_in_both_shapes(server):
    body = {"prompt": "Hi", "regex": "abc", "return_progress": True}

    whole = server.post("/completions", **body)
    with server.client.stream("POST", "/completions", json=body | {"stream": True}) as response:
        stream = list(events(response))

    assert whole["content"] == whole["choices"][0]["text"] == "abc" and whole[
        "system_fingerprint"
    ].startswith("b")
    assert (
        "".join(e["content"] for e in stream)
        == "".join(e["choices"][0]["text"] for e in stream)
        == "abc"
    )
    assert stream[0]["prompt_progress"]["total"] == whole["tokens_evaluated"] and stream[-1]["stop"]
    assert [slot["is_processing"] for slot in server.client.get("/slots").json()] == [False] * 4


@pytest.mark.parametrize(
    ("last", "fields", "ending"),
    [
        (
            "assistant",
            {"continue_final_message": True, "add_generation_prompt": False},
            "assistant\nB",
        ),
        ("assistant", {"add_generation_prompt": True}, "B<|im_end|>\n<|im_start|>assistant\n"),
        (
            "assistant",
            {"continue_final_message": False, "add_generation_prompt": False},
            "B<|im_end|>\n",
        ),
        ("user", {"continue_final_message": True}, "user\nB"),
        ("user", {"add_generation_prompt": False}, "B<|im_end|>\n"),
    ],
)
def test_a_chat_ends_as_it_is_told_to(server, last, fields, ending):
    messages = [{"role": "user", "content": "A"}, {"role": last, "content": "B"}]

    server.post("/v1/chat/completions", messages=messages, max_tokens=1, **fields)

    assert server.client.get("/tapster/last-prompt").json()["prompt"].endswith(ending)
