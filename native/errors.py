"""Errors whose message is meant for the user: the cause, the figures and the remedy."""

from typing import Any

OWN_FAULT = "Tapster failed on this request. Its log has the details."
UNEXPLAINED = "Tapster does not know why. Its log has the details, and --verbose shows them."
SHUTTING_DOWN = "Tapster is shutting down."


class TapsterError(Exception):
    is_logged = False
    # Another server's words may quote the prompt, and so stay out of the log.
    quotes_backend = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors cross from the engine's process, and their constructors differ.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class StartupError(TapsterError):
    """The config, the model or the machine keeps Tapster from serving."""


class WrongLibrary(StartupError):
    """The folder does not hold the llama.cpp that Tapster needs."""


class BadSetup(StartupError):
    """A setting or the machine is the cause, so another build of llama.cpp would not help."""


class OutOfMemory(StartupError):
    pass


class OutOfGpuMemory(OutOfMemory):
    pass


class EngineError(TapsterError):
    """The engine failed while it worked on a valid request."""


class NotANumber(EngineError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is not a number. The file may be damaged, or the KV cache type "
            "too coarse for it: download it again, or use f16."
        )


class RestoreFailed(EngineError):
    """Saved cells could not be put back into the pool."""


class BackendError(TapsterError):
    """Another server, which runs the model, failed or broke its protocol."""

    quotes_backend = True


class Unavailable(TapsterError):
    """The request may succeed later."""


class NotOffered(TapsterError):
    """Tapster was started without the model that the request needs."""


class RequestError(TapsterError):
    """The request cannot be answered as it stands."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field


class PromptTooLong(RequestError):
    def __init__(
        self, tokens: int, context: int, what: str = "The prompt", *, is_estimate: bool = False
    ) -> None:
        super().__init__(
            f"{what} has {'about ' if is_estimate else ''}{tokens} tokens, which leaves no room "
            f"for a reply in a context of {context}. Lower the context size in your frontend, or "
            "raise Tapster's under Models or with --ctx-size."
        )
        self.tokens = tokens
        self.context = context
