"""Reads text with {{macros}} in it as a tree. Whatever is not well-formed stays text."""

import re
from dataclasses import dataclass, field
from functools import cached_property

# Real cards nest three or four deep.
DEEPEST = 32
# Of three opening braces the first is text.
_BRACES = re.compile(r"\{\{(?!\{)|\}\}")
_HEAD = re.compile(
    r"\s*(?:(?P<comment>/?//)|(?P<flags>[#/!?~>\s]*)(?P<name>[.$]?[A-Za-z](?:[\w-]*\w)?))", re.ASCII
)
_SEPARATOR = re.compile(r"\s*::?|\s+|\Z")

Nodes = list["str | Macro"]


@dataclass
class Macro:
    # What stands between the braces.
    parts: Nodes
    # Where it starts in the text.
    at: int
    # What stands between it and its closing tag, if it has one.
    body: Nodes | None = None
    closing: Nodes = field(default_factory=list)

    @cached_property
    def _head(self) -> re.Match[str] | None:
        first = self.parts[0] if self.parts else None
        return _HEAD.match(first) if isinstance(first, str) else None

    @property
    def name(self) -> str:
        """As it is written. A variable's starts with its sign, and a comment's is "//"."""
        return "" if not self._head else self._head["name"] or "//"

    @property
    def flags(self) -> str:
        if not self._head:
            return ""
        return self._head["flags"] or ("/" if self._head["comment"] == "///" else "")

    @property
    def rest(self) -> Nodes:
        """What follows the name."""
        return [self._head.string[self._head.end() :], *self.parts[1:]] if self._head else []

    @cached_property
    def arguments(self) -> list[Nodes] | None:
        """None if something other than a space or a colon follows the name."""
        first, *others = self.rest or [""]
        if not (separator := _SEPARATOR.match(str(first))):
            return None
        parts = [str(first)[separator.end() :], *others]
        if not separator[0].strip() and parts == [""]:
            return []
        if not separator[0].endswith("::"):
            return [parts]
        arguments: list[Nodes] = [[]]
        for part in parts:
            head, *later = part.split("::") if isinstance(part, str) else [part]
            arguments[-1].append(head)
            arguments += [[piece] for piece in later]
        return arguments


def parse(text: str) -> Nodes:
    # For each macro that is open: where it began, and what it holds so far.
    levels: list[tuple[int, Nodes]] = [(0, [])]
    at = 0
    for brace in _BRACES.finditer(text):
        opens = brace[0] == "{{"
        if len(levels) > DEEPEST if opens else len(levels) == 1:
            continue
        levels[-1][1].append(text[at : brace.start()])
        at = brace.end()
        if opens:
            levels.append((brace.start(), []))
        else:
            start, parts = levels.pop()
            levels[-1][1].append(Macro(_with_bodies(parts), start))
    levels[-1][1].append(text[at:])
    nodes = levels[0][1]
    for _, unclosed in levels[1:]:
        nodes += ["{{", *unclosed]
    return _with_bodies(nodes)


def _with_bodies(nodes: Nodes) -> Nodes:
    """Gives what stands before each closing tag to the nearest macro that it closes."""
    paired: Nodes = []
    # The places in `paired` of the macros that may yet be closed, by name.
    openers: dict[str, list[tuple[int, Macro]]] = {}
    depths: list[int] = []
    for node in nodes:
        depth = 0
        if isinstance(node, Macro):
            waiting = openers.setdefault(node.name.lower(), [])
            while waiting and not _is_at(paired, *waiting[-1]):
                waiting.pop()
            if "/" not in node.flags:
                waiting += [(len(paired), node)] if _takes_a_body(node) else []
            elif waiting:
                place, opener = waiting.pop()
                if (depth := 1 + max(depths[place:])) <= DEEPEST:
                    opener.body, opener.closing = paired[place + 1 :], [node]
                    del paired[place:], depths[place:]
                    node = opener
                else:
                    openers.clear()
        paired.append(node)
        depths.append(depth)
    return paired


def _is_at(nodes: Nodes, place: int, macro: Macro) -> bool:
    return place < len(nodes) and nodes[place] is macro and macro.body is None


def _takes_a_body(macro: Macro) -> bool:
    # {{if::condition::text}} is whole as it stands.
    return macro.name.lower() != "if" or len(macro.arguments or ()) == 1
