"""What recent replies cost, for the log, the status page and the metrics."""

import itertools
import logging
import time
from collections import deque
from dataclasses import dataclass, replace

from tapster.native.backend import Forgetting
from tapster.native.errors import TapsterError
from tapster.native.events import Done
from tapster.presets.building.selection import Selection
from tapster.proxy.serving.change_words import in_words
from tapster.proxy.serving.metrics import Metrics
from tapster.proxy.serving.reply import Reply

log = logging.getLogger(__name__)

_KEPT = 50
_MOST_CHARACTERS = 600
_BACKEND_FAILED = "The server that runs the model gave an error. Status shows it."


@dataclass(frozen=True)
class Origin:
    """Who asked which model, and when by time.perf_counter."""

    source: str
    model: str
    arrived: float
    owner: str = ""
    is_forgotten: bool = False


@dataclass(frozen=True)
class Record:
    number: int
    time: float
    source: str
    model: str
    preset: str | None
    done: Done | None
    error: str | None
    first_token_seconds: float | None
    prompt: str | None
    # Why its preset was chosen, or why none was.
    reason: str
    owner: str


class History:
    def __init__(self, *, keeps_prompts: bool = False) -> None:
        self.keeps_prompts = keeps_prompts
        self.recent: deque[Record] = deque(maxlen=_KEPT)
        self.metrics = Metrics()
        self.finished = 0
        self.saved_seconds = 0.0
        self._numbers = itertools.count()
        self.last_prompt: str | None = None
        self._last_owner = ""

    def note_prompt(self, prompt: str | None, owner: str) -> None:
        self.last_prompt, self._last_owner = prompt, owner

    def last_done(self, owner: str) -> Done | None:
        return next((r.done for r in reversed(self.recent) if r.done and r.owner == owner), None)

    def forget(self, forgetting: Forgetting) -> None:
        """Prompts go, and figures stay."""
        if forgetting.covers(self._last_owner):
            self.last_prompt = None
        kept = (replace(r, prompt=None) if forgetting.covers(r.owner) else r for r in self.recent)
        self.recent = deque(kept, maxlen=_KEPT)

    def record_refusal(
        self, origin: Origin, error: TapsterError, selection: Selection | None
    ) -> None:
        """For a request that failed before a reply began."""
        record = Record(
            number=next(self._numbers),
            time=time.time(),
            source=origin.source,
            model=origin.model,
            preset=selection.label if selection else None,
            done=None,
            error=str(error),
            first_token_seconds=None,
            prompt=None,
            reason=selection.reason if selection else "It failed before a preset was chosen.",
            owner=origin.owner,
        )
        self.recent.append(record)

    def record(self, origin: Origin, reply: Reply, outcome: Done | TapsterError) -> None:
        done = outcome if isinstance(outcome, Done) else None
        may_be_shown = reply.request.may_be_stored and not origin.is_forgotten
        record = Record(
            number=next(self._numbers),
            time=time.time(),
            source=origin.source,
            model=origin.model,
            preset=reply.preset,
            done=done,
            error=None if done else str(outcome),
            first_token_seconds=reply.first_token_at and reply.first_token_at - origin.arrived,
            prompt=reply.prompt_text if self.keeps_prompts and may_be_shown else None,
            reason=reply.reason,
            owner=origin.owner,
        )
        self.recent.append(record)
        self.metrics.count(record.model, done, record.first_token_seconds)
        if done:
            self.finished += 1
            self.saved_seconds += done.usage.saved_seconds
            line = _log_line(done, self.saved_seconds)
            log.info("%s Model: %s. Preset: %s.", line, record.model, reply.preset or "none")
        else:
            assert isinstance(outcome, TapsterError)
            log_failure("A reply failed.", outcome)


def log_failure(what: str, error: TapsterError) -> None:
    """Once for each error, on one line."""
    # A remote server's own words may quote the prompt.
    cause = _BACKEND_FAILED if error.quotes_backend else str(error)
    if not error.is_logged:
        error.is_logged = True
        line = f"{what} {cause}"[:_MOST_CHARACTERS]
        log.warning("%s", "".join(letter if letter.isprintable() else " " for letter in line))


def in_time_words(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def _log_line(done: Done, saved_seconds: float) -> str:
    usage = done.usage
    line = (
        f"Prompt of {usage.prompt_tokens} tokens: {usage.exact_tokens} reused, "
        f"{usage.moved_tokens} moved, {usage.evaluated_tokens} read in "
        f"{usage.prompt_seconds:.2f} s. Reply of {usage.reply_tokens}"
    )
    if usage.seconds_per_reply_token:
        line += f" at {1 / usage.seconds_per_reply_token:.1f} tokens/s"
    line += f" ({done.finish})."
    if usage.changes:
        line += f" {in_words(usage.changes, usage.evaluated_tokens)}"
    if done.cut_tokens:
        line += f" The oldest {done.cut_tokens} tokens were cut to fit."
    if usage.no_splice_reason:
        line += f" No text was moved, as {usage.no_splice_reason}."
    if usage.saved_seconds:
        line += f" The cache has saved about {in_time_words(saved_seconds)} of waiting in all."
    return line
