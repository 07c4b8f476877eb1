import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapster.native.events import Text, Token
from tapster.native.sampling.phrase_guard import PhraseGuard
from tests.support.chats import NOISE, chat
from tests.support.fuzzing import (
    tries,
)
from tests.support.models import smol_model


def only(letters):
    return [(token, None) for token in range(258) if token not in set(letters)]


def written(reply):
    return [token.id for event in reply.events if isinstance(event, Text) for token in event.tokens]


@pytest.mark.parametrize("kind", ["llama", "hybrid", "sliding-window"])
@tries(3)
@given(chance=st.randoms(use_true_random=True), seed=st.integers(0, 99))
def test_no_phrase_gets_through_and_the_cells_match_what_was_sent(rig, kind, chance, seed):
    engine, prompt = rig(kind), chat("a", 2)
    phrases = ["".join(chance.choices("abcd", k=chance.randint(3, 4))) for _ in range(8)]
    sampling = {"banned_phrases": phrases, "logit_bias": only(b"abcdAB"), "seed": seed}

    reply = engine.complete(prompt, 120, sampling=sampling)
    next_turn = engine.complete(prompt + written(reply))

    assert len(reply.text) == reply.usage.reply_tokens == 120 < len(reply.tokens)
    assert not [phrase for phrase in phrases if phrase in reply.text.lower()]
    assert (reply.usage.evaluated_tokens, next_turn.usage.evaluated_tokens) == (200, 1)
    cold = rig(kind).complete(prompt + written(reply))
    assert np.abs(next_turn.logprobs - cold.logprobs).max() < NOISE


def test_a_phrase_is_caught_across_the_bytes_of_a_character(rig):
    sampling = {
        "banned_phrases": ["ÉA"],
        "logit_bias": only("aé".encode()),
        "seed": 1,
        "temperature": 50,
    }

    text = rig().complete(chat("a", 1), 400, sampling=sampling).text

    assert "é" in text and "a" in text and "éa" not in text


def test_bans_that_leave_one_way_out_take_bounded_time(rig):
    phrases = ["".join(letters) for letters in itertools.product("ab", repeat=6)]
    sampling = {"banned_phrases": phrases, "logit_bias": [*only(b"ab."), (ord("."), -30)]}

    reply = rig().complete(chat("a", 1), 100, sampling=sampling)

    assert len(reply.text) == 100 and max(map(len, reply.text.split("."))) < 6
    assert len(reply.tokens) < 8 * 100


def test_a_dead_end_does_not_end_the_reply(rig):
    engine = rig(smol_model(), ctx_size=512)
    prompt = "She closed her eyes. His eyes were open. " * 2 + "She closed"
    likely = [".", ",", " and", " to", " for", " as", " in", " again", " were", " tight", "\n"]
    phrases = [f"her eyes{ending}" for ending in likely] + [f"filler {n}" for n in range(489)]
    sampling = {"banned_phrases": phrases, "top_k": 3, "temperature": 0, "ban_eos": True}

    reply = engine.complete(prompt, 24, sampling=sampling)

    assert reply.usage.reply_tokens == 24 < len(reply.tokens)
    assert not [phrase for phrase in phrases if phrase in reply.text.lower()]


def test_a_ban_holds_only_where_its_phrase_began():
    pieces = [b" her", b" eyes", b".", b" his"]
    guard = PhraseGuard(["her eyes."], pieces.__getitem__)

    def push(*tokens):
        return [guard.push(Token(token, pieces[token])) for token in tokens]

    assert push(0, 1, 2) == [0, 0, 3]
    assert not guard.allows(0)
    assert push(3, 1, 2) == [0, 0, 0]
    assert guard.allows(0)
    assert [token.id for token in guard.release()] == [3, 1, 2]


@pytest.mark.slow
@tries(500)
@given(
    st.lists(st.text("abé", min_size=2, max_size=5), min_size=5, max_size=5),
    st.randoms(use_true_random=True),
)
def test_the_guard_releases_no_phrase_whatever_is_drawn(phrases, chance):
    pieces = [b"a", b"B", b"ab", b"ba", b"", b"\xc3", b"\xa9", b"\xa9a", b"-"]
    guard, sent = PhraseGuard(phrases, pieces.__getitem__), b""
    for _ in range(150):
        allowed = [token for token in range(len(pieces)) if guard.allows(token)]
        if not guard.push(Token(chance.choice(allowed), b"")):
            sent += b"".join(pieces[token.id] for token in guard.release())
    sent += b"".join(pieces[token.id] for token in guard.release(everything=True))

    assert len(sent) > 30
    assert not [phrase for phrase in phrases if phrase in sent.decode(errors="replace").lower()]
