"""Turns a request into a job for one loaded model. Safe on any thread."""

from collections.abc import Sequence
from dataclasses import dataclass

from tapster.native.adapters import AdapterFile, adapters_in_force
from tapster.native.cache.gallery import Gallery
from tapster.native.engine.job import Job
from tapster.native.engine.splice_policy import SplicePolicy
from tapster.native.events import EventSink
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.request import EngineRequest


@dataclass(frozen=True)
class JobMaker:
    vocabulary: Vocabulary
    context: int
    policy: SplicePolicy
    adapter_files: Sequence[AdapterFile]
    gallery: Gallery | None

    def make(
        self,
        request: EngineRequest,
        events: EventSink,
        *,
        is_unasked: bool = False,
        is_thorough: bool = False,
        seed: int | None = None,
    ) -> Job:
        """Raises `RequestError` for a request that the model cannot take."""
        return Job(
            request,
            self.vocabulary,
            self.context,
            events,
            cuts_in_steps=self.policy.cuts_in_steps(request),
            adapters=adapters_in_force(request.lora, self.adapter_files),
            gallery=self.gallery,
            is_unasked=is_unasked,
            is_thorough=is_thorough,
            seed=seed,
        )
