from collections import Counter
from functools import partial

import numpy as np
import pytest

from tapster.native.cache.planning.tuning import TUNING
from tapster.proxy.ahead import spare
from tests.support.chats import NOISE, distance_from_cold
from tests.support.frontend import Frontend, sentence

pytestmark = pytest.mark.slow

KINDS = ["llama", "sliding-window", "hybrid", "recurrent", "absolute"]


@pytest.fixture
def rig(rig):
    return partial(rig, ahead=True)


def take_turn(engine, frontend, number, **fields):
    """Returns the prompt."""
    prompt = frontend.send(sentence(("typed", number)))
    frontend.keep(reply := sentence(("reply", number)))
    engine.complete(prompt, forced=list(reply.encode()), **fields)
    return prompt


def talk(engine, frontend, turns=3, **fields):
    """Returns the last prompt."""
    return [take_turn(engine, frontend, number, **fields) for number in range(turns)][-1]


def latest_chat(engine):
    return [entry for entry in engine.cache.store.entries if not entry.is_provisional][-1]


def unknown_tokens(engine, typed):
    return len(engine.vocabulary.tokenize(f"{typed}<|im_end|>\n<|im_start|>assistant\n"))


@pytest.mark.parametrize("mode", ["exact", "splice"])
@pytest.mark.parametrize("kind", KINDS)
def test_after_a_pause_only_the_users_words_are_evaluated_and_the_reply_is_colds(rig, kind, mode):
    engine, frontend = rig(kind, cache={"mode": mode}), Frontend(note=sentence("note"))
    talk(engine, frontend)

    engine.heal()
    reply = engine.complete(frontend.send("Onward."), 6)

    assert reply.usage.evaluated_tokens == unknown_tokens(engine, "Onward.")
    assert reply.usage.moved_tokens == 0
    assert distance_from_cold(reply, rig(kind)) < NOISE
    assert (engine.ahead.agenda.used["guess"], engine.ahead.agenda.done["guess"]) == (1, 1)


def test_even_an_unlikely_guess_reads_all_the_text_after_its_lore_anew(rig):
    engine, frontend = rig(), Frontend(note_depth=5)
    for number in range(6):
        frontend.note = sentence(("lore", number))
        prompt = take_turn(engine, frontend, number, cache_mode="exact")
    engine.complete(prompt, forced=list(sentence(("reply", number)).encode()))

    engine.heal()
    frontend.note = sentence(("lore", 1))
    reply = engine.complete(frontend.send("Onward."), 6)

    assert reply.usage.evaluated_tokens == unknown_tokens(engine, "Onward.")
    assert reply.usage.moved_tokens == 0
    assert distance_from_cold(reply, rig()) < NOISE


@pytest.mark.parametrize("limit", [{"idle_seconds": 0}, {"ram_mib": 0}])
def test_nothing_is_guessed_without_idle_seconds_or_ram_for_the_real_chat(rig, limit):
    engine, frontend = rig(cache={"mode": "exact", **limit}), Frontend(note=sentence("note"))
    last = talk(engine, frontend)

    engine.heal()

    assert engine.ahead.agenda.done["guess"] == 0
    assert engine.complete(last).usage.evaluated_tokens == 1


@pytest.mark.parametrize("chats_that_fit", [1.1, 2.5, 50])
@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_guess_costs_the_real_chat_nothing(rig, kind, chats_that_fit, tmp_path):
    def evaluated_for_a_swipe(**cache):
        engine = rig(kind, cache={"mode": "exact", "disk_mib": 0, **cache})
        last = talk(engine, Frontend(note=sentence("note")))
        engine.heal()
        size = sum(block.size for block in latest_chat(engine).blocks)
        guessed = engine.ahead.agenda.done["guess"]
        return engine.complete(last).usage.evaluated_tokens, size / 2**20, guessed

    _, mib, _ = evaluated_for_a_swipe(idle_seconds=0)
    unguessed, _, _ = evaluated_for_a_swipe(idle_seconds=0, ram_mib=chats_that_fit * mib)
    evaluated, _, guessed = evaluated_for_a_swipe(ram_mib=chats_that_fit * mib)

    assert evaluated == unguessed == 1
    assert guessed or chats_that_fit < 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_guess_that_is_broken_off_anywhere_leaves_the_cache_right(rig, kind):
    cold, broken_off = rig(kind), 0
    for checks in (1, 30, 90, 200):
        engine, frontend = rig(kind, cache={"mode": "exact"}), Frontend(note=sentence("note"))
        talk(engine, frontend)
        countdown = iter(range(checks))
        engine.interrupted = lambda countdown=countdown: next(countdown, None) is None
        for _ in range(12):
            engine.idle_step()
        broken_off += bool(engine.scheduler.running)

        assert distance_from_cold(engine.complete(frontend.send("Onward."), 4), cold) < NOISE
    assert broken_off >= 2


def test_a_spliced_guess_that_is_broken_off_at_once_keeps_its_moved_keys_right(rig):
    engine, frontend = rig(layers=1), Frontend(note=sentence("note"))
    talk(engine, frontend)
    engine.interrupted = lambda: True
    while not any(lease.staged for lease in engine.scheduler.running.values()):
        assert engine.idle_step()
    engine.interrupted = lambda: False
    while engine.scheduler.running:
        engine.idle_step()

    reply = engine.complete(frontend.send("Onward."), 5)

    assert reply.usage.moved_tokens > 100
    assert distance_from_cold(reply, rig(layers=1)) < NOISE


def test_wherever_the_pause_ends_what_idle_work_has_gained_is_kept(rig):
    def evaluated_after(idle_steps):
        engine, frontend = rig(layers=1), Frontend(note=sentence("note"))
        for number in range(8):
            frontend.send(sentence(("early", number)))
            frontend.keep(sentence(("early reply", number)))
        for number in range(5):
            # The context is full, so each turn drops the oldest messages.
            del frontend.history[:2]
            take_turn(engine, frontend, number)
        engine.save()
        engine.context.step_size = 64
        is_unfinished = all(engine.idle_step() for _ in range(idle_steps))
        del frontend.history[:2]
        usage = engine.complete(frontend.send(sentence("last"))).usage
        return usage.evaluated_tokens, is_unfinished

    counts, is_unfinished = [], True
    while is_unfinished:
        count, is_unfinished = evaluated_after(3 * len(counts))
        counts.append(count)

    assert counts[-1] < counts[0] / 2
    # What is left of a guess that has nearly healed is too little to splice.
    assert max(counts - np.minimum.accumulate(counts)) < TUNING.least_saving


def test_neither_a_guess_nor_a_draft_reaches_the_disk_or_replaces_the_chat(rig, tmp_path):
    engine, frontend = rig(folder=tmp_path), Frontend(note=sentence("note"))
    talk(engine, frontend)
    engine.heal()
    latest = latest_chat(engine)
    engine.tell(frontend.send("A secret that is never sent."))
    engine.heal()

    engine.write_to_disk()

    written = [entry.tokens.tolist() for entry in engine.cache.store.disk.entries.values()]
    assert latest.tokens.tolist() in written and not latest.superseded
    assert written == [latest.tokens.tolist()]
    assert not any(b"secret" in bytes(token % 256 for token in tokens) for tokens in written)


def swiped_chat(engine, tokens=20, **fields):
    prompt = Frontend().send("Go on.")
    for _ in range(2):
        engine.complete(prompt, tokens, **fields)
    return prompt


def written_tokens(reply):
    return [token.id for event in reply.events[:-1] for token in getattr(event, "tokens", ())]


@pytest.mark.parametrize("kind", KINDS)
def test_after_one_swipe_the_next_is_ready_once_and_is_what_its_seed_writes(rig, kind):
    engine = rig(kind, speculate="off")
    prompt = swiped_chat(engine)
    engine.heal()

    ready = engine.submit(prompt, 20)

    assert not engine.scheduler.busy
    assert (ready.usage.reply_tokens, ready.usage.evaluated_tokens) == (20, 0)
    seeded = rig(kind, speculate="off").complete(prompt, 20, sampling={"seed": ready.done.seed})
    assert written_tokens(ready) == seeded.tokens
    assert engine.complete(prompt, 20).done.seed != ready.done.seed


def test_a_half_written_swipe_goes_on_and_can_be_stopped(rig):
    engine = rig(speculate="off")
    prompt = swiped_chat(engine, 200)
    while not any(job.reply_tokens > 50 for job in engine.scheduler.running):
        assert engine.idle_step()

    reply = engine.submit(prompt, 200)
    at_once = written_tokens(reply)
    for _ in range(20):
        engine.scheduler.step()
    reply.cancel()
    engine.run()

    assert len(at_once) >= 45 and written_tokens(reply)[: len(at_once)] == at_once
    assert (reply.done.finish, reply.usage.reply_tokens) == ("cancelled", 71)


def test_a_swipe_that_another_request_interrupts_starts_again_with_the_same_seed(rig):
    engine = rig()
    prompt = swiped_chat(engine, 200)
    while not any(job.reply_tokens > 5 for job in engine.scheduler.running):
        assert engine.idle_step()
    (seed,) = (job.sampler.seed for job in engine.scheduler.running)

    engine.complete("Which expression suits her?", 2)
    engine.heal()

    assert engine.submit(prompt, 200).done.seed == seed


@pytest.mark.parametrize(
    "change",
    [
        {"owner": "other"},
        {"sampling": {"temperature": 0.5}},
        {"sampling": {"seed": 1}},
        {"stop": ("x",)},
    ],
)
def test_a_ready_swipe_goes_to_no_other_request(rig, change):
    engine = rig()
    prompt = swiped_chat(engine)
    engine.heal()

    engine.complete(prompt, 20, **change)

    assert (engine.ahead.agenda.used["swipe"], engine.ahead.agenda.done["swipe"]) == (0, 1)


def test_no_swipe_is_written_before_one_was_asked_for_with_a_seed_or_once_forgotten(rig):
    engine = rig()
    talk(engine, Frontend())
    engine.heal()
    swiped_chat(engine, sampling={"seed": 4}, owner="seeded")
    engine.heal()
    assert engine.ahead.agenda.done["swipe"] == 0

    prompt = swiped_chat(engine, owner="gone")
    engine.heal()
    engine.forget("gone")

    assert engine.complete(prompt, 20, owner="gone").usage.cached_tokens == 0


def test_swipes_written_ahead_have_the_models_distribution(rig, monkeypatch):
    seeds = iter(range(10_000))
    monkeypatch.setattr(spare.secrets, "randbelow", lambda _: next(seeds))
    engine, sampling, draws = rig(), {"top_k": 6}, 400
    prompt = swiped_chat(engine, 1, sampling=sampling, logprobs=0)
    first = rig().complete(prompt).logprobs[0]
    counts = Counter()

    for _ in range(draws):
        engine.heal()
        counts.update(written_tokens(engine.submit(prompt, 1, sampling=sampling, logprobs=0)))

    likeliest = np.argsort(first)[-6:]
    expected = draws * np.exp(first[likeliest]) / np.exp(first[likeliest]).sum()
    assert engine.ahead.agenda.used["swipe"] == draws
    # The 99.9th percentile of chi-squared with five degrees of freedom.
    assert sum((counts[t] - e) ** 2 / e for t, e in zip(likeliest, expected, strict=True)) < 20.5


@pytest.mark.parametrize("kind", KINDS)
def test_a_swipe_that_is_asked_for_in_the_middle_of_a_step_is_still_its_seeds(rig, kind):
    engine = rig(kind, speculate="off")
    prompt = swiped_chat(engine, 40)
    while not any(job.reply_tokens > 15 for job in engine.scheduler.running):
        assert engine.idle_step()
    countdown = iter(range(20))
    engine.interrupted = lambda: next(countdown, None) is None
    engine.idle_step()

    reply = engine.complete(prompt, 40)

    seeded = rig(kind, speculate="off").complete(prompt, 40, sampling={"seed": reply.done.seed})
    assert engine.ahead.agenda.used["swipe"] == 1 and next(countdown, None) is None
    assert written_tokens(reply) == seeded.tokens
