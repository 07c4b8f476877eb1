"""A model that is ready to use. Each thing that a route may ask of it is one method."""

from collections.abc import Sequence
from dataclasses import replace

from tapster.native.backend import Backend, Forgetting, Generation, ModelInfo, Status
from tapster.native.request import EngineRequest
from tapster.presets.building.builder import PreparedRequest, PromptBuilder
from tapster.presets.building.selection import Selection
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.request import Request
from tapster.presets.settings.forms import Json


class LoadedModel:
    def __init__(self, backend: Backend, template: ChatTemplate, defaults: Json) -> None:
        self._backend, self._template = backend, template
        self._builder = PromptBuilder(template, backend, defaults)

    @property
    def info(self) -> ModelInfo:
        return self._backend.info

    @property
    def must_load_again(self) -> bool:
        return self._backend.failure is not None or self._backend.is_outdated

    @property
    def template_source(self) -> str:
        """Empty where a remote server applies a template that it does not tell."""
        is_used = self._template.is_known or not self.info.takes_messages
        return self._template.source if is_used else ""

    @property
    def may_reason(self) -> bool:
        return self._template.family.thinks or not self.template_source

    async def prepare(self, request: Request, selection: Selection) -> PreparedRequest:
        prepared = await self._builder.prepare(request, selection)
        if not request.pictures:
            return prepared
        # To the builder a picture is only its mark.
        with_pictures = prepared.request.model_copy(update={"pictures": request.pictures})
        return replace(prepared, request=with_pictures)

    async def generate(self, request: EngineRequest) -> Generation:
        return await self._backend.start(request)

    async def whole_prompt(self, request: Request, selection: Selection) -> str:
        return await self._builder.whole_prompt(request, selection)

    async def count_tokens(self, text: str, *, add_bos: bool) -> int:
        return await self._backend.count_tokens(text, add_bos=add_bos)

    async def tokenize(self, text: str, *, add_bos: bool, parse_special: bool = True) -> list[int]:
        return await self._backend.tokenize(text, add_bos=add_bos, parse_special=parse_special)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._backend.detokenize(tokens)

    async def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        return await self._backend.pieces(tokens)

    async def status(self) -> Status:
        return await self._backend.status()

    async def forget(self, forgetting: Forgetting) -> None:
        await self._backend.forget(forgetting)

    async def close(self) -> None:
        await self._backend.close()
