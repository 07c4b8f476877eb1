"""Turns llama.cpp's GBNF into Lark, mending the places where llguidance's converter misreads it."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from llguidance import gbnf_to_lark as library

from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.sampling import lark

_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.?))")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_TOKENS = re.compile(r"(!?)(?:<\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\]>|(<[^>]*>))")


@dataclass
class _TokenNode(library.ASTNode):
    ids: list[tuple[int, int]]

    def __str__(self) -> str:
        return f"<[{','.join(f'{first}-{last}' for first, last in self.ids)}]>"

    def is_terminal(self) -> bool:
        return False


@dataclass
class _Bracketed(library.SequenceNode):
    """Lark takes one repetition after another only with brackets between them."""

    def __str__(self) -> str:
        return f"({self.nodes[0]})"

    def is_atomic(self) -> bool:
        return True

    def simplify(self) -> library.ASTNode:
        return self


class _Parser(library.GrammarParser):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._vocabulary = vocabulary
        # The tokens that the grammar asks for by name or by number.
        self.named: set[int] = set()

    def _parse_sequence(
        self, pos: library.Position, is_nested: bool
    ) -> tuple[library.SequenceNode, library.Position]:
        """The library stops at a token, and at a second repetition."""
        sequence, pos = super()._parse_sequence(pos, is_nested)
        while True:
            if tokens := _TOKENS.match(pos.text, pos.pos):
                sequence.nodes.append(self._tokens(tokens))
                pos = pos.advance(len(tokens[0]))
            elif sequence.nodes and pos.current() and pos.current() in "*+?{":
                pos = self._parse_repetition(pos, sequence.nodes)
            else:
                return sequence, pos
            pos = self._skip_space(pos, allow_newlines=is_nested)
            rest, pos = super()._parse_sequence(pos, is_nested)
            sequence.nodes += rest.nodes

    def _tokens(self, found: re.Match[str]) -> _TokenNode:
        size, chosen = self._vocabulary.size, set[int]()
        if found[3] and len(chosen := set(spelled := self._vocabulary.tokenize(found[3]))) != 1:
            raise ValueError(f"{found[3][:40]} is {len(spelled)} tokens of this model, and not one")
        for first, _, last in (part.partition("-") for part in (found[2] or "").split(",") if part):
            chosen.update(range(int(first), min(size, int(last or first) + 1)))
        self.named |= set() if found[1] else chosen
        ids = sorted(set(range(size)) - chosen if found[1] else chosen)
        if not ids:
            raise ValueError(f"{found[0][:40]} names no token of this model")
        runs = (list(run) for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0]))
        return _TokenNode([(run[0][1], run[-1][1]) for run in runs])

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


def gbnf_to_lark(source: str, vocabulary: Vocabulary) -> tuple[str, set[int]]:
    """Also gives the tokens that it names. Raises ValueError with the cause."""
    try:
        rules = (parser := _Parser(vocabulary)).parse(source)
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
            elif isinstance(node, library.RepetitionNode) and type(node.node) is type(node):
                node.node = _Bracketed([node.node])
        renamed = {rule.name: rule for rule in rules.values()}
        renamed["root"] = library.RuleNode("root", library.RuleRefNode(names["root"]), "")
        library.resolve(renamed)
        lines = (f"{rule.name}: {rule.alternatives.top_str()}" for rule in renamed.values())
        return "\n".join(lines), parser.named
    except library.GbnfToLarkError as error:
        raise ValueError(str(error)) from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
