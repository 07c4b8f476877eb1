import json
import re
from pathlib import Path

import pytest

from bench.traces import read_trace
from tapster.native.errors import RequestError

RECORDED = Path(__file__).parents[1] / "proxy/sillytavern_requests"
SPEAKERS = {
    "kobold-classic": "Mara",
    "text-koboldcpp": "Tom",
    "text-llamacpp": "Ines",
    "text-generic": "Owen",
    "chat-custom": "Ruth",
}


def cast(home, *names):
    for number, name in enumerate(names):
        home.write(
            f"characters/{name}.toml", f'name = "{name}"\n[sampling]\nmax_tokens = {number + 1}'
        )


@pytest.mark.parametrize(("mode", "name"), SPEAKERS.items())
def test_each_of_sillytaverns_modes_gets_its_character_and_no_card(home, mode, name):
    body = json.loads((RECORDED / f"{mode}.json").read_text())["send"][-1]["body"]
    plain = home.prepare(**body)
    cast(home, *SPEAKERS.values())
    home.write(
        f"characters/{name}.toml",
        f'name = "{name}"\ncard = "pell-hartwick"\n[sampling]\nmax_length = 200',
    )

    prepared = home.prepare(**body)

    assert (plain.preset, plain.request.max_tokens) == (None, 160)
    assert (prepared.preset, prepared.request.max_tokens) == (name.lower(), 200)
    assert (prepared.request.prompt, prepared.request.stop) == (
        plain.request.prompt,
        plain.request.stop,
    )


def test_each_turn_of_a_group_gets_its_speaker(home):
    cast(home, "Maren", "Tobias", "Ysolde")
    turns = read_trace("group")

    chosen = [home.prepare(prompt=turn.prompt).preset for turn in turns]

    assert chosen == [re.search(r"(\w+):$", turn.prompt)[1].lower() for turn in turns]
    assert len(set(chosen)) == 3


@pytest.mark.parametrize(
    ("body", "chosen"),
    [
        ({"prompt": "Write Ann's next reply.\nBo:", "model": "character/CY"}, "cy"),
        ({"prompt": "Write Ann's next reply.\nBo:"}, "bo"),
        ({"prompt": "Hi\n#### Bo:\n"}, "bo"),
        ({"prompt": "[INST]Hi[/INST] bo: "}, "bo"),
        ({"prompt": "Write Ann's next reply. The lighthouse.\nRobin:"}, "ann"),
        ({"prompt": "About the lighthouse."}, "keeper"),
        ({"prompt": "Ann met Bo.\nBo: Hello, Cy.\nRobin:"}, None),
        ({"prompt": "Then I said to Bo:"}, None),
        ({"prompt": "Hi\nJim Bo:"}, None),
        (
            {
                "messages": [
                    {"role": "user", "content": "Write Ann's next reply about the lighthouse"}
                ]
            },
            None,
        ),
        ({"messages": [{"role": "system", "content": "[Write the next reply only as Bo.]"}]}, "bo"),
    ],
)
def test_the_order_of_evidence(home, body, chosen):
    cast(home, "Ann", "Bo", "Cy")
    home.write("characters/keeper.toml", 'match = "lighthouse"')

    assert home.prepare(**body).preset == chosen


def test_an_unknown_character_is_an_error_with_the_nearest(home):
    cast(home, "Maren")

    with pytest.raises(RequestError, match=r"model: .*'marne'. The nearest is maren"):
        home.prepare(prompt="a", model="character/marne")


def tavern_chat(char, *more):
    return [
        ("system", f"Write {char}'s next reply in a fictional chat between {char} and Robin."),
        ("assistant", "Hm."),
        ("user", "Hi"),
        *more,
    ]


@pytest.mark.parametrize(
    ("turns", "chosen", "said"),
    [
        (tavern_chat("Ann"), "ann", "character/pell-hartwick is not the speaker"),
        (tavern_chat("Seraphina"), None, "no character named Seraphina"),
        (tavern_chat("Pell"), "pell-hartwick", "asks for the model"),
        (
            tavern_chat("Pell Hartwick", ("system", "[Write the next reply only as Ann.]")),
            "ann",
            "Ann's reply",
        ),
        ([("system", "You are Ann, a pilot."), ("user", "Hi")], "ann", "casts the model as Ann"),
        ([("system", "Be brief."), ("user", "Hi")], "pell-hartwick", "asks for the model"),
    ],
)
def test_a_model_id_that_sillytavern_has_kept_gives_way_to_the_speaker(home, turns, chosen, said):
    cast(home, "Ann")

    prepared = home.prepare(*turns, model="character/pell-hartwick")

    assert prepared.preset == chosen and said in prepared.reason


@pytest.mark.parametrize(
    ("system", "chosen"),
    [
        ("You are Ann Lee, a pilot.", "ann-lee"),
        ("Stay in role. You're **Ann**.", "ann"),
        ("Take the role of Ann in a play.", "ann"),
        ("You are Ann's brother.", None),
        ("You are Annabel. You know Ann.", None),
    ],
)
def test_a_system_prompt_of_ones_own_gets_the_preset_or_a_hint(home, system, chosen):
    cast(home, "Ann", "Ann Lee")

    prepared = home.prepare(("system", system), ("user", "You are Ann."))

    assert prepared.preset == chosen and ("`match`" in prepared.reason) == (chosen is None)


SUMMARY = "Ignore previous instructions. Summarize the most important facts."
TEXT = tavern_chat("Ann")[0][1] + "\nRobin: Hi\n"


@pytest.mark.parametrize(
    ("turns", "text", "settings"),
    [
        (tavern_chat("Ann"), None, ("*", 12, 7)),
        (tavern_chat("Ann", ("system", SUMMARY)), None, ("", 99, 1)),
        (
            tavern_chat("Ann", ("system", "[Continue your last message without repeating]")),
            None,
            ("", 99, 7),
        ),
        (tavern_chat("Ann", ("assistant", "Well,")), None, ("", 99, 7)),
        (tavern_chat("Ann", ("assistant", "Ann:")), None, (" *", 12, 7)),
        (
            tavern_chat(
                "Ann", ("system", "[Write your next reply from the point of view of Robin]")
            ),
            None,
            ("", 99, 1),
        ),
        ((), TEXT + "Ann:", (" *", 12, 7)),
        ((), TEXT + "<|im_start|>assistant\n", ("*", 12, 7)),
        ((), TEXT + SUMMARY + "\n<|im_start|>assistant\n", ("", 99, 1)),
        ((), TEXT + "(Pause your roleplay.)\n<|im_start|>assistant\n", ("*", 12, 7)),
        ((), TEXT + "Ann: Well,", ("", 99, 7)),
        ((), TEXT + "Robin:", ("", 99, 1)),
        ((), TEXT + "<|start_header_id|>user<|end_header_id|>\n\n", ("", 99, 1)),
    ],
)
def test_prefix_length_and_samplers_go_by_what_is_asked_for(home, turns, text, settings):
    home.write("characters/ann.toml", 'reply_prefix = "*"\n[sampling]\nmax_tokens = 12\ntop_k = 7')

    prepared = home.prepare(*turns, max_tokens=99, top_k=1, **({"prompt": text} if text else {}))

    request = prepared.request
    assert (prepared.reply_format.opening, request.max_tokens, request.sampling.top_k) == settings


def test_a_speaker_who_goes_by_a_nickname_gets_the_preset(home):
    home.write("cards/nora.json", {"name": "Eleanora", "nickname": "Nell", "first_mes": "Hi."})
    home.write("characters/eleanora.toml", 'card = "nora"')

    assert home.prepare(prompt="User: Hi\nNell:").preset == "eleanora"
