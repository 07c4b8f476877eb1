"""Hypothesis's strategies for spoilt input."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from hypothesis import given, settings
from hypothesis import strategies as st

from tapster.native.errors import TapsterError

ODD = (None, True, 0, -1, 2**64, 1e308, float("inf"), float("nan"), "", " ", "7", "x" * 300, "\ud83d", "\x00", "{{", "²", [], [[]], [None], {}, {"": {}})  # fmt: skip


def tries(count: int) -> settings:
    """`count` is for the usual profile, and grows with another."""
    usual = settings.get_profile("tapster").max_examples
    return settings(max_examples=count * settings().max_examples // usual)


def made_of(bits: Sequence[str], least: int, most: int) -> st.SearchStrategy[str]:
    return st.lists(st.sampled_from(bits), min_size=least, max_size=most).map("".join)


@st.composite
def mutated(draw: st.DrawFn, value: Any) -> Any:
    """One value, somewhere inside, is replaced or removed."""
    if not (isinstance(value, dict | list) and value) or draw(st.integers(0, 6)) == 6:
        return draw(st.sampled_from(ODD))
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 6)) == 6:
        del copy[key]
    else:
        copy[key] = draw(mutated(value[key]))
    return copy


@st.composite
def garbled(draw: st.DrawFn, text: Any) -> Any:
    """Text or bytes, with a few short stretches lost or repeated."""
    for _ in range(draw(st.integers(1, 3))):
        start, at = (draw(st.integers(0, len(text))) for _ in range(2))
        repeated, lost = (draw(st.integers(0, 6)) for _ in range(2))
        text = text[:at] + text[start : start + repeated] + text[at + lost :]
    return text


@st.composite
def with_wrong_bytes(draw: st.DrawFn, data: bytes, count: int = 1, within: int = 2**32) -> bytes:
    spoilt = bytearray(data)
    for _ in range(count):
        spoilt[draw(st.integers(0, min(len(data), within) - 1))] = draw(st.integers(0, 255))
    return bytes(spoilt)


@st.composite
def in_pieces(draw: st.DrawFn, text: Any) -> list[Any]:
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=len(text) + 1)))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def results(
    cases: st.SearchStrategy[Any], attempt: Callable[[Any], Any], count: int = 300
) -> Counter:
    """How often `attempt` gave each result, so that a test can show that its cases reach them."""
    seen: Counter = Counter()

    @tries(count)
    @given(cases)
    def run(case: Any) -> None:
        seen[attempt(case)] += 1

    run()
    return seen


def refused_or(
    attempt: Callable[[Any], object], refusal: type[Exception] = TapsterError
) -> Callable[[Any], str]:
    """Any other exception fails the test."""

    def outcome(case: Any) -> str:
        try:
            attempt(case)
        except refusal:
            return "refused"
        return "taken"

    return outcome


def is_taken_and_refused(
    cases: st.SearchStrategy[Any], attempt: Callable[[Any], object], count: int = 300
) -> bool:
    """Both must occur, or the cases test nothing."""
    return len(results(cases, refused_or(attempt), count)) == 2
