import pytest

from tapster.native.events import Text
from tapster.native.request import Thinking
from tapster.presets.replies.filters import FilterChain, Letters, Reasoning, WholeSentences
from tests.support.fuzzing import in_pieces, results


def run(make_rules, text):
    """The reasoning and the answer, which must be the same however the text is split."""

    def read(chunks):
        chain = FilterChain(make_rules())
        parts = [part for chunk in chunks for part in chain.run([Text(chunk, ())], last=False)]
        parts += chain.run([], last=True)
        return tuple("".join(p.text for p in parts if p.is_reasoning == r) for r in (True, False))

    (result,) = {read(text), *results(in_pieces(text), read, len(text))}
    return result


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('She nods. "Aye." Then she', 'She nods. "Aye."'),
        ("She nods. *Slowly* and, ", "She nods. *Slowly*"),
        ("She nods. Then…", "She nods. Then…"),
        ("She nods.\n", "She nods.\n"),
        ("No end in sight", "No end in sight"),
        ("Oh. And then", "Oh. And then"),
    ],
)
def test_an_unfinished_last_sentence_is_dropped(text, kept):
    assert run(lambda: [WholeSentences()], text) == ("", kept)


@pytest.mark.parametrize(
    ("text", "is_open", "parts"),
    [
        ("\n<think>\nHm </th\n</think>\n\nYes. <think>", False, ("Hm </th\n", "Yes. <think>")),
        (" Hm</think> Yes", True, (" Hm", "Yes")),
        ("<think>Cut off </thi", False, ("Cut off </thi", "")),
        (" <thin air", False, ("", " <thin air")),
        (" <th", False, ("", " <th")),
    ],
)
@pytest.mark.parametrize("keep", [True, False])
def test_reasoning_is_told_from_the_answer(text, is_open, parts, keep):
    assert run(lambda: [Reasoning(Thinking(is_open=is_open), keep=keep)], text) == (
        parts[0] * keep,
        parts[1],
    )


def test_letters_come_one_by_one():
    parts = FilterChain([Letters()]).run([Text("Hé!", ())], last=True)

    assert [part.text for part in parts] == ["H", "é", "!"]
