import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.traces import read_trace
from tapster.native.messages import MessageCutter
from tapster.proxy.ahead.guessing import MOST_GUESSES, guess_next
from tapster.proxy.ahead.turns import Turns
from tests.support.frontend import FORMATS, Frontend, sentence
from tests.support.fuzzing import (
    tries,
)


class Watcher:
    def __init__(self, endings=("<|im_end|>",)):
        self._cutter, self.turns = MessageCutter(endings), Turns()

    def guesses_after(self, prompt, reply):
        self.turns.record(self._cutter.cut(prompt), reply, None)
        chat = self.turns.current()
        return guess_next(chat, lambda text: len(text) // 4) if chat else []


def assert_foreseen(guesses, prompt, typed):
    assert guesses[0].text == prompt[: prompt.rindex(typed)].rstrip(" ")


@pytest.mark.parametrize("depth", [0, 1, 2, 4])
@pytest.mark.parametrize("name", FORMATS)
def test_a_note_is_foreseen_in_any_format_up_to_the_users_words(name, depth):
    frontend = Frontend(FORMATS[name], note="Keep it slow.", note_depth=depth)
    watcher, guesses = Watcher(FORMATS[name].endings), []

    for number in range(5):
        prompt = frontend.send(typed := sentence(("typed", number)))
        if number >= 2:
            assert_foreseen(guesses, prompt, typed)
        frontend.keep(reply := sentence(("reply", number)))
        guesses = watcher.guesses_after(prompt, f" {reply}\n")


@pytest.mark.parametrize(
    "written",
    [
        "<think>\nWhat now?\n</think>\n\n{}",
        "She must be kind.\n</think>\n{}",
        "<|channel>thought\nWhat now?<channel|>{}",
        "{} And then the reply ran out of",
    ],
)
def test_it_learns_what_the_frontend_cuts_from_a_reply(written):
    frontend, watcher = Frontend(), Watcher()

    for number in range(3):
        prompt = frontend.send(sentence(("typed", number)))
        frontend.keep(reply := sentence(("reply", number)))
        guesses = watcher.guesses_after(prompt, written.format(reply))

    assert_foreseen(guesses, frontend.send("Onward"), "Onward")


def test_reasoning_stays_if_the_frontend_keeps_it():
    frontend, watcher = Frontend(), Watcher()

    for number in range(3):
        prompt = frontend.send(sentence(("typed", number)))
        frontend.keep(reply := f"<think>{sentence(number)}</think>{sentence(-number - 1)}")
        guesses = watcher.guesses_after(prompt, reply)

    assert_foreseen(guesses, frontend.send("Onward"), "Onward")


def test_the_guess_follows_the_latest_swipe_and_its_continuation():
    frontend, watcher = Frontend(), Watcher()
    watcher.guesses_after(frontend.send("One."), sentence(1))
    frontend.keep(sentence(1))
    prompt = frontend.send("Two.")

    watcher.guesses_after(prompt, sentence(2))
    watcher.guesses_after(prompt, sentence(3))
    guesses = watcher.guesses_after(prompt + sentence(3), " More.")

    frontend.keep(sentence(3) + " More.")
    assert_foreseen(guesses, frontend.send("Onward"), "Onward")


def test_a_deleted_first_message_is_not_taken_for_a_full_context_for_long():
    frontend, watcher = Frontend(), Watcher()

    for number in range(6):
        if number == 2:
            del frontend.history[0]
        prompt = frontend.send(sentence(("typed", number)))
        frontend.keep(reply := sentence(("reply", number)))
        guesses = watcher.guesses_after(prompt, reply)

    assert_foreseen(guesses, frontend.send("Onward"), "Onward")


@pytest.mark.parametrize(
    ("name", "least_share"),
    [
        ("moving-note", 1),
        ("overflow", 1),
        ("group", 0.85),
        ("note-at-depth", 0.85),
        ("expressions", 0.85),
        ("group-with-note", 0.85),
        ("lore-at-depth", 0.75),
    ],
)
def test_recorded_chats_are_foreseen_from_the_fourth_turn_on(name, least_share):
    """The rest are the first message that drops out, and lore or a card that is new."""
    watcher, guesses, foreseen = Watcher(), [], []

    for number, turn in enumerate(read_trace(name)):
        if number >= 4 and turn.action in ("send", "group-next"):
            foreseen.append(any(turn.prompt.startswith(guess.text) for guess in guesses))
        guesses = watcher.guesses_after(turn.prompt, turn.reply)

    assert len(foreseen) >= 8 and sum(foreseen) >= least_share * len(foreseen)


def test_unrelated_prompts_are_no_chat():
    watcher = Watcher()

    for number in range(5):
        assert not watcher.guesses_after(Frontend(card=sentence(number)).send("Hello."), "Hi.")


@tries(40)
@given(st.randoms(use_true_random=True))
def test_any_run_of_requests_gives_a_few_distinct_chances(chance):
    cutter = MessageCutter(["<|im_end|>"])
    frontend, watcher = Frontend(chance.choice(list(FORMATS.values()))), Watcher()
    scraps = ["", "\n", "Yes.", "<|im_end|>", "\nRobin:", "</think>", "\n\n### ", "[/INST]"]

    for number in range(30):
        frontend.note = chance.choice([None, "Slow.", "Fast."])
        frontend.card = chance.choice([frontend.card] * 5 + [sentence(number), ""])
        if chance.random() < 0.3:
            del frontend.history[chance.randrange(len(frontend.history))]
            frontend.history = frontend.history[chance.randrange(3) :]
        prompt = frontend.send(chance.choice([*scraps, sentence(number)]))
        reply = "".join(chance.choices([*scraps, sentence(-number)], k=chance.randrange(4)))
        frontend.keep(reply)
        guesses = watcher.guesses_after(prompt, reply)

        assert "".join(cutter.cut(prompt)) == prompt
        assert len(guesses) <= MOST_GUESSES and sum(guess.chance for guess in guesses) < 1.001
