"""What a page or a route may know of a configured model without loading it."""

from dataclasses import dataclass

from tapster.proxy.models.configured import ConfiguredModel


@dataclass(frozen=True)
class ModelState:
    name: str
    # Known once it has been loaded.
    context: int | None
    is_ready: bool
    is_loading: bool
    loaded_share: float | None
    problem: str | None
    # Also true until it has been loaded.
    may_reason: bool
    sees_pictures: bool

    @classmethod
    def of(cls, model: ConfiguredModel) -> "ModelState":
        context = model.info.context if model.info else None
        may_reason = model.last_loaded is None or model.last_loaded.may_reason
        return cls(
            model.name,
            context,
            model.is_ready,
            model.is_loading,
            model.loaded_share,
            model.problem,
            may_reason,
            bool(model.info and model.info.sees_pictures),
        )
