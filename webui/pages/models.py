"""The Models screen: what is on this machine, and loading and unloading it."""

from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tapster.proxy.http.callers import is_browser_here
from tapster.proxy.http.errors import HttpError
from tapster.webui.pages.base import OwnersPages
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import go_to, page

MODELS = "/ui/models"


class ModelPages(OwnersPages):
    def own_routes(self) -> list[Route]:
        return [
            Route(MODELS, self._screen),
            Route(f"{MODELS}/activity", self._activity),
            form_route(f"{MODELS}/folders", self._change_folders),
            form_route(f"{MODELS}/files/{{model}}/unload", self._unload),
            form_route(f"{MODELS}/files/{{model}}/delete", self._delete),
        ]

    def _state(self) -> str:
        """The list of files is made again only when this has changed."""
        manager, remembered = self.service.models, self.controls.models.remembered
        models = [
            (m.name, m.is_loading, m.is_ready, m is manager.usual) for m in manager.configured
        ]
        return str(hash((*models, *remembered.now.downloads)))

    async def _values(self, *, with_files: bool) -> dict[str, Any]:
        hub, state = await run_in_threadpool(lambda: self.controls.hub), self._state()
        listed = await self.controls.models.listed() if with_files else None
        own = await run_in_threadpool(lambda: {m.id for m in listed or () if hub.may_delete(m)})
        return {
            "manager": self.service.models,
            "downloads": await run_in_threadpool(hub.downloads.listed),
            "listed": listed,
            "deletable": own,
            "state": state,
        }

    async def _screen(self, request: Request) -> Response:
        library, values = self.controls.models, await self._values(with_files=True)
        return await run_in_threadpool(
            page,
            "models",
            **values,
            catalogue=self.controls.hub.catalogue,
            library=library,
            suggested=await run_in_threadpool(library.suggested_folders),
            is_here=is_browser_here(request),
        )

    async def _activity(self, request: Request) -> Response:
        values = await self._values(with_files=request.query_params.get("seen") != self._state())
        return await run_in_threadpool(page, "models_changed", **values)

    def _change_folders(self, request: Request, form: Posted) -> Response:
        if not (is_browser_here(request) and "origin" in request.headers):
            raise HttpError(403, "Folders can be changed only in a browser on Tapster's machine.")
        library = self.controls.models
        (library.remove_folder if form.has("remove") else library.add_folder)(form.text("folder"))
        return go_to(MODELS)

    async def _unload(self, request: Request, _: Posted) -> Response:
        library = self.controls.models
        library.unload(await library.find(request.path_params["model"]))
        return go_to(MODELS)

    async def _delete(self, request: Request, _: Posted) -> Response:
        await self.controls.hub.delete(
            await self.controls.models.find(request.path_params["model"])
        )
        return go_to(MODELS)
