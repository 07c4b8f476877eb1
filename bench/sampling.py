"""Time to sample one token from 131,000 logits, against llama.cpp's own chain."""

from types import SimpleNamespace

import numpy as np

from bench.overhead import median_seconds
from tapster.native.libllama.library import api
from tapster.native.libllama.samplers import Candidates
from tapster.native.request import Sampling
from tapster.native.sampling.sampler import Sampler
from tests.support.llama_source import llama_library

VOCABULARY = 131_000
_HISTORY = 4096
SETTINGS = {
    "SillyTavern's defaults": Sampling(repeat_penalty=1.1, top_p=0.95, min_p=0.01),
    "the same, penalty off": Sampling(top_p=0.95, min_p=0.01),
    "llama-server's defaults": Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05),
}


def _their_chain(settings: Sampling, history: np.ndarray) -> object:
    chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
    for stage in (
        api.llama_sampler_init_penalties(VOCABULARY, _HISTORY, settings.repeat_penalty, 0, 0),
        api.llama_sampler_init_top_k(settings.top_k),
        api.llama_sampler_init_top_p(settings.top_p, 0),
        api.llama_sampler_init_min_p(settings.min_p, 0),
        api.llama_sampler_init_temp(settings.temperature),
        api.llama_sampler_init_dist(1),
    ):
        api.llama_sampler_chain_add(chain, stage)
    for token in history.tolist():
        api.llama_sampler_accept(chain, token)
    return chain


def compare(settings: Sampling) -> tuple[float, float]:
    """llama.cpp's seconds and Tapster's. Both include filling the candidate array."""
    chance = np.random.default_rng(0)
    # Zipf's law, about as steep as a model's next token in prose.
    logits = chance.permutation(15 - 1.7 * np.log(np.arange(1, VOCABULARY + 1))).astype(np.float32)
    history = chance.integers(VOCABULARY, size=_HISTORY, dtype=np.int32)
    vocabulary = SimpleNamespace(size=VOCABULARY, endings=(), suppressed=(), newline=None)
    ours = Sampler(settings, vocabulary, history, 2 * _HISTORY)
    chain, candidates = _their_chain(settings, history), Candidates(VOCABULARY)

    def theirs() -> None:
        candidates.fill(logits)
        api.llama_sampler_apply(chain, candidates.pointer)
        api.llama_sampler_accept(chain, candidates.selected)

    rounds = [
        (median_seconds(theirs, 40), median_seconds(lambda: ours.pick(logits), 40))
        for _ in range(9)
    ]
    return tuple(np.median(rounds, axis=0))


def main() -> None:
    print("| samplers | llama.cpp, ms | Tapster, ms | ratio |\n|---|---|---|---|")
    for name, settings in SETTINGS.items():
        theirs, ours = compare(settings)
        print(f"| {name} | {1000 * theirs:.2f} | {1000 * ours:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    llama_library()
    main()
