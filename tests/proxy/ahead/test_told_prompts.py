"""A frontend that says what it is about to send, and the budget that all idle work shares."""

from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from tapster.native.engine import upkeep
from tapster.native.request import EngineRequest
from tapster.proxy.ahead.typed import as_far_as
from tests.support.chats import NOISE, distance_from_cold
from tests.support.frontend import Frontend, sentence

MESSAGE = sentence("message", 12)


@pytest.fixture
def rig(rig):
    return partial(rig, ahead=True)


def prompt_with(frontend, typed):
    prompt = frontend.send(typed)
    frontend.history.pop()
    return prompt


def take_turn(engine, frontend, number):
    prompt = frontend.send(sentence(("typed", number)))
    frontend.keep(reply := sentence(("reply", number)))
    return engine.complete(prompt, forced=list(reply.encode()))


def talked(engine, turns=3):
    frontend = Frontend(note=sentence("note"))
    for number in range(turns):
        take_turn(engine, frontend, number)
    return frontend


def finish_reading(engine):
    while engine.scheduler.background_job:
        engine.idle_step()


def cached_texts(engine):
    entries, piece = engine.cache.store.entries, engine.vocabulary.piece
    return [b"".join(map(piece, entry.tokens.tolist())).decode() for entry in entries]


@pytest.mark.parametrize("kind", ["llama", "sliding-window", "hybrid", "recurrent"])
def test_after_typing_send_evaluates_one_token_and_the_reply_is_colds(rig, kind):
    engine = rig(kind, cache={"mode": "splice"})
    frontend = talked(engine)
    entries = len(engine.cache.store.entries)

    for length in (*range(0, len(MESSAGE), 5), len(MESSAGE)):
        engine.tell(prompt_with(frontend, MESSAGE[:length]))
        engine.heal()
    assert len(engine.cache.store.entries) <= entries + 1
    reply = engine.complete(frontend.send(MESSAGE), 6)

    assert (reply.usage.evaluated_tokens, reply.usage.moved_tokens) == (1, 0)
    assert distance_from_cold(reply, rig(kind)) < NOISE
    assert engine.ahead.agenda.done["guess"] == 0


@pytest.mark.parametrize("kind", ["llama", "sliding-window", "hybrid", "recurrent"])
def test_while_it_is_typed_only_the_new_letters_are_read_and_send_reads_the_end(rig, kind):
    engine = rig(kind)
    frontend, budget = talked(engine), engine.scheduler.budget
    spent = []
    for length in (*range(15, len(MESSAGE), 5), len(MESSAGE)):
        request = EngineRequest(prompt=(prompt_with(frontend, MESSAGE[:length]),))
        engine.tell(*as_far_as(MESSAGE[:length], request).prompt)
        engine.heal()
        spent.append(budget.spent_tokens)
    prompt = frontend.send(MESSAGE)
    reply = engine.complete(prompt, 6)

    # In this vocabulary a letter is a token.
    assert spent[-1] - spent[0] <= len(MESSAGE)
    assert reply.usage.evaluated_tokens <= len(prompt.rpartition(MESSAGE)[2]) + 1
    assert distance_from_cold(reply, rig(kind)) < NOISE


def test_each_of_several_possible_prompts_is_ready(rig):
    for chosen in range(3):
        engine = rig()
        frontend, prompts = talked(engine), []
        for number in range(3):
            frontend.card = sentence(("card", number), 20)
            prompts.append(prompt_with(frontend, MESSAGE))

        engine.tell(*prompts)
        finish_reading(engine)

        assert engine.complete(prompts[chosen]).usage.evaluated_tokens == 1


def test_an_edit_is_read_at_once_and_exactly_even_with_the_budget_spent(rig):
    engine = rig()
    frontend = talked(engine, 5)
    engine.scheduler.budget.spend(10**6, 0)
    frontend.history[5] = frontend.format.reply.format(sentence("edited"))

    engine.tell(prompt_with(frontend, MESSAGE))
    finish_reading(engine)
    reply = engine.complete(frontend.send(MESSAGE), 6)

    assert (reply.usage.evaluated_tokens, reply.usage.moved_tokens) == (1, 0)
    assert distance_from_cold(reply, rig()) < NOISE


def test_a_told_prompt_gives_way_to_another_caller_and_goes_on_from_where_it_was(rig):
    engine, prompt = rig(), Frontend().send(MESSAGE)
    engine.tell(prompt)
    for _ in range(2):
        engine.idle_step()

    other = engine.submit("Something else.", 5, owner="other")
    assert not engine.scheduler.running
    engine.run()
    engine.heal()

    assert other.done.finish == "length"
    assert engine.scheduler.budget.spent_tokens == len(engine.vocabulary.tokenize(prompt))
    assert engine.complete(prompt).usage.evaluated_tokens == 1


def test_a_request_lets_one_step_of_its_told_prompt_end_and_reads_the_rest_itself(rig):
    engine, prompt = rig(), Frontend().send(sentence("long", 100))
    engine.tell(prompt)
    engine.idle_step()
    assert engine.scheduler.running and not engine.scheduler.budget.spent_tokens

    usage = engine.complete(prompt).usage

    assert 0 < engine.scheduler.budget.spent_tokens < usage.evaluated_tokens
    assert engine.scheduler.budget.spent_tokens + usage.evaluated_tokens == usage.prompt_tokens


@pytest.mark.parametrize(
    ("being_read", "newer", "is_broken_off"),
    [
        (" So.", " So on.", True),
        (" So", " So on", False),
        (f" {MESSAGE}.", f" {MESSAGE} So.", False),
    ],
)
def test_newer_text_breaks_off_only_the_reading_of_an_outdated_end(
    rig, being_read, newer, is_broken_off
):
    engine, start = rig(), sentence("start", 20)
    engine.tell(start)
    finish_reading(engine)
    engine.tell(start + being_read)
    engine.idle_step()
    (job,) = engine.scheduler.running

    engine.tell(start + newer)

    assert job.cancelled == is_broken_off


def test_a_cancelled_background_request_ends_within_its_step(rig):
    engine = rig()
    engine.tell(sentence("start", 20))
    engine.idle_step()
    (job,) = engine.scheduler.running
    engine.interrupted = job.cancel

    engine.scheduler.step()

    assert engine.scheduler.budget.spent_tokens == 0


def test_text_that_was_typed_and_not_sent_is_forgotten(rig, monkeypatch):
    engine = rig()
    frontend = talked(engine)

    def holds(text):
        return any(text in cached for cached in cached_texts(engine))

    engine.tell(prompt_with(frontend, f"First secret. {MESSAGE}"))
    engine.heal()
    assert holds("First secret")
    engine.tell(prompt_with(frontend, "Second secret."))
    engine.heal()
    assert holds("Second secret") and not holds("First secret")
    monkeypatch.setattr(upkeep, "PROVISIONAL_SECONDS", 0)
    engine.heal()

    assert not holds("secret") and holds(sentence(("typed", 2)))


def test_a_chat_that_was_typed_word_by_word_is_not_kept_in_scraps(rig):
    engine = rig()
    frontend = talked(engine)
    frontend.note = None
    for length in range(0, 300, 3):
        typed = (MESSAGE * 9)[:length]
        frontend.card, other = sentence("card", 20), prompt_with(frontend, typed)
        engine.tell(other, "Another speaker. " + other)
        finish_reading(engine)

    assert max(len(entry.extents) for entry in engine.cache.store.entries) < 30


@pytest.mark.parametrize("mode", ["auto", "exact"])
def test_idle_work_stays_within_twice_the_prompts(rig, mode):
    engine, frontend, asked = rig(cache={"mode": mode}), Frontend(note_depth=5), 0
    for number in range(10):
        frontend.note = sentence(("lore", number % 5), 30)
        asked += take_turn(engine, frontend, number).usage.prompt_tokens
        engine.heal()

    assert asked < engine.scheduler.budget.spent_tokens <= 2 * asked


@pytest.mark.parametrize("idle_seconds", [None, 60])
def test_on_battery_it_only_heals_unless_a_time_is_set(rig, monkeypatch, idle_seconds):
    monkeypatch.setattr(psutil, "sensors_battery", lambda: SimpleNamespace(power_plugged=False))
    engine = rig(cache={"idle_seconds": idle_seconds})
    frontend = talked(engine, 4)
    assert engine.healer.unhealed

    engine.heal()
    assert not engine.healer.unhealed
    engine.tell(prompt_with(frontend, MESSAGE))
    engine.heal()

    provisional = [entry for entry in engine.cache.store.entries if entry.is_provisional]
    assert bool(provisional) == bool(idle_seconds)
