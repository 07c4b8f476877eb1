"""One page of a long list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import urlencode

Item = TypeVar("Item")


@dataclass(frozen=True)
class Page(Generic[Item]):
    items: Sequence[Item]
    number: int
    count: int
    # What was asked for, which the links to the other pages keep.
    asked: Mapping[str, str]

    def link(self, number: int) -> str:
        kept = {name: self.asked[name] for name in ("q", "tag") if self.asked.get(name)}
        return f"?{urlencode(kept | {'page': number})}"


def page_of(items: Sequence[Item], size: int, asked: Mapping[str, str]) -> Page[Item]:
    count, wanted = max(1, -(-len(items) // size)), asked.get("page", "")[:9]
    number = min(max(1, int(wanted)), count) if wanted.isdecimal() else 1
    return Page(items[(number - 1) * size : number * size], number, count, asked)
