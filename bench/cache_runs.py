"""Starts Tapster and llama-server alike, and plays recorded chats to them."""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench.new_tokens import new_tokens
from bench.peer import llama_server
from bench.replay import FirstToken, first_token, play, tokens_of
from bench.traces import CONTEXT, Turn
from tests.support.ahead_rig import AheadRig
from tests.support.models import one_layer_model, smol_model
from tests.support.server import COUNTING_FLAGS, ServerProcess, tapster

PEER_SETTINGS = ((), ("--cache-reuse", 32))
# Habits are learned on the first three turns, of which the lists leave one out.
LEARNED = slice(2, None)
# After a turn a server copies the chat to RAM, which would slow the next one's.
SETTLE_SECONDS = 0.2
_SWIPE = {"n_predict": 100, "ignore_eos": True, "temperature": 0.8}
_SWIPES = 4
# A new data folder has no record of the model yet.
SELF_CHECK_SECONDS = 120


@dataclass(frozen=True)
class Timed:
    """Each turn but the first, which is cold for all."""

    peer: list[FirstToken]
    ours: list[FirstToken]
    paused: list[FirstToken]


@dataclass(frozen=True)
class Bench:
    scratch: Path
    threads: int

    def flags(self, model: Path) -> tuple[object, ...]:
        return ("--model", model, "--ctx-size", CONTEXT, "--threads", self.threads)

    def ours(self, model: Path, folder: Path | None = None, pause: float = 0) -> ServerProcess:
        # Another server's turn must not be idle time to work in, or to take its cores.
        return self._tapster(model, folder, "--idle-seconds", max(0, pause - 0.5))

    def counting(self, *flags: object) -> ServerProcess:
        return self._tapster(one_layer_model(), None, *COUNTING_FLAGS, *flags)

    def _tapster(self, model: Path, folder: Path | None, *flags: object) -> ServerProcess:
        folder = folder or Path(tempfile.mkdtemp(dir=self.scratch))
        return tapster(folder, *self.flags(model), *flags)

    def peer(self, model: Path, setting: tuple[object, ...]) -> ServerProcess:
        return llama_server(self.scratch, *self.flags(model), *setting)

    def count(self, turns: list[Turn]) -> tuple[list[int], list[int], int]:
        """Each turn's new tokens, then the sums evaluated by each peer setting and by Tapster."""
        model = one_layer_model()
        with self.counting("--idle-seconds", 0) as server:
            new = new_in(server, turns)
            ours = evaluated(_replay(server, turns))
        peers = []
        for setting in PEER_SETTINGS:
            with self.peer(model, setting) as server:
                peers.append(evaluated(_replay(server, turns)))
        return new, peers, ours

    def idle_share(self, turns: list[Turn]) -> float:
        """The tokens evaluated in pauses as long as Tapster wants, over those of the prompts."""
        settings = {"ctx_size": CONTEXT, "threads": self.threads}
        with AheadRig(one_layer_model(), **settings) as rig:
            asked = 0
            for turn in turns:
                # `play` makes two requests of a turn, and each would add to the budget.
                length = len(rig.vocabulary.tokenize(turn.prompt))
                reply = rig.vocabulary.tokenize(turn.reply)[: CONTEXT - 2 - length]
                asked += rig.complete(turn.prompt, forced=reply).usage.prompt_tokens
                rig.heal()
            return rig.scheduler.budget.spent_tokens / asked

    def time(self, turns: list[Turn], setting: tuple[object, ...], pause: float) -> Timed:
        """The servers take turns, so that a slow minute on the machine falls on all."""
        model, timed = smol_model(), Timed([], [], [])
        with ExitStack() as stack:
            peer, ours = map(stack.enter_context, (self.peer(model, setting), self.ours(model)))
            paused = stack.enter_context(self.ours(model, pause=pause)) if pause else None
            if paused:
                wait_out(paused, SELF_CHECK_SECONDS)
            for turn in turns:
                timed.peer.append(play(peer, turn))
                timed.ours.append(play(ours, turn))
                if paused:
                    timed.paused.append(play(paused, turn))
                    wait_out(paused, pause)
        return Timed(timed.peer[1:], timed.ours[1:], timed.paused[1:])

    def whole_swipes(self, prompt: str, pause: float) -> tuple[float, float]:
        """Summed seconds for the second and later swipes, on llama-server and on Tapster."""
        sums = [0.0, 0.0]
        with self.peer(smol_model(), ()) as peer, self.ours(smol_model(), pause=pause) as ours:
            for number in range(2 + _SWIPES):
                for side, server in enumerate((peer, ours)):
                    started = time.perf_counter()
                    answer = server.post("/completion", prompt=prompt, **_SWIPE)
                    sums[side] += (time.perf_counter() - started) * (number >= 2)
                    assert answer["tokens_predicted"] == _SWIPE["n_predict"]
                wait_out(ours, pause)
        return sums[0], sums[1]

    def restart(self, turns: list[Turn]) -> tuple[float, float]:
        """Seconds for a chat's next turn after a restart, and for the same turn cold."""
        folder = self.scratch / "restart"
        with self.ours(smol_model(), folder) as server:
            play(server, turns[0])
        with self.ours(smol_model(), folder) as server:
            warm = first_token(server, turns[1].prompt)
            return warm.seconds, first_token(server, turns[1].prompt, cache_prompt=False).seconds

    def longest_wait_for_healing(self, turns: list[Turn]) -> float:
        """Seconds in the queue, for swipes that come while a spliced chat is being healed."""
        with tapster(self.scratch / "healing", *self.flags(smol_model())) as server:
            play(server, turns[0])
            waits = []
            for tenths in range(3, 12):
                timings = first_token(server, turns[1].prompt).timings
                assert timings["cache_moved_n"]
                waits.append(timings["queue_ms"] / 1000)
                time.sleep(tenths / 10)
            return max(waits[1:])


def wait_out(server: ServerProcess, pause: float) -> None:
    """Skips what is left of the pause once the engine has fallen quiet."""
    (engine,), deadline = server.engines(), time.monotonic() + pause
    while (left := deadline - time.monotonic()) > 0:
        if engine.cpu_percent(min(left, 0.5)) < 10:
            return


def new_in(server: ServerProcess, turns: list[Turn]) -> list[int]:
    texts = [(tokens_of(server, t.prompt), tokens_of(server, t.prompt + t.reply)) for t in turns]
    return list(new_tokens(texts))[1:]


def _replay(server: ServerProcess, turns: list[Turn]) -> list[FirstToken]:
    return [play(server, turn) for turn in turns][1:]


def evaluated(results: list[FirstToken]) -> int:
    return sum(result.timings["prompt_n"] for result in results)


def seconds(results: list[FirstToken]) -> float:
    return sum(result.seconds for result in results)
