"""SillyTavern's macros, and the Handlebars blocks of its story strings."""

import re
import textwrap
from collections.abc import Mapping

from tapster.native.errors import RequestError
from tapster.presets.building import macro_functions
from tapster.presets.building.macro_syntax import Macro, Nodes, parse
from tapster.presets.building.variables import (
    GLOBAL,
    OPERATOR,
    Variables,
    as_operator,
    is_true,
    operate,
)

# A variable that is set to twice itself doubles with each use.
MOST_CHARACTERS = 2**24
_MARKERS = re.compile(r"<(BOT|USER|CHAR|GROUP|CHARIFNOTGROUP)>", re.IGNORECASE | re.ASCII)
_OLD_TIME = re.compile(r"(?<=\{\{time)_(?=UTC[+-])", re.IGNORECASE)
_ESCAPED_BRACE = re.compile(r"\\([{}])")
_SHORTHAND = re.compile(r"[.$][A-Za-z][\w-]*", re.ASCII)
# Handlebars drops a line that holds nothing but a block's tag.
_TAG_LINE = re.compile(r"(?m)^[ \t]*(\{\{(?:[#/](?:if|unless)\b[^{}\n]*|else)\}\})[ \t]*(?:\n|\Z)")
# Stands for {{trim}} until the text around it is known. Unicode keeps it free for such use.
_TRIM = "\ufdd0"
_ALIASES = {
    "bot": "char",
    "lorebefore": "wibefore",
    "loreafter": "wiafter",
    "charifnotgroup": "group",
    "greeting": "charfirstmessage",
    "version": "charversion",
    "char_version": "charversion",
    **{f"char{name}": name for name in ("description", "personality", "scenario", "creatornotes")},
}


def expand(text: str, values: Mapping[str, str], variables: Variables | None = None) -> str:
    """`values` has lower-case keys. What they hold is never expanded, and unknown macros stay."""
    return _Expansion(text, values, variables, is_story=False).result()


def expand_story(text: str, values: Mapping[str, str], variables: Variables | None = None) -> str:
    return _Expansion(_TAG_LINE.sub(r"\1", text), values, variables, is_story=True).result()


class _Expansion:
    def __init__(
        self, text: str, values: Mapping[str, str], variables: Variables | None, *, is_story: bool
    ) -> None:
        self._text, self._values, self._is_story = text, values, is_story
        self._variables = {} if variables is None else variables
        self._characters = 0

    def result(self) -> str:
        text = _MARKERS.sub(self._marker, self._text)
        # Away from macros, a backslash before a brace is more likely LaTeX than an escape.
        if "{{" not in text and "\\{\\{" not in text:
            return text
        try:
            first, *others = self._joined(parse(_OLD_TIME.sub("::", text))).split(_TRIM)
        except RecursionError:
            raise RequestError("A card, lorebook or preset nests its macros too deeply.") from None
        if not others:
            return first
        *middle, last = others
        return "".join([first.rstrip("\n"), *(m.strip("\n") for m in middle), last.lstrip("\n")])

    def _marker(self, found: re.Match[str]) -> str:
        return found[0] if self._lookup(found[1]) is None else f"{{{{{found[1]}}}}}"

    def _lookup(self, name: str) -> str | None:
        return self._values.get(_ALIASES.get(name.lower(), name.lower()))

    def _joined(self, nodes: Nodes) -> str:
        return "".join(
            _ESCAPED_BRACE.sub(r"\1", node) if isinstance(node, str) else self._macro(node)
            for node in nodes
        )

    def _macro(self, macro: Macro) -> str:
        text = self._value(macro)
        self._characters += len(text)
        if self._characters > MOST_CHARACTERS:
            raise RequestError(
                f"A card's, lorebook's or preset's macros give over {MOST_CHARACTERS:,} characters."
            )
        return text

    def _value(self, macro: Macro) -> str:
        name, arguments = macro.name.lower(), macro.arguments
        if "/" in macro.flags or not name:
            return self._as_written(macro)
        if name == "//":
            return ""
        if name[0] in ".$":
            return self._shorthand(macro)
        if arguments is None:
            return self._as_written(macro)
        if name == "if" or (name == "unless" and self._is_story):
            return self._condition(macro, arguments)
        texts = [self._joined(argument).strip() for argument in arguments]
        if macro.body is not None:
            texts.append(self._block(macro, macro.body))
        if (value := self._call(macro, name, texts)) is not None:
            return value
        if macro.body is None and len(macro.parts) > 1:
            # Its inner macros have had their effects, and must not have them twice.
            separator = "::" if str(macro.rest[0]).lstrip().startswith("::") else " "
            return "{{" + separator.join([macro.name, *texts]) + "}}"
        opening = "{{" + "".join(part for part in macro.parts if isinstance(part, str)) + "}}"
        return opening + "".join(texts[len(arguments) :]) + self._joined(macro.closing)

    def _as_written(self, macro: Macro) -> str:
        after = [*(macro.body or ()), *macro.closing]
        return "{{" + self._joined(macro.parts) + "}}" + self._joined(after)

    def _call(self, macro: Macro, name: str, texts: list[str]) -> str | None:
        if not texts and (value := self._lookup(name)) is not None:
            return value
        if name in ("trim", "else"):
            return "".join(texts) if macro.body is not None or name == "else" else _TRIM
        if name == "outlet" and len(texts) == 1:
            return self._values.get(f"outlet::{texts[0]}", "")
        if operation := as_operator(name):
            sign, scope = operation
            if len(texts) != (2 if sign in ("=", "+=") else 1) or not texts[0]:
                return None
            return operate(self._variables, scope + texts[0], sign, lambda: texts[1])
        return macro_functions.call(name, texts, f"{macro.at} {len(self._text)}")

    def _shorthand(self, macro: Macro) -> str:
        first, *others = macro.rest
        if not (sign := OPERATOR.match(str(first))):
            return self._as_written(macro)
        operand = [str(first)[sign.end() :], *others]
        name = macro.name.removeprefix(".")
        return operate(self._variables, name, sign[1], lambda: self._joined(operand).strip())

    def _condition(self, macro: Macro, arguments: list[Nodes]) -> str:
        blocks = [*arguments, *([] if macro.body is None else [macro.body])]
        if len(blocks) != 2:
            return self._as_written(macro)
        condition, body = blocks
        elses = (n for n, node in enumerate(body) if isinstance(node, Macro) and _is_else(node))
        middle = next(elses, len(body))
        holds = self._holds(self._joined(condition).strip()) != (macro.name.lower() == "unless")
        return self._block(macro, body[:middle] if holds else body[middle + 1 :])

    def _holds(self, condition: str) -> bool:
        if self._is_story:
            return bool(self._lookup(condition))
        is_negated, condition = condition.startswith("!"), condition.removeprefix("!").strip()
        if _SHORTHAND.fullmatch(condition):
            scope = GLOBAL if condition[0] == GLOBAL else ""
            condition = self._variables.get(scope + condition[1:], "")
        elif (value := self._lookup(condition)) is not None:
            condition = value
        return is_true(condition) != is_negated

    def _block(self, macro: Macro, nodes: Nodes) -> str:
        text = self._joined(nodes)
        return text if "#" in macro.flags else textwrap.dedent(text).strip()


def _is_else(macro: Macro) -> bool:
    return macro.name.lower() == "else" and macro.arguments == []
