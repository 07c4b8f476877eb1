"""The first screen, and the list and search of all chats."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from tapster.native.errors import Unavailable
from tapster.presets.files import roster
from tapster.presets.files.names import folded_name
from tapster.presets.files.roster import Profile
from tapster.webui.chats.search import search
from tapster.webui.pages.base import Pages
from tapster.webui.paging import page_of
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import page

_RECENT_CHATS, _MOST_HITS, _MOST_QUERY_CHARACTERS = 4, 50, 200
_TILES, _TAGS, _CHATS = 60, 16, 100


def _matching(people: list[Profile], query: str) -> list[Profile]:
    """Those who have the words in their names come first."""
    words = folded_name(query).split()

    def holds_all(*texts: str) -> bool:
        text = folded_name(" ".join(texts))
        return all(word in text for word in words)

    found = [
        p for p in people if holds_all(p.name, p.char, *p.card.tags, p.card.description[:2000])
    ]
    return sorted(found, key=lambda person: not holds_all(person.name, person.char))


def first_screen(pages: Pages, asked: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The parts of it that an import changes."""
    asked = asked or {}
    people = list(roster.everyone(pages.library).values())
    query, tag = asked.get("q", "").strip()[:_MOST_QUERY_CHARACTERS], asked.get("tag", "")
    if tag:
        people = [p for p in people if tag in map(str.casefold, p.card.tags)]
    people = _matching(people, query) if query else people
    tags = Counter(tag for person in people for tag in set(map(str.casefold, person.card.tags)))
    try:
        chats, problem = pages.store.chats(_RECENT_CHATS), ""
    except Unavailable as error:
        chats, problem = [], str(error)
    return {
        "tiles": page_of(people, _TILES, asked),
        "query": query,
        "tag": tag,
        "tags": sorted(tags.items(), key=lambda item: (-item[1], item[0]))[:_TAGS],
        "chats": pages.listed(chats),
        "problem": problem,
    }


class GalleryPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            Route("/", self._gallery),
            Route("/ui/search", self._search),
            form_route("/ui/deleted", self._deleted),
        ]

    async def _gallery(self, request: Request) -> Response:
        with suppress(Unavailable):
            await self.rooms.delete_leftovers()
        return await run_in_threadpool(self._whole_page, request)

    def _whole_page(self, request: Request) -> Response:
        return page(
            "gallery",
            broken=roster.broken_files(self.library),
            model=self.service.models.usual,
            undoable=self.undoable(request),
            **first_screen(self, request.query_params),
        )

    def _search(self, request: Request) -> Response:
        query = request.query_params.get("q", "").strip()[:_MOST_QUERY_CHARACTERS]
        if not query:
            part = page_of(self.store.chats(), _CHATS, request.query_params)
            return page("search", query="", part=part, chats=self.listed(part.items))
        hits = list(islice(search(self.store, query), _MOST_HITS + 1))
        headings = (heading for _, heading, _ in self.listed([hit.chat for hit in hits]))
        shown = list(zip(hits[:_MOST_HITS], headings, strict=False))
        return page("search", query=query, hits=shown, has_more=len(hits) > _MOST_HITS)

    def _deleted(self, _: Request, form: Posted) -> Response:
        """Tells a browser which of the chats that it keeps drafts for are gone."""
        return JSONResponse(sorted(id for id in {*form.texts("chat")} if not self.store.find(id)))
