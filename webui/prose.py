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
_CLEANER = nh3.Cleaner(
    tags={
        *("p", "br", "hr", "em", "strong", "s", "code", "pre", "blockquote", "ul", "ol", "li", "a"),
        *("h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td", "span"),
    },
    attributes={"*": set(), "a": {"href"}, "ol": {"start"}},
    allowed_classes={"span": {"speech"}},
    url_schemes={"http", "https"},
    url_relative="deny",
    link_rel="noopener noreferrer",
)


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


# Indented text is prose here, and a picture would be fetched from another host.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True, "maxNesting": 12}).disable(
    ["code", "image", "lheading", "reference"]
)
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
