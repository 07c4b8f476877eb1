"""The process that runs chat templates: one JSON line in, one out, until its pipe closes."""

import json
import os
import queue
import re
import signal
import sys
import threading
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from tapster.native.stop_signals import STOP_SIGNALS

_MOST_BYTES = 2**30
_MOST_CHARACTERS = 2**25
# These only mark the assistant's text for training.
_GENERATION_TAG = re.compile(r"({%-?\s*)(end)?generation(\s*-?%})")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    # Jinja's own filter escapes for HTML, which the model never saw in training.
    return json.dumps(value, default=list, **{"ensure_ascii": False, **options})


@lru_cache(maxsize=4)
def _compile(source: str) -> Template:
    # Kimi's templates change lists, and all that they can reach here is a copy.
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment.from_string(
        _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{tag[2] or ''}with{tag[3]}", source)
    )


def _limit_memory() -> None:
    # Windows has no such limit, and macOS refuses it; there the time limit stands alone.
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))


def _exit_with_parent(lines: queue.SimpleQueue[str]) -> None:
    for line in sys.stdin:
        lines.put(line)
    os._exit(0)


def main() -> None:
    _limit_memory()
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_exit_with_parent, args=(lines,), daemon=True).start()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    while True:
        source, variables = json.loads(lines.get())
        try:
            answer = {"text": _compile(source).render(variables)}
            if len(answer["text"]) > _MOST_CHARACTERS:
                answer = {"error": f"it wrote over {_MOST_CHARACTERS:,} characters"}
        except Exception as error:
            # A template can raise anything, and the caller is told what it was.
            answer = {"error": str(error) or type(error).__name__}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
