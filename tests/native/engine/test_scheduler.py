import pytest

from tapster.native.errors import EngineError, PromptTooLong
from tapster.native.events import Progress
from tests.support.chats import NOISE, chat, distance_from_cold, words


def test_a_swipe_evaluates_one_token_and_keeps_the_answer(rig):
    engine, prompt = rig(), chat("a", 7)

    first = engine.complete(prompt, 20, sampling={"temperature": 0})
    swipe = engine.complete(prompt, 20, sampling={"temperature": 0})

    assert first.usage.evaluated_tokens == len(prompt)
    assert swipe.usage.evaluated_tokens == 1
    assert (swipe.logprobs == first.logprobs).all()


def test_the_longest_prefix_comes_from_any_recent_chat(rig):
    engine = rig()
    for name in "abcdefghijklmnopqrstu":
        engine.complete(chat(name, 5))

    reply = engine.complete(chat("a", 6))

    assert (reply.usage.exact_tokens, reply.usage.evaluated_tokens) == (500, 100)
    assert distance_from_cold(reply, rig()) < NOISE


def test_requests_share_batches_and_the_rest_queue(rig):
    engine, cold = rig(parallel=3), rig()
    replies = [engine.submit(words(number, 30), 40) for number in range(4)]

    for _ in range(25):
        engine.scheduler.step()

    assert [len(reply.tokens) > 20 for reply in replies] == [True, True, True, False]
    assert replies[3].events == []
    engine.run()
    assert [reply.usage.reply_tokens for reply in replies] == [40] * 4
    assert max(distance_from_cold(reply, cold) for reply in replies) < NOISE


def test_a_stream_moves_on_while_a_long_prompt_is_read(rig):
    engine = rig(batch_size=64)
    stream = engine.submit(words("short", 10), 500)
    engine.scheduler.step()
    long = engine.submit(chat("long", 12))

    while not long.tokens:
        engine.scheduler.step()

    assert len(stream.tokens) >= 1200 // 64


def test_a_swipe_does_not_wait_behind_a_cold_prompt(rig):
    engine = rig(batch_size=64)
    engine.complete(chat("known", 3))
    cold, swipe = engine.submit(chat("cold", 12)), engine.submit(chat("known", 3))

    engine.scheduler.step()

    assert swipe.tokens and not cold.tokens


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "hybrid", "sliding-window"])
@pytest.mark.parametrize("ram_mib", [0, 64])
def test_replies_that_outgrow_the_pool_are_parked_and_finish(rig, kind, ram_mib):
    engine, cold = rig(kind, ctx_size=1024, cache={"ram_mib": ram_mib}, speculate="off"), rig(kind)
    replies = [engine.submit(chat(name, 1), 600) for name in "abc"]
    parked, ended, decoded, decode = set(), [], [], engine.context.decode

    def counted(slices):
        decoded.extend(len(part.tokens) for part in slices)
        return decode(slices)

    engine.context.decode = counted

    while engine.scheduler.busy:
        engine.scheduler.step()
        parked |= {job for job in engine.scheduler.waiting if job.reply_tokens}
        ended += [r for r in replies if r not in ended and len(r.tokens) == 600]
    going_on = engine.complete([*ended[-1].job.prompt.tokens, *ended[-1].tokens])

    assert ended[-1].job in parked
    # The parked reply came back with all its cells, and left them in the cache.
    assert sum(decoded) == 3 * (100 + 599) + 1
    assert (going_on.usage.exact_tokens, going_on.usage.evaluated_tokens) == (699, 1)
    assert [reply.usage.reply_tokens for reply in replies] == [600] * 3
    assert max(distance_from_cold(reply, cold) for reply in replies) < NOISE


def test_an_abort_stops_within_a_slice_and_keeps_only_the_slices_done(rig):
    engine, prompt = rig(batch_size=128), chat("a", 6)
    aborted = engine.submit(prompt, 50)
    engine.scheduler.step()

    aborted.job.cancel()
    engine.run()
    again = engine.complete(prompt, 5)

    assert (aborted.done.finish, aborted.usage.evaluated_tokens) == ("cancelled", 128)
    assert again.usage.cached_tokens == 128
    assert distance_from_cold(again, rig()) < NOISE


def test_a_request_after_a_stop_does_not_continue_the_stopped_reply(rig):
    engine, prompt = rig(), chat("a", 3)
    stopped = engine.submit(prompt, 100)
    while len(stopped.tokens) < 10:
        engine.scheduler.step()
    stopped.job.cancel()

    again = engine.complete(prompt, 5)

    assert (again.usage.exact_tokens, again.usage.evaluated_tokens) == (len(prompt) - 1, 1)
    assert distance_from_cold(again, rig()) < NOISE


def test_lengths_are_exact_up_to_the_contexts_end(rig):
    engine = rig(ctx_size=300)

    limited, endless = engine.complete(words(1, 50), 7), engine.complete(words(2, 280), None)
    unread = engine.complete(words(3, 50), 0)

    assert (limited.done.finish, limited.usage.reply_tokens) == ("length", 7)
    assert (endless.done.finish, endless.usage.reply_tokens) == ("length", 20)
    assert (unread.usage.evaluated_tokens, unread.usage.reply_tokens) == (50, 0)
    with pytest.raises(PromptTooLong, match=r"300 tokens.*context of 300"):
        engine.submit(words(4, 300))


def test_progress_counts_up_to_the_whole_prompt(rig):
    reply = rig(batch_size=256).complete(chat("a", 6))

    steps = [event.processed for event in reply.events if isinstance(event, Progress)]

    assert steps == [0, 256, 512, 600]


def test_a_seed_gives_one_text_with_the_cache_off_whatever_came_before(rig):
    engine, sampling = rig(), {"seed": 42, "xtc_probability": 0.5}
    first = engine.complete(chat("a", 4), 40, sampling=sampling, cache_mode="off")
    for name in "bcd":
        engine.submit(chat(name, 3), 30)
    engine.run()

    later = engine.complete(chat("a", 4), 40, sampling=sampling, cache_mode="off")

    assert later.tokens == first.tokens
    assert (later.logprobs == first.logprobs).all()


def test_after_a_failure_saved_chats_still_serve(rig):
    engine = rig()
    engine.complete(chat("a", 5))
    failed = engine.submit(chat("b", 5), 50)
    engine.scheduler.step()

    engine.scheduler.fail_running(EngineError("out of luck"))
    reply = engine.complete(chat("a", 6))

    assert isinstance(failed.events[-1], EngineError)
    assert reply.usage.exact_tokens == 500
    assert distance_from_cold(reply, rig()) < NOISE


def test_filler_behind_a_short_slice_leaves_no_trace(rig):
    engine, cold = rig(ctx_size=4096), rig(ctx_size=4096, flash_attn="off")
    engine.complete(chat("a", 30))

    reply = engine.complete(chat("a", 30) + words("more", 50), 5)

    assert engine.context.padding.filler(49, 3049) == 15
    assert cold.context.padding is None
    assert distance_from_cold(reply, cold) < NOISE
