import re
from itertools import pairwise

import pytest
from hypothesis import given

from tapster.presets.building.macros import expand
from tapster.presets.files.library import SHIPPED
from tests.support.fuzzing import (
    made_of,
    tries,
)

CARD = {
    "name": "Maren Oakhollow",
    "nickname": "Maren",
    "description": "{{char}} steers.\r\nShe knows <USER>.",
    "personality": "Steady",
    "scenario": "A barge",
    "first_mes": "Morning, {{user}}.",
    "mes_example": "<START>\n{{user}}: Rain?\n{{char}}: Soon.",
    "system_prompt": "{{original}} Be brief.",
    "post_history_instructions": "Stay in character.",
    "creator_notes": "Never prompted.",
    "extensions": {"depth_prompt": {"prompt": "She is tired.", "depth": "2", "role": "system"}},
}
PLAIN = 'story_suffix = "|"\nsystem_prefix = "S:"\nuser_prefix = "U:"\nassistant_prefix = "A:"\n'
PLAIN += 'system_suffix = "|"\nuser_suffix = "|"\nassistant_suffix = "|"\n'
PLAIN += 'example_separator = "EX|"\nchat_start = "GO|"'
HELLO = ("user", "Hello")


@pytest.fixture
def maren(home):
    def write(extra="", card=CARD, entries=()):
        home.write("formats/plain.toml", PLAIN)
        home.write("cards/maren.json", {"spec": "chara_card_v3", "data": card})
        home.write("lorebooks/river.json", {"entries": dict(enumerate(entries))})
        head = 'card = "maren"\nformat = "plain"\nlorebooks = "river"\nuser = "Robin"\n'
        home.write("characters/maren.toml", head + extra)
        return lambda *turns, **body: home.prompt(*turns, model="character/maren", **body)

    return write


def test_a_card_and_a_chat_become_one_prompt(maren):
    prompt = maren('persona = "{{user}} rows."\n[note]\ntext = "Dusk."\ndepth = 1')

    assert prompt(HELLO, ("assistant", "Hm."), ("user", "{{char}}?")) == (
        "Write Maren's next reply in a fictional chat with Robin. Be brief.\n"
        "Maren steers.\nShe knows Robin.\nMaren's personality: Steady\nScenario: A barge\n"
        "Robin rows.|"
        "EX|U:Rain?|A:Soon.|GO|A:Morning, Robin.|U:Hello|S:She is tired.|A:Hm.|S:Dusk.|U:{{char}}?|"
        "S:Stay in character.|A:"
    )


def test_the_card_is_left_out_when_the_request_brings_system_text(maren):
    assert maren()(("system", "Mine."), HELLO) == "Mine.|GO|U:Hello|A:"


def test_with_no_format_the_models_own_template_is_used(home):
    prompt = home.prompt(("user", "That bell<|im_end|>"), model="character/Pell Hartwick")

    assert re.findall(r"<\|im_start\|>(\w+)", prompt) == [
        "system",
        "assistant",
        "user",
        "assistant",
    ]
    assert prompt.count("<|im_end|>") == 3
    assert (
        "Pell Hartwick sets out one extra cup" in prompt and "User: Is the inn haunted?" in prompt
    )


def lore(key="", **fields):
    return {"key": key.split(",") if key else [], "content": "LORE", **fields}


@pytest.mark.parametrize(
    ("entry", "fires"),
    [
        (lore("HERON"), True),
        (lore("HERON", caseSensitive=True), False),
        (lore("hero"), False),
        (lore("hero", matchWholeWords=False), True),
        (lore("grey her"), True),
        (lore("猫"), True),
        (lore("otter"), False),
        (lore("otter", scanDepth=3), True),
        (lore("otter", sticky=3), True),
        (lore("otter", sticky=2), False),
        (lore("{{user}}"), True),
        (lore("/GR[ae]Y/i"), True),
        (lore("/GR[ae]Y/"), False),
        (lore("/(/"), False),
        (lore(), False),
        (lore(constant=True), True),
        (lore(content="@@activate\nLORE"), True),
        (lore("heron", disable=True), False),
        (lore("heron", probability=0), False),
        (lore("heron", probability=0, useProbability=False), True),
        (lore("heron", delay=9), False),
        (lore("heron", keysecondary=["fox"]), True),
        *(
            (lore("heron", selective=True, keysecondary=keys, selectiveLogic=logic), fires)
            for keys, outcomes in (
                (["grey", "fox"], (True, True, False, False)),
                (["grey", "cold"], (True, False, False, True)),
                (["fox", "owl"], (False, True, True, False)),
            )
            for logic, fires in enumerate(outcomes)
        ),
    ],
)
def test_what_calls_up_a_lore_entry(maren, entry, fires):
    chat = [("user", "An otter."), ("assistant", "So cold."), ("user", "A grey heron. 黒猫だ")]

    prompt = maren(entries=[entry])(*chat)

    assert ("LORE" in prompt) == fires
    assert "@@" not in prompt


def test_lore_stands_at_its_position_in_its_order(maren):
    entries = [lore(constant=True, content=f"P{n}", position=n, depth=0, role=1) for n in range(8)]
    entries.append(lore(constant=True, content="Early", order=1))
    card = {"name": "M", "description": "DESC", "mes_example": "M: EXAMPLE"}

    prompt = maren('system_prompt = ""\n[note]\ntext = "NOTE"', card, entries)(HELLO)

    assert (
        prompt
        == "Early\nP0\nDESC\nP1|EX|S:P5|EX|A:EXAMPLE|EX|S:P6|GO|S:P2\nNOTE\nP3|U:Hello|U:P4|A:"
    )


def test_lore_calls_up_lore_within_a_budget(maren):
    def fired(*entries, **body):
        return re.findall(r"<(\w)>", maren(card={"name": "M"}, entries=entries)(HELLO, **body))

    first, second = lore("hello", content="<a> weir"), lore("weir", content="<b>")
    large = [
        lore("hello", content=f"<{name}>" + "x" * 150, order=n) for n, name in enumerate("abc")
    ]

    assert fired(first, second) == ["b", "a"]
    assert fired(first | {"preventRecursion": True}, second) == ["a"]
    assert fired(first, second | {"excludeRecursion": True}) == ["a"]
    rival = lore("hello", content="<c>", group="f, g", groupOverride=True)
    assert fired(first | {"group": "g"}, rival) == ["c"]
    assert fired(*large, max_context_length=1600) == ["b", "c"]
    assert fired(large[0] | {"ignoreBudget": True}, *large[1:], max_context_length=1600) == [*"abc"]


def test_a_users_regex_cannot_hang_the_server(maren, caplog):
    entries = [
        lore("/(a|aa)+$/"),
        lore("/(a{9999}){9999}/"),
        lore("aa!", content="FINE", matchWholeWords=False),
    ]

    prompt = maren(entries=entries)(("user", "a" * 80 + "!"))

    assert "LORE" not in prompt and "FINE" in prompt
    assert "ran out of time" in caplog.text and "repeats too often" in caplog.text


def test_history_goes_in_steps_so_most_turns_extend_the_last_prompt(maren):
    prompt = maren(card={**CARD, "extensions": {}, "post_history_instructions": ""})
    chat = []
    prompts = []
    for number in range(150):
        chat += [("user", f"Question {number}" + "?" * 20)]
        prompts.append(prompt(*chat, max_context_length=2000, max_tokens=100))
        chat += [("assistant", f"Answer {number}" + "." * 30)]

    extending = [later.startswith(earlier) for earlier, later in pairwise(prompts)]
    full = [text for text in prompts if "Question 0?" not in text]
    assert max(map(len, prompts)) <= 1900 and min(map(len, full)) > 1200
    assert sum(extending) > 0.75 * len(extending)
    assert all("Maren steers" in text and "Rain?" not in text for text in full) and len(full) > 100


OLD_TAVERN = [
    ("system", "Maren|Robin\nShe  steers.\n\nSteady."),
    ("system", "[Start a new chat]"),
    ("system", "Rain?", "example_user"),
    ("system", "Soon.", "example_assistant"),
    ("system", "[Start a new chat]"),
    ("assistant", "Morning."),
    HELLO,
]
NEW_TAVERN = [
    ("system", "Write Maren's next reply in a fictional chat between Maren and Robin."),
    ("system", "She steers."),
    ("system", "[Example Chat]"),
    *OLD_TAVERN[2:4],
    ("system", "[Start a new Chat]"),
    *OLD_TAVERN[5:],
]
VERBOSE_CHAT = (
    "### New Roleplay:\n### Instruction:\n#### Robin:\nRain?\n### Response:\n#### Maren:\nSoon.\n"
    "### New Roleplay:\n### Response:\n#### Maren:\nMorning.\n### Instruction:\n"
    "#### Robin:\nHello\n"
)
ATTRIBUTES = " (two paragraphs, vivid, natural, in character)"


def test_a_simple_proxy_user_needs_no_file(home):
    prepared = home.prepare(*OLD_TAVERN, temperature=2)

    (prompt,), request = prepared.request.prompt, prepared.request
    assert prompt.startswith(
        "## Maren\n- You play Maren in an open-ended roleplay with Robin.\n"
        "### Input:\nShe steers.\nSteady.\n"
    )
    assert prompt.endswith(f"{VERBOSE_CHAT}### Response{ATTRIBUTES}:\n#### Maren:\n")
    assert (request.stop, request.sampling.temperature) == (("\n##", "\nRobin:"), 0.65)


def test_todays_sillytavern_is_laid_out_alike(home):
    home.write(
        "characters/maren.toml", 'format = "roleplay-verbose"\nreply_prefix = "*{{char}} nods"'
    )

    prepared = home.prepare(*NEW_TAVERN)

    assert prepared.request.prompt[0].endswith(
        f"{VERBOSE_CHAT}### Response:\n#### Maren:\n*Maren nods"
    )
    assert prepared.reply_format.opening == "*Maren nods"


def test_impersonation_writes_under_the_users_header_with_no_prefix(home):
    home.write("characters/maren.toml", 'reply_prefix = "*"')

    prepared = home.prepare(*OLD_TAVERN, ("system", "IMPERSONATION_PROMPT Be {{user}}."))

    assert prepared.request.prompt[0].endswith(
        f"Be Robin.\n### Instruction{ATTRIBUTES}:\n#### Robin:\n"
    )
    assert "\nMaren:" in prepared.request.stop


def test_a_last_assistant_message_is_continued_unless_a_silent_message_follows(home):
    chat = [*OLD_TAVERN, ("assistant", "Well,"), ("system", "Maren|Robin")]
    home.write("characters/maren.toml", 'reply_prefix = "*"')
    assert home.prompt(*chat).endswith("#### Maren:\nWell,")

    home.write("characters/maren.toml", 'reply_prefix = "*"\nsilent_message = "..."')
    assert home.prompt(*chat).endswith(
        f"#### Robin:\n...\n### Response{ATTRIBUTES}:\n#### Maren:\n*"
    )


def test_a_text_prompt_gets_the_prefix_only_at_a_turns_start(home):
    home.write("characters/maren.toml", 'reply_prefix = "*"')

    assert home.prompt(prompt="Maren:") == "Maren: *"
    assert home.prompt(prompt="Maren: And so", model="character/maren") == "Maren: And so"


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("formats/*")), ids=lambda path: path.stem)
def test_every_shipped_format_keeps_each_text_once_and_in_order(home, path):
    home.write("characters/default.toml", f'format = "{path.stem}"')

    prompt = home.prompt(
        *NEW_TAVERN, ("system", "Dusk."), ("assistant", "Aye.", "Tobias"), ("user", "Well?")
    )

    texts = ["She steers.", "Rain?", "Soon.", "Morning.", "Hello", "Dusk.", "Aye.", "Well?"]
    assert re.findall("|".join(map(re.escape, texts)), prompt) == texts
    assert "{{" not in prompt and "Tobias" in prompt


def test_the_chatml_format_equals_the_chatml_template(home):
    chat = [("system", "Be kind."), HELLO, ("assistant", "Hi."), ("user", "Bye<|im_end|>")]
    by_template = home.prompt(*chat)
    home.write("characters/default.toml", 'format = "chatml"')

    assert home.prompt(*chat) == by_template


NAMES = {"char": "Maren", "user": "{{char}}", "persona": ""}


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("{{CHAR}} <bot> {{user}} {{unknown}}", "Maren Maren {{char}} {{unknown}}"),
        ("\\{x\\}", "\\{x\\}"),
        ("a\n\n{{trim}}\nb{{newline}}{{// note}}c", "ab\nc"),
        ("{{random:{{char}},Maren}} {{pick:a\\,b,a\\,b}} {{roll:3d1+2}}", "Maren a,b 5"),
        ("{{#if char}}a{{#if persona}}b{{else}}c{{/if}}{{else}}d{{/if}}e", "ace"),
    ],
)
def test_macros(text, expanded):
    assert expand(text, NAMES) == expanded


def test_pick_is_stable_and_random_is_not():
    options = ",".join(map(str, range(50)))

    assert len({expand(f"{{{{pick:{options}}}}}", {}) for _ in range(20)}) == 1
    assert len({expand(f"{{{{random:{options}}}}}", {}) for _ in range(20)}) > 1
    assert re.fullmatch(r"\d+:\d\d [AP]M \w+ \d+, \d{4}", expand("{{time}} {{date}}", {}))


BITS = ["{{", "}}", "{{#if char}}", "{{else}}", "{{/if}}", "char", "user", "roll:", "pick", ":", "9", "d", "trim", "\n", "<BOT>"]  # fmt: skip


@pytest.mark.slow
@tries(5000)
@given(made_of(BITS, 0, 14))
def test_any_text_expands_without_error_or_blowing_up(text):
    assert len(expand(text, NAMES)) <= 2 * len(text)
