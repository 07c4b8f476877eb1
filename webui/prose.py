"""Markdown as role-play uses it, as HTML that can do nothing but be read."""

import re

import nh3
from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from markupsafe import Markup, escape

from tapster.webui.limits import MOST_MESSAGE_CHARACTERS

_CLOSERS = {
    '"': '"',
    "\u201c": "\u201d",
    "\u201e": "\u201c",
    "\u00ab": "\u00bb",
    "\u300c": "\u300d",
}
_QUOTE = re.compile(f"([{''.join({*_CLOSERS, *_CLOSERS.values()})}])")
_FOLD = re.compile(r"(</?(?:details|summary)(?: open)?>)", re.IGNORECASE)
# Past this, a message's tags stay text, so that none can nest them without end.
_MOST_FOLD_TAGS = 200
_CLEANER = nh3.Cleaner(
    tags={
        *("p", "br", "hr", "em", "strong", "s", "code", "pre", "blockquote", "ul", "ol", "li", "a"),
        *("h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td", "span"),
        *("details", "summary"),
    },
    attributes={"*": set(), "a": {"href"}, "ol": {"start"}, "details": {"open"}},
    allowed_classes={"span": {"speech"}},
    url_schemes={"http", "https"},
    url_relative="deny",
    link_rel="noopener noreferrer",
)


def _mark_folds(state: StateCore) -> None:
    if len(_FOLD.findall(state.src)) > _MOST_FOLD_TAGS:
        return
    for block in state.tokens:
        marked: list[Token] = []
        for token in block.children or ():
            pieces = _FOLD.split(token.content) if token.type == "text" else [""]
            kinds = ("html_inline" if number % 2 else "text" for number in range(len(pieces)))
            parts = [Token(k, "", 0, content=p) for k, p in zip(kinds, pieces, strict=True) if p]
            for part in parts or [token]:
                # The line breaks around a tag are only the layout of the source.
                if part.type == "html_inline" and marked and marked[-1].type == "softbreak":
                    marked.pop()
                if not (part.type == "softbreak" and marked and marked[-1].type == "html_inline"):
                    marked.append(part)
        block.children = marked or block.children


def _picture_as_link(_: object, tokens: list[Token], index: int, *rest: object) -> str:
    """Showing it would fetch it from another host."""
    picture = tokens[index]
    words = f"{picture.content} (picture)" if picture.content else "(picture)"
    return str(Markup('<a href="{}">{}</a>').format(picture.attrGet("src"), words))


def _mark_speech(state: StateCore) -> None:
    """Each piece of text gets a span of its own, so that speech and emphasis may overlap."""
    for block in state.tokens:
        closer: str | None = None
        marked: list[Token] = []
        for token in block.children or ():
            if token.type != "text":
                marked.append(token)
                continue
            for piece in filter(None, _QUOTE.split(token.content)):
                is_speech = closer is not None or piece in _CLOSERS
                closer = (
                    _CLOSERS.get(piece) if closer is None else None if piece == closer else closer
                )
                marked.append(Token("speech" if is_speech else "text", "", 0, content=piece))
        block.children = marked or block.children


# Indented text is prose here.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True, "maxNesting": 12}).disable(
    ["code", "lheading", "reference"]
)
_MARKDOWN.add_render_rule("image", _picture_as_link)
_MARKDOWN.core.ruler.push("folds", _mark_folds)
_MARKDOWN.core.ruler.push("speech", _mark_speech)
_MARKDOWN.add_render_rule(
    "speech",
    lambda _, tokens, index, *rest: str(
        Markup('<span class="speech">{}</span>').format(tokens[index].content)
    ),
)


def as_html(text: str) -> Markup:
    if len(text) > MOST_MESSAGE_CHARACTERS:
        return escape(text)
    return Markup(_CLEANER.clean(_MARKDOWN.render(text)))
