"""Gives each error its HTTP status. A dialect gives it a shape."""

from dataclasses import dataclass

from tapster.native.errors import (
    OWN_FAULT,
    BackendError,
    NotOffered,
    PromptTooLong,
    RequestError,
    TapsterError,
    Unavailable,
)

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    501: "not_supported_error",
    502: "server_error",
    503: "unavailable_error",
}


class HttpError(TapsterError):
    """The caller is turned away, with this HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Problem:
    status: int
    message: str
    field: str | None = None
    overflow: PromptTooLong | None = None

    @property
    def type(self) -> str:
        """As OpenAI and llama.cpp name it."""
        return _ERROR_TYPES.get(self.status, "invalid_request_error")

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        match error:
            case PromptTooLong():
                return cls(400, str(error), overflow=error)
            case RequestError():
                return cls(400, str(error), error.field)
            case Unavailable():
                return cls(503, str(error))
            case NotOffered():
                return cls(501, str(error))
            case BackendError():
                return cls(502, str(error))
            case HttpError():
                return cls(error.status, str(error))
            case TapsterError():
                return cls(500, str(error))
        return cls(500, OWN_FAULT)
