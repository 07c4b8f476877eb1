import pytest

from tapster.native.libllama.model import Model
from tapster.native.libllama.vocabulary import Vocabulary
from tests.support.llama_source import llama_source


@pytest.fixture(scope="module")
def regex_vocabulary():
    """This one splits words with std::regex."""
    path = llama_source() / "models/ggml-vocab-deepseek-llm.gguf"
    return Vocabulary(Model(path))


@pytest.mark.parametrize("unit", ["a", " ", "\n", "1", "!_", "猫", "\0"])
def test_an_endless_word_survives_tokenizing(regex_vocabulary, unit):
    text = f"Say {unit * 60_000} now"

    assert b"".join(map(regex_vocabulary.piece, regex_vocabulary.tokenize(text))) == text.encode()


def test_text_without_spaces_is_not_cut(regex_vocabulary):
    sentence = "今天河水很高，渡船十点开。"

    assert regex_vocabulary.tokenize(sentence * 200) == regex_vocabulary.tokenize(sentence) * 200
