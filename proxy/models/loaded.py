"""A model that is ready to use."""

from dataclasses import replace

from tapster.native.backend import Backend, ModelInfo, Status
from tapster.native.process.supervisor import LocalBackend
from tapster.presets.building.builder import PromptBuilder
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.settings.forms import Json
from tapster.proxy.ahead.runner import Ahead


class LoadedModel:
    def __init__(self, backend: Backend, template: ChatTemplate, defaults: Json) -> None:
        self.backend = backend
        self.builder = PromptBuilder(template, backend, defaults)
        self.ahead = Ahead(backend) if isinstance(backend, LocalBackend) else None

    @property
    def info(self) -> ModelInfo:
        return self.backend.info

    @property
    def must_load_again(self) -> bool:
        return self.backend.failure is not None or self.backend.is_outdated

    @property
    def template_source(self) -> str:
        """Empty where a remote server applies a template that it does not tell."""
        template = self.builder.template
        return template.source if template.is_known or not self.info.takes_messages else ""

    async def status(self) -> Status:
        status = await self.backend.status()
        own = self.ahead.agenda.facts if self.ahead else ()
        return replace(status, facts=(*status.facts, *own))

    async def close(self) -> None:
        await self.backend.close()
        # Only now, since a reply that it has promoted must first hear of the end.
        if self.ahead:
            self.ahead.close()
