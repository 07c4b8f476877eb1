"""What sets one API apart from the others, its routes aside."""

from collections.abc import Callable
from dataclasses import dataclass

from tapster.presets.settings.forms import Json
from tapster.proxy.http.errors import Problem

# llama-server and llama-cpp-python both use these, on their OpenAI routes too.
LLAMA_DEFAULTS: Json = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


@dataclass(frozen=True)
class Dialect:
    # Where a body gives a setting under several names, these win, the earlier first.
    own_names: tuple[str, ...]
    # By the names in `RequestSettings` and `Sampling`.
    defaults: Json
    error_body: Callable[[Problem], Json]
    zero_range_is_off: bool = False
    zero_seed_is_random: bool = False
    # The name of a stream's events: none, one for all, or each one's own `type`.
    event_name: str = ""
    names_events_by_type: bool = False
    stream_end: str = ""

    def frame_start(self, chunk: Json) -> str:
        name = chunk.get("type", "error") if self.names_events_by_type else self.event_name
        return f"event: {name}\n" if name else ""
