"""One request inside the engine: turns logits into the reply's events."""

import time
from collections import deque
from collections.abc import Callable

from tapster.native.arrays import Logits
from tapster.native.cache.lease import Lease
from tapster.native.errors import TapsterError
from tapster.native.events import Done, Event, Finish, Progress, Text, Token, Usage
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.prompt import fit_prompt
from tapster.native.request import Request
from tapster.native.sampling.logprobs import with_logprobs
from tapster.native.sampling.sampler import Sampler
from tapster.native.text import TextStream

Emit = Callable[[Event | TapsterError], object]


class Job:
    def __init__(self, request: Request, vocabulary: Vocabulary, context: int, emit: Emit) -> None:
        """Raises `RequestError` for a request that the model cannot take."""
        self.request = request
        self.emit = emit
        self.prompt = fit_prompt(request, vocabulary, context)
        self.sampler = Sampler(request.sampling, vocabulary, self.prompt.tokens, context)
        room = context - len(self.prompt.tokens)
        self.max_tokens = room if request.max_tokens is None else min(room, request.max_tokens)
        self.lease: Lease | None = None
        self.cancelled = False
        self.reply_tokens = 0
        self._vocabulary = vocabulary
        self._text = TextStream(request.stop, keep_stop=request.keep_stop)
        # Tokens wait with their text, or their probabilities would give a stop string away.
        self._unsent: deque[tuple[int, Token]] = deque()
        self._queued = time.perf_counter()
        self._admitted: float | None = None
        self._prompt_done: float | None = None
        self._cache_seconds = 0.0

    def begin(self, open_lease: Callable[[], Lease]) -> None:
        self._admitted = time.perf_counter()
        self.lease = open_lease()
        self._cache_seconds = time.perf_counter() - self._admitted

    def report_progress(self) -> None:
        assert self.lease and self._admitted
        lease, seconds = self.lease, time.perf_counter() - self._admitted
        cached = lease.exact_tokens + lease.moved_tokens
        self.emit(Progress(lease.prompt_length, cached, lease.length, seconds))

    def accept(self, logits: Logits) -> Finish | None:
        """Samples and sends one token. Returns why the reply ends, if it does."""
        assert self.lease
        if self._prompt_done is None:
            self._prompt_done = time.perf_counter()
        if not self.max_tokens:
            return "length"
        token = self.sampler.pick(logits)
        self.reply_tokens += 1
        if finish := self._write(token, logits):
            return finish
        if self.reply_tokens == self.max_tokens:
            return "length"
        self.lease.append(token)
        return None

    def _write(self, token: int, logits: Logits) -> Finish | None:
        request, vocabulary = self.request, self._vocabulary
        piece = vocabulary.piece(token)
        if token in vocabulary.endings and request.stop_at_eos:
            self._send(self._text.feed(piece, visible=False))
            return "eos"
        if request.logprobs is None:
            chosen = Token(token, piece)
        else:
            chosen = with_logprobs(token, logits, request.logprobs, vocabulary)
        self._unsent.append((self._text.fed, chosen))
        visible = request.show_special or token not in vocabulary.controls
        self._send(self._text.feed(piece, visible=visible))
        return "stop" if self._text.stop else None

    def _send(self, text: str, *, last: bool = False) -> None:
        tokens = []
        while self._unsent and (last or self._unsent[0][0] < self._text.released):
            tokens.append(self._unsent.popleft()[1])
        if text or tokens:
            self.emit(Text(text, tuple(tokens)))

    def finish(self, finish: Finish) -> None:
        self._send(self._text.flush(), last=not self._text.stop)
        stop_string = (self._text.stop or "") if finish == "stop" else ""
        self.emit(
            Done(finish, self._usage(), self.sampler.seed, stop_string, self.prompt.cut_tokens)
        )

    def _usage(self) -> Usage:
        now = time.perf_counter()
        if self.lease is None or self._admitted is None:
            return Usage(len(self.prompt.tokens), queue_seconds=now - self._queued)
        prompt_done = self._prompt_done or now
        return Usage(
            prompt_tokens=len(self.prompt.tokens),
            reply_tokens=self.reply_tokens,
            exact_tokens=self.lease.exact_tokens,
            moved_tokens=self.lease.moved_tokens,
            evaluated_tokens=self.lease.evaluated_tokens,
            no_splice_reason=self.lease.no_splice_reason,
            queue_seconds=self._admitted - self._queued,
            prompt_seconds=prompt_done - self._admitted,
            cache_seconds=self._cache_seconds,
            reply_seconds=now - prompt_done,
        )
