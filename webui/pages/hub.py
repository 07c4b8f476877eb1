"""Finding a model on Hugging Face, and downloading it."""

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tapster.native.errors import RequestError
from tapster.webui.pages.base import OwnersPages
from tapster.webui.pages.models import MODELS
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import go_to, page, segment

_MOST_QUERY_CHARACTERS = 300


class HubPages(OwnersPages):
    def own_routes(self) -> list[Route]:
        """Only a POST contacts the hub, so no link on another site can."""
        return [
            form_route(f"{MODELS}/find", self._find),
            Route(f"{MODELS}/repo", self._repo),
            form_route(f"{MODELS}/downloads/{{download}}", self._change_download),
        ]

    async def _find(self, _: Request, form: Posted) -> Response:
        hub, query = self.controls.hub, form.text("query")[:_MOST_QUERY_CHARACTERS]
        if not query:
            raise RequestError("Type a model's name first.")
        if repo := hub.repo_in(query):
            await hub.look_at(repo)
            return go_to(f"{MODELS}/repo?name={segment(repo)}")
        return await run_in_threadpool(page, "found_repos", repos=await hub.search(query))

    async def _repo(self, request: Request) -> Response:
        hub, name = self.controls.hub, request.query_params.get("name", "")
        template = "quants" if "hx-request" in request.headers else "repo"
        return await run_in_threadpool(
            page, template, name=name, repo=hub.repos.get(name), preparing=hub.preparing
        )

    async def _change_download(self, request: Request, form: Posted) -> Response:
        hub = self.controls.hub
        path = hub.downloads.path_of(request.path_params["download"])
        match form.text("to"):
            case "pause":
                hub.downloads.pause(path)
            case "cancel":
                await run_in_threadpool(hub.downloads.cancel, path)
            case _:
                hub.resume(path)
        return go_to(MODELS)
