"""The sampler values that a GGUF recommends for its model."""

import logging
from collections.abc import Iterable

from tapster.native.errors import RequestError
from tapster.presets.settings.aliases import read_settings
from tapster.presets.settings.forms import Json
from tapster.presets.settings.values import RequestSettings

log = logging.getLogger(__name__)

_REQUEST_NAMES = {
    # As a priority, so that a sampler which it leaves out still works when a request sets it.
    "sequence": "sampler_priority",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
}
# The samplers that an API's own defaults switch on.
_OFF = {"top_k": 0, "top_p": 1, "min_p": 0}
# What llama-server applies a file's penalty to, if the file does not say.
_PENALTY_RANGE = "64"


def recommended_settings(sampling: Iterable[tuple[str, str]]) -> Json:
    """By the names in `RequestSettings`. A value that makes no sense is left out."""
    given = dict(sampling)
    if "penalty_repeat" in given and given.setdefault("penalty_last_n", _PENALTY_RANGE) == "0":
        del given["penalty_repeat"]
    values: Json = {}
    for key, text in given.items():
        try:
            value, sent_as = read_settings({_REQUEST_NAMES.get(key, key): text})
            RequestSettings().overlaid(value, sent_as)
        except RequestError as error:
            log.warning("The model's general.sampling.%s is not used. %s", key, error)
        else:
            values |= value
    if "order" in values:
        values |= {name: off for name, off in _OFF.items() if name not in given["sequence"]}
    return values
