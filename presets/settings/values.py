"""A request's settings as one checked value."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, ValidationError

from tapster.native.errors import RequestError
from tapster.native.request import Count, GenerationSettings, Sampling
from tapster.presets.settings.forms import Json

_SAMPLING_NAMES = frozenset(Sampling.model_fields)


class RequestSettings(GenerationSettings):
    """Adds the settings that apply before the engine or after it."""

    template_variables: dict[str, Any] = Field(default_factory=dict)
    expand_placeholders: bool = True
    # None leaves it to the model. False also drops what a chat's model reasons anyway.
    reasoning: bool | None = None
    reasoning_effort: str = ""
    thinking_budget: Count | None = None
    reasoning_apart: bool = True

    def overlaid(self, values: Json, sent_as: Mapping[str, str] | None = None) -> Self:
        """With these values in place of its own. An error names a bad one as it was sent."""
        sampling = {name: value for name, value in values.items() if name in _SAMPLING_NAMES}
        others = {name: value for name, value in values.items() if name not in sampling}
        try:
            # vars() is ten times as fast as dict() on a model.
            return self.model_validate(
                {**vars(self), **others, "sampling": vars(self.sampling) | sampling}
            )
        except ValidationError as error:
            problem = error.errors()[0]
            setting = str(next(part for part in problem["loc"] if part != "sampling"))
            raise RequestError(problem["msg"], (sent_as or {}).get(setting, setting)) from error

    def for_engine(self) -> Json:
        return {name: getattr(self, name) for name in GenerationSettings.model_fields}
