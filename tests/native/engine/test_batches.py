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
