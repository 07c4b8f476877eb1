"""Turns llama.cpp's GBNF into Lark, mending the places where llguidance's converter misreads it."""

import re
import sys
from collections.abc import Iterator

from llguidance import gbnf_to_lark as library

from tapster.native.sampling import lark

_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.?))")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


class _Parser(library.GrammarParser):
    def _parse_char(self, pos: library.Position) -> tuple[str, library.Position]:
        """Spells every character but a class's own signs by its number, which regexes take."""
        if escape := _ESCAPE.match(pos.text, pos.pos):
            digits, letter = escape[1] or escape[2] or escape[3], escape[4]
            if not digits and letter not in set('nrt\\"[]-'):
                raise library.GbnfToLarkError(pos, f"Unknown escape \\{letter}")
            number = int(digits, 16) if digits else ord(_CONTROLS.get(letter, letter))
            if number > sys.maxunicode:
                raise library.GbnfToLarkError(pos, f"{escape[0]} is no character")
            return f"\\x{{{number:x}}}", pos.advance(len(escape[0]))
        character, after = super()._parse_char(pos)
        return character if character in '"]^-' else f"\\x{{{ord(character):x}}}", after

    def _parse_literal(self, pos: library.Position) -> tuple[library.ASTNode, library.Position]:
        node, after = super()._parse_literal(pos)
        assert isinstance(node, library.LiteralNode)
        text = re.sub(r"\\x\{(\w+)\}", lambda found: chr(int(found[1], 16)), node.value)
        return library.LiteralNode(lark.literal(text)[1:-1]), after


def _nodes(node: library.ASTNode) -> Iterator[library.ASTNode]:
    yield node
    for child in node.children():
        yield from _nodes(child)


def gbnf_to_lark(source: str) -> str:
    """Raises ValueError with the cause."""
    try:
        rules = _Parser().parse(source)
        nodes = [node for rule in rules.values() for node in _nodes(rule)]
        used = {node.name for node in nodes if isinstance(node, library.RuleRefNode)}
        if missing := sorted({"root", *used} - rules.keys()):
            raise ValueError(f"it has no rule named {missing[0]}")
        # Numbered, since Lark's names are stricter. Under a rule of its own, a root without
        # recursion becomes one lexeme, which is matched exactly and not greedily part by part.
        names = {name: f"r{number}" for number, name in enumerate(rules)}
        for node in nodes:
            if isinstance(node, library.RuleRefNode | library.RuleNode):
                node.name = names[node.name]
            elif isinstance(node, library.RegexNode) and node.rx == ".":
                node.rx = "(?s:.)"
        renamed = {rule.name: rule for rule in rules.values()}
        renamed["root"] = library.RuleNode("root", library.RuleRefNode(names["root"]), "")
        library.resolve(renamed)
        return "\n".join(f"{rule.name}: {rule.alternatives.top_str()}" for rule in renamed.values())
    except library.GbnfToLarkError as error:
        raise ValueError(str(error)) from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
