"""The first screen, and the list and search of all chats."""

from itertools import islice

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from tapster.native.errors import Unavailable
from tapster.presets.files import roster
from tapster.webui.chats.records import Chat
from tapster.webui.chats.search import search
from tapster.webui.pages.base import Pages
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import page

_RECENT_CHATS, _MOST_HITS, _MOST_QUERY_CHARACTERS = 4, 50, 200


class GalleryPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            Route("/", self._gallery),
            Route("/ui/search", self._search),
            form_route("/ui/deleted", self._deleted),
        ]

    async def _gallery(self, _: Request) -> Response:
        try:
            await self.rooms.delete_leftovers()
            chats, problem = await run_in_threadpool(self.store.chats), ""
        except Unavailable as error:
            chats, problem = [], str(error)
        return await run_in_threadpool(self._first_screen, chats, problem)

    def _first_screen(self, chats: list[Chat], problem: str) -> Response:
        return page(
            "gallery",
            people=roster.everyone(self.library),
            broken=roster.broken_files(self.library),
            chats=self.headed(chats[:_RECENT_CHATS]),
            problem=problem,
            model=self.service.models.usual,
        )

    def _search(self, request: Request) -> Response:
        query = request.query_params.get("q", "").strip()[:_MOST_QUERY_CHARACTERS]
        if not query:
            return page("search", query="", chats=self.headed(self.store.chats()))
        hits = list(islice(search(self.store, query), _MOST_HITS + 1))
        headings = (heading for _, heading in self.headed([hit.chat for hit in hits]))
        shown = list(zip(hits[:_MOST_HITS], headings, strict=False))
        return page("search", query=query, hits=shown, has_more=len(hits) > _MOST_HITS)

    def _deleted(self, _: Request, form: Posted) -> Response:
        """Tells a browser which of the chats that it keeps drafts for are gone."""
        return JSONResponse(sorted({*form.texts("chat")} - {c.id for c in self.store.chats()}))
