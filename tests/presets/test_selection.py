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
