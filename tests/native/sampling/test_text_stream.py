import random

import pytest

from tapster.native.sampling.text_stream import TextStream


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


@pytest.mark.parametrize("seed", range(10))
def test_the_result_does_not_depend_on_where_bytes_are_split(seed):
    chance = random.Random(seed)

    def phrase(longest):
        return "".join(chance.choices("ab \né🦊", k=chance.randint(1, longest)))

    for _ in range(300):
        text, keep_stop = phrase(30), chance.random() < 0.3
        stops = [phrase(4) + phrase(1) for _ in range(chance.randint(0, 4))]
        raw = text.encode()
        cuts = sorted(chance.choices(range(len(raw)), k=chance.randint(0, len(raw))))
        pieces = [raw[a:b] for a, b in zip([0, *cuts], [*cuts, len(raw)], strict=True)]

        chunks, stop = stream(pieces, stops, keep_stop=keep_stop)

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
