"""What the chat page asks for: groups, personas, no character, drafts and a chat's own settings."""

import pytest

from tapster.native.chat import Message
from tapster.presets.building import page_text
from tapster.presets.chat_setup import ChatSetup
from tapster.presets.request import Request
from tests.presets.test_building import PLAIN

GROUP = ("Ann", "Bo")
HELLO = ("user", "Hello")


@pytest.fixture
def ask(home):
    home.write("formats/plain.toml", PLAIN.replace("GO|", ""))
    for number, name in enumerate(GROUP, 1):
        home.write(f"cards/{name}.json", {"name": name, "description": f"{name} of {{{{group}}}}."})
        home.write(
            f"characters/{name}.toml",
            f'card = "{name}"\nformat = "plain"\nsystem_prompt = ""\nreply_prefix = "*"\n'
            f"[sampling]\nmax_tokens = {number}\ntop_k = {number}",
        )

    def prepare(character, *turns, prompt=(), **setup):
        keys = ("role", "content", "name")
        messages = tuple(Message(**dict(zip(keys, turn, strict=False))) for turn in turns)
        request = Request(prompt=prompt, messages=messages, setup=ChatSetup(character, **setup))
        return home.build(request)

    return prepare


@pytest.mark.parametrize("opening", [[], [("assistant", "")]])
def test_each_speaker_of_a_group_has_its_own_card_and_preset(ask, opening):
    chat = [HELLO, ("assistant", "Hi.", "Ann"), ("user", "And you?"), *opening]

    ann, bo = (ask(name.lower(), *chat, group=GROUP).request for name in GROUP)

    assert bo.prompt == ("Bo of Ann, Bo.|U:Hello|A:Ann: Hi.|U:And you?|A:Bo: *",)
    assert (bo.max_tokens, bo.stop, ann.max_tokens, ann.stop) == (2, ("\nAnn:",), 1, ("\nBo:",))


def test_a_group_in_the_models_own_template_names_every_speaker(ask):
    chat = [HELLO, ("assistant", "Hi.", "Ann"), ("assistant", "")]

    (prompt,) = ask("pell-hartwick", *chat, group=("Ann", "Pell Hartwick")).request.prompt

    assert prompt.endswith("assistant\nAnn: Hi.<|im_end|>\n<|im_start|>assistant\nPell Hartwick:")


def test_continue_has_no_prefix_and_impersonate_nothing_of_the_characters(ask):
    chat = [HELLO, ("assistant", "Well,")]

    going_on = ask("ann", *chat).request
    as_user = ask("ann", *chat, impersonates=True, draft="I think ").request

    assert going_on.prompt == ("Ann of Ann.|U:Hello|A:Well,",) and going_on.sampling.top_k == 1
    assert as_user.prompt == (
        "Ann of Ann.|U:Hello|A:Well,|S:Write the next message as User, not as Ann.|U:I think",
    )
    assert (as_user.max_tokens, as_user.sampling.top_k) == (None, 0)


def test_the_page_and_the_prompt_agree_on_the_user(ask, home):
    home.write("characters/default.toml", 'user = "Robin"\npersona = "{{user}} rows."')

    for setup, user, persona in (
        ({}, "Robin", "rows"),
        ({"user": "Kit", "persona": "{{user}} sails."}, "Kit", "sails"),
    ):
        assert page_text.names(home.library, ChatSetup("ann", **setup)) == {
            "char": "Ann",
            "user": user,
        }
        assert f"{user} {persona}." in ask("ann", HELLO, **setup).request.prompt[0]


def test_a_chat_with_no_character_and_a_story_get_nothing_added(ask, home):
    plain, told = ask("", HELLO), ask("", HELLO, system="Be brief.")
    story = ask("", prompt=("Once.\nAnn:",), settings={"top_k": "7"})

    assert plain.request.prompt == (home.prompt(HELLO),) and plain.preset is None
    assert told.request.prompt == (home.prompt(("system", "Be brief."), HELLO),)
    assert (story.request.prompt, story.request.sampling.top_k) == (("Once.\nAnn:",), 7)


def test_a_chats_own_settings_and_lore_lie_over_the_characters(ask, home):
    home.write("samplers/mine.toml", "top_k = 5\ntop_p = 0.5")
    home.write("lorebooks/mine.json", {"entries": [{"keys": ["hello"], "content": "LORE"}]})
    typed = {"top_p": "0,7", "thinking_budget": "1,000", "min_p": ""}

    request = ask("ann", HELLO, sampler="mine", lorebooks=("mine",), settings=typed).request

    assert (request.max_tokens, request.sampling.top_k, request.sampling.top_p) == (1, 5, 0.7)
    assert request.thinking.budget == 1000 and request.prompt[0].startswith("LORE\n")


def test_variables_go_from_a_message_to_the_prompt_and_back(ask, home):
    text, variables = page_text.expand_message(
        home.library, ChatSetup("ann"), "{{char}}{{setvar::n::4}}"
    )

    prepared = ask("ann", ("user", text), persona="{{incvar::n}}", variables=variables)

    assert prepared.request.prompt == ("Ann of Ann.\n5|U:Ann|A: *",)
    assert (variables, prepared.variables) == ({"n": "4"}, {"n": "5"})
