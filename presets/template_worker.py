"""The process that runs chat templates: one JSON line in, one out, until its pipe closes."""

import json
import re
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

# These only mark the assistant's text for training.
_GENERATION_TAG = re.compile(r"({%-?\s*)(end)?generation(\s*-?%})")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    # Jinja's own filter escapes for HTML, which the model never saw in training.
    return json.dumps(value, **{"ensure_ascii": False, **options})


@lru_cache(maxsize=4)
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment.from_string(
        _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{tag[2] or ''}with{tag[3]}", source)
    )


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for line in sys.stdin:
        source, variables = json.loads(line)
        try:
            answer = {"text": _compile(source).render(variables)}
        except Exception as error:
            # A template can raise anything, and the caller is told what it was.
            answer = {"error": str(error) or type(error).__name__}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
