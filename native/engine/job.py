"""One request inside the engine: turns logits into the reply's events."""

import threading
import time
from collections import deque

from tapster.native.adapters import Adapters
from tapster.native.arrays import Logits
from tapster.native.cache.gallery import Gallery
from tapster.native.cache.lease import Lease
from tapster.native.cache.planning.changes.review import Sender
from tapster.native.engine.prompt import fit_prompt
from tapster.native.events import (
    Done,
    EventSink,
    Finish,
    Progress,
    Scores,
    Text,
    Token,
    Usage,
)
from tapster.native.fidelity.drift import AUDITED_TOKENS
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.request import EngineRequest
from tapster.native.sampling.logprobs import with_logprobs
from tapster.native.sampling.phrase_guard import PhraseGuard
from tapster.native.sampling.sampler import Sampler
from tapster.native.sampling.text_stream import TextStream
from tapster.native.sampling.thinking_budget import ThinkingBudget


def _longest_reply(request: EngineRequest, room: int) -> int:
    if request.background and request.background.reply_seed is None:
        return 0
    return room if request.max_tokens is None else min(room, request.max_tokens)


class Job:
    def __init__(
        self,
        request: EngineRequest,
        vocabulary: Vocabulary,
        context: int,
        events: EventSink,
        *,
        cuts_in_steps: bool = False,
        adapters: Adapters = (),
        gallery: Gallery | None = None,
    ) -> None:
        """Raises `RequestError` for a request that cannot run."""
        # Both are None for a request that somebody waits for.
        self.need = request.background.need if request.background else None
        self.reply_seed = request.background.reply_seed if request.background else None
        self.is_forgotten = False
        self.request, self._context = request, context
        self.events, self.adapters = events, adapters
        self.prompt = fit_prompt(
            request, vocabulary, context, in_steps=cuts_in_steps, gallery=gallery
        )
        thinking, self._grammar = request.thinking, None
        if request.constraint:
            # Imported late, as most servers never hold a reply to anything.
            from tapster.native.sampling.grammar import Grammar

            self._grammar = Grammar(request.constraint, vocabulary, thinking)
        self.sampler = Sampler(
            request.sampling,
            vocabulary,
            self.prompt.text_tokens,
            context,
            self._grammar,
            self.reply_seed,
        )
        self._markup = self._grammar.markup_tokens if self._grammar else frozenset()
        self._markup |= vocabulary.controls_in(thinking.markers) if thinking else set()
        self._budget = ThinkingBudget(thinking, vocabulary) if thinking else None
        first = int(self.prompt.text_tokens[0])
        self._scores = [Token(first, vocabulary.piece(first))]
        self.max_tokens = _longest_reply(request, room=context - self.prompt.cells)
        self.lease: Lease | None = None
        self._cancelled = threading.Event()
        self._reply: list[int] = []
        self._vocabulary = vocabulary
        banned = request.sampling.banned_phrases
        self._guard = PhraseGuard(banned, self._visible_piece) if banned else None
        self._text = TextStream(request.stop, keep_stop=request.keep_stop, thinking=thinking)
        # Tokens wait with their text, or their probabilities would give a stop string away.
        self._unsent: deque[tuple[int, Token]] = deque()
        self._queued = time.perf_counter()
        self._admitted: float | None = None
        self._prompt_done: float | None = None
        self._cache_seconds = 0.0

    @property
    def reply_tokens(self) -> int:
        return len(self._reply)

    @property
    def is_writing(self) -> bool:
        return self._prompt_done is not None

    @property
    def sender(self) -> Sender:
        request, texts = self.request, self.request.system_texts
        room = request.prompt_room(self._context)
        limit = room if request.context_limit else min(room, Sender.limit)
        return Sender(limit, (request.memory, *(texts or ())), texts is not None, request.edition)

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    def cancel(self) -> None:
        """Safe on any thread."""
        self._cancelled.set()

    def forget(self) -> None:
        self.is_forgotten = True
        if self.lease:
            self.lease.entry.may_be_written = False

    def begin(self, lease: Lease, admitted: float) -> None:
        """`admitted` is when the job left the queue, before the cache worked on it."""
        self.lease, self._admitted = lease, admitted
        self._cache_seconds = time.perf_counter() - admitted
        lease.entry.may_be_written = self.request.may_be_stored and not self.is_forgotten
        # A model with checkpoints would otherwise go back to the prompt at every rewind.
        lease.rewinds = self._guard is not None
        self.report_progress()

    def report_progress(self) -> None:
        assert self.lease and self._admitted
        lease, seconds = self.lease, time.perf_counter() - self._admitted
        cached = lease.exact_tokens + lease.moved_tokens
        self.events.append(Progress(lease.prompt_length, cached, lease.length, seconds))

    def score(self, logits: Logits) -> Finish | None:
        """Takes the logits that come before the prompt's next token."""
        self._scores.append(self._described(int(self.prompt.tokens[len(self._scores)]), logits))
        return None

    def accept(self, logits: Logits) -> Finish | None:
        """Samples and sends one token. Returns why the reply ends, if it does."""
        assert self.lease
        if self._prompt_done is None:
            self._prompt_done = time.perf_counter()
            if self.request.score_prompt:
                self.events.append(Scores(tuple(self._scores)))
        if self._grammar and self._grammar.is_complete:
            return "eos"
        if not self.max_tokens:
            return "length"
        audited = self.lease.entry.spliced_reply
        if audited and self.reply_tokens < AUDITED_TOKENS:
            audited.note(self.lease.goal_length, logits)
        due = self._due_token()
        token = self._pick(logits) if due is None else self.sampler.take(due)
        self._reply.append(token)
        if token in self._vocabulary.endings and (self.request.stop_at_eos or self._grammar):
            self._write_held()
            if self._text.stop:
                return "stop"
            self._send(self._text.feed(self._vocabulary.piece(token), visible=False))
            return "eos"
        if self.request.logprobs_after_samplers and self.request.logprobs is not None:
            logits = self.sampler.chances_of_last_pick(token)
        chosen = self._described(token, logits)
        if self._guard is None or due is not None or not self._is_guarded(token):
            self._write([chosen])
        elif taken_back := self._guard.push(chosen):
            del self._reply[-taken_back:]
            self.sampler.restart(self._reply)
            self.lease.goal_length -= taken_back - 1
            return None
        else:
            self._write(self._guard.release(everything=self.reply_tokens == self.max_tokens))
        if self._text.stop:
            return "stop"
        if self._grammar and self._grammar.is_complete:
            return "eos"
        if self.reply_tokens == self.max_tokens:
            return "length"
        self.lease.append(token)
        return None

    def _due_token(self) -> int | None:
        """The next token of the marker that closes the reasoning, if its budget is spent."""
        if self._budget is None:
            return None
        if self._text.is_reasoning:
            is_holding = self._guard is not None and self._guard.is_holding
            self._budget.spend(may_close=self._text.can_be_interrupted and not is_holding)
        due = self._budget.due
        # A caller's own grammar may have other plans for the block.
        if due and self._grammar and not self._grammar.allows(due[0]):
            due.clear()
        return due.popleft() if due else None

    def _pick(self, logits: Logits) -> int:
        if self._budget and self._text.is_reasoning:
            logits = self._budget.closing_before_calls(logits)
        guard = self._guard
        if guard is None:
            return self.sampler.pick(logits, None)
        self.sampler.bans_letters = guard.is_holding or not self._text.is_shielded()
        return self.sampler.pick(logits, lambda t: not self._is_guarded(t) or guard.allows(t))

    def _is_guarded(self, token: int) -> bool:
        """Whether banned phrases hold for this as the next token."""
        assert self._guard
        return self._guard.is_holding or not self._text.is_shielded(self._vocabulary.piece(token))

    def _described(self, token: int, logits: Logits) -> Token:
        if self.request.logprobs is None:
            return Token(token, self._vocabulary.piece(token))
        return with_logprobs(token, logits, self.request.logprobs, self._vocabulary)

    def _is_visible(self, token: int) -> bool:
        is_hidden = token in self._vocabulary.controls and token not in self._markup
        return self.request.show_special or not is_hidden

    def _visible_piece(self, token: int) -> bytes:
        return self._vocabulary.piece(token) if self._is_visible(token) else b""

    def _write(self, tokens: list[Token]) -> None:
        for token in tokens:
            if not self._text.stop:
                self._unsent.append((self._text.fed, token))
                self._send(self._text.feed(token.piece, visible=self._is_visible(token.id)))

    def _write_held(self) -> None:
        if self._guard:
            self._write(self._guard.release(everything=True))

    def _send(self, text: str, *, last: bool = False) -> None:
        tokens = []
        while self._unsent and (last or self._unsent[0][0] < self._text.released):
            tokens.append(self._unsent.popleft()[1])
        if text or tokens:
            self.events.append(Text(text, tuple(tokens)))

    def finish(self, finish: Finish) -> None:
        self._write_held()
        self._send(self._text.flush(), last=not self._text.stop)
        stop_string = (self._text.stop or "") if finish == "stop" else ""
        self.events.append(
            Done(finish, self._usage(), self.sampler.seed, stop_string, self.prompt.cut_tokens)
        )

    def _usage(self) -> Usage:
        now = time.perf_counter()
        if self.lease is None or self._admitted is None:
            return Usage(len(self.prompt.tokens), queue_seconds=now - self._queued)
        prompt_done = self._prompt_done or now
        spared = (self.lease.exact_tokens + self.lease.moved_tokens) * self.lease.token_seconds
        return Usage(
            prompt_tokens=len(self.prompt.tokens),
            reply_tokens=self.reply_tokens,
            exact_tokens=self.lease.exact_tokens,
            moved_tokens=self.lease.moved_tokens,
            evaluated_tokens=self.lease.evaluated_tokens,
            moved_spans=self.lease.moved_spans,
            no_splice_reason=self.lease.no_splice_reason,
            changes=self.lease.changes,
            queue_seconds=self._admitted - self._queued,
            prompt_seconds=prompt_done - self._admitted,
            cache_seconds=self._cache_seconds,
            reply_seconds=now - prompt_done,
            saved_seconds=max(0, spared - self._cache_seconds),
        )
