"""One model's settings and their fit, whether or not it has been downloaded."""

from pathlib import Path
from typing import get_args

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tapster.native.errors import RequestError, TapsterError
from tapster.native.settings import CacheType
from tapster.proxy.remembered import ModelChoices
from tapster.proxy.serving.model_library import NotListed
from tapster.webui.pages.base import OwnersPages
from tapster.webui.pages.models import MODELS
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import go_to, page

_NONE = "none"
_CACHE_TYPES = get_args(get_args(CacheType)[0])
_MISTAKES = {
    "ctx_size": "The context is a whole number of tokens, from 32 up.",
    "gpu_layers": "The layers are a whole number, all or auto.",
}


class ModelSettingsPages(OwnersPages):
    def own_routes(self) -> list[Route]:
        model = f"{MODELS}/files/{{model}}"
        return [
            Route(model, self._form),
            form_route(f"{model}/fit", self._fit),
            form_route(f"{model}/load", self._load),
        ]

    async def _file(self, request: Request) -> tuple[Path, str, bool]:
        """Its path, its name, and whether it is on this machine."""
        id = request.path_params["model"]
        for listed in await self.controls.models.listed():
            if listed.file and listed.id == id:
                return listed.file.path, listed.name, True
        if quant := self.controls.hub.quant(id):
            return quant.path, quant.name, False
        raise NotListed

    async def _form(self, request: Request) -> Response:
        library, (path, name, is_here) = self.controls.models, await self._file(request)
        return await run_in_threadpool(
            page,
            "model",
            url=request.url.path,
            name=name,
            is_here=is_here,
            settings=library.settings(path),
            fixed=library.fixed(path),
            files=[f for f in await run_in_threadpool(library.files) if f.path != path],
            cache_types=_CACHE_TYPES,
            embedder=library.config.embedding_model or library.remembered.now.embedding_model,
            embedders=self.controls.hub.catalogue["embedders"],
        )

    def _chosen_path(self, id: str, earlier: str | None) -> str | None:
        """A form names a file only by its id. "kept" is one that is not listed."""
        if id in ("", _NONE, "kept"):
            return earlier if id == "kept" else None
        for file in self.controls.models.files():
            if file.id == id:
                return str(file.path)
        raise NotListed

    def _choices(self, path: Path, form: Posted) -> ModelChoices:
        """A setting that a flag has fixed is not sent, and keeps what was remembered."""
        earlier = self.service.models.choices_for(path)
        typed: dict[str, object] = earlier.model_dump()
        for key in ("ctx_size", "gpu_layers"):
            if form.has(key):
                typed[key] = "".join(c for c in form.text(key) if c not in ", ") or None
        if form.has("cache_type"):
            typed |= dict.fromkeys(
                ("cache_type_k", "cache_type_v"), form.text("cache_type") or None
            )
        for key in ("mmproj", "model_draft"):
            if form.has(key):
                typed[key] = self._chosen_path(form.text(key), getattr(earlier, key))
        if form.has("mmproj"):
            typed["mmproj_auto"] = False if form.text("mmproj") == _NONE else None
        try:
            return ModelChoices.model_validate(typed)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            raise RequestError(_MISTAKES.get(key, "Choose one of the cache's types.")) from error

    async def _fit(self, request: Request, form: Posted) -> Response:
        library, hub = self.controls.models, self.controls.hub
        path, _, is_here = await self._file(request)
        try:
            choices = await run_in_threadpool(self._choices, path, form)
            if not is_here and (quant := hub.quant(request.path_params["model"])):
                fit = await hub.dry_run(quant, choices)
            else:
                fit = await library.dry_run(library.entry_for(path), choices)
        except TapsterError as error:
            return await run_in_threadpool(page, "fit", fit=None, problem=str(error))
        return await run_in_threadpool(page, "fit", fit=fit, problem=None)

    async def _load(self, request: Request, form: Posted) -> Response:
        library, hub, id = self.controls.models, self.controls.hub, request.path_params["model"]
        try:
            listed, quant = await library.find(id), None
        except NotListed:
            if not (quant := hub.quant(id)):
                raise
        path = quant.path if quant else listed.file and listed.file.path
        choices = await run_in_threadpool(self._choices, path, form) if path else None
        if form.has("embedder"):
            await self._choose_embedder(form.text("embedder"))
        if quant:
            await hub.download(quant, choices)
        else:
            library.load(listed, choices)
        return go_to(MODELS)

    async def _choose_embedder(self, id: str) -> None:
        library = self.controls.models
        earlier, is_suggested = (
            library.remembered.now.embedding_model,
            id in self.controls.hub.catalogue["embedders"],
        )
        name = id if is_suggested else await run_in_threadpool(self._chosen_path, id, earlier)
        if name != earlier and not library.config.embedding_model:
            library.spawn(library.use_embedder(name))
