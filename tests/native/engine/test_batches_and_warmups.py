import numpy as np
import pytest

from tapster.native.events import Scores
from tests.support.chats import NOISE, chat, distance_from_cold, words


@pytest.mark.parametrize("kind", ["llama", "hybrid", "sliding-window"])
def test_a_batch_evaluates_its_shared_prefix_once_and_matches_cold(rig, kind):
    engine, cold, prefix = rig(kind), rig(kind), chat("rules", 3) + words("lead", 7)

    replies = [engine.submit([*prefix, n, *words(n, 19)], 6, batch="b") for n in range(7)]
    widest = 0
    while engine.scheduler.busy:
        engine.scheduler.step()
        widest = max(widest, len(engine.scheduler.running))

    assert sum(reply.usage.evaluated_tokens for reply in replies) == len(prefix) + 7 * 20
    assert widest == 4
    assert max(distance_from_cold(reply, cold) for reply in replies) < NOISE


def test_the_prompts_of_a_batch_are_not_spliced_from_each_other(rig):
    engine, shared = rig(), chat("instruction", 5)
    engine.complete(words("one", 40) + shared)

    usage = engine.complete(words("two", 40) + shared, batch="b", is_one_of_many=True).usage

    assert (usage.moved_tokens, usage.no_splice_reason) == (
        0,
        "the prompts of a batch are not one chat",
    )


def test_a_scored_prompt_has_the_probabilities_of_writing_it(rig):
    engine, prompt = rig(), words("text", 30)
    written = engine.complete(prompt[:1], forced=prompt[1:]).logprobs

    reply = engine.complete(prompt, 0, score_prompt=True, logprobs=1)

    (scores,) = (event.tokens for event in reply.events if isinstance(event, Scores))
    assert [token.id for token in scores] == prompt and scores[0].logprob is None
    assert np.allclose([t.logprob for t in scores[1:]], written[range(29), prompt[1:]], atol=NOISE)


def test_a_warmup_gives_way_keeps_its_work_and_waits_its_turn(rig):
    engine, typed = rig(), chat("typed", 12)
    draft = engine.submit(typed, 50, is_warmup=True)
    engine.scheduler.step()

    other = engine.submit(chat("other", 1), 5)
    again = engine.submit(typed, 50, is_warmup=True)
    while not again.events:
        engine.scheduler.step()

    assert (draft.done.finish, other.done.finish) == ("cancelled", "length")
    engine.run()
    assert again.usage.exact_tokens == draft.usage.evaluated_tokens > 0
    assert again.usage.reply_tokens == 0


def test_warmups_replace_each_other_in_the_cache(rig):
    engine, history, message = rig(), chat("typed", 4), words("message", 60)

    for length in range(0, 60, 3):
        engine.complete(history + message[:length] + words("header", 6), is_warmup=True)

    assert len(engine.cache.store.entries) <= 2
