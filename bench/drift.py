"""How far a spliced reply's probabilities are from a cold one's, turn by turn.

The measure is the mean KL divergence over 32 tokens sampled from the reference at temperature 0.8.
"""

import argparse
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.quantized import q4_copy
from bench.traces import BUILT_IN, CONTEXT, Turn, read_trace, trace_names
from tapster.native.pinned import COMMIT
from tests.support.ahead_rig import AheadRig
from tests.support.models import smol_model
from tests.support.rig import Rig, mean_kl
from tests.support.work_folder import WORK_DIR

REPLY_TOKENS = 32
_REFERENCES = WORK_DIR / "references"


class Drift:
    def __init__(self, model: Path, threads: int | None, key_type: str) -> None:
        self._model = model
        types = {"cache_type_k": key_type, "cache_type_v": key_type}
        self._settings = {"ctx_size": CONTEXT, "threads": threads, **types}

    def rig(self, *, heal: bool = True, kind: type[Rig] = Rig) -> Rig:
        return kind(self._model, {"ram_mib": 4096, "heal": heal}, **self._settings)

    def _path(self, prompt: list[int]) -> Path:
        key = repr((COMMIT, self._model.name, self._settings["cache_type_k"], prompt))
        return _REFERENCES / f"{hashlib.sha256(key.encode()).hexdigest()}.npz"

    def reference(self, rig: Rig, prompt: list[int]) -> tuple[list[int], np.ndarray]:
        """Exact mode's reply, kept on disk. After healing it costs no second evaluation."""
        path = self._path(prompt)
        if not path.exists():
            sampling = {"temperature": 0.8, "seed": 0, "ban_eos": True}
            reply = rig.complete(prompt, REPLY_TOKENS, sampling=sampling, cache_mode="exact")
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, tokens=reply.tokens, logprobs=reply.logprobs.astype(np.float32))
        with np.load(path) as saved:
            return saved["tokens"].tolist(), saved["logprobs"]

    def healed(self, turns: list[Turn]) -> Iterator[float | None]:
        """One figure a turn; None where nothing was moved."""
        with self.rig() as rig:
            for turn in turns:
                prompt = rig.vocabulary.tokenize(turn.prompt)
                moved = rig.complete(prompt).usage.moved_tokens
                spliced = rig.set_aside()
                while rig.healer.unhealed:
                    rig.heal_slice(CONTEXT)
                tokens, reference = self.reference(rig, prompt)
                if moved:
                    reply = rig.complete_from(spliced, prompt, forced=tokens)
                    assert reply.usage.moved_tokens and reply.usage.evaluated_tokens == 1
                yield mean_kl(reference, reply.logprobs) if moved else None
                _add_reply(rig, turn)

    def never_healed(self, turns: list[Turn], *, guesses: bool) -> Iterator[float | None]:
        """With `guesses`, each pause is long enough to splice them, and too short to heal."""
        return self._as_sent(turns, heal=False, pauses=guesses)

    def paused(self, turns: list[Turn]) -> Iterator[float | None]:
        """Each pause is long enough for all idle work."""
        return self._as_sent(turns, heal=True, pauses=True)

    def _as_sent(self, turns: list[Turn], *, heal: bool, pauses: bool) -> Iterator[float | None]:
        with self.rig(heal=heal, kind=AheadRig) as rig, self.rig() as exact:
            for turn in turns:
                tokens, reference = self.reference(exact, rig.vocabulary.tokenize(turn.prompt))
                reply = rig.complete(turn.prompt, forced=tokens)
                yield mean_kl(reference, reply.logprobs) if reply.usage.moved_tokens else None
                rig.complete(turn.prompt + turn.reply, 0)
                if pauses:
                    rig.heal()

    def with_q4_weights(self, turns: list[Turn]) -> Iterator[float]:
        """No splice at all, against the same references."""
        with self.rig() as exact, Rig(q4_copy(self._model), **self._settings) as q4:
            for turn in turns:
                prompt = exact.vocabulary.tokenize(turn.prompt)
                tokens, reference = self.reference(exact, prompt)
                reply = q4.complete(prompt, forced=tokens, cache_mode="exact")
                yield mean_kl(reference, reply.logprobs)

    def floor(self, turn: Turn) -> float:
        """The reference against a run with the cache off: the noise of other batch sizes."""
        with self.rig() as rig:
            prompt = rig.vocabulary.tokenize(turn.prompt)
            tokens, reference = self.reference(rig, prompt)
            return mean_kl(
                rig.complete(prompt, forced=tokens, cache_mode="off").logprobs, reference
            )


def _add_reply(rig: Rig, turn: Turn) -> None:
    rig.complete(rig.vocabulary.tokenize(turn.prompt + turn.reply)[: CONTEXT - 1])


def _collect(label: str, figures: Iterator[float | None]) -> list[float]:
    print(f"{label}:", end="")
    measured = []
    for figure in figures:
        print(" -" if figure is None else f" {figure:.3f}", end="", flush=True)
        measured += [] if figure is None else [figure]
    summary = f"mean {np.mean(measured):.4f}, most {max(measured):.4f}" if measured else "all exact"
    print(f"\n{label}: {len(measured)} turns, {summary}")
    return measured


def _print_trend(figures: list[float]) -> None:
    late = figures[len(figures) // 2 :]
    if len(late) > 3:
        (slope, _), covariance = np.polyfit(range(len(late)), late, 1, cov=True)
        print(f"second half: {slope:+.5f} a turn, standard error {covariance[0, 0] ** 0.5:.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="traces to run (default: all)")
    parser.add_argument("--traces", type=Path, default=BUILT_IN)
    parser.add_argument("--turns", type=int, help="stop each trace early")
    parser.add_argument("--quick", action="store_const", const=4, dest="turns")
    parser.add_argument("--only", choices=["healed", "never-healed", "paused"])
    parser.add_argument("--guesses", action="store_true", help="never healed, but guessed ahead")
    parser.add_argument("--cache-type", default="f16")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--size", default="135M", help="of SmolLM2: 135M, 360M or 1.7B")
    parser.add_argument("--q4", action="store_true", help="also what Q4 weights cost")
    options = parser.parse_args()
    drift = Drift(smol_model(options.size), options.threads, options.cache_type)
    for name in options.names or trace_names(options.traces):
        turns = read_trace(name, options.traces)[: options.turns]
        if options.only == "paused":
            _collect(f"{name}, paused", drift.paused(turns))
        elif options.only != "never-healed":
            _collect(f"{name}, healed", drift.healed(turns))
            print(f"{name}, healed against the cache off, last turn: {drift.floor(turns[-1]):.4f}")
        if options.q4:
            _collect(f"{name}, Q4 weights", drift.with_q4_weights(turns[1:]))
        if options.only == "never-healed" or (name == "long" and not options.only):
            figures = drift.never_healed(turns, guesses=options.guesses)
            _print_trend(_collect(f"{name}, never healed", figures))


if __name__ == "__main__":
    main()
