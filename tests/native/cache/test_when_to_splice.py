"""When the cache splices, heals and writes."""

import pytest

from tapster.native.meters import Price
from tests.support.chats import chat, line, turn, with_lore, words

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("speed", "mode", "evaluated"),
    [(400, "auto", 137), (1500, "auto", 300), (20_000, "auto", 1297), (20_000, "splice", 137)],
)
def test_auto_splices_only_to_save_a_wait_and_spends_the_rest_on_seams(rig, speed, mode, evaluated):
    engine = rig(cache={"mode": mode, "noticed_seconds": 0.2})
    engine.set_prices(step=Price(unit=1 / speed))
    engine.complete(with_lore(0))

    assert engine.complete(with_lore(1)).usage.evaluated_tokens == pytest.approx(evaluated, abs=2)


@pytest.mark.parametrize("kind", ["llama", "sliding-window", "hybrid"])
def test_every_speaker_heals_despite_a_side_request(rig, kind):
    engine = rig(kind, cache={"mode": "splice"})
    prompts = [
        words("system", 40) + turn(speaker, 200) + chat("a", 10 + number)
        for number, speaker in enumerate("ABC")
    ]
    for prompt in (*prompts, words("Which expression suits this?", 150)):
        engine.complete(prompt)

    engine.heal()

    swipes = [engine.complete(prompt).usage for prompt in prompts]
    assert [(usage.moved_tokens, usage.evaluated_tokens) for usage in swipes] == [(0, 1)] * 3


def test_a_short_chat_splices_when_more_lore_leaves_than_text_stays(rig):
    engine, opening, rest = rig(), line("system", 30), words("card", 300) + chat("a", 3)
    engine.complete(opening + line("lore", 900) + rest)

    again = engine.complete(opening + rest + turn("new", 30)).usage
    excerpt = rig()
    excerpt.complete(opening + line("lore", 900) + rest)
    summary = excerpt.complete(line("Sum this up", 30) + rest).usage

    assert again.evaluated_tokens < 120
    assert summary.moved_tokens == 0 and "too small a part" in summary.no_splice_reason


def test_saved_cells_with_a_gap_are_never_restored_and_are_discarded(rig):
    engine = rig()
    engine.complete(chat("a", 10))
    engine.complete(chat("b", 10))
    damaged = engine.cache.store.entries[0]
    del damaged.extents[1]

    with pytest.raises(Exception, match="lacks some of its cells"):
        engine.complete(chat("a", 11))
    engine.cache.reset_pool()

    assert damaged not in engine.cache.store.entries
    assert engine.complete(chat("a", 11)).usage.cached_tokens <= 1


def test_the_latest_chat_is_written_first_and_old_versions_never(rig, tmp_path):
    engine = rig(folder=tmp_path)
    for prompt in (with_lore(0), with_lore(1), chat("b", 5)):
        engine.complete(prompt)

    assert [len(entry.tokens) for entry in engine.cache.store.worth_writing()] == [500, 1397]


def test_a_side_request_does_not_keep_a_chat_that_changed_at_its_start_from_healing(rig):
    engine = rig(cache={"mode": "splice"})
    for prompt in (words("lore", 20) + chat("a", 10), last := words("other", 20) + chat("a", 11)):
        engine.complete(prompt)
    engine.complete(words("Which expression suits this?", 150))

    engine.heal()

    assert engine.complete(last).usage.exact_tokens == len(last) - 1
