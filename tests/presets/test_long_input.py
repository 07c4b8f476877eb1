"""Text far beyond the context is refused or cut without being tokenized whole."""

import asyncio
import random

import pytest

from tapster.native.backend import ModelInfo
from tapster.native.chat import Message
from tapster.native.engine.prompt import encode, fit_prompt
from tapster.native.errors import PromptTooLong
from tapster.native.request import EngineRequest, GenerationSettings
from tapster.presets.building.fitting import MessageCuts, fit_chat
from tapster.presets.building.layout import BoundTemplate
from tapster.presets.families.chat_template import CHATML, ChatTemplate


@pytest.fixture
def tokenized(shared_rig, monkeypatch):
    """The length of each text that is tokenized."""
    lengths, tokenize = [], shared_rig.vocabulary.tokenize
    monkeypatch.setattr(
        shared_rig.vocabulary,
        "tokenize",
        lambda text, **more: lengths.append(len(text)) or tokenize(text, **more),
    )
    return lengths


def test_a_huge_prompt_is_refused_or_cut_from_its_end(shared_rig, tokenized):
    vocabulary, text = shared_rig.vocabulary, "".join(f"{n} " for n in range(200_000))

    for fields in ({"prompt": (text,)}, {"memory": text, "cut_overflow": True}):
        with pytest.raises(PromptTooLong, match="has about") as refusal:
            fit_prompt(EngineRequest(**fields), vocabulary, 512)
        assert refusal.value.tokens == pytest.approx(len(text), rel=0.01)
    cut = fit_prompt(
        EngineRequest(prompt=(text,), memory="M", cut_overflow=True, max_tokens=12), vocabulary, 512
    )

    assert b"".join(map(vocabulary.piece, cut.tokens[-499:].tolist())).endswith(
        text[-490:].encode()
    )
    assert len(cut.tokens) == 500 and cut.cut_tokens == pytest.approx(len(text), rel=0.01)
    assert sum(tokenized) < len(text) // 50


def test_a_prompt_that_was_counted_is_not_tokenized_again(shared_rig, tokenized):
    encode(["Counted, and then started."], shared_rig.vocabulary, add_bos=True)
    fit_prompt(EngineRequest(prompt=("Counted, and then started.",)), shared_rig.vocabulary, 512)

    assert len(tokenized) == 1


class Counter:
    """A token is a word."""

    info = ModelInfo("m", 1000, 1, CHATML, "", "", ())
    read = 0

    async def count_tokens(self, text, *, add_bos):
        self.read += len(text)
        return len(text.split())


@pytest.mark.parametrize("count", [30, 60, 2000])
def test_a_chat_loses_as_little_as_will_do_and_only_its_end_is_counted(sandbox, count):
    chance, counter = random.Random(count), Counter()
    chat = [
        Message(role=("user", "assistant")[n % 2], content="word " * chance.randint(1, 80))
        for n in range(count + 1)
    ]
    cuts = MessageCuts(chat, BoundTemplate(ChatTemplate(counter.info, sandbox), {}, ()))

    prompt, cut_tokens = asyncio.run(fit_chat(cuts, GenerationSettings(max_tokens=100), counter))

    dropped, kept = len(chat) - len(prompt.messages), len(prompt.text.split())
    assert kept <= 900 < len(cuts.render(dropped - 1).text.split())
    assert kept + cut_tokens == pytest.approx(len(cuts.render(0).text.split()), rel=0.05)
    assert counter.read < 6 * len(prompt.text)
