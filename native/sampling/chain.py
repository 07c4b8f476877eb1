"""Turns sampler settings into the chain of samplers that are switched on, in the caller's order."""

from functools import lru_cache, partial

from tapster.native.arrays import Tokens
from tapster.native.libllama.samplers import LlamaSampler, c_strings
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.request import SamplerName, Sampling
from tapster.native.sampling.cuts import AmongPossible, Cut, top_k, top_p
from tapster.native.sampling.penalties import Penalties
from tapster.native.sampling.shaping import Shaper, smooth, tail_free, top_a

Step = Penalties | Cut | AmongPossible | Shaper | LlamaSampler

_MIROSTAT_SAMPLE = 100
# Mirostat sets its own cut-off, so the other truncating samplers would fight it.
_MIROSTAT_SAMPLERS: tuple[SamplerName, ...] = ("penalties", "dry", "temperature")


def build_chain(
    settings: Sampling, vocabulary: Vocabulary, prompt: Tokens, context: int, seed: int
) -> list[Step]:
    """The last step selects the token."""
    order = _MIROSTAT_SAMPLERS if settings.mirostat else dict.fromkeys(settings.order)
    chain: list[Step | None] = []
    for name in order:
        if name == "penalties":
            chain.append(_penalties(settings, vocabulary, prompt))
        elif name == "dry":
            chain.append(_dry(settings, vocabulary, prompt, context))
        else:
            chain.append(_filter(name, settings, seed))
        if name == "temperature" and settings.smoothing_factor:
            shape = partial(
                smooth, factor=settings.smoothing_factor, curve=settings.smoothing_curve
            )
            chain.append(Shaper(shape))
    return [*filter(None, chain), _selector(settings, vocabulary.size, seed)]


def _penalties(settings: Sampling, vocabulary: Vocabulary, prompt: Tokens) -> Penalties | None:
    strengths = (settings.repeat_penalty, settings.presence_penalty, settings.frequency_penalty)
    if settings.penalty_range == 0 or strengths == (1, 0, 0):
        return None
    spared = None if settings.penalize_newline else vocabulary.newline
    return Penalties(settings, prompt, vocabulary.size, spared)


def _dry(
    settings: Sampling, vocabulary: Vocabulary, prompt: Tokens, context: int
) -> LlamaSampler | None:
    if settings.dry_range == 0 or not settings.dry_multiplier:
        return None
    reach = min(settings.dry_range or context, context)
    strength = (settings.dry_multiplier, settings.dry_base, settings.dry_allowed_length)
    sampler = _unused_dry(vocabulary, strength, reach, settings.dry_breakers).clone()
    for token in prompt[-reach:].tolist():
        sampler.accept(token)
    return sampler


@lru_cache(maxsize=8)
def _unused_dry(
    vocabulary: Vocabulary,
    strength: tuple[float, float, int],
    reach: int,
    breakers: tuple[str, ...],
) -> LlamaSampler:
    # Making one scans the whole vocabulary for each breaker, which would delay every first token.
    return LlamaSampler.make(
        "dry", vocabulary.handle, *strength, reach, c_strings(breakers), len(breakers)
    )


def _filter(name: SamplerName, settings: Sampling, seed: int) -> Step | None:
    make, keep = LlamaSampler.make, settings.min_keep
    match name:
        case "top_n_sigma" if settings.top_n_sigma:
            return make("top_n_sigma", settings.top_n_sigma)
        case "top_k" if settings.top_k:
            return Cut(partial(top_k, k=settings.top_k))
        case "top_a" if settings.top_a:
            return Shaper(partial(top_a, a=settings.top_a), keep)
        case "tail_free" if settings.tail_free < 1:
            return Shaper(partial(tail_free, z=settings.tail_free), keep)
        case "typical" if settings.typical < 1:
            return AmongPossible(make("typical", settings.typical, keep))
        case "top_p" if settings.top_p < 1:
            return Cut(partial(top_p, p=settings.top_p, min_keep=keep))
        case "min_p" if settings.min_p:
            return make("min_p", settings.min_p, keep)
        case "xtc" if settings.xtc_probability:
            chance = (settings.xtc_probability, settings.xtc_threshold)
            return AmongPossible(make("xtc", *chance, keep, seed))
        case "temperature" if settings.temperature != 1 or settings.dynatemp_range:
            dynamic = (settings.dynatemp_range, settings.dynatemp_exponent)
            return make("temp_ext", settings.temperature, *dynamic)
    return None


def is_greedy(settings: Sampling) -> bool:
    return settings.temperature == 0 and not settings.dynatemp_range


def _selector(settings: Sampling, vocabulary_size: int, seed: int) -> LlamaSampler:
    make, surprise = LlamaSampler.make, (settings.mirostat_tau, settings.mirostat_eta)
    if is_greedy(settings):
        return make("greedy")
    if settings.mirostat == 1:
        return make("mirostat", vocabulary_size, seed, *surprise, _MIROSTAT_SAMPLE)
    if settings.mirostat == 2:
        return make("mirostat_v2", seed, *surprise)
    if settings.adaptive_target is not None:
        return make("adaptive_p", settings.adaptive_target, settings.adaptive_decay, seed)
    return make("dist", seed)
