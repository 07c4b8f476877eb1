"""A prompt whose last message is still being typed."""

from tapster.native.request import EngineRequest


def as_far_as(typing: str, request: EngineRequest) -> EngineRequest:
    """Without what follows that text, which the next letter would move."""
    match request.prompt:
        case (str(prompt),) if typing and typing in prompt:
            end = prompt.rindex(typing) + len(typing)
            return request.model_copy(update={"prompt": (prompt[:end],)})
    return request


def goes_on_from(earlier: EngineRequest, request: EngineRequest) -> bool:
    match earlier.prompt, request.prompt:
        case (str(start),), (str(prompt),):
            return request.owner == earlier.owner and prompt.startswith(start)
    return False
