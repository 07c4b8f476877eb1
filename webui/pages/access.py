"""Letting a phone or a web page in, and stopping Tapster."""

import asyncio

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tapster.proxy.http.errors import HttpError
from tapster.webui.pages.base import OwnersPages
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import HEADERS, go_to, page


def _qr_code(text: str) -> str:
    # Imported late, so that a server which no phone uses does not hold it.
    import segno

    return (
        segno.make_qr(text)
        .svg_inline(omitsize=True, light="#fff")
        .replace("<svg ", '<svg xmlns="http://www.w3.org/2000/svg" ', 1)
    )


class AccessPages(OwnersPages):
    def own_routes(self) -> list[Route]:
        return [
            form_route("/ui/status/phone", self._switch_phone),
            Route("/ui/status/phone.svg", self._phone_code),
            form_route("/ui/status/origins", self._switch_origin),
            form_route("/ui/status/quit", self._quit),
        ]

    async def _switch_phone(self, _: Request, form: Posted) -> Response:
        phone = self.controls.phone
        await (phone.open() if form.text("to") == "on" else phone.close())
        self.rooms.announce_all()
        return go_to("/ui/status")

    async def _phone_code(self, _: Request) -> Response:
        phone = self.controls.phone
        if not phone.urls:
            raise HttpError(404, "Tapster is not open to phones.")
        # A browser sends nothing after the # to any server.
        code = await run_in_threadpool(_qr_code, f"{phone.urls[0]}/#key={phone.key}")
        return Response(code, headers=HEADERS, media_type="image/svg+xml")

    def _switch_origin(self, _: Request, form: Posted) -> Response:
        origins = self.controls.origins
        (origins.allow if form.text("to") == "on" else origins.forbid)(form.text("origin"))
        return go_to("/ui/status")

    async def _quit(self, *_: object) -> Response:
        asyncio.get_running_loop().call_soon(self.controls.quit)
        return await run_in_threadpool(page, "stopped")
