"""Errors whose message is meant for the user: the cause, the figures and the remedy."""


class TapsterError(Exception):
    pass


class StartupError(TapsterError):
    """The config, the model or the machine keeps Tapster from serving."""


class EngineError(TapsterError):
    """The engine failed while it worked on a valid request."""


class Unavailable(TapsterError):
    """The request may succeed later."""


class RequestError(TapsterError):
    """The request cannot be answered as it stands."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field


class PromptTooLong(RequestError):
    def __init__(self, tokens: int, context: int, what: str = "The prompt") -> None:
        super().__init__(
            f"{what} has {tokens} tokens, which leaves no room for a reply in a context of "
            f"{context}. Lower the context size in your frontend, or restart Tapster with a "
            "larger --ctx-size."
        )
        self.tokens = tokens
        self.context = context
