"""llama-cpp-python's names, held against its own functions."""

import inspect

import pytest

from tapster.native.backend import ModelInfo
from tapster.native.chat import Message
from tapster.presets.families.chat_formats.named import chat_format
from tapster.presets.families.chat_template import ChatTemplate
from tests.support.llama_source import their_python

THEIRS = {
    name: formatter
    for name, handler in their_python("llama_cpp.llama_chat_format")
    .LlamaChatCompletionHandlerRegistry()
    ._chat_handlers.items()
    if (formatter := inspect.getclosurevars(handler).nonlocals.get("chat_formatter"))
}
CHAT = [("system", "S0"), ("user", "U1"), ("assistant", "A2"), ("user", "U3")]
# There theirs drops the caller's text, or differs from the layout that the model was trained on.
MENDED = {
    "alpaca": "S0\n\n### Instruction:\nU1\n\n### Response:\nA2\n\n### Instruction:\nU3\n\n### Response:\n",
    "gemma": "<start_of_turn>user\nS0\n\nU1<end_of_turn>\n<start_of_turn>model\nA2<end_of_turn>\n",
    "intel": "### System:\nS0\n### User:\nU1\n### Assistant:\nA2\n",
    "llama-2": "[INST] <<SYS>>\nS0\n<</SYS>>\n\nU1 [/INST] A2 </s><s>[INST] U3 [/INST]",
    "mistral-instruct": "[INST] S0\n\nU1 [/INST]A2</s>[INST] U3 [/INST]",
    "mistrallite": "<|system|>S0</s><|prompter|>U1</s><|assistant|>A2</s>",
    "open-orca": "S0<|end_of_turn|>\nUser: U1<|end_of_turn|>\nAssistant: A2",
    "openbuddy": "S0\n\nUser: U1\nAssistant: A2\nUser: U3\nAssistant:",
    "openchat": "S0<|end_of_turn|>GPT4 Correct User: U1<|end_of_turn|>GPT4 Correct Assistant: A2",
    "phind": "### System Prompt\nS0\n\n### User Message: U1\n\n### Assistant: A2",
    "saiga": "<s>system\nS0</s><s>user\nU1</s><s>bot\nA2</s>",
    "vicuna": "S0 USER: U1 ASSISTANT: A2</s>USER: U3 ASSISTANT:",
    "zephyr": "<|system|>\nS0</s>\n<|user|>\nU1</s>\n<|assistant|>\nA2</s>\n",
}


@pytest.mark.parametrize("name", THEIRS)
def test_each_name_lays_a_chat_out_and_loses_nothing(sandbox, name):
    template = ChatTemplate(
        ModelInfo("m", 512, 1, None, "<s>", "</s>", ()), sandbox, chat_format(name)
    )
    messages = [Message(role=role, content=text) for role, text in CHAT]

    prompt = template.render(messages, {})
    with_note = template.render(
        [*messages[:3], Message(role="system", content="N"), messages[3]], {}
    )

    assert len(THEIRS) == 23 and template.stops
    assert with_note.index("A2") < with_note.rindex("N", 0, with_note.index("U3"))
    if name in MENDED:
        assert prompt.startswith(MENDED[name]) and "U3" in prompt
    else:
        assert prompt == THEIRS[name](messages=[{"role": r, "content": t} for r, t in CHAT]).prompt
