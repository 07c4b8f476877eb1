"""Every chat template in the pinned llama.cpp: no text is lost, misplaced or leaked."""

import re

import pytest

from tapster.native.sampling.grammar import Grammar
from tapster.presets.families import probing
from tapster.presets.families.tools.formats import heads_pattern
from tests.support.families import (
    ARGUMENTS,
    ASKED,
    RESULT,
    TAVERN,
    TOOLS,
    Speaker,
    calling,
    say,
    template_names,
)  # fmt: skip

pytestmark = pytest.mark.slow

ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
CLOSED = {"add_generation_prompt": False, "continue_final_message": False}
# The family's name in families.toml, and its call format.
NAMED = {
    "google-gemma-4-31B-it": ("Gemma 4", "gemma-4"),
    "openai-gpt-oss-120b": ("gpt-oss", "harmony"),
    "Qwen-Qwen3-0.6B": ("Qwen 3", "hermes"),
    "Qwen3.5-4B": ("Qwen 3", "qwen-coder"),
    "Qwen3-Coder": ("Qwen3-Coder", "qwen-coder"),
    "GLM-4.6": ("GLM", "glm"),
    "GLM-4.7-Flash": ("GLM", "glm"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("Mistral", "mistral"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("Magistral", "mistral"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("DeepSeek R1", "deepseek-r1"),
    "deepseek-ai-DeepSeek-V3.1": ("DeepSeek V", "deepseek-v3"),
    "deepseek-ai-DeepSeek-V3.2": ("DeepSeek V", "deepseek-v3-2"),
    "deepseek-ai-DeepSeek-V4": ("DeepSeek V", "deepseek-v4"),
    "NVIDIA-Nemotron-Nano-v2": ("Nemotron Nano 2", "nemotron-2"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("Nemotron 3", "qwen-coder"),
    "Kimi-K2-Instruct": ("Kimi K2", "kimi-k2"),
    "Kimi-K2-Thinking": ("Kimi K2 Thinking", "kimi-k2"),
    "Kimi-K3": ("Kimi K3", "kimi-k3"),
}


@pytest.fixture(scope="module", params=template_names())
def model(request, sandbox):
    return Speaker(request.param, sandbox)


def texts(prompt):
    return re.findall(r"Text\d", prompt)


def numbered(count):
    return [f"Text{number}" for number in range(1, count + 1)]


def thought_and_answer(model, prepared, **body):
    """As the template itself writes them, if it writes reasoning at all."""
    family, prompt = model.family, prepared.request.prompt[0]
    turn = say("assistant", "Answer", reasoning_content="Thought")
    written = model.prompt([*ASKED, turn], **body, **CLOSED)
    if written.startswith(prompt) and "Thought" in written:
        return written.removeprefix(prompt).partition("Answer")[0] + "Answer"
    opening = "" if prepared.request.thinking.is_open else family.open
    return f"{opening}Thought{family.close}{family.answer_start}Answer"


@pytest.mark.parametrize("switch", [{}, ON, OFF])
def test_sillytaverns_order_and_a_group_keep_every_text_in_its_place(model, switch):
    header = model.template._turn.header.strip()
    for length in (2, 4, 5, 8):
        prompt = model.prompt(TAVERN[:length], **switch)

        assert texts(prompt) == numbered(length)
        assert header in prompt.partition(f"Text{length}")[2]
    speakers = prompt.partition("Text6")[2].partition("Text7")[0]
    assert "Ada: Text6" in prompt and speakers.endswith("Bo: ")
    assert header in speakers or speakers == "\n\nBo: "


def test_a_prefill_and_another_speaker_go_on_in_the_answer(model):
    for chat in (TAVERN[:6], TAVERN[:7], [*ASKED, say("assistant", "Text3 ")]):
        prepared = model.prepare(chat)
        prompt = prepared.request.prompt[0]

        assert texts(prompt) == numbered(len(chat)) and prompt.endswith(chat[-1]["content"])
        assert model.read(prepared, "more").answer == "more"
        last_turn = prompt.rpartition(f"Text{len(chat) - 1}")[2]
        opened, closed = (
            last_turn.rfind(m.strip()) for m in (model.family.open, model.family.close)
        )
        assert opened <= closed


def test_reasoning_comes_apart_and_goes_back_as_history(model):
    prepared = model.prepare(ASKED, **ON)
    reply = thought_and_answer(model, prepared, **ON)
    read = model.read(prepared, reply)
    as_written = (model.family.open if prepared.request.thinking.is_open else "") + reply

    assert (read.reasoning, read.answer) == ("Thought", "Answer")
    for turn in (
        say("assistant", "Answer", reasoning_content="Thought"),
        say("assistant", as_written),
    ):
        prompt = model.prompt([*ASKED, turn, say("user", "Text3")], **ON)
        assert re.findall(r"Text\d|Answer\b", prompt.partition("Text1")[2]) == [
            "Text2",
            "Answer",
            "Text3",
        ]
        assert "ThoughtAnswer" not in prompt


def test_reasoning_is_switched_both_ways(model):
    on, off = (
        model.prepare(ASKED, reasoning_effort=level).request for level in ("high", "minimal")
    )
    opened, closed = (m.strip() for m in (model.family.open, model.family.close))
    on_end = on.prompt[0].partition("Text2")[2].rstrip()

    assert not off.thinking.is_open and off.thinking.budget == 0 and on.thinking.budget is None
    assert not re.search(f"{re.escape(opened)}\\s*{re.escape(closed)}", on_end)
    assert model.prompt(ASKED, **OFF) == off.prompt[0]
    if model.family.thinks and model.info.name in NAMED:
        assert on.prompt != off.prompt
    for level in ("low", "medium", "xhigh", "max"):
        request = model.prepare(ASKED, reasoning_effort=level, max_tokens=400).request
        is_told = request.prompt != model.prepare(ASKED, **ON).request.prompt
        budget = {"low": 100, "medium": 200}.get(level)
        assert request.thinking.budget == (
            None if is_told or level in model.family.efforts else budget
        )


@pytest.mark.parametrize(
    "begun",
    [say("assistant", "<think>Hmm,", name="Odile"), say("assistant", "", reasoning_content="Hmm,")],
)
def test_continue_goes_on_inside_the_reasoning(model, begun):
    prepared = model.prepare([*ASKED, begun])
    turn = prepared.request.prompt[0].partition("Text2")[2]
    read = model.read(prepared, f" so.{model.family.close}{model.family.answer_start}Answer")

    assert turn.endswith(f"{model.family.open}Hmm,") and turn.count(model.family.open.strip()) == 1
    assert (read.reasoning, read.answer) == ("so.", "Answer")


def test_a_round_of_tools_keeps_every_text(model):
    chat = [*ASKED, calling("Text3", reasoning_content="Thought"), RESULT]
    prompt = model.prompt(chat, tools=TOOLS, **ON)

    assert sorted(texts(prompt)) == numbered(4) and "Tells the forecast." in prompt
    assert re.search("Text2.*Os.*lo.*Text4", prompt, re.DOTALL)
    if model.family.thinks and model.info.name in NAMED and "R1" not in model.info.name:
        assert "Thought" in prompt or "reasoning_content" not in model.template.source


def test_a_call_as_the_template_writes_it_passes_the_grammar_and_is_read(model, shared_rig):
    form, prepared = model.template.call_format, model.prepare(ASKED, tools=TOOLS, **ON)
    written = model.prompt([*ASKED, calling(), RESULT], tools=TOOLS, **ON).partition("Text2")[2]
    call = written[re.search(heads_pattern(form.first, "weather"), written).start() :]
    end = (
        re.search(heads_pattern(form.end, ""), call).end()
        if form.end and form.arguments != "json"
        else call.index("]}") + 2
    )
    thinking, family = prepared.request.thinking, model.family
    thought = f"{'' if thinking.is_open else family.open}Thought{family.close}" * family.thinks
    reply = thought + call[:end]

    grammar = Grammar(prepared.request.constraint, shared_rig.vocabulary, thinking)
    for at, token in enumerate([*reply.encode(), shared_rig.vocabulary.eos]):
        assert grammar.allows(token), reply.encode()[: at + 1]
        grammar.accept(token)
    read = model.read(prepared, reply)
    assert (read.reasoning, read.answer) == ("Thought" * family.thinks, "")
    assert read.calls == [("weather", ARGUMENTS)]


@pytest.mark.parametrize("name", NAMED)
def test_todays_families_are_known_and_call_tools_their_own_way(sandbox, name):
    model, (title, calls) = Speaker(name, sandbox), NAMED[name]

    assert model.family.title.startswith(title) and model.template.call_format.name == calls


@pytest.mark.parametrize(
    "name", ["Qwen3.5-4B", "GLM-4.6", "MiniMax-M3", "openai-gpt-oss-120b", "Cohere2MoE"]
)
def test_markers_that_are_learned_agree_with_those_that_are_listed(sandbox, name):
    template = Speaker(name, sandbox).template
    learned, listed = probing.learn_family(template._plain_renderer), template.family

    assert learned.open.strip() == listed.open.strip()
    assert (learned.close + learned.answer_start).strip().startswith(listed.close.strip())
