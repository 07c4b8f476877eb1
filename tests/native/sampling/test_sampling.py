from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapster.native.errors import EngineError, RequestError
from tapster.native.libllama.model import Model
from tapster.native.libllama.samplers import Candidates, LlamaSampler
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.request import Sampling
from tapster.native.sampling.cuts import top_k, top_p
from tapster.native.sampling.logprobs import with_logprobs
from tapster.native.sampling.penalties import Penalties
from tapster.native.sampling.sampler import Sampler
from tests.support.fuzzing import (
    tries,
)
from tests.support.tiny_models import EOS, VOCAB_SIZE

A, B, C, D, NEWLINE = b"abcd\n"
FALLING = {A: 0.5, B: 0.3, C: 0.15, D: 0.05}


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return Vocabulary(Model(tiny_model()))


def row(chances, offset=5.0):
    logits = np.full(VOCAB_SIZE, -np.inf, np.float32)
    logits[list(chances)] = np.log(list(chances.values())) + offset
    return logits


@pytest.fixture
def sampler(vocabulary):
    def make(prompt=b"z", **settings):
        tokens = np.array(list(prompt), np.int32)
        return Sampler(Sampling(**{"seed": 1, **settings}), vocabulary, tokens, 4096)

    return make


def shares(sampler, logits, draws=4000):
    counts = Counter(sampler.pick(logits) for _ in range(draws))
    return {token: count / draws for token, count in counts.items()}


def normalised(weights):
    total = sum(weights.values())
    return pytest.approx({token: weight / total for token, weight in weights.items()}, abs=0.03)


def powered(power, *tokens):
    return {token: FALLING[token] ** power for token in tokens or FALLING}


BELOW = {token: np.log(chance / 0.5) for token, chance in FALLING.items()}
ENTROPY = -sum(p * np.log(p) for p in FALLING.values()) / np.log(VOCAB_SIZE)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, FALLING),
        ({"temperature": 0}, {A: 1}),
        ({"temperature": 0.5}, powered(2)),
        ({"top_k": 2}, powered(1, A, B)),
        ({"top_p": 0.9}, powered(1, A, B, C)),
        ({"min_p": 0.5}, powered(1, A, B)),
        ({"min_p": 0.9, "min_keep": 3}, powered(1, A, B, C)),
        ({"typical": 0.2}, {B: 1}),
        ({"top_n_sigma": 1}, powered(1, A, B)),
        ({"xtc_probability": 1, "xtc_threshold": 0.1}, powered(1, C, D)),
        ({"dynatemp_range": 0.5}, powered(1 / (0.5 + ENTROPY))),
        ({"logit_bias": [(A, None), ("d", np.log(6))]}, {B: 0.3, C: 0.15, D: 0.3}),
        ({"temperature": 3, "top_p": 0.7}, powered(1 / 3, A, B)),
        (
            {"temperature": 3, "top_p": 0.7, "order": ("temperature", "top_p")},
            powered(1 / 3, A, B, C),
        ),
        ({"top_k": 1, "order": ("temperature",)}, FALLING),
        ({"top_a": 0.7}, powered(1, A, B)),
        ({"top_a": 0.5}, powered(1, A, B, C)),
        ({"top_a": 9, "min_keep": 2}, powered(1, A, B)),
        ({"smoothing_factor": 0.5}, {t: np.exp(-0.5 * below**2) for t, below in BELOW.items()}),
        (
            {"smoothing_factor": 0.1, "smoothing_curve": 2, "temperature": 0.5},
            {t: np.exp(-0.05 * (2 * d) ** 2 + 0.05 * (2 * d) ** 3) for t, d in BELOW.items()},
        ),
        ({"banned_phrases": ("A", "d")}, powered(1, B, C)),
    ],
)
def test_each_sampler_gives_its_distribution(sampler, settings, weights):
    assert shares(sampler(**settings), row(FALLING)) == normalised(weights)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_follows_its_target_surprise(sampler, version):
    logits = (-1.1 * np.log(np.arange(1, VOCAB_SIZE + 1))).astype(np.float32)

    def variety(tau):
        return len(shares(sampler(mirostat=version, mirostat_tau=tau, top_k=1), logits, 500))

    assert 1 < 3 * variety(1.5) < variety(5)


@tries(40)
@given(
    seed=st.integers(0, 2**32),
    spread=st.sampled_from([0.1, 2, 8]),
    k=st.integers(1, 2500),
    p=st.sampled_from([0.0, 0.3, 0.95]),
    keep=st.sampled_from([0, 20, 40]),
)
def test_our_cuts_keep_what_llama_cpps_keep(seed, spread, k, p, keep):
    chance = np.random.default_rng(seed)
    logits = (chance.normal(size=3000) * spread).astype(np.float32)
    logits[chance.integers(3000, size=100)] = -np.inf

    def theirs(*arguments):
        candidates = Candidates(len(logits))
        candidates.fill(logits)
        LlamaSampler.make(*arguments).apply(candidates)
        return set(candidates.ids.tolist())

    assert set(top_k(logits, k).tolist()) == theirs("top_k", k)
    # Sums round differently, which can move the edge by one token.
    assert len(set(top_p(logits, p, keep).tolist()) ^ theirs("top_p", p, keep)) <= (p > 0)


def test_adaptive_p_prefers_tokens_near_its_target(sampler):
    picked = shares(sampler(adaptive_target=0.15, adaptive_decay=0), row(FALLING))

    assert max(picked, key=picked.get) == C


@pytest.mark.parametrize("order", [("penalties", "top_k"), ("top_k", "penalties")])
@pytest.mark.parametrize(
    ("prompt", "settings", "offset", "token"),
    [
        (b"a", {"repeat_penalty": 1.2}, 5, B),
        (b"a", {"repeat_penalty": 1.1}, 5, A),
        (b"a", {"repeat_penalty": 1.2}, -5, B),
        (b"a", {"presence_penalty": 0.6}, 5, B),
        (b"aa", {"presence_penalty": 0.3}, 5, A),
        (b"aa", {"frequency_penalty": 0.3}, 5, B),
        (b"azz", {"presence_penalty": 1, "penalty_range": 3}, 5, B),
        (b"azz", {"presence_penalty": 1, "penalty_range": 2}, 5, A),
        (b"a", {"presence_penalty": 1, "penalty_range": 0}, 5, A),
        (b"a" + b"z" * 4000, {"presence_penalty": 1}, 5, B),
    ],
)
def test_penalties_reach_into_the_prompt(sampler, order, prompt, settings, offset, token):
    greedy = sampler(prompt, temperature=0, top_k=3, order=order, **settings)

    assert greedy.pick(row(FALLING, offset)) == token


@pytest.mark.parametrize(("z", "kept"), [(0.3, 1), (0.75, 2), (0.95, 3), (1, 6)])
def test_tail_free_cuts_where_the_curve_has_flattened(sampler, z, kept):
    # The second differences are 0.13, 0.01, 0.04 and 0.02, which add up as 65, 70, 90 and 100%.
    chances = dict(zip(b"abcdef", (0.48, 0.27, 0.19, 0.12, 0.09, 0.08), strict=True))

    assert set(shares(sampler(tail_free=z), row(chances), 1000)) == set(b"abcdef"[:kept])


@pytest.mark.parametrize(
    ("slope", "strengths"),
    [(0, [1, 1, 1, 1]), (1, [1, 1, 1, 1]), (0.25, [0.25, 0.25, 1, 1]), (3, [0, 0.2, 0.8, 1])],
)
def test_the_slope_weakens_the_penalty_on_older_tokens(slope, strengths):
    settings = Sampling(repeat_penalty=2, penalty_slope=slope, penalty_range=4)
    penalties = Penalties(settings, np.array(list(b"dabc"), np.int32), VOCAB_SIZE, None)
    logits = np.ones(VOCAB_SIZE, np.float32)

    penalties.accept(D)
    penalties.apply_to_row(logits)

    assert 1 / logits[[A, B, C, D]] - 1 == pytest.approx(strengths, abs=1e-6)


def test_the_penalty_window_slides_over_the_reply(sampler):
    greedy = sampler(temperature=0, presence_penalty=9, penalty_range=2)

    assert bytes(greedy.pick(row(FALLING)) for _ in range(6)) == b"abcabc"


@pytest.mark.parametrize(("penalize", "token"), [(True, A), (False, NEWLINE)])
def test_newlines_can_be_spared(sampler, penalize, token):
    greedy = sampler(b"\n", temperature=0, presence_penalty=1, penalize_newline=penalize)

    assert greedy.pick(row({NEWLINE: 0.6, A: 0.4})) == token


@pytest.mark.parametrize(
    ("prompt", "settings", "token"),
    [
        (b"wxya" + b"0123456789" * 200 + b"wxy", {}, B),
        (b"wxya----wxy", {"dry_range": 5}, A),
        (b"wxya----wxy", {"dry_range": 0}, A),
        (b"wxya----wxy", {"dry_allowed_length": 4}, A),
        (b"wxya----wxy", {"dry_breakers": ("x",)}, A),
    ],
)
def test_dry_breaks_a_repeated_run(sampler, prompt, settings, token):
    assert sampler(prompt, temperature=0, dry_multiplier=1, **settings).pick(row(FALLING)) == token


def test_the_end_can_be_banned_or_delayed(sampler):
    logits = row({EOS: 0.9, A: 0.1})
    delayed = sampler(temperature=0, min_tokens=2)

    assert sampler(temperature=0, ban_eos=True).pick(logits) == A
    assert [delayed.pick(logits) for _ in range(3)] == [A, A, EOS]


def test_a_seed_repeats_its_draws_and_no_seed_does_not(sampler):
    def draws(seed):
        made = sampler(seed=seed, xtc_probability=0.5)
        return [made.pick(row(FALLING)) for _ in range(60)]

    assert draws(0) == draws(0) != draws(1)
    assert draws(None) != draws(None)


def test_bad_bias_and_bad_logits_are_errors(sampler):
    with pytest.raises(RequestError, match="every token is banned"):
        sampler(logit_bias=[(token, None) for token in range(VOCAB_SIZE)])
    with pytest.raises(EngineError, match="not a number"):
        sampler().pick(np.full(VOCAB_SIZE, np.nan, np.float32))


@pytest.mark.parametrize("cut", [{"typical": 0}, {"xtc_probability": 1, "xtc_threshold": 0}])
def test_no_sampler_keeps_a_banned_token(sampler, cut):
    bans = [(token, None) for token in range(VOCAB_SIZE + 1) if token != D]

    assert sampler(logit_bias=bans, top_a=0.1, **cut).pick(row(FALLING)) == D


def test_logprobs_are_the_models_own(vocabulary):
    token = with_logprobs(D, row(FALLING), 2, vocabulary)

    assert np.exp(token.logprob) == pytest.approx(0.05)
    assert [(t.piece, round(np.exp(t.logprob), 4)) for t in token.alternatives] == [
        (b"a", 0.5),
        (b"b", 0.3),
    ]
