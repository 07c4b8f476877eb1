"""LoRA adapters: those that a model is given, and those that a request chooses among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tapster.native.errors import RequestError
from tapster.native.request import NO_ADAPTER, AdapterChoices

# The number and the scale of each adapter in force, in rising order. Cells depend on all of it.
Adapters = tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class AdapterFile:
    path: Path
    name: str
    # For requests that choose none.
    scale: float


def adapters_in_force(choices: AdapterChoices, files: Sequence[AdapterFile]) -> Adapters:
    """A request's choice replaces the configured scales. Raises `RequestError`."""
    scales = {} if choices else {number: file.scale for number, file in enumerate(files)}
    for adapter, scale in choices:
        if adapter == NO_ADAPTER:
            continue
        number = _number(adapter, files)
        if number in scales:
            raise RequestError(f"names the adapter {files[number].name!r} twice", "lora")
        scales[number] = scale
    return tuple(sorted((number, scale) for number, scale in scales.items() if scale))


def _number(adapter: str | int, files: Sequence[AdapterFile]) -> int:
    for number, file in enumerate(files):
        if adapter == number or str(adapter).casefold() == file.name.casefold():
            return number
    known = ", ".join(file.name for file in files) or "none; start Tapster with --lora FILE"
    raise RequestError(f"there is no adapter {adapter!r}. This model has {known}", "lora")
