import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapster.native.sampling.text_stream import TextStream
from tests.support.fuzzing import (
    in_pieces,
    tries,
)


def stream(pieces, stops, **options):
    text = TextStream(stops, **options)
    chunks = []
    for piece in pieces:
        chunks.append(text.feed(piece))
        if text.stop:
            break
    return [*chunks, text.flush()], text.stop


def expected(text, stops, keep_stop):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            return text[: end if keep_stop else end - len(stop)], stop
    return text, None


LETTERS = "ab \né🦊"


@pytest.mark.slow
@tries(3000)
@given(
    st.text(LETTERS, min_size=1, max_size=30),
    st.lists(st.text(LETTERS, min_size=2, max_size=5), max_size=4),
    st.booleans(),
    st.data(),
)
def test_the_result_does_not_depend_on_where_bytes_are_split(text, stops, keep_stop, data):
    chunks, stop = stream(data.draw(in_pieces(text.encode())), stops, keep_stop=keep_stop)

    assert ("".join(chunks), stop) == expected(text, stops, keep_stop)


def test_text_is_held_only_while_it_may_become_a_stop():
    chunks, _ = stream([b"Hi", b"!\nUs", b"ed to"], ["\nUser:"])

    assert chunks == ["Hi", "!", "\nUsed to", ""]


def test_a_hidden_piece_completes_a_stop_but_is_never_sent():
    text = TextStream(["\n<|a|>user"])

    sent = [text.feed(b"x\n"), text.feed(b"<|a|>", visible=False), text.feed(b"usual")]
    sent += [text.feed(b"\n"), text.feed(b"<|a|>", visible=False), text.feed(b"user")]

    assert "".join(sent) == "x\nusual"
    assert text.stop == "\n<|a|>user"


def test_a_byte_that_is_no_character_shows_as_a_replacement():
    assert "".join(stream([b"a\xff", b"b\xf0\x9f"], [])[0]) == "a\ufffdb"
