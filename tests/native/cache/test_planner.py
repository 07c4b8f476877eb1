from itertools import pairwise

import numpy as np
import pytest
from hypothesis import strategies as st

from tapster.native.cache.planning.matching import anchors_of
from tapster.native.cache.planning.plan import Source, SpliceRules, Tier
from tapster.native.cache.planning.planner import OTHER_CHAT, plan_reuse
from tapster.native.cache.planning.tuning import TUNING
from tapster.native.cache.pools.spacing import checkpoints_for, thin_out
from tests.support.chats import chat, turn, words
from tests.support.fuzzing import results
from tests.support.tiny_models import IM_END


def source(tokens, exact=None, tier=Tier.RAM, checkpoints=None):
    array = np.array(tokens, np.int32)
    return Source(
        array, anchors_of(array), len(tokens) if exact is None else exact, tier, checkpoints
    )


def plan(prompt, *sources, ban=None):
    return plan_reuse(np.array(prompt, np.int32), sources, SpliceRules(ban))


PLACES = st.integers(0, 1500)
CHANGES = st.lists(
    st.tuples(
        st.sampled_from(["insert", "delete", "move", "repeat"]), PLACES, PLACES, st.integers(1, 200)
    ),
    max_size=4,
)


def changed(tokens, changes, fresh):
    tokens = list(tokens)
    for kind, start, at, length in changes:
        start, at = start % (len(tokens) + 1), at % (len(tokens) + 1)
        span = tokens[start : start + length]
        if kind in ("delete", "move"):
            del tokens[start : start + length]
        if kind != "delete":
            tokens[at:at] = fresh(len(span)) if kind == "insert" else span
    return tokens or [0]


@st.composite
def situations(draw):
    """A prompt, and sources that are other changes of one text."""
    chance = draw(st.randoms(use_true_random=True))
    alphabet = range(draw(st.sampled_from([50_000, 50, 2, 1])))

    def fresh(count):
        return chance.choices(alphabet, k=count)

    base = fresh(draw(st.sampled_from([1500, 900, 40, 15, 1])))
    versions = [changed(base, changes, fresh) for changes in draw(st.lists(CHANGES, max_size=5))]
    sources = [
        source(v, draw(st.integers(0, len(v))), draw(st.sampled_from(Tier))) for v in versions
    ]
    return (
        changed(base, draw(CHANGES), fresh),
        sources,
        draw(st.sampled_from([None, None, "banned"])),
    )


def test_any_plan_reproduces_its_prompt():
    def moves(situation):
        prompt, sources, ban = situation
        versions = [stored.tokens.tolist() for stored in sources]

        made = plan(prompt, *sources, ban=ban)

        assert all(earlier.end <= later.target for earlier, later in pairwise(made.runs))
        for run in made.runs:
            assert run.length > 0 and run.origin >= 0 and run.end < len(prompt)
            assert versions[run.source][run.origin :][: run.length] == prompt[run.target : run.end]
            if run.target < made.exact:
                assert run.origin == run.target
                assert min(run.end, made.exact) <= sources[run.source].exact
                assert versions[run.source][: run.end] == prompt[: run.end]
        assert sum(max(0, min(run.end, made.exact) - run.target) for run in made.runs) == made.exact
        assert not ban or made.reused == made.exact
        return made.reused > made.exact

    assert results(situations(), moves, 1000)[True] > 80


CARD, LORE = words("card", 300), words("lore", 70)


@pytest.mark.parametrize(
    ("prompt", "new_tokens", "seams"),
    [
        (CARD + LORE + chat("a", 11), 170, 1),
        (CARD + chat("a", 9, first=2), 100, 1),
        (words("other card", 280) + chat("a", 11), 380, 1),
        (CARD + chat("a", 2, first=8) + chat("a", 8) + turn("new"), 100, 2),
        (CARD + chat("a", 7) + LORE + chat("a", 4, first=7), 170, TUNING.late_seam / TUNING.seam),
    ],
    ids=["insertion", "deletion", "another card", "move", "late change"],
)
def test_only_new_text_and_seams_are_evaluated(prompt, new_tokens, seams):
    made = plan(prompt, source(CARD + chat("a", 10)))

    assert len(prompt) - made.reused == pytest.approx(new_tokens + seams * TUNING.seam, abs=6)


def test_the_end_of_a_spliced_prompt_is_always_evaluated():
    prompt = CARD + chat("a", 9, first=1)

    assert plan(prompt, source(CARD + chat("a", 10))).runs[-1].end == len(prompt) - TUNING.tail


def test_each_speaker_reuses_its_own_history():
    other = source(words("other card", 300) + chat("a", 12), tier=Tier.POOL)
    own = source(CARD + chat("a", 10))

    runs = plan(CARD + chat("a", 12, first=1), other, own).runs

    assert [(run.source, round(run.length, -2)) for run in runs] == [(1, 300), (1, 900), (0, 200)]


def test_of_equal_runs_the_exact_one_wins():
    tokens = CARD + chat("a", 10)

    made = plan(CARD + LORE + chat("a", 11), source(tokens, exact=300), source(tokens))

    assert made.runs[-1].source == 1


def test_two_documents_under_one_instruction_are_not_one_chat():
    before, after = words("before", 300), words("after", 200)

    made = plan(before + words("second", 500) + after, source(before + words("first", 500) + after))

    assert (made.reused, made.no_splice_reason) == (300, OTHER_CHAT)


def test_text_that_another_chat_also_holds_is_not_taken_from_it():
    this, other = source(CARD + chat("a", 10)), source(CARD + chat("b", 10) + LORE)

    made = plan(CARD + LORE + chat("a", 11), other, this)

    assert {run.source for run in made.runs if run.target >= len(CARD)} == {1}


def test_a_small_saving_is_not_worth_a_splice():
    made = plan(CARD + LORE + chat("a", 1) + words("new", 30), source(CARD + chat("a", 1)))

    assert (made.reused, made.no_splice_reason) == (300, "it would save under 128 tokens")


def test_a_ban_is_given_as_the_reason_only_when_it_cost_something():
    stored = source(CARD + chat("a", 10))

    assert plan(CARD + LORE + chat("a", 11), stored, ban="seed").no_splice_reason == "seed"
    assert plan(CARD + chat("a", 11), stored, ban="seed").no_splice_reason is None


def test_a_source_with_checkpoints_goes_back_only_to_one():
    stored = source(chat("a", 10), checkpoints=(100, 700, 1000))

    assert plan(chat("a", 8) + turn("new"), stored, ban="hybrid").reused == 700


def test_checkpoints_follow_turn_ends_or_else_lines():
    def marks(tokens):
        return sorted(checkpoints_for(np.array(tokens, np.int32), {IM_END}, newline=10))

    long = marks([*chat("a", 60), 1, 2])

    assert marks(list(b"ab\ncd\nefg")) == [3, 6, 8]
    assert (len(long), long[0], long[-4:]) == (16, 100, [5800, 5900, 6000, 6001])
    assert thin_out(long, 2) == [100, 6001]
    assert thin_out(long, 0) == [6001]


@pytest.mark.parametrize("before", ["inserted", "edited"])
def test_a_later_passage_that_repeats_a_change_is_evaluated_again(before):
    fact, head, middle, end = words("fact", 10), chat("a", 2), chat("b", 4), chat("c", 8)
    old = [*head, *([*fact, 1] if before == "edited" else []), *middle, *fact, 1, *end]
    new = [*head, *fact, 2, *middle, *fact, 1, *end]
    echo = len(new) - len(end) - 11

    runs = plan(new, source(old)).runs

    assert not any(run.target < echo + 11 and echo < run.end for run in runs)
    assert (
        len(new) - sum(run.length for run in runs)
        <= 11 + TUNING.seam + TUNING.tail + TUNING.most_echo_tokens
    )


def test_a_late_run_keeps_its_wide_seam_where_a_better_match_overlaps_its_start():
    head, lore, end = CARD + chat("a", 10), LORE[:50], chat("a", 3, first=10)
    higher_up = source(CARD + chat("a", 9) + lore + turn(("a", 9)) + end, tier=Tier.POOL)
    other_lore = source(head + words("other lore", 60) + end)

    made = plan(head + lore + end + turn("new"), higher_up, other_lore)

    assert made.runs[-1].target >= len(head + lore) + TUNING.late_seam


@pytest.mark.parametrize("dropped", [0, 2])
def test_a_guess_with_the_right_lore_serves_though_it_dropped_other_messages(dropped):
    def version(first, lore):
        return CARD + chat("a", 20 - first, first) + lore + chat("a", 3, first=20)

    without_lore = source(version(1, []), tier=Tier.POOL)
    with_lore = source(version(dropped, LORE), exact=300)
    prompt = version(1, LORE) + turn("new")

    made = plan(prompt, without_lore, with_lore)

    assert made.runs[-1].source == 1
    assert len(prompt) - made.reused == pytest.approx(100 + TUNING.seam, abs=2)
