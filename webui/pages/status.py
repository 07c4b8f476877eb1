"""The status page: the models, the queue, the cache and what recent requests cost."""

import psutil
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tapster.native.cache.disk.file_names import KEPT_DAYS, folder_size
from tapster.proxy.http.errors import HttpError
from tapster.proxy.serving.history import in_time_words
from tapster.webui import extension
from tapster.webui.chats.records import Figures
from tapster.webui.pages.base import Pages
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import page


def _extension(_: Request) -> Response:
    return Response(extension.as_zip(), media_type="application/zip")


class StatusPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            Route("/ui/status", self._status),
            Route("/ui/status/prompts/{number:int}", self._prompt),
            Route("/ui/status/tapster-extension.zip", _extension),
            form_route("/ui/status/forget", self._forget),
        ]

    async def _status(self, request: Request) -> Response:
        service, memory = self.service, psutil.virtual_memory()
        models = await service.model_statuses()
        recent = [
            (record, record.done and Figures.of(record.done, record.first_token_seconds))
            for record in reversed(service.history.recent)
        ]
        saved, controls = service.history.saved_seconds, self.controls
        is_owner, advice = controls.keys.is_owner(request), service.advice.lines
        facts = {
            "Waiting that the cache has saved": f"about {in_time_words(saved)}",
            "Open requests": service.open_requests,
            "Replies in the queue": service.queued,
            "The server's RAM": f"{psutil.Process().memory_info().rss >> 20:,} MiB",
            "Free RAM": f"{memory.available >> 20:,} of {memory.total >> 20:,} MiB",
        }
        if service.cache_folder:
            size = await run_in_threadpool(folder_size, service.cache_folder)
            facts["Cache on disk"] = f"{size >> 20:,} MiB"
        is_update = "hx-request" in request.headers
        return await run_in_threadpool(
            page,
            "status_figures" if is_update else "status",
            is_update=is_update,
            is_owner=is_owner,
            advice=advice,
            problems=[each for each in controls.problems.recent if each.text not in advice],
            log_file=controls.log_file,
            origins=controls.origins,
            phone=controls.phone,
            models=models,
            recent=recent,
            facts=facts,
            cache_folder=service.cache_folder,
            kept_days=KEPT_DAYS,
            url=str(request.base_url).rstrip("/"),
        )

    async def _forget(self, request: Request, _: Posted) -> Response:
        try:
            await self.service.forget_all()
        except OSError as error:
            raise HttpError(500, f"The disk cache was not emptied: {error}.") from error
        return await self._status(request)

    def _prompt(self, request: Request) -> Response:
        for record in list(self.service.history.recent):
            if record.number == request.path_params["number"] and record.prompt is not None:
                figures = record.done and Figures.of(record.done, record.first_token_seconds)
                return page("inspector", figures=figures, prompt=record.prompt, lore=None)
        raise HttpError(404, "That prompt is not kept.")
