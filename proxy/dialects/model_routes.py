"""llama-server's and KoboldCpp's routes for listing, loading and unloading models."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.presets.settings import forms
from tapster.presets.settings.aliases import required
from tapster.presets.settings.forms import Json
from tapster.proxy.http.body import read_body
from tapster.proxy.http.errors import HttpError
from tapster.proxy.http.keys import Keys
from tapster.proxy.serving.model_library import Listed, ModelLibrary, NotListed

_INITIAL, _UNLOAD = "initial_model", "unload_model"


def _status(listed: Listed) -> Json:
    has_failed = listed.model and listed.model.problem and listed.state == "unloaded"
    return {"value": listed.state} | ({"failed": True, "exit_code": 1} if has_failed else {})


class ModelRoutes:
    def __init__(
        self, library: ModelLibrary, keys: Keys, offered: Callable[[], Awaitable[list[Json]]]
    ) -> None:
        """`offered` gives the list of /v1/models."""
        self._library, self._keys, self._offered = library, keys, offered
        self.routes = [
            Route("/models", self._list),
            Route("/models/load", self._load, methods=["POST"]),
            Route("/models/unload", self._unload, methods=["POST"]),
            Route("/api/admin/list_options", self._options),
            Route("/api/admin/reload_config", self._reload, methods=["POST"]),
        ]

    async def _list(self, http: HttpRequest) -> Response:
        """Only the owner learns which files there are."""
        manager, offered = self._library.manager, await self._offered()
        own = [Listed(None, model) for model in manager.configured]
        listed = await self._library.listed() if self._keys.is_owner(http) else own
        data = [
            described
            | {"status": _status(Listed(None, manager.find(described["id"]) or manager.usual))}
            for described in offered
        ]
        common = {"object": "model", "created": 0, "owned_by": "tapster"}
        data += [{"id": m.name, **common, "status": _status(m)} for m in listed if not m.model]
        return JSONResponse({"object": "list", "data": data})

    async def _named(self, name: str) -> Listed:
        try:
            return await self._library.find(name)
        except NotListed as error:
            raise HttpError(404, "There is no such model. GET /models lists them.") from error

    async def _asked_for(self, http: HttpRequest, field: str) -> str:
        self._keys.require_owner(http)
        return required(await read_body(http), field, forms.text)

    async def _load(self, http: HttpRequest) -> Response:
        self._library.load(await self._named(await self._asked_for(http, "model")))
        return JSONResponse({"success": True})

    async def _unload(self, http: HttpRequest) -> Response:
        self._library.unload(await self._named(await self._asked_for(http, "model")))
        return JSONResponse({"success": True})

    async def _options(self, http: HttpRequest) -> Response:
        self._keys.require_owner(http)
        return JSONResponse([*(m.name for m in await self._library.listed()), _INITIAL, _UNLOAD])

    async def _reload(self, http: HttpRequest) -> Response:
        library, name = self._library, await self._asked_for(http, "filename")
        if name == _UNLOAD:
            for model in library.manager.configured:
                if model.is_local:
                    library.unload(Listed(None, model))
        elif name == _INITIAL and library.manager.initial:
            library.manager.choose(library.manager.initial, "it was chosen")
        else:
            library.load(await self._named(name))
        return JSONResponse({"success": True})
